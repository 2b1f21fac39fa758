package nbd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"

	"github.com/coppicefs/coppice/engine"
)

// resolve reads an export's name, which is [TENANT/]REF, and from a remote client starts with TOKEN/.
func (h *handshake) resolve(name string) (a *engine.Access, ref engine.Ref, err error) {
	a = h.server.engine.Access
	if h.server.remote {
		token, rest, ok := strings.Cut(name, "/")
		if !ok {
			return nil, ref, fmt.Errorf("%w: name the export as TOKEN/DISK", engine.ErrBadToken)
		} else if a, err = h.server.engine.Authenticate(token, h.socket.RemoteAddr().String()); err != nil {
			return nil, ref, err
		}
		name = rest
	}
	if name == "" {
		return nil, ref, errors.New("name a disk as the export, as in nbd+unix:///DISK?socket=PATH")
	} else if tenant, rest, ok := strings.Cut(name, "/"); ok {
		if a, err = a.In(tenant); err != nil {
			return nil, ref, err
		}
		name = rest
	}
	ref, err = engine.ParseRef(name)
	return a, ref, err
}

func (h *handshake) needsTLS() bool {
	_, secure := h.socket.(*tls.Conn)
	return h.server.tls != nil && !secure
}

// answerInTheClear allows only the options that lead to TLS, or to the end.
func (h *handshake) answerInTheClear(ctx context.Context, data []byte) error {
	switch {
	case h.option == optExportName:
		return errors.New("a client chose an export without TLS")
	case h.option != optStartTLS:
		return h.refuse(repErrTLSRequired, "this server needs TLS; use an nbds:// URI")
	case len(data) > 0:
		return h.refuse(repErrInvalid, "this option takes no data")
	}
	if err := h.reply(repAck, nil); err != nil {
		return err
	}
	secure := tls.Server(h.socket, h.server.tls)
	h.socket = secure
	return secure.HandshakeContext(ctx)
}
