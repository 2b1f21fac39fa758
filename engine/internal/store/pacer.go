package store

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"
)

// A caller's sync queues behind whatever the host's disk has been given. So while callers are syncing, commits, flushes
// to the folder and cleanings write in small pieces, one piece at a time, and leave the disk idle after each for as
// long as it took. That at most halves their speed, and stops as soon as writers or space could come to depend on them.

const (
	// pacedBytes is the size of a commit's pieces.
	pacedBytes = 512 << 10
	// maxPause keeps one slow piece from delaying the work for long.
	maxPause = 20 * time.Millisecond
)

// pacer spaces out the pieces of background writes.
type pacer struct {
	turn *semaphore.Weighted
	// wanted reports whether the writes should be paced now.
	wanted func() bool
}

func newPacer(wanted func() bool) *pacer { return &pacer{semaphore.NewWeighted(1), wanted} }

// Pace follows each piece. If pacing is wanted, it has writeBack send the piece to the disk, and then pauses. Otherwise
// it returns at once, and the piece is left to the work's own sync.
func (p *pacer) Pace(ctx context.Context, writeBack func() error) error {
	if !p.wanted() {
		return nil
	}
	if err := p.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.turn.Release(1)
	began := time.Now()
	if err := writeBack(); err != nil {
		return err
	}
	sleep(ctx, min(time.Since(began), maxPause))
	return nil
}

// wantsPacing is false well before writers would wait for a flush, or for the cleaner.
func (s *Store) wantsPacing() bool {
	return s.syncs.callersAreSyncing() && s.life.Err() == nil &&
		s.Unflushed() < s.opts.JournalSize/4 && s.hostHasSpareSpace()
}

// hostHasSpareSpace reports whether the host has twice the free space that it needs.
func (s *Store) hostHasSpareSpace() bool {
	free, known := s.HostFreeBytes()
	return !known || free >= 2*(s.hostNeeds()+s.dir.reserve)
}

// paceCommit follows each piece of a commit's nodes. The commit hurries once writers are halfway to waiting for it.
func (s *Store) paceCommit() error {
	if s.commitBacklog() >= (1+stallAt)/2.0 {
		return s.limitUnsynced()
	}
	return s.pacer.Pace(context.Background(), s.journal.SyncAll)
}

// Work that nobody needs soon pauses after each step, for a multiple of the time that the step took.
const (
	idlePause = 1
	busyPause = 32
	// maxBusyPause keeps one slow step from stopping the work for long.
	maxBusyPause = 2 * time.Second
)

// RunWhenIdle runs one short step of work that can wait, and then pauses. The pause is long if the store was in use.
func (s *Store) RunWhenIdle(ctx context.Context, step func()) {
	activity, began := s.activity.Load(), time.Now()
	step()
	took := time.Since(began)
	sleep(ctx, idlePause*took)
	if s.activity.Load() != activity {
		sleep(ctx, min(busyPause*took, maxBusyPause))
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
