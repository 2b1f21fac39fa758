package lease

import (
	"slices"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/vfs"
)

// Conn is one connection's use of a lease. engine.Lease documents its fields and the methods that users call. Their
// callers hold no lock.
type Conn struct {
	lease    *lease
	device   bool
	hasGrant atomic.Bool
	// told is the last that AwaitDemand returned about the delegation toldOf. recalls.mu guards both.
	told   Demand
	toldOf *delegation

	Session *volume.Session // nil if there is a Refusal
	Applied uint64
	Results map[uint64]uint64
	Refusal error
	Blank   bool
}

// Opened returns once the lease, and the changes that Applied counts, are durable.
func (c *Conn) Opened() error { return c.lease.Sync() }

// Renew extends the lease, and the client's right to its cache.
func (c *Conn) Renew() error {
	if err := c.Session.Err(); err != nil {
		return err
	}
	c.lease.hear()
	t := c.lease.table
	if t.manager.Store.WriteRefusal() != nil { // The client must stop answering writes that cannot be made.
		t.recalls.demandReturn()
	}
	return t.manager.Store.Confirm()
}

// Settle makes the session's writes durable, and waits for no cache.
func (c *Conn) Settle() error {
	if err := c.Session.Err(); err != nil {
		return err
	}
	return c.lease.Sync()
}

// Replayed says that the client has nothing more to replay, and returns once the volume's other clients have nothing.
// It ends the delegation that an earlier connection had.
func (c *Conn) Replayed() error {
	if err := c.Return(); err != nil {
		return err
	}
	t := c.lease.table
	t.window.Load().excuse(c.lease)
	return t.AwaitReplays(c.Session.Context())
}

// Resumed says that the client has reopened its files, and drops the locks of those that it has not.
func (c *Conn) Resumed() error {
	s, v := c.Session, c.Session.Volume()
	v.RLock()
	dropsLocks := len(c.abandonedLocks()) > 0
	v.RUnlock()
	if dropsLocks { // Whoever takes those locks next must see what was written under them.
		v.AwaitCaches(s)
	}
	v.Lock()
	defer v.Unlock()
	if err := s.Err(); err != nil {
		return err
	}
	for _, lock := range c.abandonedLocks() {
		if err := s.ReleaseLocks(vfs.Ino(lock.GetInode()), lock.GetHandle()); err != nil {
			return err
		}
	}
	s.Reconnected()
	return nil
}

// abandonedLocks returns the lease's locks whose files this connection does not have open. It needs the volume's lock.
func (c *Conn) abandonedLocks() []*record.HeldLock {
	return slices.DeleteFunc(slices.Clone(c.lease.stored.GetLocks()), func(lock *record.HeldLock) bool {
		return c.Session.HasOpen(vfs.Ino(lock.GetInode()), lock.GetHandle())
	})
}

// Close ends the lease for good, and returns once that is durable.
func (c *Conn) Close() error { return c.close(errReleased) }

// Abandon is Close for a client that has died or failed, and so may have lost writes.
func (c *Conn) Abandon() error { return c.close(errLapsed) }

func (c *Conn) close(reason error) error {
	if !c.Session.ReadOnly() {
		c.Session.Volume().AwaitCaches(c.Session)
	}
	if err := c.remove(reason); err != nil {
		return err
	}
	return c.lease.Sync()
}

func (c *Conn) remove(reason error) error {
	v, barrier := c.Session.Volume(), &c.lease.table.manager.Volumes.Barrier
	v.Lock()
	defer v.Unlock()
	barrier.Lock()
	defer barrier.Unlock()
	if err := c.Session.Err(); err != nil {
		return err
	}
	return c.lease.remove(reason)
}
