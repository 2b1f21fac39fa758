package volume

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/vfs"
)

// LongestOrphanWait is the longest that the rollback of an orphaned try waits for the try's command to stop writing.
const LongestOrphanWait = 3 * time.Second

// Try is the try that is running on a disk. Package history begins and ends it.
type Try struct {
	// Begun is the try's record as it began.
	Begun *record.Try

	caller   auth.Identity // who began it, or the operator after a restart
	over     chan struct{}
	orphaned atomic.Bool // set if nobody is left to end it
	ended    *record.Try // set before over is closed, unless the disk was removed
}

// Try returns the try that is running on the disk, or nil.
func (v *Volume) Try() *Try { return v.try.Load() }

// StartTry is called once the op that begins a try has been applied. It needs the exclusive barrier, as do the next
// two.
func (v *Volume) StartTry(caller auth.Identity) *Try {
	try := &Try{Begun: v.resume.GetRunning(), caller: caller, over: make(chan struct{})}
	v.try.Store(try)
	return try
}

// StartOrphanedTry is for a disk that has just been recovered or restored. If its record has a running try, it returns
// that try, which must be rolled back. Otherwise it returns nil.
func (v *Volume) StartOrphanedTry() *Try {
	if v.resume.GetRunning() == nil {
		return nil
	}
	try := &Try{Begun: v.resume.GetRunning(), over: make(chan struct{})}
	try.Orphan()
	v.try.Store(try)
	return try
}

// FinishTry is called once the op that ends the running try has been applied.
func (v *Volume) FinishTry() {
	try := v.try.Swap(nil)
	try.ended = v.resume.GetLastTry()
	close(try.over)
}

// Orphan says that the try's caller has gone, and that its rollback is on its way.
func (t *Try) Orphan() { t.orphaned.Store(true) }

// Over is closed once the try has ended, or its disk has been removed.
func (t *Try) Over() <-chan struct{} { return t.over }

// Ended returns the try's final record. It is nil while the try is running, and if its disk was removed first.
func (t *Try) Ended() *record.Try {
	select {
	case <-t.over:
		return t.ended
	default:
		return nil
	}
}

// TriesFrom reports whether a running try may yet return the disk to a checkpoint.
func (v *Volume) TriesFrom(checkpoint *Volume) bool {
	try := v.Try()
	return try != nil && try.Begun.GetBefore() == checkpoint.ID()
}

// AwaitOrphanedTry lets a rollback that is on its way happen first. The caller holds no lock.
func (v *Volume) AwaitOrphanedTry(ctx context.Context) error {
	if try := v.Try(); try != nil && try.orphaned.Load() && !v.group.ReadOnly {
		select {
		case <-try.over:
		case <-time.After(vfs.LeaseTime + LongestOrphanWait):
		case <-ctx.Done():
		}
	}
	return v.group.life.Check(ctx)
}

// Outcome is how a try ended.
type Outcome string

// The outcomes. Every one but the first rolls back.
const (
	TrySucceeded  Outcome = "succeeded"
	TryFailed     Outcome = "failed"
	TryUnverified Outcome = "unverified" // The command succeeded, and then a check of its work failed.
	TrySignalled  Outcome = "signal"
	TryTimedOut   Outcome = "timeout"
	TryCrashed    Outcome = "crash"
)

// Interrupted reports whether the outcome means that the try's command was cut short.
func Interrupted(o Outcome) bool { return o == TrySignalled || o == TryTimedOut || o == TryCrashed }
