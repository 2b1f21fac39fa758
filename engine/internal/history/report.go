package history

import (
	"context"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// Ending is how a session ended.
type Ending string

// The endings. Package engine says what each means.
const (
	EndedNever       Ending = "none"
	EndedClean       Ending = "clean"
	EndedInterrupted Ending = "interrupted"
	EndedCrash       Ending = "crash"
	EndedFenced      Ending = "fenced"
	EndedRestored    Ending = "restored"
)

var endings = map[record.How]Ending{
	record.How_HOW_UNSPECIFIED: EndedNever, record.How_HOW_CLEAN: EndedClean,
	record.How_HOW_INTERRUPTED: EndedInterrupted,
	record.How_HOW_CRASH:       EndedCrash, record.How_HOW_FENCED: EndedFenced, record.How_HOW_RESTORED: EndedRestored,
}

// ResumeReport is what an agent needs to know before it goes on with a disk.
type ResumeReport struct {
	LastSession LastSession
	// SinceGood counts the changes since the last good checkpoint. It is nil if no checkpoint is marked good.
	SinceGood *Tally
	// RunningTry and LastTry may be nil.
	RunningTry, LastTry *Try
	// Flushed is as in Status.
	Flushed time.Time
	// Fault is why the tenant's writes are refused, or are not reaching the store's bucket.
	Fault error
}

// LastSession is how the last session that could write a disk ended. An ending that was not clean stays until a session
// ends that began after it.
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
	// InterruptedTry is the last try that a signal, a timeout or a crash cut short.
	InterruptedTry *Try
}

// ResumeReport returns a disk's, without its Flushed and Fault.
func (h *History) ResumeReport(ctx context.Context, caller *auth.Caller, name string) (r ResumeReport, err error) {
	c := h.Catalog
	disk, err := c.LookUp(ctx, caller, vfs.Ref{Disk: name}, auth.MayRead)
	if err != nil {
		return r, err
	}
	if err := disk.AwaitOrphanedTry(ctx); err != nil {
		return r, err
	}
	disk.RLock()
	c.RLock()
	ending, resume := disk.LastEnding(), disk.Resume()
	r.RunningTry, r.LastTry = h.describeTry(caller, resume.GetRunning()), h.describeTry(caller, resume.GetLastTry())
	r.LastSession = describeEnding(ending)
	r.LastSession.InterruptedTry = h.describeTry(caller, resume.GetInterruptedTry())
	good, leftByTry := disk.LastGood(), c.Entry(resume.GetInterruptedTry().GetAfter())
	c.RUnlock()
	disk.RUnlock()

	for _, file := range ending.GetOpen() {
		if path := findPath(file, leftByTry, disk); path != "" {
			r.LastSession.OpenForWrite = append(r.LastSession.OpenForWrite, path)
		} else {
			r.LastSession.MoreOpenForWrite = true
		}
	}
	slices.Sort(r.LastSession.OpenForWrite)
	r.LastSession.OpenForWrite = slices.Compact(r.LastSession.OpenForWrite)
	if good != nil {
		r.SinceGood = h.tally(ctx, good, disk)
	}
	return r, c.Settle(disk.LastRecord())
}

func describeEnding(ending *record.Ending) LastSession {
	how := ending.GetHow()
	return LastSession{
		Ended: endings[how], Holder: ending.GetHolder(),
		BeganAt: record.Time(ending.GetBeganUnixNano()), EndedAt: record.Time(ending.GetEndedUnixNano()),
		SurvivedUntil: record.Time(ending.GetSurvivedUnixNano()), LaterWritesMayBeLost: how > record.How_HOW_CLEAN,
		MoreOpenForWrite: ending.GetMoreOpen() || how == record.How_HOW_RESTORED,
	}
}

// findPath returns the path that was recorded for an open file, or else its path in the first of some states that has
// it. A state may be nil. The path is empty if none can be found.
func findPath(file *record.OpenFile, states ...*catalog.Entry) string {
	path := string(file.GetPath())
	for _, state := range states {
		if path == "" && state != nil && state.Tenant().Bucket.Failure() == nil {
			_ = state.Read(func(view filesys.View) (err error) { // The report then says that there may be more files.
				path, err = view.Path(vfs.Ino(file.GetInode()))
				return err
			})
		}
	}
	return path
}

// Tally counts changed paths.
type Tally struct {
	Added, Removed, Modified, Renamed int64
	// Bytes is the size of the files that were added or whose content changed, or of a block disk's changed ranges.
	Bytes int64
	// Partial is set if counting was cut short.
	Partial bool
}

// tallyTimeout is how long a report spends on what has changed since the last good checkpoint.
const tallyTimeout = time.Second

// tally runs the diff in another goroutine, so that it can give up even on a read that is waiting for a bucket.
func (h *History) tally(ctx context.Context, from, to *catalog.Entry) *Tally {
	ctx, cancel := context.WithTimeout(ctx, tallyTimeout)
	defer cancel()
	var mu sync.Mutex
	t, finished := Tally{Partial: true}, make(chan struct{})
	go func() {
		defer close(finished)
		err := h.diff(ctx, from, to, DiffOptions{}, DiffVisitor{
			Change: func(c PathChange) error {
				mu.Lock()
				defer mu.Unlock()
				t.Count(c)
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

// Count adds one change.
func (t *Tally) Count(c PathChange) {
	switch c.Kind {
	case compare.Added:
		t.Added++
	case compare.Removed:
		t.Removed++
	case compare.Modified:
		t.Modified++
	case compare.Renamed:
		t.Renamed++
	}
	if c.New.Type() == syscall.S_IFREG && (c.Kind == compare.Added || slices.Contains(c.Differs, "content")) {
		t.Bytes += c.New.Size
	}
}
