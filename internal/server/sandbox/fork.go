package sandbox

import (
	"cmp"
	"context"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/egress"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

const maxForks = 1000

// ForkSandbox makes each child a paused sandbox whose disks are branches of the parent's snapshot, and then resumes it.
func (h service) ForkSandbox(
	ctx context.Context, r *coppicev1.ForkSandboxRequest,
) (*coppicev1.ForkSandboxResponse, error) {
	if err := checkFork(r); err != nil {
		return nil, err
	}
	parent, s, unlock, err := h.lockSandbox(ctx, r.GetSource(), mayWrite)
	if err != nil {
		return nil, err
	}
	defer unlock()
	needed := int64(max(1, r.GetCount())) * parent.settings().GetMemory()
	if err := h.reserve(needed); err != nil { // This only refuses early. Each child reserves its own memory later.
		return nil, err
	}
	_ = h.reserve(-needed)
	plan := forkPlan{name: r.GetName(), count: r.GetCount(), model: proto.CloneOf(parent.rec)}
	plan.model.Sandbox.Settings.SessionLimit = cmp.Or(r.GetSessionLimit(), parent.settings().GetSessionLimit())
	if plan.secrets, err = parent.loadSecrets(); err != nil {
		return nil, err
	}
	if err := parent.captureToFork(ctx, s, &plan); err != nil {
		return nil, err
	}
	plan.report = forkedReport(parent.name, plan.snapshot)
	made, err := parent.fork(ctx, plan, func(children []*box) error {
		unlock()
		return forEach(ctx, children, (*box).launch)
	})
	return &coppicev1.ForkSandboxResponse{Sandboxes: made}, err
}

func checkFork(r *coppicev1.ForkSandboxRequest) error {
	if r.GetCount() < 0 || r.GetCount() > maxForks {
		return invalid("the number of forks must be from 1 to %d", maxForks)
	}
	if err := checkTimeLimit(r.GetSessionLimit()); err != nil || r.GetName() == "" {
		return err
	}
	return engine.CheckName(r.GetName())
}

// forkPlan says what children to make from a snapshot.
type forkPlan struct {
	name     string // as in ForkSandboxRequest
	count    int32
	snapshot *record.Snapshot
	branches workspaceBranches // made with the snapshot
	model    *record.Record    // what each child's record is a copy of
	report   *report
	secrets  []egress.Secret
}

// fork makes paused children, and calls finish while it holds their locks. If anything fails, it removes them all.
func (b *box) fork(ctx context.Context, plan forkPlan, finish func([]*box) error) (_ []*coppicev1.Sandbox, err error) {
	defer func() {
		if err != nil {
			b.purgeBranches(ctx, plan.branches)
		}
	}()
	at := "@" + plan.snapshot.GetCheckpoint()
	roots, err := b.h.branchRoots(ctx,
		&coppicev1.CreateBranchRequest{Source: b.name + at, Name: plan.name, Count: plan.count})
	if err != nil {
		return nil, err
	}
	for i := range roots {
		roots[i].branches = plan.branches.of(i)
	}
	return b.h.registerSandboxes(ctx, roots, plan.model, plan.report, func(children []*box) error {
		err := forEach(ctx, children, func(child *box, ctx context.Context) error {
			return child.inherit(ctx, b.machineDisk()+at, plan.snapshot, plan.secrets)
		})
		if err != nil {
			return err
		}
		return finish(children)
	})
}

// captureToFork gives a plan its snapshot and its workspaces' branches, which the caller must pass on to fork.
func (b *box) captureToFork(ctx context.Context, s *session, plan *forkPlan) error {
	if err := b.requireNoTry(ctx, s); err != nil {
		return err
	}
	take := func(snapshot *record.Snapshot) error {
		plan.snapshot = snapshot
		return b.branchWorkspaces(ctx, plan)
	}
	if b.state() == statePaused {
		if err := b.verify(ctx); err != nil {
			return err
		}
		return take(b.rec.GetSnapshot())
	}
	if s == nil {
		return refused("%s has no memory to fork, since it has %s; start it, or create a sandbox from its disk",
			b.name, b.state())
	}
	if err := s.capture(take); err != nil {
		return err
	}
	s.resumeAfterCapture()
	s.dropCheckpoints(plan.snapshot.GetCheckpoint())
	return nil
}

// inherit gives a forked child its own branch of the parent's snapshot, and the parent's secrets.
func (b *box) inherit(ctx context.Context, machine string, parents *record.Snapshot, secrets []egress.Secret) error {
	if _, err := b.store.CreateBranch(ctx, &coppicev1.CreateBranchRequest{
		Source: machine, Name: b.machineDisk(), Labels: map[string]string{OwnLabel: b.name},
	}); err != nil {
		return err
	}
	var err error
	own := proto.CloneOf(parents)
	if own.RootCreated, err = b.checkpoint(ctx, b.name, own.GetCheckpoint()); err != nil {
		return err
	}
	if own.MachineCreated, err = b.checkpoint(ctx, b.machineDisk(), own.GetCheckpoint()); err != nil {
		return err
	}
	if err := b.saveSecrets(secrets); err != nil {
		return err
	}
	return b.update(func(rec *record.Record) { markPaused(rec, own, rec.GetSandbox().GetReport()) })
}

func forEach(ctx context.Context, boxes []*box, work func(*box, context.Context) error) error {
	all, ctx := errgroup.WithContext(ctx)
	all.SetLimit(maxParallel)
	for _, b := range boxes {
		all.Go(func() error { return work(b, ctx) })
	}
	return all.Wait()
}
