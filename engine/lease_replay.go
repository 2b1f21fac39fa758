package engine

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A change that a crash lost can be made again, with the same outcome, only on the very state that it
// first met. Three rules see to that:
//
//   - Authors take turns at a disk, and a turn starts with a sync of the one before. So what a crash
//     takes from a disk is all one session's.
//   - After a start, a disk's other writers wait for its clients to replay.
//   - A change knows how many edits others had made before it. If they have made more, it is refused.

const (
	// graceTime is how long a start waits for a client to return. One that has may take up to LeaseTime.
	graceTime = 2 * time.Second
)

var errOvertakenReplay = errs.New(ErrStale, "others have changed the disk since the server lost this session's last writes")

// Change is one of the numbered changes of a session with a lease.
type Change struct {
	// Sequence rises with each.
	Sequence uint64
	// Awaited is the first for which the client has had no reply.
	Awaited uint64
	// Piecemeal is set for Allocate and CopyFrom, which may take many edits, and are harmless to repeat.
	Piecemeal bool
	// Replay is set if the change was made before, and lost.
	Replay bool

	// Time and Others are the circumstances of the change. Making it sets them, and a replay brings them.
	Time   time.Time
	Others uint64
	// Edits is how many it took. With none, there is nothing to replay.
	Edits int
	// Orphaned is an inode that now stays only until Forget.
	Orphaned Ino
}

// Apply runs one change to the session's files, and returns its error. Calls must not overlap. Run returns
// what Results should give for a piecemeal change.
func (h *Lease) Apply(c *Change, run func() (uint64, error)) error {
	s, l := h.Files, h.lease
	s.d.mu.RLock()
	last := l.stored.GetSequence()
	s.d.mu.RUnlock()
	if c.Sequence <= last {
		return errs.New(ErrInvalid, "change %d comes after change %d", c.Sequence, last)
	}
	s.current = c
	result, err := run()
	s.current = nil
	if !c.Piecemeal || c.Edits == 0 {
		return err
	}
	var alone bool
	if err == nil {
		alone, err = h.finishPiecemeal(c, result)
	}
	if err != nil || !alone { // it could not be replayed, so it must not be lost
		return cmp.Or(l.sync(), err)
	}
	return nil
}

// finishPiecemeal records that a change is whole, and reports whether it was one edit that nobody else has followed.
func (h *Lease) finishPiecemeal(c *Change, result uint64) (alone bool, err error) {
	d, l := h.d, h.lease
	if err := d.takeTurn(l); err != nil {
		return false, err
	}
	defer d.turn.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := h.err(); err != nil {
		return false, err
	}
	err = l.record(&record.LeaseChange{Step: &record.Step{Lease: l.id, Sequence: c.Sequence, Awaited: c.Awaited, Result: result}})
	d.lastWrite.Store(max(d.lastWrite.Load(), l.lastWrite.Load()))
	return c.Edits == 1 && c.Others == l.othersEdits(), err
}

// othersEdits needs entry.mu.
func (l *lease) othersEdits() uint64 { return l.d.leases.edits - l.stored.GetEdits() }

// making returns the change that a session with a lease is making. The methods of a nil one do nothing.
func (s *Files) making() *Change {
	if s == nil {
		return nil
	}
	return s.current
}

func (c *Change) replays() bool { return c != nil && c.Replay }

// begin, step and made are editTree's.
func (c *Change) begin(t *filesys.Txn, by *Files) error {
	if c == nil {
		return nil
	}
	others := by.lease.othersEdits()
	if !c.Replay {
		c.Time, c.Others = t.Now, others
	} else if t.Now = c.Time; others != c.Others {
		return errOvertakenReplay
	}
	return nil
}

func (c *Change) step(t *filesys.Txn, by *Files) *record.Step {
	if c == nil {
		return nil
	}
	step := &record.Step{Lease: by.lease.id}
	if !c.Piecemeal {
		step.Sequence, step.Awaited = c.Sequence, c.Awaited
	}
	if next := by.d.totals.NextIno; t.Totals.NextIno > next {
		step.Result = uint64(next)
	}
	return step
}

func (c *Change) made(t *filesys.Txn) {
	if c != nil {
		c.Edits, c.Orphaned = c.Edits+1, t.Orphaned
	}
}

// takeTurn locks entry.turn, unless it fails. Readers go on while it waits.
func (d *entry) takeTurn(author *lease) error {
	d.turn.Lock()
	if d.author != author {
		if err := d.account.e.store.Sync(d.lastWrite.Load()); err != nil {
			d.turn.Unlock()
			return err
		}
		d.author = author
	}
	return nil
}

// grace is the time after a start in which a disk is kept for replays.
type grace struct {
	over chan struct{}

	mu      sync.Mutex
	awaited map[*lease]bool // true once its client is back
}

func (d *entry) startGrace(writers []*lease) {
	if len(writers) == 0 {
		return
	}
	g := &grace{over: make(chan struct{}), awaited: map[*lease]bool{}}
	for _, l := range writers {
		g.awaited[l] = false
	}
	d.grace.Store(g)
	go func() {
		for _, stage := range []time.Duration{graceTime, LeaseTime - graceTime} {
			select {
			case <-time.After(stage):
				g.drop(func(_ *lease, back bool) bool { return !back || stage != graceTime })
			case <-g.over:
			case <-d.account.e.life.Done():
				return
			}
		}
		d.grace.Store(nil)
	}()
}

// welcome has the grace wait for a client that is back to finish its replay.
func (g *grace) welcome(l *lease) {
	if g != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		if _, awaited := g.awaited[l]; awaited {
			g.awaited[l] = true
		}
	}
}

func (g *grace) excuse(l *lease) {
	if g != nil {
		g.drop(func(other *lease, _ bool) bool { return other == l })
	}
}

func (g *grace) drop(match func(l *lease, back bool) bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for l, back := range g.awaited {
		if match(l, back) {
			if delete(g.awaited, l); len(g.awaited) == 0 {
				close(g.over)
			}
		}
	}
}

// awaitGrace returns once the disk's clients have replayed, or are late. The caller holds no lock.
func (d *entry) awaitGrace(ctx context.Context) error {
	g := d.grace.Load()
	if g == nil {
		return nil
	}
	closing := d.account.e.life
	select {
	case <-g.over:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-closing.Done():
		return context.Cause(closing)
	}
}

// awaitGrace is for a call that must not overtake a replay. It leaves a bad ref to that call.
func (a *Access) awaitGrace(ctx context.Context, ref Ref) error {
	if d, _ := a.lookUp(ctx, ref, mayRead); d != nil {
		return d.awaitGrace(ctx)
	}
	return nil
}
