// Package nbdwire holds the parts of the NBD protocol that three users share: the NBD server, the server of a kernel's
// device, which has no handshake, and a node that relays to the leader. The numbers are named as in the protocol's
// specification. Everything is big-endian.
package nbdwire

import (
	"encoding/binary"
	"errors"

	"github.com/coppicefs/coppice/vfs"
)

var be = binary.BigEndian

// These magic numbers start a request and a simple reply.
const (
	MagicRequest     = 0x25609513
	magicSimpleReply = 0x67446698
)

// These are the transmission flags.
const (
	FlagHasFlags        = 1 << 0
	FlagReadOnly        = 1 << 1
	FlagSendFlush       = 1 << 2
	FlagSendFUA         = 1 << 3
	FlagSendTrim        = 1 << 5
	FlagSendWriteZeroes = 1 << 6
	FlagSendDF          = 1 << 7
	FlagCanMultiConn    = 1 << 8
	FlagSendFastZero    = 1 << 11
)

// These are the commands.
const (
	CmdRead        = 0
	CmdWrite       = 1
	CmdDisconnect  = 2
	CmdFlush       = 3
	CmdTrim        = 4
	CmdWriteZeroes = 6
	CmdBlockStatus = 7
)

// These are the flags of a command.
const (
	CmdFlagFUA      = 1 << 0
	CmdFlagNoHole   = 1 << 1
	cmdFlagDF       = 1 << 2
	CmdFlagReqOne   = 1 << 3
	cmdFlagFastZero = 1 << 4
	CmdFlagsKnown   = CmdFlagFUA | CmdFlagNoHole | cmdFlagDF | CmdFlagReqOne | cmdFlagFastZero
)

// These are the error codes.
const (
	ErrPerm     = 1
	ErrIO       = 5
	ErrInvalid  = 22
	ErrNoSpace  = 28
	errShutdown = 108
)

// Request is the fixed part of a command:
//
//	magic(4) flags(2) command(2) cookie(8) offset(8) length(4)
type Request struct {
	Flags, Command uint16
	Cookie, Offset uint64
	Length         uint32
}

// RequestSize is the size in bytes of an encoded Request.
const RequestSize = 28

// ParseRequest decodes a Request, and reports whether its magic number is right.
func ParseRequest(b []byte) (Request, bool) {
	r := Request{be.Uint16(b[4:]), be.Uint16(b[6:]), be.Uint64(b[8:]), be.Uint64(b[16:]), be.Uint32(b[24:])}
	return r, be.Uint32(b) == MagicRequest
}

// WantsSync reports whether the reply must wait until the disk is durable.
func (r Request) WantsSync() bool { return r.Command == CmdFlush || r.Flags&CmdFlagFUA != 0 }

// AppendSimpleHead appends a simple reply, but for its data:
//
//	magic(4) error(4) cookie(8)
func AppendSimpleHead(b []byte, r Request, code uint32) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(b, magicSimpleReply), code), r.Cookie)
}

// ErrorCode returns the error code for one of the engine's errors.
func ErrorCode(err error) uint32 {
	switch {
	case errors.Is(err, vfs.ErrReadOnly) || errors.Is(err, vfs.ErrBadToken):
		return ErrPerm
	case errors.Is(err, vfs.ErrInvalid):
		return ErrInvalid
	case errors.Is(err, vfs.ErrNoSpace), errors.Is(err, vfs.ErrQuota):
		return ErrNoSpace
	case errors.Is(err, vfs.ErrClosed):
		return errShutdown
	}
	return ErrIO
}
