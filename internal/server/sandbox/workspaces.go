package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// A workspace is a files disk that a guest mounts. The disk is not part of the sandbox: others may change it at any
// time, and it outlasts the sandbox. This file decides which disks a sandbox has.

const maxWorkspaces, maxWorkspacePath = 8, 1024

// guestsOwnPaths are where a guest has mounts that its agent needs.
var guestsOwnPaths = []string{"/dev", "/proc", "/run/coppice", "/sys"}

func (b *box) workspaces() []*coppicev1.Workspace { return b.rec.GetSandbox().GetWorkspaces() }

func (b *box) writableWorkspaces() []*coppicev1.Workspace {
	return slices.DeleteFunc(slices.Clone(b.workspaces()), (*coppicev1.Workspace).GetReadOnly)
}

func (b *box) diskOf(w *coppicev1.Workspace) *record.WorkspaceDisk {
	return b.rec.GetWorkspaceDisks()[w.GetPath()]
}

// isWithin reports whether a clean path is a directory, or is below it.
func isWithin(name, dir string) bool { return dir == "/" || strings.HasPrefix(name+"/", dir+"/") }

// addWorkspaces checks that the caller may mount some workspaces, and adds them to a new sandbox's record.
func (h *Host) addWorkspaces(ctx context.Context, rec *record.Record, wanted []*coppicev1.Workspace) error {
	if len(rec.GetSandbox().GetWorkspaces())+len(wanted) > maxWorkspaces {
		return invalid("a sandbox has at most %d workspaces", maxWorkspaces)
	}
	// A workspace is mounted before those that lie within it.
	outerFirst := func(a, b *coppicev1.Workspace) int {
		return cmp.Compare(path.Clean(a.GetPath()), path.Clean(b.GetPath()))
	}
	for _, given := range slices.SortedFunc(slices.Values(wanted), outerFirst) {
		w := &coppicev1.Workspace{Ref: given.GetRef(), Path: path.Clean(given.GetPath()), ReadOnly: given.GetReadOnly()}
		disk, err := h.admitWorkspace(ctx, w)
		if err == nil {
			err = checkPlace(w, rec.GetSandbox().GetWorkspaces())
		}
		if err != nil {
			return fmt.Errorf("the workspace %.80s: %w", w.GetRef(), err)
		}
		if rec.WorkspaceDisks == nil {
			rec.WorkspaceDisks = map[string]*record.WorkspaceDisk{}
		}
		rec.Sandbox.Workspaces, rec.WorkspaceDisks[w.GetPath()] = append(rec.Sandbox.Workspaces, w), disk
	}
	return nil
}

func checkPlace(w *coppicev1.Workspace, earlier []*coppicev1.Workspace) error {
	at := w.GetPath()
	if !path.IsAbs(at) || len(at) > maxWorkspacePath || strings.ContainsFunc(at, unicode.IsControl) {
		return invalid("its path must be absolute, and one line of at most %d bytes", maxWorkspacePath)
	}
	for _, own := range guestsOwnPaths {
		if isWithin(at, own) || isWithin(own, at) {
			return invalid("it cannot be at %s, since the guest needs %s", at, own)
		}
	}
	for _, other := range earlier {
		if isWithin(other.GetPath(), at) {
			return invalid("at %s it would hide the workspace %s", at, other.GetRef())
		}
		if other.GetRef() == w.GetRef() {
			return invalid("it is already mounted at %s", other.GetPath())
		}
	}
	return nil
}

// admitWorkspace checks a workspace against the caller's rights. It makes one read-only if it cannot be written.
func (h *Host) admitWorkspace(ctx context.Context, w *coppicev1.Workspace) (*record.WorkspaceDisk, error) {
	c := callerOf(ctx)
	ref, err := engine.ParseRef(w.GetRef())
	if err != nil {
		return nil, err
	}
	created, err := createdOf(ctx, c.Client, w.GetRef())
	if err != nil {
		return nil, err
	}
	store, err := h.operator(c.status.GetTenant())
	if err != nil {
		return nil, err
	}
	found, err := store.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: ref.Disk})
	if err != nil {
		return nil, err
	}
	if found.GetDisk().GetKind() == string(engine.KindBlock) {
		return nil, invalid("it is a block disk, and a workspace must be a files disk")
	}
	if err := requireLasting(ctx, c.Client, ref); err != nil {
		return nil, err
	}
	w.ReadOnly = w.GetReadOnly() || ref.Checkpoint != "" || found.GetDisk().GetLink().GetReadOnly()
	return &record.WorkspaceDisk{Created: created, FirstName: ref.Disk}, c.require(mayWrite, "")
}

// requireLasting refuses a checkpoint that the server would remove by itself while the sandbox is paused.
func requireLasting(ctx context.Context, as *client.Client, ref engine.Ref) error {
	if ref.Checkpoint == "" {
		return nil
	}
	found, err := findDiskCheckpoint(ctx, as, ref.String())
	if found.GetAutomatic() || found.GetExpires() != nil {
		return refused("it will expire, and the sandbox could then not be resumed; "+
			"to keep it, run 'coppice set %s --ttl 0'", ref)
	}
	return err
}

// createdOf returns when a disk or a checkpoint was made, if a client may read it.
func createdOf(ctx context.Context, as *client.Client, ref string) (*timestamppb.Timestamp, error) {
	if ref == diskOfRef(ref) {
		found, err := as.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: ref})
		return found.GetDisk().GetCreated(), err
	}
	found, err := findDiskCheckpoint(ctx, as, ref)
	return found.GetCreated(), err
}

func findDiskCheckpoint(ctx context.Context, as *client.Client, ref string) (*coppicev1.Checkpoint, error) {
	disk, checkpoint, _ := strings.Cut(ref, "@")
	all, err := as.ListCheckpoints(ctx, &coppicev1.ListCheckpointsRequest{Disk: disk})
	for _, c := range all.GetCheckpoints() {
		if c.GetName() == checkpoint {
			return c, nil
		}
	}
	return nil, cmp.Or(err, failure(connect.CodeNotFound, "there is no checkpoint %s", ref))
}

// requireSame fails with CodeNotFound unless a ref still names what was made at some time, and a client may read that.
func requireSame(ctx context.Context, as *client.Client, ref string, created *timestamppb.Timestamp) error {
	now, err := createdOf(ctx, as, ref)
	if err == nil && !proto.Equal(now, created) {
		return failure(connect.CodeNotFound, "%s has been replaced by another of that name", ref)
	}
	return err
}

// verifyWorkspace refuses a workspace whose disk has gone.
func (b *box) verifyWorkspace(ctx context.Context, w *coppicev1.Workspace) error {
	err := requireSame(ctx, b.store, w.GetRef(), b.diskOf(w).GetCreated())
	if isCode(err, connect.CodeNotFound) {
		return refused("%[1]s, which %[2]s mounts at %[3]s, has been removed; bring it back with "+
			"'coppice restore %[1]s', or create another sandbox from the disk %[2]s", w.GetRef(), b.name, w.GetPath())
	}
	return err
}

func (b *box) verifyWorkspaces(ctx context.Context) error {
	for _, w := range b.workspaces() {
		if err := b.verifyWorkspace(ctx, w); err != nil {
			return err
		}
	}
	return nil
}

// workspaceBranches holds, by path, the branch of a writable workspace for each fork in order.
type workspaceBranches map[string][]*coppicev1.Disk

// branchWorkspaces branches the writable workspaces with the caller's token, all or none, and checks that the caller
// may read the others. The guest must not be running.
func (b *box) branchWorkspaces(ctx context.Context, plan *forkPlan) error {
	plan.branches = workspaceBranches{}
	for _, w := range b.workspaces() {
		if err := b.branchWorkspace(ctx, w, plan); err != nil {
			b.purgeBranches(ctx, plan.branches)
			return fmt.Errorf("the workspace at %s: %w", w.GetPath(), err)
		}
	}
	return nil
}

func (b *box) branchWorkspace(ctx context.Context, w *coppicev1.Workspace, plan *forkPlan) error {
	c := callerOf(ctx)
	if err := b.verifyWorkspace(ctx, w); err != nil {
		return err
	}
	if !w.GetReadOnly() {
		err := withFreeName(b.diskOf(w).GetFirstName(), cmp.Or(plan.name, newID()[:12]), func(name string) error {
			made, err := c.CreateBranch(context.WithoutCancel(ctx),
				&coppicev1.CreateBranchRequest{Source: w.GetRef(), Name: name, Count: plan.count})
			plan.branches[w.GetPath()] = made.GetDisks()
			return err
		})
		if err != nil {
			return err
		}
	}
	return requireSame(ctx, c.Client, w.GetRef(), b.diskOf(w).GetCreated())
}

// withFreeName calls create with the name FIRST-SECOND, and if that is taken, with a random ending too. The name leaves
// room for a count.
func withFreeName(first, second string, create func(name string) error) error {
	const maxPart = 24
	shorten := func(part string) string { return strings.TrimRight(part[:min(len(part), maxPart)], "-") }
	name := shorten(first) + "-" + shorten(second)
	if err := create(name); !isCode(err, connect.CodeAlreadyExists) {
		return err
	}
	return create(name + "-" + newID()[:6])
}

// purgeBranches removes the branches of forks that could not be made.
func (b *box) purgeBranches(ctx context.Context, branches workspaceBranches) {
	for _, disks := range branches {
		for _, disk := range disks {
			b.logFailure(b.h.purgeDisk(ctx, key{b.tenant, disk.GetName()}))
		}
	}
}

// of returns the branches of one fork, by path.
func (all workspaceBranches) of(fork int) map[string]*coppicev1.Disk {
	own := map[string]*coppicev1.Disk{}
	for at, disks := range all {
		own[at] = disks[fork]
	}
	return own
}

// takeBranches changes a copy of another sandbox's record so that it has its own workspaces.
func takeBranches(rec *record.Record, branches map[string]*coppicev1.Disk) {
	for _, w := range rec.GetSandbox().GetWorkspaces() {
		disk := rec.GetWorkspaceDisks()[w.GetPath()]
		disk.TokenId = ""
		if branch := branches[w.GetPath()]; branch != nil {
			w.Ref, disk.Created = branch.GetName(), branch.GetCreated()
		}
	}
}

// removeBranches deletes a template's writable workspaces, which are all its own branches. They can be restored.
func (b *box) removeBranches(ctx context.Context, as *client.Client) {
	for _, w := range b.writableWorkspaces() {
		err := requireSame(ctx, as, w.GetRef(), b.diskOf(w).GetCreated())
		if err == nil {
			_, err = as.Remove(ctx, &coppicev1.RemoveRequest{Ref: w.GetRef()})
		}
		b.logFailure(ignoreCode(connect.CodeNotFound, err))
	}
}
