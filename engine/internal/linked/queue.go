package linked

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// SettleTime is how long a file must go unchanged before it is written back, so that short-lived ones never are.
	SettleTime = 5 * time.Second
	// maxWriteBackDelay is how long a file that keeps changing waits before it is written back anyway.
	maxWriteBackDelay = time.Minute
	// retryDelay is the pause after a failure, and refusalDelay that after one which is lasting for an object.
	retryDelay   = 3 * time.Second
	refusalDelay = time.Minute
	// maxJobs is how many inodes are written back at a time. As many failures in a row end a pass.
	maxJobs = 32
	// maxLarge is how many jobs may be sending more than largeBytes at once, so that each request gets enough
	// bandwidth not to time out.
	maxLarge      = 4
	largeBytes    = 1 << 20
	maxFailedJobs = 1024
	maxWaited     = 1 << 16
	queueBatch    = 256
)

// writer is the state of write-back that need not survive a restart.
type writer struct {
	slots      *semaphore.Weighted
	large      *semaphore.Weighted
	jobs       locks[filesys.Ino]
	keys       locks[string]
	keeping    sync.RWMutex // held for reading while an object's bytes are being kept
	needsPrune atomic.Bool

	// These count the progress of all jobs, since the background or another Flush may do part of a Flush's work.
	queueEdits atomic.Uint64 // edits that have queued other inodes
	advances   atomic.Uint64 // jobs that have made progress

	waited    map[filesys.Ino]wait
	rechecked time.Time
	pacer     pacer
	backlog   atomic.Pointer[backlog]

	mu         sync.Mutex
	failedJobs map[filesys.Ino]jobFailure
	failures   int // consecutive failures of the bucket
}

// wait is how long an inode has been in the queue, as WriteBack has seen it.
type wait struct {
	since     time.Time // starts again each time that the inode is overdue
	unwritten time.Time // starts again at each job, unless the last one failed
}

// backlog is the queue as a pass of WriteBack found it.
type backlog struct {
	pending int64
	oldest  time.Time
}

type jobFailure struct {
	cause error
	at    time.Time
}

func (w *writer) init() {
	w.slots, w.large = semaphore.NewWeighted(maxJobs), semaphore.NewWeighted(maxLarge)
	w.failedJobs = map[filesys.Ino]jobFailure{}
	w.pacer.streaks = map[filesys.Ino]streak{}
	w.backlog.Store(&backlog{})
	w.needsPrune.Store(true)
}

// queue yields the queue's inodes up to a given one, or an error.
func (l *Link) queue(disk Tree, last filesys.Ino) iter.Seq2[linkfs.Pending, error] {
	return func(yield func(linkfs.Pending, error) bool) {
		for after := filesys.Ino(0); ; {
			batch, err := get(disk, func(v filesys.View) ([]linkfs.Pending, error) {
				return linkfs.Queued(v, after, queueBatch)
			})
			if err != nil {
				yield(linkfs.Pending{}, err)
				return
			}
			for _, p := range batch {
				after = p.Ino
				if after > last || !yield(p, nil) {
					return
				}
			}
			if len(batch) < queueBatch {
				return
			}
		}
	}
}

// start runs an inode's job in the background, once there is a slot. The caller holds the inode's lock, and done
// releases it.
func (l *Link) start(ctx context.Context, j *job, done func(error)) {
	w := &l.writer
	if err := w.slots.Acquire(ctx, 1); err != nil {
		done(err)
		return
	}
	started := l.Go(func() {
		defer w.slots.Release(1)
		err := j.run()
		if j.advanced {
			w.advances.Add(1)
		}
		if ctx.Err() == nil {
			w.recordOutcome(j.ino, err, l.now())
		}
		done(err)
	})
	if !started {
		w.slots.Release(1)
		done(errs.ErrClosed)
	}
}

func (w *writer) recordOutcome(ino filesys.Ino, err error, now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if errors.Is(err, errs.ErrBucket) && !errors.Is(err, backends.ErrRefused) {
		w.failures++
	} else if err == nil {
		w.failures = 0
	}
	delete(w.failedJobs, ino)
	if err != nil && !errors.Is(err, errWaiting) && len(w.failedJobs) < maxFailedJobs {
		w.failedJobs[ino] = jobFailure{err, now}
	}
}

// failing reports whether so many jobs in a row have failed that the rest of a pass would too. If so, it resets the
// count for the next pass.
func (w *writer) failing() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	failing := w.failures >= maxJobs
	if failing {
		w.failures = 0
	}
	return failing
}

// lastFailure reports whether an inode's last job failed, and if so whether it is too soon for another.
func (w *writer) lastFailure(ino filesys.Ino, now time.Time) (failed, tooSoon bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	s, failed := w.failedJobs[ino]
	if errors.Is(s.cause, backends.ErrObject) {
		return true, now.Sub(s.at) < refusalDelay
	}
	return failed, failed && now.Sub(s.at) < retryDelay
}

// Backlog returns how many inodes were in the queue at the last pass of WriteBack, and how long the oldest has waited.
func (l *Link) Backlog() (pending int64, delay time.Duration) {
	b := l.writer.backlog.Load()
	if b.pending == 0 {
		return 0, 0
	}
	return b.pending, l.now().Sub(b.oldest)
}

// WriteBack starts the jobs of the inodes that have settled, and reports whether anything is left to do.
// Only one goroutine calls it.
func (l *Link) WriteBack() (pending bool, err error) {
	disk, w := l.host.Disk(), &l.writer
	if disk == nil {
		return false, nil
	}
	if now := l.now(); now.Sub(w.rechecked).Abs() >= recheckInterval {
		w.rechecked = now
		w.pacer.forgetEnded(now)
		if err := l.recheck(l.ended, disk); err != nil {
			return true, err
		}
	}
	waited, found, failing := map[filesys.Ino]wait{}, backlog{oldest: l.now()}, false
	for p, err := range l.queue(disk, disk.LastInode()) {
		if err != nil {
			return true, err
		}
		now := l.now()
		waiting := cmp.Or(w.waited[p.Ino], wait{now, now})
		found.pending++
		if waiting.unwritten.Before(found.oldest) {
			found.oldest = waiting.unwritten
		}
		failing = failing || w.failing()
		if !failing {
			waiting = l.startIfDue(disk, p, waiting, now)
		}
		if len(waited) < maxWaited {
			waited[p.Ino] = waiting
		}
	}
	w.waited = waited
	w.backlog.Store(&found)
	uncertain, err := hasUncertainDeletes(disk)
	return found.pending > 0 || uncertain, err
}

// startIfDue starts an inode's job if it has waited long enough, and returns its new wait.
func (l *Link) startIfDue(disk Disk, p linkfs.Pending, waiting wait, now time.Time) wait {
	w, unchanged := &l.writer, now.Sub(p.Changed)
	overdue := now.Sub(waiting.since) >= maxWriteBackDelay
	failed, tooSoon := w.lastFailure(p.Ino, now)
	due := unchanged >= SettleTime || unchanged < 0 || overdue
	if !due || tooSoon || l.heldBack(p.Ino, unchanged, now) {
		return waiting
	}
	if overdue {
		waiting.since = now
	}
	if !w.jobs.try(p.Ino) {
		return waiting
	}
	if !failed {
		waiting.unwritten = now
		w.pacer.note(p.Ino, now)
	}
	j := &job{Link: l, ctx: l.ended, disk: disk, ino: p.Ino, allowNameClash: overdue}
	l.start(l.ended, j, func(error) { w.jobs.unlock(p.Ino) })
	return waiting
}

// Flush returns once the bucket has every change that the linked disk had at the call. It gives up on a directory
// that moves faster than its keys can follow.
func (l *Link) Flush(ctx context.Context) error {
	disk := l.host.Disk()
	if disk == nil {
		return nil
	}
	if err := l.recheck(ctx, disk); err != nil {
		return err
	}
	w, extraPasses := &l.writer, 64 // Any job's progress earns another pass, but a busy disk always has some.
	renames := newRenameCounter()
	for last, allowNameClash := (passResult{waiting: -1}), false; ; {
		queueEdits, advances := w.queueEdits.Load(), w.advances.Load()
		pass := l.flushPass(ctx, disk, renames, allowNameClash)
		more := w.queueEdits.Load() != queueEdits
		stalled := !more && !pass.advanced && pass.waiting >= last.waiting && last.waiting >= 0
		if stalled && extraPasses > 0 && w.advances.Load() != advances {
			stalled, extraPasses = false, extraPasses-1
		}
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case pass.abandoned || !more && pass.waiting == 0:
			return pass.failure
		case stalled && allowNameClash:
			return cmp.Or(pass.failure, errs.New(errs.ErrBusy, "%d files keep being renamed, or wait for each other; "+
				"try again", pass.waiting))
		}
		last, allowNameClash = pass, stalled
	}
}

// passResult is the outcome of one pass of Flush over the queue.
type passResult struct {
	waiting   int
	advanced  bool // set if a job that is still waiting has made progress
	failure   error
	abandoned bool
}

func (l *Link) flushPass(
	ctx context.Context, disk Disk, renames *renameCounter, allowNameClash bool,
) (pass passResult) {
	w := &l.writer
	var mu sync.Mutex
	var running sync.WaitGroup
	var stopped error
	for p, err := range l.queue(disk, disk.LastInode()) {
		stopped = cmp.Or(err, renames.err())
		if stopped == nil {
			stopped = w.jobs.lock(ctx, p.Ino)
		}
		if stopped != nil {
			break
		}
		running.Add(1)
		j := &job{Link: l, ctx: ctx, disk: disk, ino: p.Ino, renames: renames, allowNameClash: allowNameClash}
		l.start(ctx, j, func(err error) {
			defer running.Done()
			w.jobs.unlock(p.Ino)
			mu.Lock()
			defer mu.Unlock()
			if errors.Is(err, errWaiting) {
				pass.waiting, pass.advanced = pass.waiting+1, pass.advanced || j.advanced
			} else {
				pass.failure = cmp.Or(pass.failure, err)
			}
		})
		if w.failing() {
			stopped = cmp.Or(w.fault(), errs.ErrBucket)
			break
		}
	}
	running.Wait()
	pass.failure = cmp.Or(pass.failure, stopped)
	pass.abandoned = stopped != nil || errors.Is(pass.failure, errs.ErrBucket) && !backends.Permanent(pass.failure)
	return pass
}
