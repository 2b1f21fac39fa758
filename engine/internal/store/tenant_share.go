package store

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file divides the journal's limit between tenants. A tenant's backlog is what it has written that no flush has
// covered, and what waits on the host for its own bucket.
//
// Half of the limit is reserved for the tenants, in equal parts. A tenant may also borrow half of what the others have
// left of the rest. So the backlogs never add up to more than the limit, and no tenant can take another's reserve. The
// only tenant of a store has the whole limit, which awaitRoom sees to.

const (
	// ShareTimeout is how long writers wait at their tenant's share while nothing drains it, before they are refused.
	ShareTimeout = 20 * time.Second
	// recordOverhead is about what a record takes in the journal besides the bytes that are counted for it.
	recordOverhead = 48
)

// shares is what the store knows of all tenants' shares.
type shares struct {
	tenants atomic.Int64
	began   journal.Position // where the journal ended when the store started
	inherit sync.Once

	// active has a key for each *Account that may have a backlog, so that a share costs nothing for idle tenants.
	active   sync.Map
	activeMu sync.Mutex // held to change active, together with a share's isActive
}

// share is one tenant's use of the journal.
type share struct {
	// These are running totals of the bytes that it has appended, and of those that a flush has covered.
	appended, flushed atomic.Int64
	until             atomic.Int64 // its writers need not check for room until appended reaches this
	isActive          atomic.Bool
	// stuckSince is when its writers found the share full, with nothing drained since. It is nil while there is room.
	stuckSince atomic.Pointer[time.Time]
}

// charge counts bytes of the journal towards the tenant's share.
func (a *Account) charge(bytes int64) {
	a.share.appended.Add(bytes)
	if !a.share.isActive.Load() {
		a.updateActive()
	}
}

// updateActive lists the account as active if it may have a backlog, and otherwise stops listing it.
func (a *Account) updateActive() {
	s := a.store
	s.shares.activeMu.Lock()
	defer s.shares.activeMu.Unlock()
	a.share.isActive.Store(false) // This comes first, so that a concurrent charge is either seen below or calls again.
	_, isOpen := s.accounts.Load(a.ID)
	if isOpen && (a.Bucket != nil || a.share.unflushed() > 0) {
		a.share.isActive.Store(true)
		s.shares.active.Store(a, nil)
	} else {
		s.shares.active.Delete(a)
	}
}

// activeAccounts yields, in no order, at least the accounts that have a backlog.
func (s *Store) activeAccounts(yield func(*Account) bool) {
	s.shares.active.Range(func(key, _ any) bool { return yield(key.(*Account)) })
}

func (u *share) unflushed() int64 { return max(0, u.appended.Load()-u.flushed.Load()) }

func (s *Store) hasShares() bool { return s.shares.tenants.Load() > 1 }

// allAccounts yields the accounts in no order.
func (s *Store) allAccounts(yield func(*Account) bool) {
	s.accounts.Range(func(_, value any) bool { return yield(value.(*Account)) })
}

// markShares is called before a flush commits. The caller calls covered once the bucket has that commit.
func (s *Store) markShares() (covered func()) {
	appended := map[*Account]int64{}
	for a := range s.allAccounts {
		if a.share.unflushed() > 0 {
			appended[a] = a.share.appended.Load()
		}
	}
	return func() {
		for a, total := range appended {
			a.share.flushed.Store(total)
			a.updateActive()
		}
	}
}

func (a *Account) backlog() int64 { return a.share.unflushed() + a.WaitingBytes() }

// fullestShare returns the largest backlog, as a fraction of its tenant's share.
func (s *Store) fullestShare() float64 {
	if !s.hasShares() {
		return float64(s.LocalBytes()) / float64(s.opts.JournalSize)
	}
	var fullest *Account
	for a := range s.allAccounts {
		if fullest == nil || a.backlog() > fullest.backlog() {
			fullest = a
		}
	}
	return float64(fullest.backlog()) / float64(max(1, fullest.shareLimit()))
}

// leastShare returns a lower bound on every shareLimit. Unlike that, it visits no other tenant.
func (s *Store) leastShare() int64 {
	return max(0, s.opts.JournalSize-s.Unflushed()) / 2 / max(1, s.shares.tenants.Load())
}

// shareLimit returns how large the tenant's backlog may now be.
func (a *Account) shareLimit() int64 {
	s := a.store
	unowned := s.Unflushed()
	for other := range s.activeAccounts {
		unowned -= other.share.unflushed()
	}
	half := max(0, s.opts.JournalSize-max(0, unowned)) / 2
	reserve, lendable := half/max(1, s.shares.tenants.Load()), half
	for other := range s.activeAccounts {
		if other != a {
			lendable -= max(0, other.backlog()-reserve)
		}
	}
	return reserve + max(0, lendable)/2
}

// awaitShare holds a writer to the bucket's pace once its tenant has used half of the room in its share, and stops it
// at the share. Other changes may go a quarter further, and deletes are never held. The caller holds no lock.
func (a *Account) awaitShare(priority journal.Priority) error {
	s := a.store
	if priority > journal.Metadata || !s.hasShares() || a.share.appended.Load() < a.share.until.Load() {
		return nil
	}
	s.shares.inherit.Do(s.inheritBacklog)
	if least, backlog := s.leastShare(), a.backlog(); backlog < least/4 {
		a.allow(least - backlog)
		return nil
	}
	for {
		limit, unflushed, flush := a.shareLimit(), a.share.unflushed(), s.flusher.state()
		room := limit - a.WaitingBytes()
		if unflushed > room/4 && unflushed > 0 {
			lifetime.Wake(s.flusher.wanted)
		}
		// A flush does not say whose bytes it has sent, so each tenant is credited in proportion.
		sent := int64(float64(unflushed) * min(1, float64(flush.sent)/float64(max(1, s.Unflushed()))))
		switch {
		case priority == journal.Metadata && unflushed < room+limit/4:
			return nil
		case unflushed > 0 && (unflushed-sent > room/2 || unflushed >= room) && flush.isWorthAwaiting(s.opts.Now()):
		case unflushed < room:
			a.allow(room - unflushed)
			return nil
		case !flush.inBackground || a.share.stuckFor(s.opts.Now()) >= ShareTimeout:
			return a.errShareIsFull(limit)
		}
		if err := s.awaitFlusher(flush); err != nil {
			return err
		}
	}
}

// allow lets the tenant's writers use a part of the free bytes of its share before they check again.
func (a *Account) allow(free int64) {
	a.share.stuckSince.Store(nil)
	a.share.until.Store(a.share.appended.Load() + min(a.store.roomStep(), free/8))
}

// stuckFor is called by a writer that finds the share full.
func (u *share) stuckFor(now time.Time) time.Duration {
	if since := u.stuckSince.Load(); since != nil {
		return now.Sub(*since)
	}
	u.stuckSince.Store(&now)
	return 0
}

// errShareIsFull says nothing of the server's bucket, since the tenant may read it.
func (a *Account) errShareIsFull(limit int64) error {
	const full = "tenant %q has filled its share of the journal, which is now %s, "
	name, size := a.tenant().GetName(), humanize.IBytes(uint64(limit))
	if failure := a.Bucket.Failure(); failure != nil && a.WaitingBytes() > 0 {
		return errs.New(errs.ErrNoSpace, full+"with data that waits for its bucket; repair that, or delete some "+
			"of the new data: %v", name, size, failure)
	}
	return errs.New(errs.ErrNoSpace, full+"because flushing has stopped; the server's operator can see why", name, size)
}

// inheritBacklog charges tenants for the live data that the last run left unflushed. Otherwise a tenant would get a new
// share at each restart. What this misses is nobody's, and makes every share smaller.
func (s *Store) inheritBacklog() {
	from, to := s.Flushed().Position, s.shares.began
	if to.Byte-max(from.Byte, s.journal.Floor()) < s.opts.JournalSize/16 {
		return
	}
	_ = s.life.Run(func() error {
		_ = s.Commit() // If it fails, the one before will do.
		commit, _, err := s.snapshot()
		if err != nil {
			return err
		}
		err = commit.Live(record.Partition{}, from.Addr(), to.Addr(), s.chargeWriter)
		for _, b := range s.tenantBuckets() {
			err = errors.Join(err, commit.Live(record.Partition{Home: b.home}, from.Addr(), to.Addr(), s.chargeWriter))
		}
		return errors.Join(err, commit.Close())
	})
}

func (s *Store) chargeWriter(r journal.Range) error {
	if a, found := s.accounts.Load(r.Account); found {
		a.(*Account).charge(r.Len)
	}
	return nil
}
