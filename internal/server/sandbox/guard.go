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

// removingHeader names the sandbox for which a host removes something. That sandbox's own needs are then no obstacle.
const removingHeader = "Coppice-Removing-Sandbox"

// pastGuard returns the context for one such removal.
func (b *box) pastGuard(ctx context.Context) context.Context {
	ctx, call := connect.NewClientContext(ctx)
	call.RequestHeader().Set(removingHeader, b.name)
	return ctx
}

// Guard keeps the API's calls on disks from taking what a sandbox or a template cannot do without. It prevents
// accidents, and is not a boundary: a removal that is forced goes through.
//
// A change that can be undone, such as a write to a paused root disk, needs no guard. The stored memory goes with
// checkpoints, and a resume refuses a root disk that differs from its own.
type Guard struct {
	server   client.Options
	records  *records
	mounters mounters
}

// NewGuard needs no Host, since a server that runs no sandboxes may still hold some. The options must give an
// administrator's access.
func NewGuard(server client.Options) (*Guard, error) {
	server.Tenant = recordsTenant
	c, err := client.New(server)
	g := &Guard{server: server, records: &records{Client: c}}
	g.mounters.byTenant = map[string]map[string]mounter{}
	return g, err
}

// Close closes the guard's connections.
func (g *Guard) Close() { g.records.Close() }

// Vet is called before a request of the control API is served, and may refuse it or amend it.
func (g *Guard) Vet(ctx context.Context, caller *engine.Access, request connect.AnyRequest) error {
	switch r := request.Any().(type) {
	case *coppicev1.RemoveRequest:
		if !r.GetForce() {
			return g.vet(ctx, caller, r.GetRef(), checks{
				own: diskUse.vetRemoval, workspace: workspaceUse.vetRemoval,
				ignored: request.Header().Get(removingHeader),
			})
		}
	case *coppicev1.UpdateRequest:
		if r.GetTtl().AsDuration() > 0 {
			return g.vet(ctx, caller, r.GetRef(), checks{own: diskUse.vetExpiry, workspace: workspaceUse.vetExpiry})
		}
	case *coppicev1.ResizeDiskRequest:
		return g.vet(ctx, caller, r.GetName(), checks{own: diskUse.vetResize})
	case *coppicev1.RollbackRequest:
		if !r.GetForce() {
			return g.vet(ctx, caller, r.GetRef(), checks{own: diskUse.vetRollback})
		}
	case *coppicev1.CreateCheckpointRequest:
		r.IfChanged = r.GetIfChanged() && !followsCapture(ctx, caller, r.GetDisk())
	case *coppicev1.CreateTenantRequest:
		return g.forgetLimits(ctx, r.GetName())
	}
	return nil
}

// operator returns a new client that may do anything in a tenant.
func (g *Guard) operator(tenant string) (*client.Client, error) {
	server := g.server
	server.Tenant = tenant
	return client.New(server)
}

// forgetLimits removes the limits of a tenant that has been removed, so that a new one of its name has none.
func (g *Guard) forgetLimits(ctx context.Context, tenant string) error {
	if engine.CheckName(tenant) != nil {
		return nil //nolint:nilerr // The request itself reports a bad name.
	}
	limits, err := g.records.read(ctx, limitsPath(tenant))
	if limits == nil {
		return err
	}
	store, err := g.operator(tenant)
	if err != nil {
		return err
	}
	defer store.Close()
	_, err = store.ListDisks(ctx, &coppicev1.ListDisksRequest{Limit: 1})
	if !isCode(err, connect.CodeNotFound) {
		return err
	}
	return g.records.removeFile(ctx, limitsPath(tenant))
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

// checks say whether a request may go on, given one use of its ref.
type checks struct {
	own       func(diskUse) error      // for a root disk or a machine disk
	workspace func(workspaceUse) error // may be nil
	ignored   string                   // a sandbox whose uses do not count
}

func errUnknownUse(ref engine.Ref, err error) error {
	return withCode(fmt.Errorf("find out whether a sandbox needs %s: %w", ref, err))
}

func (g *Guard) vet(ctx context.Context, caller *engine.Access, text string, check checks) error {
	ref, _ := engine.ParseRef(text)
	disk, err := caller.Disk(ctx, ref.Disk)
	if err != nil {
		return nil //nolint:nilerr // The request itself reports a ref that is bad or out of the caller's reach.
	}
	if disk.Kind != engine.KindBlock {
		if check.workspace == nil {
			return nil
		}
		return g.vetWorkspace(ctx, caller, ref, check.ignored, check.workspace)
	}
	for _, name := range []string{disk.Name, disk.Labels[OwnLabel]} {
		if engine.CheckName(name) != nil || name == check.ignored {
			continue
		}
		rec, err := g.records.load(ctx, key{caller.Tenant(), name})
		if err != nil {
			return errUnknownUse(ref, err)
		}
		use := diskUse{ref, disk, rec}
		if rec != nil && (use.isRoot() || use.isMachine()) {
			return check.own(use)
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

func ownerOf(rec *record.Record) string {
	if name := rec.GetTemplateName(); name != "" {
		return "the template " + name
	}
	return "the sandbox " + rec.GetSandbox().GetName()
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
		u.ref, ownerOf(u.rec), u.removal())
}

// vetExpiry also refuses for a sandbox that has no memory now, since it may have some by then.
func (u diskUse) vetExpiry() error {
	if !u.isNeeded() {
		return nil
	}
	return advised("%s belongs to %s, so it cannot expire; use '%s' once it is no longer wanted",
		u.ref, ownerOf(u.rec), u.removal())
}

func (u diskUse) vetResize() error {
	if u.isRoot() {
		return nil
	}
	return advised("%s holds the memory of %s, so its size is fixed", u.ref, ownerOf(u.rec))
}

// vetRollback only gives a better reason for what the engine would refuse.
func (u diskUse) vetRollback() error {
	if !u.isRoot() || u.rec.GetSandbox().GetState() != stateRunning || len(u.disk.Sessions) == 0 {
		return nil
	}
	return advised("%s is running on that disk; use 'coppice sandbox rollback' for a checkpoint of the whole "+
		"sandbox, or first run 'coppice sandbox stop %s'", ownerOf(u.rec), u.disk.Name)
}

// advised is like refused, for a message that says what to do instead.
func advised(format string, args ...any) error {
	err := connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf(format, args...))
	err.Meta().Set(coppicev1.AdvisedHeader, "1")
	return err
}
