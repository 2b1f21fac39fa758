package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	flushInterval = 5 * time.Second
	// flushPatience is how long a flush may store nothing before it counts as stalled. It also bounds
	// the flush in Close.
	flushPatience = 20 * time.Second
)

// flusher is what writers, the cleaner and Status know of flushes.
type flusher struct {
	turn   *semaphore.Weighted
	wanted chan struct{}

	mu sync.Mutex
	flushState
}

type flushState struct {
	sent    int64     // how much of the journal the running flush has stored
	moved   time.Time // when it began or last stored a pack; zero if none is running
	failure error     // the last one's, until one makes progress
	damage  error     // met by any flush since the start
	live    int64     // bytes in the server's bucket, at the last commit flushed
	changed chan struct{}
}

func (f *flusher) init() {
	f.turn, f.wanted, f.changed = semaphore.NewWeighted(1), make(chan struct{}, 1), make(chan struct{})
}

func (f *flusher) state() flushState {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.flushState
}

func (f *flusher) update(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	close(f.changed)
	f.changed = make(chan struct{})
}

// trouble is why nothing is reaching the bucket, if that is so.
func (s flushState) trouble(now time.Time) error {
	if s.failure == nil && !s.moved.IsZero() && now.Sub(s.moved) >= flushPatience {
		return errs.New(ErrBucket, "the bucket has taken nothing for %v", now.Sub(s.moved).Round(time.Second))
	}
	return s.failure
}

// Flush returns once the tenant's bucket has every write that returned before the call. That happens by
// itself within seconds. It fails with ErrDamaged if it had to leave damaged data out.
func (a *Access) Flush(ctx context.Context) (err error) {
	defer a.auditRead(&err, "flush", "")
	if err := a.require(ctx, mayWrite); err != nil {
		return err
	}
	e := a.e
	ctx, done, err := e.beginLongCall(ctx)
	if err != nil {
		return err
	}
	defer done()
	ops, before, damage := e.journal.Position().Ops, e.flushed().Position, e.flusher.state().damage
	err = e.inFlushTurn(ctx, func() error {
		if now := e.flushed().Position; now != before && now.Ops >= ops {
			return nil // the flush that this call waited for covered it
		}
		return e.flushAndVerify(ctx)
	})
	if h := a.account.home; h != nil && err == nil {
		if err := e.flushHome(ctx, h); err != nil {
			return cmp.Or(e.usable(ctx), err)
		}
	}
	if now := e.flusher.state().damage; err == nil && !errors.Is(now, damage) {
		err = now
	}
	if err != nil && !a.Admin() && !e.opts.ReadOnly {
		err = errs.New(ErrBucket, "the flush failed, and the server's operator can see why")
	}
	return cmp.Or(e.usable(ctx), err)
}

// flushHome follows a flush, and gets whatever that left waiting into a tenant's own bucket.
func (e *Engine) flushHome(ctx context.Context, h *home) error {
	behind := func() bool { return e.flushed().Homes[h.id.Home()].Behind }
	if !behind() {
		return nil
	} else if h.catchUp(ctx) == nil && e.inFlushTurn(ctx, func() error { return e.flushAndVerify(ctx) }) == nil && !behind() {
		return nil
	}
	return cmp.Or(h.fault(), errs.New(ErrBucket, "the tenant's bucket has not caught up yet"))
}

func (e *Engine) inFlushTurn(ctx context.Context, work func() error) error {
	if e.opts.ReadOnly {
		return errReadOnlyEngine
	} else if err := e.flusher.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer e.flusher.turn.Release(1)
	e.flusher.update(func() { e.flusher.moved = e.opts.now() })
	err := work()
	e.flusher.update(func() {
		if e.flusher.sent, e.flusher.moved = 0, (time.Time{}); ctx.Err() == nil {
			e.flusher.failure = err
		}
	})
	return err
}

// flushAndVerify notices a take-over even when the flush does not get as far as its swap.
func (e *Engine) flushAndVerify(ctx context.Context) error {
	before := e.flushed().Position
	commit, err := e.upload(ctx)
	if err == nil {
		err = commit.Close()
	}
	if unreachable := errors.Is(err, ErrBucket) && !backends.Permanent(err); unreachable || e.flushed().Position != before {
		return err
	} else if lost := e.packs.Verify(ctx); err == nil || errors.Is(lost, ErrFenced) {
		return lost
	}
	return err
}

// flush commits, and returns that commit once the bucket holds it.
func (e *Engine) flush(ctx context.Context) (commit *index.Snapshot, err error) {
	err = e.inFlushTurn(ctx, func() error {
		commit, err = e.upload(ctx)
		return err
	})
	return commit, err
}

func (e *Engine) flushEverything(ctx context.Context) error {
	commit, err := e.flush(ctx)
	if err != nil {
		return err
	}
	return commit.Close()
}

func (e *Engine) upload(ctx context.Context) (*index.Snapshot, error) {
	// If this commit fails, flushing the one before may be what frees the space for it.
	commitErr := cmp.Or(e.journal.Err(), e.commit())
	if commitErr == nil {
		commitErr = e.drainLocal()
	}
	if err := e.countUnflushed(); err != nil {
		return nil, err
	}
	covered := e.coveredByCommit()
	commit, asOf, err := e.snapshot()
	if err != nil {
		return nil, err
	}
	if err = e.store(ctx, commit, asOf); err == nil {
		for h, written := range covered {
			h.flushed.Store(written)
		}
		live := commit.Applied.GetLiveBytes() - e.awayBytes()
		e.flusher.update(func() { e.flusher.sent, e.flusher.live = 0, live })
		e.fitHost(true)
	} else if e.folderIsFull(err) && e.packs.FindLeftovers(ctx, false) == nil {
		_, _ = e.packs.DeleteGarbage(ctx, 0) // what it did store has taken the last of the room
	}
	if err = cmp.Or(explainDamagedMap(err), commitErr); err != nil {
		return nil, errors.Join(err, commit.Close())
	}
	return commit, nil
}

// store puts a commit in the tenants' buckets, and then in the server's.
func (e *Engine) store(ctx context.Context, commit *index.Snapshot, asOf time.Time) error {
	last, err := e.packs.Settled(ctx)
	if err != nil {
		return err
	} else if mark := packs.MarkOf(commit); mark.Position != last.Position && mark.Position.Byte <= last.Position.Byte {
		return errs.New(ErrDamaged, "%s is ahead of this data directory", e.opts.BucketName)
	}
	next, err := last.Next(commit, asOf)
	if err != nil {
		return err
	}
	if next.Position != last.Position {
		if next.Nonce, err = readNonce(e.journal, next.End); err != nil {
			return err
		}
	}
	homes, err := e.flushHomes(ctx, commit, last, next)
	if err != nil {
		return err
	}
	if next.Position == last.Position && maps.Equal(next.Homes, last.Homes) {
		return e.packs.RenewSpareHead(ctx)
	}
	done, err := e.packs.Flush(ctx, packs.Flush{Commit: commit, From: last.Mark, To: next, Homes: homes, Progress: func(sent int64) {
		e.activity.Add(1) // so that its buffers are let go of afterwards
		e.flusher.update(func() { e.flusher.sent, e.flusher.moved, e.flusher.failure = e.flusher.sent+sent, e.opts.now(), nil })
	}})
	if err == nil {
		e.noteDamage(done.Damage)
	}
	return err
}

func (e *Engine) noteDamage(damage error) {
	if damage != nil {
		damage = fmt.Errorf("damaged data was left out of the bucket, and check names it: %w", damage)
		e.opts.Log.Error(damage.Error())
		e.flusher.update(func() { e.flusher.damage = damage })
	}
}

// countUnflushed finishes counting the nodes that the bucket lacks, which only a rebuilt index has left.
func (e *Engine) countUnflushed() error {
	for {
		progress, err := e.updateIndex(func() (index.Progress, error) { return e.index.Count(e.trees, e.flushed().Limit(record.Nodes)) })
		if err != nil || !progress.Moved {
			return explainDamagedMap(err)
		}
	}
}

func explainDamagedMap(err error) error {
	if errors.Is(err, ErrDamaged) && !errors.Is(err, index.ErrCorrupt) {
		return fmt.Errorf("the bucket keeps its last sound state until what check names is deleted: %w", err)
	}
	return err
}

// folderIsFull reports whether an error says so.
func (e *Engine) folderIsFull(err error) bool { return e.inFolder() && errors.Is(err, syscall.ENOSPC) }

// snapshot returns the last commit, and a time before which it has every write.
func (e *Engine) snapshot() (*index.Snapshot, time.Time, error) {
	e.commitMu.Lock()
	defer e.commitMu.Unlock()
	commit, err := e.index.Snapshot()
	return commit, e.committedAt, err
}

func (e *Engine) flushInBackground() {
	tick := time.NewTicker(flushInterval)
	defer tick.Stop()
	for failing := false; e.await(tick.C, e.flusher.wanted); {
		err := e.inFlushTurn(e.closing, func() error { return e.flushAndVerify(e.closing) })
		switch {
		case isEnding(err) || e.closing.Err() != nil:
			return
		case err != nil && !failing:
			e.opts.Log.Error("flushing failed, and will be retried", "error", err)
		case err == nil && failing:
			e.opts.Log.Info("the bucket has caught up")
		}
		if failing = err != nil; !failing || e.folderIsFull(err) {
			wake(e.cleaner.wanted)
		}
		if failing {
			e.await(time.After(time.Second), nil)
		}
	}
}

// lastFlush is part of Close. The folder in the data directory would gain nothing from it.
func (e *Engine) lastFlush() error {
	if e.opts.ReadOnly || e.opts.manual || e.journal.Err() != nil {
		return nil
	}
	if e.inFolder() {
		e.releaseStore()
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), flushPatience)
	defer cancel()
	err := e.flushEverything(ctx)
	if local := e.localBytes(); err != nil && local > 0 {
		return errs.New(ErrBucket, "%d bytes of changes are only in the data directory, so keep that; the next start flushes them: %w", local, err)
	}
	if err == nil {
		e.releaseStore()
	}
	return nil
}

// localBytes is how much of the journal holds changes that the bucket lacks.
func (e *Engine) localBytes() int64 {
	flushed, now := e.flushed(), e.journal.Position()
	if now.Ops == flushed.Position.Ops {
		return 0
	}
	return now.Byte - max(flushed.Position.Byte, e.journal.Floor())
}
