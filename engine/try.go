package engine

import (
	"context"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

type (
	// Try describes a try: its ID, Key and Command, the checkpoints from Before and After it, its Outcome, and whether
	// it was RolledBack.
	Try = history.Try
	// TryOptions give a try's Command, for the report, and the Machine whose sessions it may roll back.
	TryOptions = history.TryOptions
	// TryResult is the Outcome of a try's command, with a Detail for the report. Good checkpoints a success, and marks
	// it.
	TryResult = history.TryResult
	// Outcome is how a try ended.
	Outcome = volume.Outcome

	// ResumeReport is what an agent needs to know before it goes on with a disk: its LastSession, its changes
	// SinceGood, its RunningTry and LastTry, when the store was Flushed, and any Fault.
	ResumeReport = history.ResumeReport
	// LastSession says how the last session that could write a disk Ended, the time that its writes SurvivedUntil, and
	// which files it had OpenForWrite.
	LastSession = history.LastSession
	// Ending is how a session ended.
	Ending = history.Ending
)

// The outcomes of a try. Every one but the first rolls back.
const (
	TrySucceeded = volume.TrySucceeded
	TryFailed    = volume.TryFailed
	// TryUnverified means that the command succeeded, and then a check of its work failed.
	TryUnverified = volume.TryUnverified
	TrySignalled  = volume.TrySignalled
	TryTimedOut   = volume.TryTimedOut
	TryCrashed    = volume.TryCrashed
)

// The endings of a session.
const (
	// EndedNever is for a disk on which no session has ended.
	EndedNever = history.EndedNever
	// EndedClean means that the session was closed with no file open for writing, and that all its writes are there.
	EndedClean = history.EndedClean
	// EndedInterrupted means that it was closed under its users, as by a forced unmount or a server that stopped.
	EndedInterrupted = history.EndedInterrupted
	// EndedCrash means that its server or its client died, or fell silent.
	EndedCrash = history.EndedCrash
	// EndedFenced means that it lost the right to write: to force, to a take-over, or with its token.
	EndedFenced = history.EndedFenced
	// EndedRestored means that the store was restored from its bucket, or from one replica, which may have lacked the
	// session's last writes.
	EndedRestored = history.EndedRestored
)

// WithinTries returns a context for a request that is part of some tries. Keys lists theirs, with commas between them.
func WithinTries(ctx context.Context, keys string) context.Context {
	return volume.WithinTries(ctx, keys)
}

// TriesOf returns the keys that WithinTries put in a context.
func TriesOf(ctx context.Context) string { return strings.Join(volume.TryKeysOf(ctx), ",") }

// BeginTry checkpoints a disk, to which the disk returns unless EndTry is told of success. If ctx ends first, that is
// taken for a crash. Ended gets the try once it is over, or is closed if the engine closes first.
//
// A disk has one try at a time, and refuses it while another machine or a second mount can write. Until the try ends,
// any request without its key that would change the disk's files fails with ErrTryRunning, and a new writable mount
// without its key fails with ErrBusy. WithinTries adds the key to a context.
//
// A session counts as a mount only if its OpenOptions name a Machine. One that names none needs no key if the try's own
// caller opens it, and its writes are rolled back with the try.
func (a *Access) BeginTry(ctx context.Context, disk string, opts TryOptions) (begun Try, ended <-chan Try, err error) {
	defer a.audit(&err, "begin try", disk)
	return a.engine.history.BeginTry(ctx, a.caller, disk, opts)
}

// EndTry keeps a try's changes, or rolls them back and keeps them in a checkpoint. If the try is the last that ended,
// EndTry changes nothing and says how it ended, which may not be as the caller wanted.
func (a *Access) EndTry(ctx context.Context, disk string, id uint64, result TryResult) (_ Try, err error) {
	defer a.audit(&err, "end try", disk, "outcome", result.Outcome)
	return a.engine.history.EndTry(ctx, a.caller, disk, id, result)
}

// ResumeReport returns a disk's report.
func (a *Access) ResumeReport(ctx context.Context, disk string) (r ResumeReport, err error) {
	defer a.auditRefusal(&err, "report", disk)
	r, err = a.engine.history.ResumeReport(ctx, a.caller, disk)
	if err == nil {
		r.Flushed, r.Fault = a.flushedTime(), a.tenantFault()
	}
	return r, err
}
