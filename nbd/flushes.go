package nbd

import (
	"net"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
	"github.com/coppicefs/coppice/internal/spin"
)

// A database's log follows each write with a flush, and waits for both. This file lets a connection act on that.

const (
	// habitPairs is how many writes in a row must each have had a flush, before the next is expected to.
	habitPairs = 4
	// spinTime is how long a connection stays awake for such a client's next request.
	spinTime = 100 * time.Microsecond
)

// flushHabit follows the order of a client's commands.
type flushHabit struct {
	wrote bool // the last command was a write
	pairs int
}

func (h *flushHabit) note(r nbdwire.Request) {
	switch isWrite := r.Command == nbdwire.CmdWrite; {
	case r.Command == nbdwire.CmdFlush && h.wrote:
		h.wrote, h.pairs = false, min(h.pairs+1, habitPairs)
	case isWrite && !h.wrote:
		h.wrote = true
	default:
		h.wrote, h.pairs = isWrite, 0
	}
}

// anticipate is called when every reply has been sent. It starts on a flush that has yet to arrive.
func (c *connection) anticipate() {
	if c.habit.pairs < habitPairs {
		return
	}
	if c.habit.wrote {
		c.disk.SyncAhead()
	}
	if local, ok := c.socket.(*net.UnixConn); ok {
		if raw, err := local.SyscallConn(); err == nil {
			// A socket that has been closed fails its next read too.
			_ = raw.Control(func(fd uintptr) { spin.Await(int(fd), time.Now().Add(spinTime)) })
		}
	}
}
