package session

import (
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// sharedBudget bounds the payloads of all the process's connections, in bytes.
var sharedBudget = semaphore.NewWeighted(128 << 20)

// A spare lets a connection hold one payload while the shared budget is used up, so that it never waits for other
// connections.
type spare chan struct{}

// borrow returns a buffer of n bytes. While it waits, it calls waiting now and then.
func (c *connection) borrow(own spare, n int, waiting func()) (_ []byte, giveBack func(), _ error) {
	release := func() { sharedBudget.Release(int64(n)) }
	for held := n == 0 || sharedBudget.TryAcquire(int64(n)); !held; {
		select {
		case own <- struct{}{}:
			held, release = true, func() { <-own }
		case <-time.After(wire.Pulse):
			waiting()
			held = sharedBudget.TryAcquire(int64(n))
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
