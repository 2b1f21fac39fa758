package nbd

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/crypto/cryptobyte"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// This file passes a client on to the server that has its export.

// exportOf returns the export that an option opens, if it opens one.
func exportOf(option uint32, data cryptobyte.String) (name string, opens bool) {
	switch option {
	case nbdwire.OptExportName:
		return string(data), true
	case nbdwire.OptInfo, nbdwire.OptGo:
		return readCounted(&data)
	}
	return "", false
}

// answerOrForward answers an option, unless it opens an export that is elsewhere. It then relays the rest of the
// connection, and returns io.EOF once that has ended.
func (h *handshake) answerOrForward(ctx context.Context, data []byte) error {
	name, opens := exportOf(h.Option, data)
	if h.server.Forward == nil || !opens {
		return h.answer(ctx, data)
	}
	token, tenant, _, err := h.split(name)
	if err != nil || h.server.remote && token == "" {
		return h.answer(ctx, data)
	}
	far, err := h.server.Forward(ctx, token, tenant, h.Socket.RemoteAddr().String())
	switch {
	case err == nil && far == nil:
		return h.answer(ctx, data)
	case err == nil:
		return h.relay(ctx, far, data)
	case h.Option == nbdwire.OptExportName:
		return err
	case errors.Is(err, engine.ErrDenied):
		return h.refuse(nbdwire.RepErrPolicy, err.Error())
	}
	return h.refuse(nbdwire.RepErrUnknown, err.Error())
}

// relay brings another server to the same point in the handshake, and then joins the client to it.
func (h *handshake) relay(ctx context.Context, far net.Conn, data []byte) error {
	defer far.Close()
	var agreed []nbdwire.Option
	if h.structured {
		agreed = append(agreed, nbdwire.Option{Kind: nbdwire.OptStructuredReply})
	}
	if h.allocation {
		query := be.AppendUint32(nbdwire.AppendCounted(nil, []byte(h.selected)), 1)
		agreed = append(agreed, nbdwire.Option{
			Kind: nbdwire.OptSetMetaContext, Data: nbdwire.AppendCounted(query, []byte(allocationContext)),
		})
	}
	if err := nbdwire.Resume(far, h.Flags, agreed, nbdwire.Option{Kind: h.Option, Data: data}); err != nil {
		return err
	}
	if err := h.Socket.SetDeadline(time.Time{}); err != nil {
		return err
	}
	_ = nbdwire.Relay(ctx, h.Socket, far, nil) // The other server logs any failure.
	return io.EOF
}
