package nbd

import (
	"errors"
	"fmt"
	"strings"

	"github.com/coppicefs/coppice/engine"
)

// split parses an export's name, which is [TENANT/]REF. A remote client must put TOKEN/ before it.
func (h *handshake) split(name string) (token, tenant, ref string, err error) {
	if h.server.remote {
		var ok bool
		if token, name, ok = strings.Cut(name, "/"); !ok {
			return "", "", "", fmt.Errorf("%w: name the export as TOKEN/DISK", engine.ErrBadToken)
		}
	}
	if tenant, ref, ok := strings.Cut(name, "/"); ok {
		return token, tenant, ref, nil
	}
	return token, "", name, nil
}

// resolve returns the caller and the disk that an export's name stands for.
func (h *handshake) resolve(name string) (a *engine.Access, ref engine.Ref, err error) {
	token, tenant, name, err := h.split(name)
	if err != nil {
		return nil, ref, err
	}
	a = h.server.engine.Access
	if h.server.remote {
		if a, err = h.server.engine.Authenticate(token, h.Socket.RemoteAddr().String()); err != nil {
			return nil, ref, err
		}
	}
	if tenant+name == "" {
		return nil, ref, errors.New("name a disk as the export, as in nbd+unix:///DISK?socket=PATH")
	}
	if a, err = a.In(tenant); err != nil {
		return nil, ref, err
	}
	ref, err = engine.ParseRef(name)
	return a, ref, err
}
