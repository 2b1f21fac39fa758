package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// A sandbox's checkpoint is a snapshot that is kept under a name. Its disks have checkpoints of that name, without the
// label that would have the next capture drop them.

const maxCheckpoints = 1000

func (h service) CheckpointSandbox(
	ctx context.Context, r *coppicev1.CheckpointSandboxRequest,
) (*coppicev1.CheckpointSandboxResponse, error) {
	name := cmp.Or(r.GetCheckpoint(), "saved-"+newID()[:12])
	if err := engine.CheckName(name); err != nil {
		return nil, err
	}
	_, err := h.change(ctx, r.GetName(), func(b *box, s *session) error {
		return b.keepCheckpoint(context.WithoutCancel(ctx), s, name, forKeeping)
	})
	return &coppicev1.CheckpointSandboxResponse{Checkpoint: name}, err
}

// purpose says what a checkpoint is for.
type purpose int

const (
	forKeeping purpose = iota
	forTry             // The try begins with the checkpoint, so the sandbox must be running.
)

// keepCheckpoint checkpoints a running or paused sandbox.
func (b *box) keepCheckpoint(ctx context.Context, s *session, name string, why purpose) error {
	if err := b.requireNoTry(ctx, s); err != nil {
		return err
	}
	keep := func(snapshot *record.Snapshot) error {
		b.dropCheckpoints(snapshot.GetCheckpoint()) // One that was removed while in use may still have the name.
		if why == forTry {
			return s.beginTryAt(ctx, snapshot, name)
		}
		return b.nameSnapshot(ctx, snapshot, name, why)
	}
	switch {
	case b.rec.GetCheckpoints()[name] != nil:
		return failure(connect.CodeAlreadyExists, "%s already has a checkpoint %s", b.name, name)
	case name == b.rec.GetSnapshot().GetCheckpoint() || s != nil && name == s.mappedCheckpoint:
		return refused("%s is using memory that was stored as %s, so that name is free only after its next pause",
			b.name, name)
	case len(b.rec.GetCheckpoints()) >= maxCheckpoints:
		return failure(connect.CodeResourceExhausted, "a sandbox has at most %d checkpoints", maxCheckpoints)
	case b.state() == statePaused:
		return b.keepPaused(ctx, keep)
	case s == nil:
		return refused("%s has %s, so it has no memory to keep; checkpoint its disk, or start it", b.name, b.state())
	}
	if err := s.capture(keep); err != nil {
		return err
	}
	s.pagesCheckpoint = name // It is the machine disk's latest checkpoint, and has the same content.
	s.resumeAfterCapture()
	s.dropCheckpoints(name)
	return nil
}

// keepPaused calls keep once both disks are as they were at a paused sandbox's snapshot.
func (b *box) keepPaused(ctx context.Context, keep func(*record.Snapshot) error) error {
	if err := b.verify(ctx); err != nil {
		return err
	}
	undone, err := b.store.Rollback(ctx,
		&coppicev1.RollbackRequest{Ref: b.machineDisk() + "@" + b.rec.GetSnapshot().GetCheckpoint()})
	if err != nil {
		return err
	}
	b.logFailure(b.purgeCheckpoint(ctx, b.machineDisk(), undone.GetSaved().GetName()))
	return keep(b.rec.GetSnapshot())
}

func (b *box) purgeCheckpoint(ctx context.Context, disk, name string) error {
	_, err := b.store.Remove(ctx, &coppicev1.RemoveRequest{Ref: disk + "@" + name, Purge: true, NoWait: true})
	return err
}

// nameSnapshot checkpoints both disks, which must be as they were at a snapshot, and the writable workspaces. It
// records that.
func (b *box) nameSnapshot(ctx context.Context, snapshot *record.Snapshot, name string, why purpose) (err error) {
	checkpoint := func(disk string) (*timestamppb.Timestamp, error) {
		made, err := b.store.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{
			Disk: disk, Name: name, Message: "a checkpoint of a whole sandbox",
		})
		return made.GetCheckpoint().GetCreated(), err
	}
	named := proto.CloneOf(snapshot)
	named.Checkpoint = name
	if err := b.keepWorkspaces(ctx, named); err != nil {
		return err
	}
	if named.RootCreated, err = checkpoint(b.name); err != nil {
		b.forgetWorkspaces(ctx, named)
		return err
	}
	if named.MachineCreated, err = checkpoint(b.machineDisk()); err != nil {
		b.forgetWorkspaces(ctx, named)
		return errors.Join(err, b.purgeCheckpoint(ctx, b.name, name))
	}
	return b.update(func(rec *record.Record) {
		if rec.Checkpoints == nil {
			rec.Checkpoints = map[string]*record.Snapshot{}
		}
		rec.Checkpoints[name], rec.Sandbox.Checkpoints = named, append(rec.Sandbox.Checkpoints, name)
		if why == forTry {
			rec.TryCheckpoint = name
		}
	})
}

func (b *box) findCheckpoint(name string) (*record.Snapshot, error) {
	if snapshot := b.rec.GetCheckpoints()[name]; snapshot != nil {
		return snapshot, nil
	}
	return nil, failure(connect.CodeNotFound,
		"the sandbox %s has no checkpoint %q with its memory; 'coppice sandbox checkpoint' makes one", b.name, name)
}

func (h service) RollbackSandbox(
	ctx context.Context, r *coppicev1.RollbackSandboxRequest,
) (*coppicev1.RollbackSandboxResponse, error) {
	response := &coppicev1.RollbackSandboxResponse{}
	var err error
	response.Sandbox, err = h.change(ctx, r.GetName(), func(b *box, s *session) (err error) {
		name := r.GetCheckpoint()
		if all := b.rec.GetSandbox().GetCheckpoints(); name == "" && len(all) > 0 {
			name = all[len(all)-1]
		}
		response.Saved, err = b.rollBack(context.WithoutCancel(ctx), s, name, "it was rolled back to "+name)
		return err
	})
	return response, err
}

// rollBack returns a sandbox to a checkpoint, and resumes it if it has a session. That ends any try. It returns the
// checkpoints that hold its disks as they were.
//
// The record changes first. After a crash, the sandbox is then paused with memory that it refuses to resume until its
// root disk has been rolled back too.
func (b *box) rollBack(ctx context.Context, s *session, name, why string) (saved []string, err error) {
	snapshot, err := b.findCheckpoint(name)
	if err != nil {
		return nil, err
	}
	if err := b.verifyKept(ctx, snapshot); err != nil {
		return nil, err
	}
	undoesTry := name == b.rec.GetTryCheckpoint() // The tries of its workspaces then roll them back, or have done so.
	if !undoesTry && (s == nil || s.tries == nil) {
		if err := b.refuseOthersTries(ctx); err != nil {
			return nil, err
		}
	}
	deadline := b.rec.GetSandbox().GetDeadline()
	if s != nil {
		s.logFailure(s.callAgent(guest.Request{Freeze: s.wakeID})) // This puts its last writes in what is saved.
	}
	err = b.update(func(rec *record.Record) { markPaused(rec, snapshot, rolledBackReport(why, snapshot)) })
	if s != nil && err != nil {
		s.logFailure(s.callAgent(s.wakeRequest(nil)))
	}
	if err != nil {
		return nil, err
	}
	if s != nil {
		s.release(failure(connect.CodeAborted, "%s was rolled back", b.name))
		saved = s.leftByTry
	}
	if !undoesTry {
		if saved, err = b.rollBackWorkspaces(ctx, snapshot); err != nil {
			return nil, fmt.Errorf("the rollback of %s has not finished, so run it again: %w", b.name, err)
		}
	}
	// A host that has died may still hold the disk's lease.
	undone, err := b.store.Rollback(ctx, &coppicev1.RollbackRequest{Ref: b.name + "@" + name, Force: true})
	if err != nil {
		return nil, err
	}
	if err := b.forgetTry(ctx, nil); err != nil {
		return nil, err
	}
	b.dropCheckpoints(name)
	if s != nil { // If this fails, the sandbox stays paused, and its next call says why.
		b.logFailure(b.resumeUntil(ctx, deadline))
	}
	return slices.Insert(saved, 0, b.name+"@"+undone.GetSaved().GetName()), nil
}

// resumeUntil resumes a sandbox without giving it a new session limit.
func (b *box) resumeUntil(ctx context.Context, deadline *timestamppb.Timestamp) error {
	if err := b.launch(ctx); err != nil || deadline == nil {
		return err
	}
	return b.h.session(b.key).update(func(rec *record.Record) { rec.Sandbox.Deadline = deadline })
}

func (h service) RemoveSandboxCheckpoint(
	ctx context.Context, r *coppicev1.RemoveSandboxCheckpointRequest,
) (*coppicev1.RemoveSandboxCheckpointResponse, error) {
	_, err := h.change(ctx, r.GetName(), func(b *box, s *session) error {
		if _, err := b.findCheckpoint(r.GetCheckpoint()); err != nil {
			return err
		}
		if r.GetCheckpoint() == b.rec.GetTryCheckpoint() {
			return refused("%s is in use by a try", r.GetCheckpoint())
		}
		return b.forgetCheckpoint(context.WithoutCancel(ctx), s, r.GetCheckpoint())
	})
	return &coppicev1.RemoveSandboxCheckpointResponse{}, err
}

// forgetCheckpoint removes a checkpoint from the record, and leaves those of its disks to be dropped like any
// capture's. That waits until the sandbox no longer runs on them.
func (b *box) forgetCheckpoint(ctx context.Context, s *session, name string) error {
	named := b.rec.GetCheckpoints()[name]
	if err := b.update(func(rec *record.Record) {
		delete(rec.Checkpoints, name)
		rec.Sandbox.Checkpoints = slices.DeleteFunc(rec.Sandbox.Checkpoints, func(n string) bool { return n == name })
		if rec.GetTryCheckpoint() == name {
			rec.TryCheckpoint = ""
		}
	}); err != nil {
		return err
	}
	for _, disk := range []string{b.name, b.machineDisk()} {
		_, err := b.store.Update(ctx,
			&coppicev1.UpdateRequest{Ref: disk + "@" + name, Labels: map[string]string{OwnLabel: b.name}})
		b.logFailure(ignoreCode(connect.CodeNotFound, err))
	}
	b.forgetWorkspaces(ctx, named)
	inUse := b.rec.GetSnapshot().GetCheckpoint()
	if s != nil {
		inUse = cmp.Or(s.pagesCheckpoint, s.mappedCheckpoint)
	}
	b.dropCheckpoints(inUse)
	return nil
}
