package nbd

import "encoding/binary"

// The numbers of exports and of structured replies, named as in the specification. Package nbdwire has the rest.
var be = binary.BigEndian

const magicStructuredReply = 0x668e33ef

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
