package sandbox

import (
	"context"
	"fmt"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// removingHeader is on the request with which a host removes the root disk of a sandbox that it is removing.
const removingHeader = "Coppice-Removing-Sandbox"

// Guard keeps the API's calls on disks from taking what a sandbox or a template cannot do without. It prevents
// accidents, and is not a boundary: a removal that is forced goes through.
//
// A change that can be undone, such as a write to a paused root disk, needs no guard. The stored memory goes with
// checkpoints, and a resume refuses a root disk that differs from its own.
type Guard struct{ records *records }

// NewGuard needs no Host, since a server that runs no sandboxes may still hold some. The options must give an
// administrator's access.
func NewGuard(server client.Options) (*Guard, error) {
	server.Tenant = recordsTenant
	c, err := client.New(server)
	return &Guard{&records{Client: c}}, err
}

// Close closes the guard's connections.
func (g *Guard) Close() { g.records.Close() }

// Vet is called before a request of the control API is served, and may refuse it or amend it.
func (g *Guard) Vet(ctx context.Context, caller *engine.Access, request connect.AnyRequest) error {
	switch r := request.Any().(type) {
	case *coppicev1.RemoveRequest:
		if !r.GetForce() && request.Header().Get(removingHeader) == "" {
			return g.vet(ctx, caller, r.GetRef(), diskUse.vetRemoval)
		}
	case *coppicev1.UpdateRequest:
		if r.GetTtl().AsDuration() > 0 {
			return g.vet(ctx, caller, r.GetRef(), diskUse.vetExpiry)
		}
	case *coppicev1.ResizeDiskRequest:
		return g.vet(ctx, caller, r.GetName(), diskUse.vetResize)
	case *coppicev1.RollbackRequest:
		if !r.GetForce() {
			return g.vet(ctx, caller, r.GetRef(), diskUse.vetRollback)
		}
	case *coppicev1.CreateCheckpointRequest:
		r.IfChanged = r.GetIfChanged() && !followsCapture(ctx, caller, r.GetDisk())
	}
	return nil
}

// followsCapture reports whether a disk's last checkpoint is one that a host will purge. That cannot stand for one
// that a user asks for.
func followsCapture(ctx context.Context, caller *engine.Access, name string) bool {
	disk, err := caller.Disk(ctx, name)
	if err != nil || disk.Edited || disk.Parent.Checkpoint == "" {
		return false
	}
	last, err := caller.DescribeCheckpoint(ctx, disk.Parent)
	return err == nil && last.Labels[OwnLabel] != ""
}

// vet calls check if a ref is of a root disk or a machine disk.
func (g *Guard) vet(ctx context.Context, caller *engine.Access, text string, check func(diskUse) error) error {
	ref, _ := engine.ParseRef(text)
	disk, err := caller.Disk(ctx, ref.Disk)
	if err != nil || disk.Kind != engine.KindBlock {
		return nil //nolint:nilerr // The request itself reports a ref that is bad or out of the caller's reach.
	}
	for _, name := range []string{disk.Name, disk.Labels[OwnLabel]} {
		if engine.CheckName(name) != nil {
			continue
		}
		rec, err := g.records.load(ctx, key{caller.Tenant(), name})
		if err != nil {
			return withCode(fmt.Errorf("find out whether a sandbox needs %s: %w", ref, err))
		}
		use := diskUse{ref, disk, rec}
		if rec != nil && (use.isRoot() || use.isMachine()) {
			return check(use)
		}
	}
	return nil
}

// diskUse is a request's ref, with the sandbox or the template that has its disk.
type diskUse struct {
	ref  engine.Ref
	disk engine.Disk
	rec  *record.Record
}

func (u diskUse) isMachine() bool { return u.disk.Name == u.rec.GetSandbox().GetMachineDisk() }

func (u diskUse) isRoot() bool {
	s := u.rec.GetSandbox()
	return u.disk.Name == s.GetName() && u.disk.Created.Equal(s.GetCreated().AsTime())
}

// isKept reports whether the ref is part of one of the sandbox's own checkpoints.
func (u diskUse) isKept() bool { return u.rec.GetCheckpoints()[u.ref.Checkpoint] != nil }

// isNeeded reports whether the ref is a whole disk, or a checkpoint that goes with stored memory.
func (u diskUse) isNeeded() bool {
	return u.ref.Checkpoint == "" || u.ref.Checkpoint == u.rec.GetSnapshot().GetCheckpoint() || u.isKept()
}

func (u diskUse) owner() string {
	if name := u.rec.GetTemplateName(); name != "" {
		return "the template " + name
	}
	return "the sandbox " + u.rec.GetSandbox().GetName()
}

// removal returns the command that removes the ref properly.
func (u diskUse) removal() string {
	name := u.rec.GetSandbox().GetName()
	switch {
	case u.rec.GetTemplateName() != "":
		return "coppice template rm " + u.rec.GetTemplateName()
	case u.isKept():
		return "coppice sandbox rm " + name + "@" + u.ref.Checkpoint
	case u.ref.Checkpoint != "":
		return "coppice sandbox stop " + name
	}
	return "coppice sandbox rm " + name
}

func (u diskUse) vetRemoval() error {
	hasMemory := u.rec.GetSandbox().GetState() == stateRunning || u.rec.GetSnapshot() != nil ||
		len(u.rec.GetCheckpoints()) > 0
	if !u.isNeeded() || u.isRoot() && !hasMemory {
		return nil
	}
	return advised("%s belongs to %s, which would lose its memory; use '%s', or pass --force",
		u.ref, u.owner(), u.removal())
}

// vetExpiry also refuses for a sandbox that has no memory now, since it may have some by then.
func (u diskUse) vetExpiry() error {
	if !u.isNeeded() {
		return nil
	}
	return advised("%s belongs to %s, so it cannot expire; use '%s' once it is no longer wanted",
		u.ref, u.owner(), u.removal())
}

func (u diskUse) vetResize() error {
	if u.isRoot() {
		return nil
	}
	return advised("%s holds the memory of %s, so its size is fixed", u.ref, u.owner())
}

// vetRollback only gives a better reason for what the engine would refuse.
func (u diskUse) vetRollback() error {
	if !u.isRoot() || u.rec.GetSandbox().GetState() != stateRunning || len(u.disk.Sessions) == 0 {
		return nil
	}
	return advised("%s is running on that disk; use 'coppice sandbox rollback' for a checkpoint of the whole "+
		"sandbox, or first run 'coppice sandbox stop %s'", u.owner(), u.disk.Name)
}

// advised is like refused, for a message that says what to do instead.
func advised(format string, args ...any) error {
	err := connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf(format, args...))
	err.Meta().Set(coppicev1.AdvisedHeader, "1")
	return err
}
