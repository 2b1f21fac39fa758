package nbd

import (
	"errors"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// Every request gets one reply, which is simple or, if the client asked for that, structured:
//
//	magic(4) flags(2) type(2) cookie(8) length(4) payload
const maxReplyHead = 20 + 8

func appendChunkHead(b []byte, r nbdwire.Request, kind uint16, length int) []byte {
	b = be.AppendUint16(be.AppendUint16(be.AppendUint32(b, magicStructuredReply), replyFlagDone), kind)
	return be.AppendUint32(be.AppendUint64(b, r.Cookie), uint32(length))
}

// appendReadHead appends what goes before the data of a successful read.
func (c *connection) appendReadHead(b []byte, r nbdwire.Request) []byte {
	if !c.structured {
		return nbdwire.AppendSimpleHead(b, r, 0)
	}
	return be.AppendUint64(appendChunkHead(b, r, replyOffsetData, 8+int(r.Length)), r.Offset)
}

// appendStatus appends a reply that carries no data.
func (c *connection) appendStatus(b []byte, r nbdwire.Request, err error) []byte {
	switch {
	case err == nil && c.structured && r.Command == nbdwire.CmdRead:
		return appendChunkHead(b, r, replyNone, 0)
	case err == nil:
		return nbdwire.AppendSimpleHead(b, r, 0)
	}
	code := nbdwire.ErrorCode(err)
	if errors.Is(c.access.Err(), engine.ErrMoved) { // A client that reconnects then sees no error.
		_ = c.socket.Close()
	} else if code == nbdwire.ErrIO {
		c.server.ioErrorLog.Do(func() { c.server.log.Error("an NBD request failed with EIO", "error", err) })
	}
	if !c.structured {
		return nbdwire.AppendSimpleHead(b, r, code)
	}
	why := err.Error()
	b = be.AppendUint32(appendChunkHead(b, r, replyError, 4+2+len(why)), code)
	return append(be.AppendUint16(b, uint16(len(why))), why...)
}
