package nbd

import "encoding/binary"

// The numbers of the NBD protocol, named as in its specification. Everything is big-endian.
var be = binary.BigEndian

const (
	magicGreeting        = 0x4e42444d41474943
	magicOption          = 0x49484156454f5054
	magicOptionReply     = 0x0003e889045565a9
	magicRequest         = 0x25609513
	magicSimpleReply     = 0x67446698
	magicStructuredReply = 0x668e33ef
)

// Handshake flags.
const (
	flagFixedNewstyle = 1 << 0
	flagNoZeroes      = 1 << 1
)

const (
	optExportName      = 1
	optAbort           = 2
	optList            = 3
	optStartTLS        = 5
	optInfo            = 6
	optGo              = 7
	optStructuredReply = 8
	optListMetaContext = 9
	optSetMetaContext  = 10
)

const (
	repAck            = 1
	repServer         = 2
	repInfo           = 3
	repMetaContext    = 4
	repErrUnsup       = 1<<31 | 1
	repErrPolicy      = 1<<31 | 2
	repErrInvalid     = 1<<31 | 3
	repErrTLSRequired = 1<<31 | 5
	repErrUnknown     = 1<<31 | 6
)

const (
	infoExport    = 0
	infoBlockSize = 3
)

// Transmission flags.
const (
	flagHasFlags        = 1 << 0
	flagReadOnly        = 1 << 1
	flagSendFlush       = 1 << 2
	flagSendFUA         = 1 << 3
	flagSendTrim        = 1 << 5
	flagSendWriteZeroes = 1 << 6
	flagSendDF          = 1 << 7
	flagCanMultiConn    = 1 << 8
	flagSendFastZero    = 1 << 11
)

const (
	cmdRead        = 0
	cmdWrite       = 1
	cmdDisconnect  = 2
	cmdFlush       = 3
	cmdTrim        = 4
	cmdWriteZeroes = 6
	cmdBlockStatus = 7
)

const (
	cmdFlagFUA      = 1 << 0
	cmdFlagNoHole   = 1 << 1
	cmdFlagDF       = 1 << 2
	cmdFlagReqOne   = 1 << 3
	cmdFlagFastZero = 1 << 4
	cmdFlagsKnown   = cmdFlagFUA | cmdFlagNoHole | cmdFlagDF | cmdFlagReqOne | cmdFlagFastZero
)

const (
	replyFlagDone    = 1 << 0
	replyNone        = 0
	replyOffsetData  = 1
	replyBlockStatus = 5
	replyError       = 1<<15 | 1
)

const (
	allocationContext   = "base:allocation"
	allocationContextID = 1
	stateHole           = 1 << 0
	stateZero           = 1 << 1
)

const (
	errPerm     = 1
	errIO       = 5
	errInvalid  = 22
	errNoSpace  = 28
	errShutdown = 108
)

// request is the fixed part of a command:
//
//	magic(4) flags(2) command(2) cookie(8) offset(8) length(4)
type request struct {
	flags, command uint16
	cookie, offset uint64
	length         uint32
}

const requestSize = 28

func parseRequest(b []byte) (request, bool) {
	r := request{be.Uint16(b[4:]), be.Uint16(b[6:]), be.Uint64(b[8:]), be.Uint64(b[16:]), be.Uint32(b[24:])}
	return r, be.Uint32(b) == magicRequest
}
