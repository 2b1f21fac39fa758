package fuse

import (
	"encoding/binary"

	"github.com/coppicefs/coppice/internal/bufpool"
)

// These are the few opcodes that matter before a request is parsed. Their numbers are from linux/fuse.h.
const (
	opForget      = 2
	opRead        = 15
	opRelease     = 18
	opGetXattr    = 22
	opListXattr   = 23
	opReadDir     = 28
	opReleaseDir  = 29
	opFsyncDir    = 30
	opIoctl       = 39
	opBatchForget = 42
	opReadDirPlus = 44
	opSyncFS      = 50
)

const (
	// headroom is more bytes than any request or reply has besides its data.
	headroom = 4096
	// largestXattr is the size of the largest extended attribute, which is also larger than any ioctl's result.
	largestXattr = 64 << 10
	longestPath  = 4096
)

// request is a request as the kernel sent it.
type request []byte

func (q request) opcode() uint32 { return binary.NativeEndian.Uint32(q[4:]) }

func (q request) id() uint64 { return binary.NativeEndian.Uint64(q[8:]) }

func (q request) isForget() bool { return q.opcode() == opForget || q.opcode() == opBatchForget }

// isAwaited reports whether a program waits for the reply. It does not for a forget or a release.
func (q request) isAwaited() bool {
	return !q.isForget() && q.opcode() != opRelease && q.opcode() != opReleaseDir
}

// forParser returns the request in a form that go-fuse knows. That makes a SYNCFS an FSYNCDIR, which syncs the whole
// disk too.
func (q request) forParser() request {
	if q.opcode() != opSyncFS {
		return q
	}
	const headerSize, fsyncSize = 40, 16
	fsync := make(request, headerSize+fsyncSize)
	copy(fsync[:headerSize], q)
	binary.NativeEndian.PutUint32(fsync, uint32(len(fsync)))
	binary.NativeEndian.PutUint32(fsync[4:], opFsyncDir)
	return fsync
}

// replyData returns the most data that the request's reply may carry.
func (q request) replyData() int {
	const sizeAt = 40 + 16 // past the header, the handle and the offset
	switch q.opcode() {
	case opRead, opReadDir, opReadDirPlus:
		return int(binary.NativeEndian.Uint32(q[sizeAt:]))
	case opGetXattr, opListXattr, opIoctl:
		return largestXattr
	}
	return longestPath
}

// replyFailed reports whether the header of a reply holds an error.
func replyFailed(reply []byte) bool { return binary.NativeEndian.Uint32(reply[4:]) != 0 }

// buffers hold requests and replies. All mounts share them.
var buffers = bufpool.Pool{Headroom: headroom}
