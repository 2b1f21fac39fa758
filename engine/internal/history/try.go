package history

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A try begins in the op of the checkpoint that it starts from, and ends in the op that keeps or undoes its changes. So
// a try that a start finds still running is rolled back. Package volume decides who may write meanwhile.

// Try describes a try.
type Try struct {
	ID uint64
	// Key is set only by BeginTry. The try's own requests carry it: see WithinTries.
	Key     string
	Command string
	BeganAt time.Time
	// Before is the checkpoint that the try began from, while that exists.
	Before vfs.Ref

	// The rest are set once the try has ended.
	Outcome    volume.Outcome
	Detail     string
	EndedAt    time.Time
	RolledBack bool
	// After is the checkpoint of the state that the try left, if that was rolled back or marked good.
	After vfs.Ref
}

// describeTry returns nil for nil. It needs the catalog locked.
func (h *History) describeTry(caller *auth.Caller, t *record.Try) *Try {
	if t == nil {
		return nil
	}
	return &Try{
		ID: t.GetId(), Command: t.GetCommand(), Outcome: volume.Outcome(t.GetOutcome()), Detail: t.GetDetail(),
		BeganAt: record.Time(t.GetBeganUnixNano()),
		EndedAt: record.Time(t.GetEndedUnixNano()), RolledBack: t.GetRolledBack(),
		Before: h.Catalog.RefFor(caller, t.GetBefore()), After: h.Catalog.RefFor(caller, t.GetAfter()),
	}
}

// TryOptions describe a new try.
type TryOptions struct {
	// Command is for the report, and is cut to MaxMessageLength. Any token in it is hidden.
	Command string
	// Machine is a prefix of the Machine of each session that the try may roll back. Empty allows any.
	Machine string
}

// forReport makes a caller's text fit to be stored.
func forReport(text string) string {
	return volume.Truncate(errs.Redact(text), catalog.MaxMessageLength)
}

// BeginTry checkpoints a disk, to which the disk returns unless EndTry is told of success before ctx ends.
func (h *History) BeginTry(
	ctx context.Context, caller *auth.Caller, name string, opts TryOptions,
) (begun Try, ended <-chan Try, err error) {
	c := h.Catalog
	disk, err := c.LookUp(ctx, caller, vfs.Ref{Disk: name}, auth.MayWrite)
	if err != nil {
		return begun, nil, err
	}
	if disk.IsLinkedDisk() {
		return begun, nil, errs.New(errs.ErrInvalid,
			"%q cannot be rolled back, since that would rewrite its linked bucket; try on a branch, and merge that",
			name)
	}
	if err := disk.AwaitOrphanedTry(ctx); err != nil {
		return begun, nil, err
	}

	var running *volume.Try
	try := &record.Try{Command: forReport(opts.Command), Machine: volume.Truncate(opts.Machine, vfs.MaxHolder)}
	request := catalog.Request{
		Right: auth.MayWrite, Priority: journal.Metadata, Disk: disk, KeepsTree: true, NeedsMappedWrites: true,
	}
	err = c.Change(ctx, caller, request, func(ch *catalog.Change) error {
		if err := disk.AdmitTry(try.GetMachine()); err != nil {
			return err
		}
		before := h.addAutomaticIfChanged(ch, disk, "before-try-", "before "+try.GetCommand())
		try.Id, try.BeganUnixNano = disk.Resume().GetEvents()+1, ch.Now
		try.Before, try.LastId = before.GetId(), ch.NewestID()
		ch.Op.Resume = &record.ResumeChange{Entry: disk.ID(), Try: try}
		ch.After = func() {
			running, begun = disk.StartTry(caller.Identity()), *h.describeTry(caller, try)
			begun.Key = disk.TryKey(try)
		}
		return nil
	})
	if running == nil {
		return begun, nil, err
	}
	// If only the op's sync has failed, the try has begun but its caller will not run it. It is then rolled back at
	// once.
	callerWillRun, result := err == nil, make(chan Try, 1)
	go func() {
		defer close(result)
		if callerWillRun {
			select {
			case <-running.Over():
			case <-ctx.Done():
			case <-caller.Context().Done():
			}
		}
		if over, ok := h.outcomeOf(caller, disk, running); ok {
			result <- over
		}
	}()
	return begun, result, err
}

// outcomeOf rolls a try back unless it is over. It reports false if the engine or the disk is gone first.
func (h *History) outcomeOf(caller *auth.Caller, disk *catalog.Entry, try *volume.Try) (Try, bool) {
	select {
	case <-try.Over():
	default:
		h.undoWhenQuiet(disk, try, "its process ended, or lost touch with the server")
	}
	if try.Ended() == nil || h.Store.SyncAll() != nil {
		return Try{}, false
	}
	h.Catalog.RLock()
	defer h.Catalog.RUnlock()
	return *h.describeTry(caller, try.Ended()), true
}

// TryResult is what became of a try's command.
type TryResult struct {
	Outcome volume.Outcome
	// Detail is for the report, as in "exit status 1".
	Detail string
	// Good checkpoints a success, and marks that checkpoint good.
	Good bool
}

// EndTry keeps a try's changes, or rolls them back and keeps them in a checkpoint.
func (h *History) EndTry(
	ctx context.Context, caller *auth.Caller, name string, id uint64, result TryResult,
) (Try, error) {
	disk, err := h.Catalog.LookUp(ctx, caller, vfs.Ref{Disk: name}, auth.MayWrite)
	if err != nil {
		return Try{}, err
	}
	switch outcome := result.Outcome; {
	case outcome == volume.TrySucceeded:
		resume, err := disk.Leases.Gather(ctx)
		if err != nil {
			return Try{}, err
		}
		defer resume()
	case outcome != volume.TryFailed && outcome != volume.TryUnverified && !volume.Interrupted(outcome):
		return Try{}, errs.New(errs.ErrInvalid, "%.40q is not an outcome of a try", outcome)
	}
	return h.endTry(ctx, caller, disk, id, result)
}

func (h *History) endTry(
	ctx context.Context, caller *auth.Caller, disk *catalog.Entry, id uint64, result TryResult,
) (ended Try, err error) {
	var swap volume.Swap
	request := catalog.Request{
		Right: auth.MayWrite, Priority: journal.Metadata, Disk: disk, KeepsTree: result.Outcome == volume.TrySucceeded,
		NeedsMappedWrites: true,
	}
	err = h.Catalog.Change(ctx, caller, request, func(ch *catalog.Change) (err error) {
		resume := disk.Resume()
		if last := resume.GetLastTry(); last != nil && last.GetId() == id {
			ended = *h.describeTry(caller, last)
			return nil
		}
		if running := resume.GetRunning(); running == nil || running.GetId() != id {
			return errs.New(errs.ErrNotFound, "disk %q has no try %d", disk.Name(), id)
		}
		try := proto.CloneOf(resume.GetRunning())
		try.Event, try.EndedUnixNano = resume.GetEvents()+1, ch.Now
		try.Outcome, try.Detail = string(result.Outcome), forReport(result.Detail)
		try.RolledBack = result.Outcome != volume.TrySucceeded
		switch {
		case try.GetRolledBack():
			failed := h.addAutomatic(ch, disk, "failed-try-", "left by "+try.GetCommand())
			try.After = failed.GetId()
			ch.DropGoodMarks(disk, try)
			swap, err = rollBack(ch, disk, h.Catalog.Entry(try.GetBefore()), failed)
		case result.Good:
			verified := h.addAutomatic(ch, disk, "verified-", "verified after "+try.GetCommand())
			try.After, verified.Good = verified.GetId(), true
		}
		ch.SavesState = true
		ch.Op.Resume = &record.ResumeChange{Entry: disk.ID(), Try: try}
		ch.After = func() {
			swap.EndStaleFiles()
			ended = *h.describeTry(caller, try)
			disk.FinishTry()
		}
		return err
	})
	if err != nil {
		return Try{}, err
	}
	return ended, swap.TellCaches()
}
