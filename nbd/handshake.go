package nbd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/crypto/cryptobyte"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/nbdwire"
)

const maxOption = 64 << 10

// agreement is what a handshake settles.
type agreement struct {
	disk       *engine.File // set once the client has chosen
	size       int64
	structured bool
	allocation bool // block status may be asked for
}

// handshake is the fixed newstyle negotiation.
type handshake struct {
	agreement
	server   *Server
	access   *engine.Access // that opened the disk
	socket   net.Conn
	flags    uint32 // the client's
	relaying bool   // it goes only as far as TLS
	option   uint32 // the one being answered
	selected string // the export that allocation was selected for
}

func (h *handshake) run(ctx context.Context) error {
	greeting := be.AppendUint64(be.AppendUint64(nil, magicGreeting), magicOption)
	if _, err := h.socket.Write(be.AppendUint16(greeting, flagFixedNewstyle|flagNoZeroes)); err != nil {
		return err
	}
	var head [16]byte
	if _, err := io.ReadFull(h.socket, head[:4]); err != nil {
		return err
	}
	if h.flags = be.Uint32(head[:]); h.flags&^(flagFixedNewstyle|flagNoZeroes) != 0 {
		return fmt.Errorf("unknown client flags %#x", h.flags)
	}

	for h.disk == nil && (!h.relaying || h.needsTLS()) {
		if _, err := io.ReadFull(h.socket, head[:]); err != nil {
			return err
		}
		h.option = be.Uint32(head[8:])
		length := be.Uint32(head[12:])
		if be.Uint64(head[:]) != magicOption {
			return errors.New("an option has the wrong magic number")
		} else if length > maxOption {
			return fmt.Errorf("an option of %d bytes is longer than the limit of %d", length, maxOption)
		}
		data := make([]byte, length)
		if _, err := io.ReadFull(h.socket, data); err != nil {
			return err
		}
		if err := h.answer(ctx, data); err != nil {
			return err
		}
	}
	return nil
}

func (h *handshake) answer(ctx context.Context, data []byte) error {
	if h.needsTLS() && h.option != optAbort {
		return h.answerInTheClear(ctx, data)
	}
	switch h.option {
	case optStartTLS:
		if h.server.tls != nil {
			return h.refuse(repErrInvalid, "TLS has already begun")
		}
		return h.refuse(repErrPolicy, "this server has no certificate")
	case optExportName:
		return h.exportName(ctx, string(data))
	case optAbort:
		_ = h.reply(repAck, nil) // the client need not wait for it
		return io.EOF
	case optInfo, optGo:
		return h.info(ctx, data)
	case optListMetaContext, optSetMetaContext:
		return h.metaContext(data)
	case optList, optStructuredReply:
		if len(data) > 0 {
			return h.refuse(repErrInvalid, "this option takes no data")
		} else if h.option == optList {
			return h.list(ctx)
		}
		h.structured = true
		return h.reply(repAck, nil)
	}
	return h.refuse(repErrUnsup, "unsupported option")
}

func (h *handshake) reply(kind uint32, data []byte) error {
	b := be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, magicOptionReply), h.option), kind)
	_, err := h.socket.Write(appendCounted(b, data))
	return err
}

func (h *handshake) refuse(kind uint32, why string) error {
	return h.reply(kind, []byte(engine.Redact(why)))
}

func appendCounted(b, data []byte) []byte {
	return append(be.AppendUint32(b, uint32(len(data))), data...)
}

func readCounted(in *cryptobyte.String) (string, bool) {
	var n uint32
	var b []byte
	ok := in.ReadUint32(&n) && in.ReadBytes(&b, int(n))
	return string(b), ok
}

func (h *handshake) list(ctx context.Context) error {
	if h.server.remote {
		return h.refuse(repErrPolicy, "this option has no place for a token; use 'coppice ls'")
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
		checkpoints, _ := h.server.engine.Checkpoints(ctx, disk.Name) // none, if it was just removed
		for _, c := range checkpoints {
			names = append(names, c.Ref.String())
		}
		for _, name := range names {
			if err := h.reply(repServer, appendCounted(nil, []byte(name))); err != nil {
				return err
			}
		}
	}
	return h.reply(repAck, nil)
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

// exportName is the old way to choose, which has no way to refuse but to disconnect.
func (h *handshake) exportName(ctx context.Context, name string) error {
	export, err := h.open(ctx, name, false)
	if err != nil {
		return err
	}
	if h.flags&flagNoZeroes == 0 {
		export = append(export, make([]byte, 124)...)
	}
	_, err = h.socket.Write(export)
	return err
}

func (h *handshake) info(ctx context.Context, in cryptobyte.String) error {
	var requests uint16
	name, ok := readCounted(&in)
	if !ok || !in.ReadUint16(&requests) || len(in) != 2*int(requests) {
		return h.refuse(repErrInvalid, "malformed option")
	}
	export, err := h.open(ctx, name, h.option == optInfo)
	if errors.Is(err, engine.ErrBusy) || errors.Is(err, engine.ErrDenied) || errors.Is(err, engine.ErrBadToken) {
		return h.refuse(repErrPolicy, err.Error())
	} else if err != nil {
		return h.refuse(repErrUnknown, err.Error())
	}

	const smallest, preferred = 1, 4096
	sizes := be.AppendUint16(nil, infoBlockSize)
	sizes = be.AppendUint32(be.AppendUint32(be.AppendUint32(sizes, smallest), preferred), MaxRequest)
	return errors.Join(
		h.reply(repInfo, append(be.AppendUint16(nil, infoExport), export...)),
		h.reply(repInfo, sizes),
		h.reply(repAck, nil))
}

func (h *handshake) metaContext(in cryptobyte.String) error {
	listing := h.option == optListMetaContext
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
		return h.refuse(repErrInvalid, "malformed option")
	} else if !listing && !h.structured {
		return h.refuse(repErrInvalid, "negotiate structured replies first")
	}

	if matched {
		var id uint32
		if !listing {
			id, h.allocation, h.selected = allocationContextID, true, name
		}
		if err := h.reply(repMetaContext, append(be.AppendUint32(nil, id), allocationContext...)); err != nil {
			return err
		}
	}
	return h.reply(repAck, nil)
}
