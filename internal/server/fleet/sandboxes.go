package fleet

import (
	"context"
	"path"
	"strings"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// A sandbox's disks move with its tenant, but its record is a file in a tenant of the server's, in a directory that is
// named for the sandbox's tenant. A move copies that directory just before the seal. Every node's sandbox host writes
// records through the leader, so the leader can freeze them: at the source from the copy on, and at the destination
// until the tenant is served.

// Sandboxes is the sandbox host of the node that leads. Its errors have Connect codes.
type Sandboxes interface {
	// Hold refuses a tenant's calls, and pauses its sandboxes that run on this node. Unless it fails, the caller must
	// call release, which can resume those sandboxes.
	Hold(ctx context.Context, tenant string) (release func(resume bool), err error)
	// CheckPaused fails if a sandbox of the tenant is running on any node.
	CheckPaused(ctx context.Context, tenant string) error
	// Forget removes what the host keeps for the sandboxes of a tenant that has gone.
	Forget(ctx context.Context, tenant string) error
}

// maxBatchBytes is about how much of the records one call carries.
const maxBatchBytes = 4 << 20

// LockSandboxRecord admits one change to a file among the sandboxes' records, unless a move has frozen it.
func (f *Fleet) LockSandboxRecord(ctx context.Context, name string) (unlock func(), err error) {
	tenant, _, _ := strings.Cut(strings.TrimPrefix(path.Clean(name), "/"), "/")
	if err := f.awaitLoaded(ctx); err != nil {
		return nil, err
	}
	unlock, err = f.sandboxWrites.acquire(ctx, tenant)
	if err != nil {
		return nil, err
	}
	_, isFrozen := f.frozenSandboxes.Load(tenant)
	if isFrozen || f.checkUnmoving(tenant) != nil && !f.engine.WhereIsTenant(tenant).Here {
		unlock()
		return nil, errs.New(engine.ErrUnavailable, "the tenant is moving to another cluster; try again")
	}
	return unlock, nil
}

// sandboxMove carries a tenant's sandboxes in one attempt at its move.
type sandboxMove struct {
	f       *Fleet
	move    *message.Move
	release func(resume bool) // nil unless the host is holding the tenant
}

// beforeSeal pauses the sandboxes, freezes their records, and copies those to the destination.
func (s *sandboxMove) beforeSeal(ctx context.Context) (err error) {
	f, tenant, host := s.f, s.move.GetTenant(), s.f.opts.Sandboxes
	defer f.sandboxRecords.close()
	names, err := f.sandboxRecords.list(tenant)
	if err != nil {
		return err
	}
	if host != nil && len(names) > 0 {
		if s.release, err = host.Hold(ctx, tenant); err != nil {
			return hostError(err)
		}
	}
	unlock, err := f.sandboxWrites.acquire(ctx, tenant) // This waits for any write that is under way.
	if err != nil {
		return err
	}
	f.frozenSandboxes.Store(tenant, true)
	unlock()
	if names, err = f.sandboxRecords.list(tenant); err != nil {
		return err
	}
	if host != nil && len(names) > 0 {
		if err := host.CheckPaused(ctx, tenant); err != nil {
			return hostError(err)
		}
	}
	return s.copyRecords(ctx, names)
}

func hostError(err error) error {
	kind := engine.ErrInvalid
	switch connect.CodeOf(err) {
	case connect.CodeUnavailable, connect.CodeDeadlineExceeded, connect.CodeCanceled:
		kind = engine.ErrUnavailable
	}
	return errs.New(kind, "its sandboxes cannot be moved: %s", strings.TrimPrefix(err.Error(),
		connect.CodeOf(err).String()+": "))
}

func (s *sandboxMove) copyRecords(ctx context.Context, names []string) error {
	to := s.f.membership.Load().GetView().Member(s.move.GetTo())
	for first := true; first || len(names) > 0; first = false {
		batch := &message.SandboxRecords{Generation: s.move.GetGeneration(), First: first, Files: map[string][]byte{}}
		for size := 0; size < maxBatchBytes && len(names) > 0; names = names[1:] {
			content, err := s.f.sandboxRecords.readFile(path.Join(s.move.GetTenant(), names[0]))
			if err != nil {
				return err
			}
			batch.Files[names[0]] = content
			size += len(content)
		}
		if _, err := ask[*message.Done](ctx, s.f, to, batch); err != nil {
			return err
		}
	}
	return nil
}

// end thaws the records and lets the host go on. If the tenant is sealed, its records stay frozen all the same.
func (s *sandboxMove) end() {
	s.f.frozenSandboxes.Delete(s.move.GetTenant())
	if s.release != nil {
		// If the engine has ended, the next goes on with the move, and needs the sandboxes to stay paused.
		s.release(s.f.engine.Err() == nil && s.f.engine.WhereIsTenant(s.move.GetTenant()).Here)
	}
}

// receiveSandboxRecords stores a batch for a tenant that is arriving. The move flushes it before the seal.
func (f *Fleet) receiveSandboxRecords(ctx context.Context, batch *message.SandboxRecords) error {
	t, err := f.transfer(batch.GetGeneration())
	if err != nil {
		return err
	}
	tenant := t.move.GetTenant()
	unlock, err := f.sandboxWrites.acquire(ctx, tenant)
	if err != nil {
		return err
	}
	defer unlock()
	defer f.sandboxRecords.close()
	where := f.engine.WhereIsTenant(tenant)
	if where.Here || where.Generation != batch.GetGeneration() || t.ctx.Err() != nil {
		return errs.New(engine.ErrUnavailable, "tenant %q is not arriving", tenant)
	}
	if batch.GetFirst() {
		if err := f.sandboxRecords.removeDir(tenant); err != nil {
			return err
		}
	}
	for name, content := range batch.GetFiles() {
		if err := f.sandboxRecords.writeFile(path.Join(tenant, path.Base(name)), content); err != nil {
			return err
		}
	}
	return ignore(engine.ErrNotFound, f.sandboxRecords.sync())
}

// forgetSandboxes cleans up after the sandboxes of a tenant that has gone.
func (f *Fleet) forgetSandboxes(ctx context.Context, tenant string) error {
	if host := f.opts.Sandboxes; host != nil {
		if err := host.Forget(ctx, tenant); err != nil { // That must not keep the move from ending.
			f.opts.Log.Warn("could not remove a moved tenant's secrets", "tenant", tenant, "error", err)
		}
	}
	return f.dropSandboxRecords(ctx, tenant)
}

// dropSandboxRecords removes those of a tenant that has gone, or that will not arrive.
func (f *Fleet) dropSandboxRecords(ctx context.Context, tenant string) error {
	unlock, err := f.sandboxWrites.acquire(ctx, tenant)
	if err != nil {
		return err
	}
	defer unlock()
	defer f.sandboxRecords.close()
	return f.sandboxRecords.removeDir(tenant)
}
