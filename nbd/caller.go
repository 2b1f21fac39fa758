package nbd

import (
	"errors"
	"fmt"
	"strings"

	"github.com/coppicefs/coppice/engine"
)

// resolve parses an export's name, which is [TENANT/]REF. A remote client must put TOKEN/ before it.
func (h *handshake) resolve(name string) (a *engine.Access, ref engine.Ref, err error) {
	a = h.server.engine.Access
	if h.server.remote {
		token, rest, ok := strings.Cut(name, "/")
		if !ok {
			return nil, ref, fmt.Errorf("%w: name the export as TOKEN/DISK", engine.ErrBadToken)
		}
		if a, err = h.server.engine.Authenticate(token, h.Socket.RemoteAddr().String()); err != nil {
			return nil, ref, err
		}
		name = rest
	}
	if name == "" {
		return nil, ref, errors.New("name a disk as the export, as in nbd+unix:///DISK?socket=PATH")
	}
	if tenant, rest, ok := strings.Cut(name, "/"); ok {
		if a, err = a.In(tenant); err != nil {
			return nil, ref, err
		}
		name = rest
	}
	ref, err = engine.ParseRef(name)
	return a, ref, err
}
