package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Ending is how a session ended.
type Ending string

// The endings.
const (
	// EndedNever is for a disk on which no session has.
	EndedNever Ending = "none"
	// EndedClean means that it was closed with no file open for writing, and that all its writes are there.
	EndedClean Ending = "clean"
	// EndedInterrupted means that it was closed under its users, as by a forced unmount or a server that stopped.
	EndedInterrupted Ending = "interrupted"
	// EndedCrash means that its server or its client died, or fell silent.
	EndedCrash Ending = "crash"
	// EndedFenced means that it lost the right to write: to force, to a take-over, or with its token.
	EndedFenced Ending = "fenced"
	// EndedRestored means that the store was restored from its bucket, or from one replica, which may not have had its end.
	EndedRestored Ending = "restored"
)

var endings = map[record.How]Ending{
	record.How_HOW_UNSPECIFIED: EndedNever, record.How_HOW_CLEAN: EndedClean, record.How_HOW_INTERRUPTED: EndedInterrupted,
	record.How_HOW_CRASH: EndedCrash, record.How_HOW_FENCED: EndedFenced, record.How_HOW_RESTORED: EndedRestored,
}

// ResumeReport is what an agent needs to know before it goes on with a disk.
type ResumeReport struct {
	LastSession LastSession
	// SinceGood is nil if no checkpoint is marked good.
	SinceGood *Tally
	// Either may be nil.
	RunningTry, LastTry *Try
	// Flushed is that of Status.
	Flushed time.Time
	// Fault is why the tenant's writes are refused, or are not reaching the store's bucket.
	Fault error
}

// LastSession is how the last session that could write a disk ended. Bad news stays until one ends that began after it.
type LastSession struct {
	Ended            Ending
	Holder           string
	BeganAt, EndedAt time.Time
	// Every write that returned before SurvivedUntil survived.
	SurvivedUntil        time.Time
	LaterWritesMayBeLost bool
	// OpenForWrite is at most MaxOpenListed paths, in order. MoreOpenForWrite is set if there may have been others.
	OpenForWrite     []string
	MoreOpenForWrite bool
	// InterruptedTry is the last that a signal, a timeout or a crash cut short.
	InterruptedTry *Try
}

// Tally counts changed paths.
type Tally struct {
	Added, Removed, Modified, Renamed int64
	// Bytes is the size of the files that were added or whose content changed, or of a block disk's changed ranges.
	Bytes int64
	// Partial is set if counting was cut short.
	Partial bool
}

// tallyTime is how long a report spends on what has changed since the last good checkpoint.
const tallyTime = time.Second

// ResumeReport returns a disk's.
func (a *Access) ResumeReport(ctx context.Context, disk string) (r ResumeReport, err error) {
	defer a.auditRead(&err, "report", disk)
	e := a.e
	d, err := a.lookUp(ctx, Ref{Disk: disk}, mayRead)
	if err != nil {
		return r, err
	} else if err := d.awaitOrphanedTry(ctx); err != nil {
		return r, err
	}
	d.mu.RLock()
	e.mu.RLock()
	ending, story := e.lastEnding(d), d.resume
	r.RunningTry, r.LastTry = a.describeTry(story.GetRunning()), a.describeTry(story.GetLastTry())
	r.LastSession = describeSession(ending)
	r.LastSession.InterruptedTry = a.describeTry(story.GetInterruptedTry())
	good, failed := d.lastGood(), e.catalog.byID[story.GetInterruptedTry().GetAfter()]
	e.mu.RUnlock()
	d.mu.RUnlock()

	for _, f := range ending.GetOpen() {
		if path := cmp.Or(string(f.GetPath()), pathIn(failed, f), pathIn(d, f)); path != "" {
			r.LastSession.OpenForWrite = append(r.LastSession.OpenForWrite, path)
		} else {
			r.LastSession.MoreOpenForWrite = true
		}
	}
	slices.Sort(r.LastSession.OpenForWrite)
	r.LastSession.OpenForWrite = slices.Compact(r.LastSession.OpenForWrite)
	if good != nil {
		r.SinceGood = e.tally(ctx, good, d)
	}
	r.Flushed, r.Fault = a.flushedTime(), a.tenantFault()
	return r, e.settle(max(d.lastNote.Load(), e.catalogWritten.Load()))
}

// lastEnding needs entry.mu and Engine.mu.
func (e *Engine) lastEnding(d *entry) *record.Ending {
	last, broken := d.resume.GetLast(), e.lastBreak
	if writers := d.resume.GetWriters(); len(writers) > 0 && errors.Is(e.store.Halted(), ErrFenced) {
		return e.describeEnding(d, writers, record.How_HOW_FENCED, max(0, e.store.Flushed().Time.UnixNano()))
	} else if d.id() <= broken.GetLastId() && last.GetBreaks() < broken.GetEnding().GetBreaks() {
		return broken.GetEnding()
	}
	return last
}

func describeSession(ending *record.Ending) LastSession {
	how := ending.GetHow()
	return LastSession{
		Ended: endings[how], Holder: ending.GetHolder(), BeganAt: timeOf(ending.GetBeganUnixNano()), EndedAt: timeOf(ending.GetEndedUnixNano()),
		SurvivedUntil: timeOf(ending.GetSurvivedUnixNano()), LaterWritesMayBeLost: how > record.How_HOW_CLEAN,
		MoreOpenForWrite: ending.GetMoreOpen() || how == record.How_HOW_RESTORED,
	}
}

func timeOf(unixNano int64) time.Time {
	if unixNano == 0 {
		return time.Time{}
	}
	return time.Unix(0, unixNano)
}

// pathIn finds a file whose path was not recorded.
func pathIn(d *entry, f *record.OpenFile) (path string) {
	if d != nil && len(f.GetPath()) == 0 && d.account.Bucket.Failure() == nil {
		_ = linkedTree{d}.Read(func(v filesys.View) (err error) { // the report says that there may be more
			path, err = v.Path(Ino(f.GetInode()))
			return err
		})
	}
	return path
}

// tally gives up after tallyTime, even on a read that is waiting for a bucket.
func (e *Engine) tally(ctx context.Context, from, to *entry) *Tally {
	ctx, cancel := context.WithTimeout(ctx, tallyTime)
	defer cancel()
	var mu sync.Mutex
	t, finished := Tally{Partial: true}, make(chan struct{})
	go func() {
		defer close(finished)
		err := e.diff(ctx, from, to, DiffOptions{}, DiffVisitor{
			Change: func(c PathChange) error {
				mu.Lock()
				defer mu.Unlock()
				t.count(c)
				return nil
			},
			Range: func(_, length int64) error {
				mu.Lock()
				defer mu.Unlock()
				t.Modified, t.Bytes = 1, t.Bytes+length
				return nil
			},
		})
		mu.Lock()
		defer mu.Unlock()
		t.Partial = err != nil
	}()
	select {
	case <-finished:
	case <-ctx.Done():
	}
	mu.Lock()
	defer mu.Unlock()
	return new(t)
}

func (t *Tally) count(c PathChange) {
	switch c.Kind {
	case Added:
		t.Added++
	case Removed:
		t.Removed++
	case Modified:
		t.Modified++
	case Renamed:
		t.Renamed++
	}
	if c.New.Type() == syscall.S_IFREG && (c.Kind == Added || slices.Contains(c.Differs, "content")) {
		t.Bytes += c.New.Size
	}
}
