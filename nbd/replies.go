package nbd

import (
	"errors"

	"github.com/coppicefs/coppice/engine"
)

// Every request gets one reply, in one of two forms:
//
//	simple      magic(4) error(4) cookie(8) [data]
//	structured  magic(4) flags(2) type(2) cookie(8) length(4) payload
const maxReplyHead = 20 + 8

func appendSimpleHead(b []byte, r request, code uint32) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(b, magicSimpleReply), code), r.cookie)
}

func appendChunkHead(b []byte, r request, kind uint16, length int) []byte {
	b = be.AppendUint16(be.AppendUint16(be.AppendUint32(b, magicStructuredReply), replyFlagDone), kind)
	return be.AppendUint32(be.AppendUint64(b, r.cookie), uint32(length))
}

// appendReadHead appends what goes before the data of a successful read.
func (c *connection) appendReadHead(b []byte, r request) []byte {
	if !c.structured {
		return appendSimpleHead(b, r, 0)
	}
	return be.AppendUint64(appendChunkHead(b, r, replyOffsetData, 8+int(r.length)), r.offset)
}

// appendStatus appends a reply that carries no data.
func (c *connection) appendStatus(b []byte, r request, err error) []byte {
	switch {
	case err == nil && c.structured && r.command == cmdRead:
		return appendChunkHead(b, r, replyNone, 0)
	case err == nil:
		return appendSimpleHead(b, r, 0)
	}
	code := errorCode(err)
	if code == errIO {
		c.server.logged.Do(func() { c.server.log.Error("an NBD request failed with EIO", "error", err) })
	}
	if !c.structured {
		return appendSimpleHead(b, r, code)
	}
	why := err.Error()
	b = be.AppendUint32(appendChunkHead(b, r, replyError, 4+2+len(why)), code)
	return append(be.AppendUint16(b, uint16(len(why))), why...)
}

func errorCode(err error) uint32 {
	switch {
	case errors.Is(err, engine.ErrReadOnly) || errors.Is(err, engine.ErrBadToken):
		return errPerm
	case errors.Is(err, engine.ErrInvalid):
		return errInvalid
	case errors.Is(err, engine.ErrNoSpace), errors.Is(err, engine.ErrQuota):
		return errNoSpace
	case errors.Is(err, engine.ErrClosed):
		return errShutdown
	}
	return errIO
}
