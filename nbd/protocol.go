package nbd

import "encoding/binary"

var be = binary.BigEndian

// These constants for exports and structured replies are named as in the specification. Package nbdwire has the rest.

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
