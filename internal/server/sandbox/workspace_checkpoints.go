package sandbox

import (
	"context"
	"fmt"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// This file makes and uses the checkpoints of writable workspaces. Several sandboxes may mount one disk, so the label
// of a capture's checkpoint holds the sandbox's id, and the name of a kept one starts with the sandbox's name.

// workspaceCheckpointTTL is longer than any sandbox lasts. The host removes these checkpoints itself, and a merge or a
// try relies on no checkpoint that has a time to live.
const workspaceCheckpointTTL = 100 * 365 * 24 * time.Hour

func (b *box) checkpointWorkspace(
	ctx context.Context, request *coppicev1.CreateCheckpointRequest, saved *record.WorkspaceState,
) error {
	request.Ttl = durationpb.New(workspaceCheckpointTTL)
	made, err := b.store.CreateCheckpoint(ctx, request)
	if err == nil {
		saved.Checkpoint = request.GetDisk() + "@" + request.GetName()
		saved.CheckpointCreated = made.GetCheckpoint().GetCreated()
	}
	return err
}

// checkpointOpenFiles keeps the content of a guest's open files, which others may remove while it is paused. It does
// nothing for a disk that has gone, since the guest's memory must still be stored.
func (b *box) checkpointOpenFiles(
	ctx context.Context, w *coppicev1.Workspace, name string, saved *record.WorkspaceState,
) error {
	if err := requireSame(ctx, b.store, w.GetRef(), b.diskOf(w).GetCreated()); err != nil {
		return ignoreCode(connect.CodeNotFound, err)
	}
	return b.checkpointWorkspace(ctx, &coppicev1.CreateCheckpointRequest{
		Disk: w.GetRef(), Name: name, Message: "keeps the open files of the sandbox " + b.name,
		Labels: map[string]string{OwnLabel: b.rec.GetId()},
	}, saved)
}

// dropWorkspaceCheckpoints removes those of earlier captures.
func (b *box) dropWorkspaceCheckpoints(keep string) {
	ctx := context.Background()
	for _, w := range b.writableWorkspaces() {
		all, _ := b.store.ListCheckpoints(ctx, &coppicev1.ListCheckpointsRequest{Disk: w.GetRef()})
		for _, c := range all.GetCheckpoints() {
			isWanted := c.GetName() == keep || c.GetGood() || c.GetImage() || c.GetExpires() == nil ||
				keep != "" && b.resumesWith(w.GetRef()+"@"+c.GetName())
			if c.GetLabels()[OwnLabel] == b.rec.GetId() && !isWanted {
				_ = b.purgeCheckpoint(ctx, w.GetRef(), c.GetName()) // One that is in use stays until the next call.
			}
		}
	}
}

// resumesWith reports whether a paused sandbox's snapshot has a checkpoint of a workspace.
func (b *box) resumesWith(ref string) bool {
	return slices.ContainsFunc(b.rec.GetSnapshot().GetWorkspaces(),
		func(saved *record.WorkspaceState) bool { return saved.GetCheckpoint() == ref })
}

// eachWritable calls visit for each writable workspace that a snapshot has, until one fails.
func (b *box) eachWritable(
	snapshot *record.Snapshot, visit func(*coppicev1.Workspace, *record.WorkspaceState) error,
) error {
	for _, w := range b.writableWorkspaces() {
		for _, saved := range snapshot.GetWorkspaces() {
			if saved.GetPath() != w.GetPath() {
				continue
			}
			if err := visit(w, saved); err != nil {
				return fmt.Errorf("the workspace %s: %w", w.GetRef(), err)
			}
		}
	}
	return nil
}

// keepWorkspaces checkpoints the writable workspaces for a snapshot that is kept under a name, all or none.
func (b *box) keepWorkspaces(ctx context.Context, named *record.Snapshot) error {
	for _, saved := range named.GetWorkspaces() {
		saved.Checkpoint, saved.CheckpointCreated = "", nil
	}
	err := b.eachWritable(named, func(w *coppicev1.Workspace, saved *record.WorkspaceState) error {
		if err := b.verifyWorkspace(ctx, w); err != nil {
			return err
		}
		found, err := b.store.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: w.GetRef()})
		if err != nil {
			return err
		}
		if link := found.GetDisk().GetLink(); link != nil && !link.GetPrivate() {
			return refused("a rollback would rewrite its linked bucket; fork the sandbox, which branches it")
		}
		return withFreeName(b.name, named.GetCheckpoint(), func(name string) error {
			return b.checkpointWorkspace(ctx, &coppicev1.CreateCheckpointRequest{
				Disk: w.GetRef(), Name: name,
				Message: fmt.Sprintf("goes with the checkpoint %s of the sandbox %s", named.GetCheckpoint(), b.name),
			}, saved)
		})
	})
	if err != nil {
		b.forgetWorkspaces(ctx, named)
	}
	return err
}

// forgetWorkspaces removes the checkpoints that keepWorkspaces has made. One from which the sandbox has yet to resume
// holds its open files, so that is left to be dropped like any capture's.
func (b *box) forgetWorkspaces(ctx context.Context, named *record.Snapshot) {
	b.removeWorkspaceCheckpoints(ctx, named, true)
}

func (b *box) removeWorkspaceCheckpoints(ctx context.Context, named *record.Snapshot, purge bool) {
	for _, saved := range named.GetWorkspaces() {
		if saved.GetCheckpoint() == "" {
			continue
		}
		err := requireSame(ctx, b.store, saved.GetCheckpoint(), saved.GetCheckpointCreated())
		if err == nil && purge && b.resumesWith(saved.GetCheckpoint()) {
			_, err = b.store.Update(ctx, &coppicev1.UpdateRequest{
				Ref: saved.GetCheckpoint(), Labels: map[string]string{OwnLabel: b.rec.GetId()},
			})
		} else if err == nil {
			_, err = b.store.Remove(b.pastGuard(ctx),
				&coppicev1.RemoveRequest{Ref: saved.GetCheckpoint(), Purge: purge, NoWait: true})
		}
		b.logFailure(ignoreCode(connect.CodeNotFound, err))
	}
}

// verifyKept refuses a snapshot that is kept under a name, unless all of its checkpoints are still there.
func (b *box) verifyKept(ctx context.Context, named *record.Snapshot) error {
	if err := b.verifyCheckpoints(ctx, named); err != nil {
		return err
	}
	if err := b.verifyWorkspaces(ctx); err != nil {
		return err
	}
	return b.eachWritable(named, func(_ *coppicev1.Workspace, saved *record.WorkspaceState) error {
		err := requireSame(ctx, b.store, saved.GetCheckpoint(), saved.GetCheckpointCreated())
		if isCode(err, connect.CodeNotFound) {
			return refused("its checkpoint %s has been removed", saved.GetCheckpoint())
		}
		return err
	})
}

// rollBackWorkspaces returns the writable workspaces to a kept snapshot. It returns the checkpoints that hold them as
// they were.
func (b *box) rollBackWorkspaces(ctx context.Context, named *record.Snapshot) (before []string, err error) {
	err = b.eachWritable(named, func(w *coppicev1.Workspace, saved *record.WorkspaceState) error {
		undone, err := b.store.Rollback(ctx, &coppicev1.RollbackRequest{Ref: saved.GetCheckpoint()})
		before = append(before, w.GetRef()+"@"+undone.GetSaved().GetName())
		return err
	})
	return before, err
}
