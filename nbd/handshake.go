package nbd

import (
	"context"
	"errors"
	"net"

	"golang.org/x/crypto/cryptobyte"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// negotiated holds what the client and the server agreed in the handshake.
type negotiated struct {
	disk       *engine.File   // set once the client has chosen an export
	access     *engine.Access // the Access that opened the disk
	size       int64
	structured bool
	allocation bool // whether the client may ask for block status
}

// handshake answers a client's options.
type handshake struct {
	*nbdwire.Negotiation
	negotiated
	server   *Server
	selected string // the export that allocation was selected for
}

func (h *handshake) run(ctx context.Context, socket net.Conn) (err error) {
	h.Negotiation, err = nbdwire.Greet(ctx, socket, h.server.tls)
	for err == nil && h.disk == nil {
		var data []byte
		data, err = h.Next()
		if err == nil {
			err = h.answerOrForward(ctx, data)
		}
	}
	return err
}

func (h *handshake) answer(ctx context.Context, data []byte) error {
	switch h.Option {
	case nbdwire.OptStartTLS:
		if h.server.tls != nil {
			return h.refuse(nbdwire.RepErrInvalid, "TLS has already begun")
		}
		return h.refuse(nbdwire.RepErrPolicy, "this server has no certificate")
	case nbdwire.OptExportName:
		return h.exportName(ctx, string(data))
	case nbdwire.OptInfo, nbdwire.OptGo:
		return h.info(ctx, data)
	case nbdwire.OptListMetaContext, nbdwire.OptSetMetaContext:
		return h.metaContext(data)
	case nbdwire.OptList, nbdwire.OptStructuredReply:
		if len(data) > 0 {
			return h.refuse(nbdwire.RepErrInvalid, "this option takes no data")
		}
		if h.Option == nbdwire.OptList {
			return h.list(ctx)
		}
		h.structured = true
		return h.Reply(nbdwire.RepAck, nil)
	}
	return h.refuse(nbdwire.RepErrUnsup, "unsupported option")
}

func (h *handshake) refuse(kind uint32, why string) error {
	return h.Reply(kind, []byte(engine.Redact(why)))
}

func readCounted(in *cryptobyte.String) (string, bool) {
	var n uint32
	var b []byte
	ok := in.ReadUint32(&n) && in.ReadBytes(&b, int(n))
	return string(b), ok
}

func (h *handshake) list(ctx context.Context) error {
	if h.server.remote {
		return h.refuse(nbdwire.RepErrPolicy,
			"exports cannot be listed here, since this option carries no token; use 'coppice ls'")
	}
	disks, err := h.server.engine.Disks(ctx)
	if err != nil {
		return err
	}
	for _, disk := range disks {
		if disk.Kind != engine.KindBlock {
			continue
		}
		names := []string{disk.Name}
		checkpoints, _ := h.server.engine.Checkpoints(ctx, disk.Name) // A disk that was just removed has none.
		for _, c := range checkpoints {
			names = append(names, c.Ref.String())
		}
		for _, name := range names {
			if err := h.Reply(nbdwire.RepServer, nbdwire.AppendCounted(nil, []byte(name))); err != nil {
				return err
			}
		}
	}
	return h.Reply(nbdwire.RepAck, nil)
}

// open opens an export, and returns its size and flags as the protocol sends them. A peek does not
// count as a writer.
func (h *handshake) open(ctx context.Context, name string, peek bool) ([]byte, error) {
	a, ref, err := h.resolve(name)
	if err != nil {
		return nil, err
	}
	disk, err := a.OpenBlock(ctx, ref, engine.OpenOptions{ReadOnly: peek, Holder: "an NBD client"})
	if err != nil {
		return nil, err
	}
	attr, err := disk.Stat()
	if err != nil || peek {
		err = errors.Join(err, disk.Close())
	} else {
		h.access, h.disk, h.size, h.allocation = a, disk, attr.Size, h.allocation && h.selected == name
	}

	flags := uint16(nbdwire.FlagHasFlags | nbdwire.FlagSendFlush | nbdwire.FlagCanMultiConn)
	if ref.Checkpoint != "" || a.ReadOnly() {
		flags |= nbdwire.FlagReadOnly
	} else {
		flags |= nbdwire.FlagSendFUA | nbdwire.FlagSendTrim | nbdwire.FlagSendWriteZeroes | nbdwire.FlagSendFastZero
	}
	if h.structured {
		flags |= nbdwire.FlagSendDF
	}
	return be.AppendUint16(be.AppendUint64(nil, uint64(attr.Size)), flags), err
}

// exportName handles NBD_OPT_EXPORT_NAME, the old way to choose an export. The only way to refuse it is to disconnect.
func (h *handshake) exportName(ctx context.Context, name string) error {
	export, err := h.open(ctx, name, false)
	if err != nil {
		return err
	}
	if h.Flags&nbdwire.FlagNoZeroes == 0 {
		export = append(export, make([]byte, 124)...)
	}
	_, err = h.Socket.Write(export)
	return err
}

func (h *handshake) info(ctx context.Context, in cryptobyte.String) error {
	var requests uint16
	name, ok := readCounted(&in)
	if !ok || !in.ReadUint16(&requests) || len(in) != 2*int(requests) {
		return h.refuse(nbdwire.RepErrInvalid, "malformed option")
	}
	export, err := h.open(ctx, name, h.Option == nbdwire.OptInfo)
	if errors.Is(err, engine.ErrBusy) || errors.Is(err, engine.ErrDenied) || errors.Is(err, engine.ErrBadToken) {
		return h.refuse(nbdwire.RepErrPolicy, err.Error())
	}
	if err != nil {
		return h.refuse(nbdwire.RepErrUnknown, err.Error())
	}

	const smallest, preferred = 1, 4096
	sizes := be.AppendUint16(nil, infoBlockSize)
	sizes = be.AppendUint32(be.AppendUint32(be.AppendUint32(sizes, smallest), preferred), maxRequest)
	if err := h.Reply(nbdwire.RepInfo, append(be.AppendUint16(nil, infoExport), export...)); err != nil {
		return err
	}
	if err := h.Reply(nbdwire.RepInfo, sizes); err != nil {
		return err
	}
	return h.Reply(nbdwire.RepAck, nil)
}

func (h *handshake) metaContext(in cryptobyte.String) error {
	listing := h.Option == nbdwire.OptListMetaContext
	if !listing {
		h.allocation = false
	}
	var queries uint32
	name, ok := readCounted(&in)
	ok = ok && in.ReadUint32(&queries)
	matched := listing && queries == 0
	for ; ok && queries > 0; queries-- {
		var query string
		query, ok = readCounted(&in)
		matched = matched || query == allocationContext || listing && query == "base:"
	}
	if !ok || !in.Empty() {
		return h.refuse(nbdwire.RepErrInvalid, "malformed option")
	}
	if !listing && !h.structured {
		return h.refuse(nbdwire.RepErrInvalid, "negotiate structured replies first")
	}

	if matched {
		var id uint32
		if !listing {
			id, h.allocation, h.selected = allocationContextID, true, name
		}
		if err := h.Reply(nbdwire.RepMetaContext, append(be.AppendUint32(nil, id), allocationContext...)); err != nil {
			return err
		}
	}
	return h.Reply(nbdwire.RepAck, nil)
}
