package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// FlushInterval is how often the store flushes by itself.
	FlushInterval = 5 * time.Second
	// FlushTimeout is how long a flush may store nothing before it counts as stalled. It also bounds
	// the flush in Close.
	FlushTimeout = 20 * time.Second
)

// flusher is what writers, the cleaner and Status know of flushes.
type flusher struct {
	running jobLock[lockorder.Flush]
	wanted  chan struct{}

	mu sync.Mutex
	flushState
}

type flushState struct {
	sent       int64     // how much of the journal the running flush has stored
	progressAt time.Time // when the running flush began or last stored a pack; zero if none is running
	failure    error     // why the last flush failed, until a later one makes progress
	damage     error     // the last damaged data that any flush has met
	live       int64     // bytes in the server's bucket, at the last commit flushed
	changed    chan struct{}

	inBackground bool // flushes come by themselves
}

func (f *flusher) init() {
	f.running, f.wanted, f.changed = newJobLock[lockorder.Flush](), make(chan struct{}, 1), make(chan struct{})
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

// stallError returns why nothing is reaching the bucket, if that is so.
func (s flushState) stallError(now time.Time) error {
	if s.failure == nil && !s.progressAt.IsZero() && now.Sub(s.progressAt) >= FlushTimeout {
		return errs.New(errs.ErrBucket, "the bucket has taken nothing for %v", now.Sub(s.progressAt).Round(time.Second))
	}
	return s.failure
}

// isWorthAwaiting reports whether the journal will drain with no help from the caller.
func (s flushState) isWorthAwaiting(now time.Time) bool {
	return s.inBackground && s.stallError(now) == nil
}

// Flush returns once the server's bucket has every write that returned before the call, and so does the tenant's own if
// one is given. It fails with ErrDamaged if it had to leave damaged data out, and with a TenantBucketError if only the
// tenant's bucket has failed.
func (s *Store) Flush(ctx context.Context, tenant *TenantBucket) error {
	ctx, done, err := s.life.BeginCall(ctx)
	if err != nil {
		return err
	}
	defer done()
	knownDamage := s.flusher.state().damage
	if err := s.flushOps(ctx, ctx, s.journal.Position().Ops, s.Flushed().Position); err != nil {
		return err
	}
	if tenant != nil {
		if err := s.flushTenant(ctx, tenant); err != nil {
			return TenantBucketError{err}
		}
	}
	if damage := s.flusher.state().damage; !errors.Is(damage, knownDamage) {
		return damage
	}
	return nil
}

// TenantBucketError is the failure of a tenant's own bucket, which that tenant may be told about.
type TenantBucketError struct{ error }

func (e TenantBucketError) Unwrap() error { return e.error }

// flushOps flushes, unless another flush covers so many ops while this one waits for the lock. The bucket was at the
// given position when the caller began. The first context bounds the wait for the lock, and the second the flush.
func (s *Store) flushOps(waiting, flushing context.Context, ops uint64, before journal.Position) error {
	return s.withFlushLock(waiting, func() error {
		if now := s.Flushed().Position; now != before && now.Ops >= ops {
			return nil
		}
		return s.flushAndVerify(flushing)
	})
}

// AwaitFlush returns once the server's bucket has every op so far, or when ctx ends. A flush that has begun outlasts
// ctx, since cancelling it would throw away what it had uploaded.
func (s *Store) AwaitFlush(ctx context.Context) error {
	ops, before := s.journal.Position().Ops, s.Flushed().Position
	flushing, done, err := s.life.BeginCall(context.WithoutCancel(ctx))
	if err != nil {
		return err
	}
	result := make(chan error, 1)
	go func() {
		defer done()
		result <- s.makeRoomIfRefused(flushing, s.flushOps(ctx, flushing, ops, before))
	}()
	select {
	case err = <-result:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if s.Flushed().Position.Ops >= ops && !errors.Is(err, errs.ErrFenced) {
		return nil
	}
	return err
}

// flushTenant follows a flush, and gets whatever that left waiting into a tenant's own bucket.
func (s *Store) flushTenant(ctx context.Context, b *TenantBucket) error {
	// A flush passes over a bucket whose lock a background catch-up has just taken, so one attempt may not be enough.
	const attempts = 3
	behind := func() bool { return s.Flushed().Homes[b.home].Behind }
	for attempt := 0; attempt < attempts && behind(); attempt++ {
		err := b.catchUp(ctx)
		if err == nil {
			err = s.withFlushLock(ctx, func() error { return s.flushAndVerify(ctx) })
		}
		if err != nil || b.Failure() != nil {
			break
		}
	}
	if !behind() {
		return nil
	}
	return cmp.Or(b.Fault(), errs.New(errs.ErrBucket, "the tenant's bucket has not caught up yet"))
}

func (s *Store) withFlushLock(ctx context.Context, work func() error) error {
	if s.opts.ReadOnly {
		return ErrReadOnlyServer
	}
	if err := s.flusher.running.Lock(ctx); err != nil {
		return err
	}
	defer s.flusher.running.Unlock()
	s.flusher.update(func() { s.flusher.progressAt = s.opts.Now() })
	err := work()
	s.flusher.update(func() {
		s.flusher.sent, s.flusher.progressAt = 0, time.Time{}
		if ctx.Err() == nil {
			s.flusher.failure = err
		}
	})
	return err
}

// flushAndVerify flushes. If that did not swap HEAD, it reads HEAD instead, so that a take-over is noticed either way.
// The caller holds flusher.running.
func (s *Store) flushAndVerify(ctx context.Context) error {
	before := s.Flushed().Position
	commit, err := s.upload(ctx)
	if err == nil {
		err = commit.Close()
	}
	unreachable := errors.Is(err, errs.ErrBucket) && !backends.Permanent(err)
	if unreachable || s.Flushed().Position != before {
		return err
	}
	if lost := s.packs.Verify(ctx); err == nil || errors.Is(lost, errs.ErrFenced) {
		return lost
	}
	return err
}

// flush commits, and returns that commit once the bucket holds it.
func (s *Store) flush(ctx context.Context) (commit *index.Snapshot, err error) {
	err = s.withFlushLock(ctx, func() error {
		commit, err = s.upload(ctx)
		return err
	})
	return commit, err
}

func (s *Store) flushEverything(ctx context.Context) error {
	commit, err := s.flush(ctx)
	if err != nil {
		return err
	}
	return commit.Close()
}

func (s *Store) upload(ctx context.Context) (*index.Snapshot, error) {
	coverShares := s.markShares()
	// If this commit fails, flushing the one before may be what frees the space for it.
	commitErr := s.journal.Err()
	if commitErr == nil {
		commitErr = s.Commit()
	}
	if commitErr == nil {
		commitErr = s.drainLocal()
	}
	if err := s.countUnflushed(); err != nil {
		return nil, err
	}
	covered := s.coveredByCommit()
	commit, asOf, err := s.snapshot()
	if err != nil {
		return nil, err
	}
	if err = s.storeCommit(ctx, commit, asOf); err == nil {
		for b, written := range covered {
			b.flushed.Store(written)
		}
		if commitErr == nil {
			coverShares()
		}
		live := commit.Applied.GetLiveBytes() - s.bytesInTenantBuckets()
		s.flusher.update(func() { s.flusher.sent, s.flusher.live = 0, live })
		s.noteFlushed()
		s.stampIfChanged()
		s.sizeCaches(true)
	} else if s.folderIsFull(err) && s.packs.FindLeftovers(ctx, false) == nil {
		_, _ = s.packs.DeleteGarbage(ctx, 0) // The failed flush's packs have taken the last of the space.
	}
	if err = cmp.Or(explainDamagedMap(err), commitErr); err != nil {
		return nil, errors.Join(err, commit.Close())
	}
	return commit, nil
}

// storeCommit puts a commit in the tenants' buckets, and then in the server's.
func (s *Store) storeCommit(ctx context.Context, commit *index.Snapshot, asOf time.Time) error {
	last, err := s.packs.Settled(ctx)
	if err != nil {
		return err
	}
	if mark := packs.MarkOf(commit); mark.Position != last.Position && mark.Position.Byte <= last.Position.Byte {
		return errs.New(errs.ErrDamaged, "%s is ahead of this data directory", s.opts.BucketName)
	}
	next, err := last.Next(commit, asOf)
	if err != nil {
		return err
	}
	if next.Position != last.Position {
		if next.Nonce, err = readNonce(s.journal, next.End); err != nil {
			return err
		}
	}
	s.forgetReleases(next.Homes)
	homes, err := s.flushTenants(ctx, commit, last, next)
	if err != nil {
		return err
	}
	if next.Position == last.Position && maps.Equal(next.Homes, last.Homes) && maps.Equal(next.Waiting, last.Waiting) {
		return s.packs.RenewSpareHead(ctx)
	}
	done, err := s.packs.Flush(ctx, packs.Flush{
		Commit: commit, From: last.Mark, To: next, Homes: homes, Progress: s.noteFlushProgress,
	})
	if err == nil {
		s.noteDamage(done.Damage)
	}
	return err
}

func (s *Store) noteFlushProgress(sent int64) {
	s.activity.Add(1) // The flush's buffers are then released once the store is idle.
	s.flusher.update(func() {
		s.flusher.sent += sent
		s.flusher.progressAt, s.flusher.failure = s.opts.Now(), nil
	})
}

func (s *Store) noteDamage(damage error) {
	if damage != nil {
		damage = fmt.Errorf("damaged data was left out of the bucket, and check names it: %w", damage)
		s.opts.Log.Error(damage.Error())
		s.flusher.update(func() { s.flusher.damage = damage })
	}
}

// countUnflushed finishes counting the nodes that the bucket lacks, which only a rebuilt index has left.
func (s *Store) countUnflushed() error {
	count := func() (index.Progress, error) { return s.index.Count(s.trees, s.Flushed().Limit(record.Nodes)) }
	for {
		progress, err := s.updateIndex(count)
		if err != nil || !progress.Moved {
			return explainDamagedMap(err)
		}
	}
}

func explainDamagedMap(err error) error {
	if errors.Is(err, errs.ErrDamaged) && !errors.Is(err, index.ErrCorrupt) {
		return fmt.Errorf("the bucket keeps its last sound state until what check names is deleted: %w", err)
	}
	return err
}

// folderIsFull reports whether an error means that the folder in the data directory has run out of space.
func (s *Store) folderIsFull(err error) bool { return s.InFolder() && errors.Is(err, syscall.ENOSPC) }

// snapshot returns the last commit, and a time before which it has every write.
func (s *Store) snapshot() (*index.Snapshot, time.Time, error) {
	s.commitMu.Lock()
	defer s.commitMu.Unlock()
	commit, err := s.index.Snapshot()
	return commit, s.committedAt, err
}

func (s *Store) flushInBackground() {
	tick := time.NewTicker(FlushInterval)
	defer tick.Stop()
	for failing := false; s.life.Await(tick.C, s.flusher.wanted); {
		err := s.withFlushLock(s.life, func() error { return s.flushAndVerify(s.life) })
		switch {
		case IsEnding(err) || s.life.Err() != nil:
			return
		case err != nil && !failing:
			s.opts.Log.Error("flushing failed, and will be retried", "error", err)
		case err == nil && failing:
			s.opts.Log.Info("the bucket has caught up")
		}
		failing = err != nil
		if !failing || s.needsRoom(err) {
			lifetime.Wake(s.cleaner.wanted)
		}
		if failing {
			s.life.Await(time.After(time.Second), nil)
		}
	}
}

// lastFlush flushes and releases a single server's store as it closes.
func (s *Store) lastFlush() error {
	if !s.flusher.state().inBackground || s.journal.Err() != nil {
		return nil
	}
	hostOnly := s.InFolder() && len(s.tenantBuckets()) == 0
	if hostOnly && !s.wantsResident() { // The flush would copy data, and none of it would leave the data directory.
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), FlushTimeout)
	defer cancel()
	err := s.flushEverything(ctx)
	if hostOnly { // The flush only saves the next run from packing what this one wrote.
		return nil
	}
	if err == nil {
		return s.releaseAfterLastFlush(ctx)
	}
	if local := s.LocalBytes(); local > 0 && !s.InFolder() {
		return errs.New(errs.ErrBucket, "%d bytes of changes are only in the data directory, so keep that; the next "+
			"start flushes them: %w", local, err)
	}
	return nil
}

// LocalBytes is how much of the journal holds changes that the bucket lacks.
func (s *Store) LocalBytes() int64 {
	flushed, now := s.Flushed(), s.journal.Position()
	if now.Ops == flushed.Position.Ops {
		return 0
	}
	return now.Byte - max(flushed.Position.Byte, s.journal.Floor())
}
