package nbd

import "encoding/binary"

// The numbers of the handshake and of structured replies, named as in the specification. Package nbdwire has the rest.
var be = binary.BigEndian

const (
	magicGreeting        = 0x4e42444d41474943
	magicOption          = 0x49484156454f5054
	magicOptionReply     = 0x0003e889045565a9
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
