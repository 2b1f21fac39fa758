package lease

import (
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A volume's only writer may have a delegation: its client then answers changes by itself, and sends them afterwards.
// The server runs each again, at the time that the client gives, as it would a replay. The lease says in the journal
// that it has a delegation, so that others wait for it after a restart too. This file is the client's side of that, and
// recall.go is the others'.

const (
	// delegationFormat is the first storage format whose leases can say that they have a delegation.
	delegationFormat = 2
	// aloneTime is how long a client must have been the only writer before it gets a delegation again.
	aloneTime = 2 * time.Second
	// A client's credit is how much it may write before the server has seen it. With less than leastCredit it gets no
	// delegation, so that a disk which is nearly full refuses exactly the write that does not fit.
	maxCredit, leastCredit = 32 << 20, 256 << 10
	// overdraftCost is what a change counts for against an overdraft, besides its data. A client counts more.
	overdraftCost = 256
)

var errNoDelegation = errs.New(errs.ErrBusy, "the disk cannot be delegated to this session now")

// Grant is what a client needs to run a volume's operations itself.
type Grant struct {
	// NextIno is the number of the next inode. Nobody else makes one while the delegation lasts.
	NextIno vfs.Ino
	// Others is the value for each of the client's changes.
	Others uint64
	// Era is what Conn.Era returns while the delegation lasts.
	Era int64
	// Size is a block disk's, or the most data that a files disk may hold. Zero is no limit.
	Size int64
	// Credit is as for Conn.Credit.
	Credit int64
}

// MayDelegate reports whether Delegate would now succeed.
func (c *Conn) MayDelegate() bool {
	t, v := c.lease.table, c.Session.Volume()
	if v.IsCheckpoint() {
		return !c.hasGrant.Load() && c.canRunInClient()
	}
	if !t.recalls.isFree() {
		return false
	}
	v.RLock()
	eligible := c.isEligible()
	v.RUnlock()
	return eligible && c.room() >= leastCredit
}

// canRunInClient reports whether the volume's tree alone decides each of the session's operations. A linked bucket
// does not allow that, and nor does a block disk that is mounted as a file.
func (c *Conn) canRunInClient() bool {
	v := c.Session.Volume()
	return v.Link() == nil && v.IsBlock() == c.device
}

// isEligible needs the volume's lock.
func (c *Conn) isEligible() bool {
	m := c.lease.table.manager
	m.Volumes.Barrier.RLock()
	defer m.Volumes.Barrier.RUnlock()
	return c.Session.Err() == nil && c.Session.IsOnlyWriter() && c.canRunInClient() &&
		m.Store.Format() >= delegationFormat
}

// Delegate gives the session a delegation, and returns once that is durable. A checkpoint never changes, so any number
// of sessions may have a delegation of it, and nothing records those.
func (c *Conn) Delegate() (Grant, error) {
	if !c.MayDelegate() {
		return Grant{}, errNoDelegation
	}
	v := c.Session.Volume()
	if v.IsCheckpoint() {
		c.hasGrant.Store(true)
		return Grant{Size: v.Info().GetSize()}, nil
	}
	grant, err := c.recordDelegation()
	if err != nil {
		return Grant{}, err
	}
	if err := c.lease.Sync(); err != nil {
		return Grant{}, errs.New(errs.ErrUnavailable, "a delegation could not be made durable: %w", err)
	}
	c.Session.SetDelegated(true)
	c.hasGrant.Store(true)
	grant.Era, grant.Credit = c.Era(), c.Credit()
	return grant, nil
}

func (c *Conn) recordDelegation() (Grant, error) {
	l, v := c.lease, c.Session.Volume()
	v.Lock()
	defer v.Unlock()
	if !c.isEligible() || !l.table.recalls.begin(l) {
		return Grant{}, errNoDelegation
	}
	if err := l.setDelegated(true); err != nil {
		l.table.recalls.end(l, nil)
		return Grant{}, err
	}
	return Grant{NextIno: v.Totals().NextIno, Others: l.othersEdits(), Size: v.Info().GetSize()}, nil
}

// HasGrant reports whether the connection has ever had a delegation.
func (c *Conn) HasGrant() bool { return c.hasGrant.Load() }

// Return ends the lease's delegation, if it has one. The client has sent every change that it has answered.
func (c *Conn) Return() error {
	l, v := c.lease, c.Session.Volume()
	v.Lock()
	defer v.Unlock()
	if err := c.Session.Err(); err != nil || !l.stored.GetTerms().GetDelegated() {
		return err
	}
	c.Session.SetDelegated(false)
	// A store that takes no writes must still serve reads. Its next start then only waits for the client needlessly.
	if err := l.setDelegated(false); err != nil && l.table.manager.Store.WriteRefusal() == nil {
		return err
	}
	l.overdraft.Store(0)
	l.table.recalls.end(l, nil)
	return nil
}

// setDelegated needs the volume locked for writing.
func (l *lease) setDelegated(delegated bool) error {
	terms := proto.CloneOf(l.stored.GetTerms())
	terms.Delegated = delegated
	return l.record(&record.LeaseChange{Puts: []*record.Lease{{Id: l.id, Terms: terms}}})
}

// Credit returns how many bytes a client with a delegation may add to those that the server has had from it. If others
// fill the quota or the journal meanwhile, that many may go into the reserves.
func (c *Conn) Credit() int64 {
	if !c.lease.table.recalls.isWith(c.lease) {
		return 0
	}
	credit := c.room()
	if credit > c.lease.overdraft.Load() {
		c.lease.overdraft.Store(credit)
	}
	return credit
}

// room gives each of a tenant's leases an equal part of half of the tenant's room.
func (c *Conn) room() int64 {
	v := c.Session.Volume()
	room := min(maxCredit, v.Tenant().Room()/2/max(1, c.lease.table.manager.heldBy(v.Tenant())))
	if size := v.Info().GetSize(); size > 0 && !v.IsBlock() {
		v.RLock()
		defer v.RUnlock()
		return max(0, min(room, size-v.Used()))
	}
	return room
}

func (r *request) Overdraw(n int64) bool {
	if !r.Delegated && !r.Replay || r.lease.overdraft.Load() < n+overdraftCost {
		return false
	}
	r.lease.overdraft.Add(-n - overdraftCost)
	return true
}
