package engine

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// A try is in the journal with the checkpoint that it begins from, and ends in the op that keeps or undoes its changes.
// So one that a start finds still running is rolled back.

// Outcome is how a try ended.
type Outcome string

// The outcomes. Every one but the first rolls back.
const (
	TrySucceeded  Outcome = "succeeded"
	TryFailed     Outcome = "failed"
	TryUnverified Outcome = "unverified" // it succeeded, and then a check of its work did not
	TrySignalled  Outcome = "signal"
	TryTimedOut   Outcome = "timeout"
	TryCrashed    Outcome = "crash"
)

func (o Outcome) interrupts() bool { return o == TrySignalled || o == TryTimedOut || o == TryCrashed }

// Try describes one.
type Try struct {
	ID uint64
	// Key is set only by BeginTry. The try's own requests carry it: see WithinTries.
	Key     string
	Command string
	BeganAt time.Time
	// Before is the checkpoint that it began from, while that exists.
	Before Ref
	// The rest are set once it has ended. After is the checkpoint of the state that it left, if that was rolled back or marked good.
	Outcome    Outcome
	Detail     string
	EndedAt    time.Time
	RolledBack bool
	After      Ref
}

// TryOptions describe a new try.
type TryOptions struct {
	// Command is for the report, and is cut to MaxMessageLength. Any token in it is hidden.
	Command string
	// Machine is the start of that of each session which the try may roll back. Empty allows any.
	Machine string
}

// BeginTry checkpoints a disk, to which it returns unless EndTry is told of success. If ctx ends first, that is taken for a
// crash. Ended gets the try once it is over, or is closed if the engine is first. A disk has one try at a time, and refuses it
// while another machine or a second mount can write. Until the try ends, any request without its key that would change
// the disk's files fails with ErrTryRunning, and a new writable mount without it fails with ErrBusy.
func (a *Access) BeginTry(ctx context.Context, disk string, opts TryOptions) (begun Try, ended <-chan Try, err error) {
	defer a.audit(&err, "begin try", disk)
	d, err := a.lookUp(ctx, Ref{Disk: disk}, mayWrite)
	if err != nil {
		return begun, nil, err
	} else if d.isLinkedDisk() {
		return begun, nil, errs.New(ErrInvalid, "%q cannot be rolled back, since that would rewrite its linked bucket; try on a branch, and merge that", disk)
	} else if err := d.awaitOrphanedTry(ctx); err != nil {
		return begun, nil, err
	}
	a.e.collectMappedWrites(d)
	var run *tryRun
	try := &record.Try{Command: validText(Redact(opts.Command), MaxMessageLength), Machine: validText(opts.Machine, MaxHolder)}
	err = a.changeCatalog(ctx, mayWrite, journal.Metadata, d, func(c *catalogChange) error {
		if err := d.admitTry(try.GetMachine()); err != nil {
			return err
		}
		before := c.automaticUnlessSame(d, "before-try-", "before "+try.GetCommand())
		try.Id, try.Before, try.BeganUnixNano = d.resume.GetEvents()+1, before.GetId(), c.now
		try.LastId = c.newestID
		c.op.Resume = &record.ResumeChange{Entry: d.id(), Try: try}
		c.after = func() {
			run, begun = newTryRun(try), *a.describeTry(try)
			run.caller, begun.Key = a.identity(), tryKey(d, try)
			d.try.Store(run)
		}
		return nil
	})
	if run == nil {
		return begun, nil, err
	}
	result := make(chan Try, 1)
	go func() {
		defer close(result)
		if err == nil {
			a.awaitEnd(ctx, run)
		}
		if over, ok := a.outcomeOf(d, run); ok {
			result <- over
		}
	}()
	return begun, result, err
}

// tryRun is a running try's place in memory.
type tryRun struct {
	begun    *record.Try
	caller   callerIdentity // who began it, or the operator after a restart
	over     chan struct{}
	orphaned atomic.Bool // nobody is left to end it
	ended    *record.Try // set before over is closed, unless the disk was removed
}

func newTryRun(t *record.Try) *tryRun {
	return &tryRun{begun: t, over: make(chan struct{})}
}

// orphanRunningTry is for a disk whose record may have a running try, of which nothing is in memory. It returns
// that try, which is to be rolled back, or nil. It needs Engine.mu held for writing.
func (d *entry) orphanRunningTry() *tryRun {
	if d.resume.GetRunning() == nil {
		return nil
	}
	run := newTryRun(d.resume.GetRunning())
	run.orphaned.Store(true)
	d.try.Store(run)
	return run
}

// triesFrom reports whether a running try may yet return the disk to a checkpoint.
func (d *entry) triesFrom(checkpoint *entry) bool {
	run := d.try.Load()
	return run != nil && run.begun.GetBefore() == checkpoint.id()
}

// TryResult is what became of a try's command.
type TryResult struct {
	Outcome Outcome
	// Detail is for the report, as in "exit status 1".
	Detail string
	// Good checkpoints a success, and marks that good.
	Good bool
}

// EndTry keeps a try's changes, or rolls them back and keeps them in a checkpoint. If the try is the last that
// ended, it changes nothing and says how that went, which may not be as the caller wanted.
func (a *Access) EndTry(ctx context.Context, disk string, id uint64, result TryResult) (_ Try, err error) {
	defer a.audit(&err, "end try", disk, "outcome", result.Outcome)
	d, err := a.lookUp(ctx, Ref{Disk: disk}, mayWrite)
	if err != nil {
		return Try{}, err
	} else if o := result.Outcome; o != TrySucceeded && o != TryFailed && o != TryUnverified && !o.interrupts() {
		return Try{}, errs.New(ErrInvalid, "%.40q is not an outcome of a try", o)
	} else if o == TrySucceeded {
		resume, err := d.pauseDevice(ctx)
		if err != nil {
			return Try{}, err
		}
		defer resume()
	}
	return a.endTry(ctx, d, id, result)
}

func (a *Access) endTry(ctx context.Context, d *entry, id uint64, result TryResult) (ended Try, err error) {
	a.e.collectMappedWrites(d)
	var swapped treeSwap
	err = a.changeCatalog(ctx, mayWrite, journal.Metadata, d, func(c *catalogChange) (err error) {
		if last := d.resume.GetLastTry(); last != nil && last.GetId() == id {
			ended = *a.describeTry(last)
			return nil
		} else if running := d.resume.GetRunning(); running == nil || running.GetId() != id {
			return errs.New(ErrNotFound, "disk %q has no try %d", d.info.Load().GetName(), id)
		}
		try, run := proto.CloneOf(d.resume.GetRunning()), d.try.Load()
		c.savesState = true
		try.Event, try.EndedUnixNano = d.resume.GetEvents()+1, c.now
		try.Outcome, try.Detail = string(result.Outcome), validText(Redact(result.Detail), MaxMessageLength)
		if try.RolledBack = result.Outcome != TrySucceeded; try.GetRolledBack() {
			failed := c.automatic(d, "failed-try-", "left by "+try.GetCommand())
			try.After = failed.GetId()
			c.dropGoodMarks(d, try)
			swapped, err = c.swapTree(d, c.byID[try.GetBefore()], failed)
		} else if result.Good {
			good := c.automatic(d, "verified-", "verified after "+try.GetCommand())
			try.After, good.Good = good.GetId(), true
		}
		c.op.Resume = &record.ResumeChange{Entry: d.id(), Try: try}
		c.after = func() {
			swapped.endStale()
			run.ended, ended = try, *a.describeTry(try)
			d.try.Store(nil)
			close(run.over)
		}
		return err
	})
	if err != nil {
		return Try{}, err
	}
	return ended, swapped.tellCaches(d)
}

func (a *Access) awaitEnd(ctx context.Context, run *tryRun) {
	select {
	case <-run.over:
	case <-ctx.Done():
	case <-a.ended.Done():
	}
}

// outcomeOf rolls a try back unless it is over. It reports false if the engine, or the disk, is gone first.
func (a *Access) outcomeOf(d *entry, run *tryRun) (Try, bool) {
	select {
	case <-run.over:
	default:
		a.e.undoOrphan(d, run, "its process ended, or lost touch with the server")
	}
	select {
	case <-run.over:
	default:
		return Try{}, false
	}
	if run.ended == nil || a.e.store.SyncAll() != nil {
		return Try{}, false
	}
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	return *a.describeTry(run.ended), true
}

// The command of a try that has lost its process may take a moment to die, and what it wrote after the rollback would
// stay. So that waits until the disk has been quiet for quietTime, or for longestWait.
const quietTime, longestWait = 200 * time.Millisecond, 3 * time.Second

// undoOrphan goes on until the try is over, or the engine or the disk is gone.
func (e *Engine) undoOrphan(d *entry, run *tryRun, why string) {
	run.orphaned.Store(true)
	if d.awaitGrace(e.life) != nil {
		return
	}
	for began, last := time.Now(), int64(-1); last != d.lastWrite.Load() && time.Since(began) < longestWait; {
		if last = d.lastWrite.Load(); !e.life.Await(time.After(quietTime), run.over) {
			return
		}
	}
	for logged := false; ; logged = true {
		err := e.undo(d, run, why)
		if err == nil || store.IsEnding(err) || errors.Is(err, ErrNotFound) {
			return
		} else if !logged {
			e.opts.Log.Error("an interrupted try cannot be rolled back yet", "disk", d.info.Load().GetName(), "error", err)
		}
		if !e.life.Await(time.After(time.Second), run.over) {
			return
		}
	}
}

func (e *Engine) undo(d *entry, run *tryRun, why string) error {
	return e.life.Run(func() error {
		_, err := e.actingFor(d).endTry(e.life, d, run.begun.GetId(), TryResult{Outcome: TryCrashed, Detail: why})
		if err == nil {
			e.opts.Log.Warn("rolled back an interrupted try", "disk", d.info.Load().GetName(), "reason", why)
		}
		return err
	})
}

// undoTriesOfLastRun is the end of a start. It leaves for later only a disk whose clients may still be replaying,
// or whose tenant's bucket it would have to wait for.
func (e *Engine) undoTriesOfLastRun() {
	const why = "the server stopped"
	e.mu.Lock()
	disks := e.catalog.those(func(d *entry) bool { return d.resume.GetRunning() != nil && !isDeleted(d.info.Load()) })
	for _, d := range disks {
		d.orphanRunningTry()
	}
	e.mu.Unlock()
	for _, d := range disks {
		if run := d.try.Load(); !e.opts.ReadOnly && (d.grace.Load() != nil || d.account.Bucket != nil || e.undo(d, run, why) != nil) {
			go e.undoOrphan(d, run, why)
		}
	}
}

// awaitOrphanedTry lets a rollback that is on its way happen first.
func (d *entry) awaitOrphanedTry(ctx context.Context) error {
	if run := d.try.Load(); run != nil && run.orphaned.Load() && !d.account.e.opts.ReadOnly {
		select {
		case <-run.over:
		case <-time.After(LeaseTime + longestWait):
		case <-ctx.Done():
		}
	}
	return d.account.e.life.Check(ctx)
}

// describeTry needs Engine.mu.
func (a *Access) describeTry(t *record.Try) *Try {
	if t == nil {
		return nil
	}
	return &Try{
		ID: t.GetId(), Command: t.GetCommand(), BeganAt: timeOf(t.GetBeganUnixNano()), Before: a.refOf(t.GetBefore()),
		Outcome: Outcome(t.GetOutcome()), Detail: t.GetDetail(), EndedAt: timeOf(t.GetEndedUnixNano()), RolledBack: t.GetRolledBack(),
		After: a.refOf(t.GetAfter()),
	}
}
