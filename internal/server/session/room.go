package session

import (
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// sharedRoom bounds the payloads of all the process's connections, in bytes.
var sharedRoom = semaphore.NewWeighted(128 << 20)

// A spare is a connection's own room for one payload, for when the shared room is full. So it only ever waits for itself.
type spare chan struct{}

// borrow returns a buffer of n bytes. While it waits, it calls waiting now and then.
func (c *connection) borrow(own spare, n int, waiting func()) (_ []byte, giveBack func(), _ error) {
	release := func() { sharedRoom.Release(int64(n)) }
	for held := n == 0 || sharedRoom.TryAcquire(int64(n)); !held; {
		select {
		case own <- struct{}{}:
			held, release = true, func() { <-own }
		case <-time.After(wire.Pulse):
			waiting()
			held = sharedRoom.TryAcquire(int64(n))
		case <-c.ctx.Done():
			return nil, nil, c.ctx.Err()
		}
	}
	buffer := bufpool.Get(n)
	return buffer, func() {
		bufpool.Put(buffer)
		release()
	}, nil
}
