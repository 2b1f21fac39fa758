package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const maxDamagedSpans, maxFlaws = 1 << 20, 1000

// AuditOptions adjust an audit.
type AuditOptions struct {
	// Deep reads every pack, and not only its footer. The folder in the data directory is always read.
	Deep bool
	// Progress, if set, is told how many of the live bytes have been read.
	Progress func(done, total int64)
	// Problem is told of each fault that is in the store's own records, and not in any tree.
	Problem func(string)
}

// Audit is the outcome of reading all that one commit needs.
type Audit struct {
	// Commit stays readable for as long as the Audit is in use.
	Commit *index.Snapshot
	// SoundBytes is the live data that was found in order.
	SoundBytes int64
	// Damaged is the live data that cannot be read, in order of address.
	Damaged []DamagedSpan

	store *Store
	ctx   context.Context
	opts  AuditOptions
	total int64
	flaws map[string]bool
}

// DamagedSpan is live bytes that cannot be read.
type DamagedSpan struct {
	journal.Range
	Cause error
}

// Audit brings the index and the bucket up to date as far as it can, and verifies every live byte of the last commit.
// It then calls inspect, during which nothing is cleaned. Writers go on meanwhile.
func (s *Store) Audit(ctx context.Context, opts AuditOptions, inspect func(*Audit) error) error {
	if s.deposed {
		return errDeposed
	}
	if err := s.cleaner.running.Lock(ctx); err != nil {
		return err
	}
	defer s.cleaner.running.Unlock()
	if !s.opts.ReadOnly {
		if err := s.packs.Verify(ctx); err != nil {
			return err
		}
	}
	a := &Audit{store: s, ctx: ctx, opts: opts, flaws: map[string]bool{}}
	err := a.run(inspect)
	if errors.Is(err, index.ErrCorrupt) {
		opts.Problem(fmt.Sprintf("%v. Stop the server and move %s aside, and the next start rebuilds it", err,
			s.dir.path(indexDir)))
		return nil
	}
	return err
}

func (a *Audit) run(inspect func(*Audit) error) error {
	s := a.store
	sweepErr := s.catalog.Sweep(true) // The commit does not depend on it.
	err := errors.Join(sweepErr, s.Commit())
	if errors.Is(err, errs.ErrBucket) {
		return err
	}
	if err != nil {
		a.opts.Problem(fmt.Sprintf("recent changes were not checked: %v", err))
	}
	err = s.finishCounting(a.ctx)
	switch {
	case errors.Is(err, errs.ErrDamaged) && !errors.Is(err, index.ErrCorrupt):
		defer a.opts.Problem(err.Error())
	case err != nil:
		return err
	}

	commit, held, unpin, err := s.flushAndPin(a.ctx)
	if err == nil {
		defer unpin()
	} else { // What the bucket lacks is read from the journal, which must not be trimmed meanwhile.
		s.space.pins.Add(1)
		defer s.space.pins.Add(-1)
		held = s.Flushed()
		if commit, _, err = s.snapshot(); err != nil {
			return err
		}
	}
	a.Commit = commit
	err = a.verifyBytes(commit, held)
	if err == nil {
		err = inspect(a)
	}
	return errors.Join(err, commit.Close())
}

// Interrupted returns why the audit must stop, or nil.
func (a *Audit) Interrupted() error {
	a.store.NoteActivity() // The caches that an audit fills are let go of once the store is idle again.
	return a.store.life.Check(a.ctx)
}

// BucketMovedOn reports whether the store's owner has changed the bucket since this read-only store was opened. What
// the owner has cleaned away would then look like damage.
func (s *Store) BucketMovedOn(ctx context.Context) (bool, error) {
	if !s.opts.ReadOnly {
		return false, nil
	}
	return s.packs.MovedOn(ctx)
}

// verifyBytes finds the live bytes that cannot be read: in the bucket as far as it goes, then in the journal.
func (a *Audit) verifyBytes(snapshot *index.Snapshot, held packs.Contents) error {
	a.total = snapshot.Applied.GetLiveBytes()
	usage, err := snapshot.Usage()
	homes := map[journal.Home]bool{0: true}
	for account := range usage {
		homes[account.Home()] = true
	}
	var scopes []packs.AuditScope
	for id := range homes {
		if b := a.store.tenantBucket(id); b == nil {
			scopes = append(scopes, packs.AuditScope{Home: id, To: held.Mark})
		} else if err == nil && !b.account.Settings().GetLeaving() {
			err = a.auditTenantBucket(snapshot, b, held.Stored(id))
		}
		if err == nil {
			err = a.verifyLocal(snapshot, id, held.Stored(id))
		}
	}
	if err == nil {
		err = a.store.packs.Audit(a.ctx, snapshot, scopes, a.opts.Deep || a.store.InFolder(), a)
	}
	slices.SortFunc(a.Damaged, func(x, y DamagedSpan) int { return x.Compare(y.Addr) })
	return err
}

func (a *Audit) verifyLocal(snapshot *index.Snapshot, home journal.Home, held packs.Mark) (err error) {
	var buf []byte
	for i := 0; i < len(record.Lanes) && err == nil; i++ {
		partition := record.Partition{Home: home, Lane: record.Lanes[i]}
		err = snapshot.Live(partition, held.Limit(partition.Lane), journal.Last, func(r journal.Range) error {
			buf = slices.Grow(buf[:0], int(r.Len))[:r.Len]
			if a.store.journal.ReadAt(buf, r.Addr) == nil {
				a.Sound(r.Len)
			} else {
				a.Unreadable(r, nil)
			}
			return a.Interrupted()
		})
	}
	return err
}

// auditTenantBucket verifies a tenant's own bucket, and what waits for it in the server's.
func (a *Audit) auditTenantBucket(snapshot *index.Snapshot, b *TenantBucket, held packs.Mark) error {
	id := b.home
	reach := a.store.Flushed().Reach(id)
	if reach.Position.Byte >= held.Position.Byte {
		reach = held
	} else {
		waiting := []packs.AuditScope{{Home: id, From: reach, To: held}}
		if err := a.store.packs.Audit(a.ctx, snapshot, waiting, a.opts.Deep, waitingAudit{a, id, reach}); err != nil {
			return err
		}
	}
	own, err := b.connect(a.ctx, false)
	if err != nil {
		return b.noteOutcome(err)
	}
	return own.Audit(a.ctx, snapshot, []packs.AuditScope{{Home: id, To: reach}}, a.opts.Deep, a)
}

// waitingAudit audits a tenant's bytes that wait in the server's bucket. It does not report them as lost if they have
// moved to the tenant's own bucket during the check.
type waitingAudit struct {
	*Audit
	home  journal.Home
	reach packs.Mark
}

func (w waitingAudit) Unreadable(r journal.Range, cause error) {
	if w.store.Flushed().Reach(w.home) == w.reach {
		w.Audit.Unreadable(r, cause)
	}
}

// Sound is part of packs.Auditor.
func (a *Audit) Sound(bytes int64) {
	a.SoundBytes += bytes
	if a.opts.Progress != nil {
		a.opts.Progress(a.SoundBytes, a.total)
	}
}

// Unreadable is part of packs.Auditor. The journal may still have some of the bytes.
func (a *Audit) Unreadable(r journal.Range, inBucket error) {
	for _, part := range r.Blocks() {
		cause := a.store.journal.ReadAt(make([]byte, part.Len), part.Addr)
		if cause == nil {
			a.Flawed(inBucket)
			continue
		}
		if errors.Is(cause, journal.ErrTrimmed) && inBucket != nil {
			cause = inBucket
		}
		if last := len(a.Damaged) - 1; last >= 0 && a.Damaged[last].Next() == part.Addr {
			a.Damaged[last].Len += part.Len
		} else if len(a.Damaged) < maxDamagedSpans {
			a.Damaged = append(a.Damaged, DamagedSpan{part, cause})
		}
	}
}

// Flawed is part of packs.Auditor.
func (a *Audit) Flawed(cause error) {
	if cause != nil && !a.flaws[cause.Error()] && len(a.flaws) < maxFlaws {
		a.flaws[cause.Error()] = true
		a.opts.Problem(cause.Error() + "; nothing is lost yet, and gc repairs it")
	}
}

// DamageIn returns the first damaged part of a range.
func (a *Audit) DamageIn(r journal.Range) (DamagedSpan, bool) {
	i := sort.Search(len(a.Damaged), func(i int) bool { return a.Damaged[i].Next().Compare(r.Addr) > 0 })
	if r.Len == 0 || i == len(a.Damaged) || !a.Damaged[i].Overlaps(r) {
		return DamagedSpan{}, false
	}
	return DamagedSpan{a.Damaged[i].Clip(r.Addr, r.Next()), a.Damaged[i].Cause}, true
}
