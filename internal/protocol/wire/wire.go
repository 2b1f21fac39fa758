// Package wire is the protocol between a remote mount and a server: frames, on one connection that
// began as an HTTP/1.1 request. A frame is
//
//	+----------------+----------------+---------+---------+
//	| message length | payload length | message | payload |
//	+----------------+----------------+---------+---------+
//	     4 bytes          4 bytes
//
// with big-endian lengths. The message is a Request or a Reply. File data travels beside it, so that
// it is neither copied into a message nor out of one.
package wire

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"time"

	"google.golang.org/protobuf/proto"
)

// These limit what each side may ask of the other. A server ends a connection that asks for more.
const (
	MaxPayload = 1 << 20
	MaxRequest = 64 << 10
	MaxReply   = 4 << 20
	// MaxEntries is the most directory entries that one request lists, and the most files that one reopens.
	MaxEntries = 512
	// MaxCalls is the most requests without a reply, other than changes, waiting locks and one renewal.
	MaxCalls = 64
	// MaxLockWaits is the most locks that may be waiting.
	MaxLockWaits = 1024
	// MaxFiles is the most files that may be open.
	MaxFiles = 1 << 17
	// MaxAhead is how many more may be open that no program has, and MaxAheadSize is the largest that is opened ahead.
	MaxAhead, MaxAheadSize = 1024, 64 << 10
	// MaxStreamed is the most streamed requests that have not been acknowledged, and MaxStreamedBytes is the most that
	// their Sizes may total.
	MaxStreamed, MaxStreamedBytes = 1024, 16 << 20
	// MaxExtents is the most extents that one request reads or locates.
	MaxExtents = 1024
)

// Pulse is the longest time for which a healthy server sends nothing.
const Pulse = 300 * time.Millisecond

const (
	headerSize = 8
	bufferSize = 32 << 10 // A Reader reads a larger payload with no buffer.
)

// IsChange reports whether the op changes the disk, so that its request carries a Step.
func (op Op) IsChange() bool { return op >= Op_OP_MAKE }

// Size returns the bytes that a request and its payload take in a frame.
func Size(r *Request, payload []byte) int { return proto.Size(r) + len(payload) }

// Reader reads frames.
type Reader struct {
	in      *bufio.Reader
	limit   uint32
	message []byte
}

// NewReader returns a Reader that refuses messages of more than limit bytes.
func NewReader(in io.Reader, limit uint32) *Reader {
	return &Reader{in: bufio.NewReaderSize(in, bufferSize), limit: limit}
}

// Next reads a message, and returns the length of its payload, which the caller must read next.
func (r *Reader) Next(m proto.Message) (payload int, err error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r.in, header[:]); err != nil {
		return 0, err
	}
	size, extra := binary.BigEndian.Uint32(header[:]), binary.BigEndian.Uint32(header[4:])
	if size > r.limit || extra > MaxPayload {
		return 0, fmt.Errorf("a frame with a message of %d bytes and a payload of %d is too large", size, extra)
	}
	if cap(r.message) < int(size) {
		r.message = make([]byte, size)
	}
	if _, err := io.ReadFull(r.in, r.message[:size]); err != nil {
		return 0, err
	}
	return int(extra), proto.Unmarshal(r.message[:size], m)
}

// Payload fills p with the payload of the message that was read last.
func (r *Reader) Payload(p []byte) error {
	_, err := io.ReadFull(r.in, p)
	return err
}
