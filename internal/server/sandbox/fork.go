package sandbox

import (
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
	if err := engine.CheckName(r.GetName()); err != nil {
		return nil, err
	}
	if r.GetCount() < 0 || r.GetCount() > maxForks {
		return nil, invalid("the number of forks must be from 1 to %d", maxForks)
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
	secrets, err := parent.loadSecrets()
	if err != nil {
		return nil, err
	}
	snapshot, err := parent.snapshotToFork(ctx, s)
	if err != nil {
		return nil, err
	}
	branched, err := callerOf(ctx).CreateBranch(ctx, &coppicev1.CreateBranchRequest{
		Source: parent.name + "@" + snapshot.GetCheckpoint(), Name: r.GetName(), Count: r.GetCount(),
	})
	if err != nil {
		return nil, err
	}
	machine := parent.machineDisk() + "@" + snapshot.GetCheckpoint()
	made, err := h.registerSandboxes(ctx, branched.GetDisks(), parent.rec, forkedReport(parent.name, snapshot),
		func(children []*box) error {
			err := forEach(ctx, children, func(b *box, ctx context.Context) error {
				return b.inherit(ctx, machine, snapshot, secrets)
			})
			unlock()
			if err != nil {
				return err
			}
			return forEach(ctx, children, (*box).launch)
		})
	return &coppicev1.ForkSandboxResponse{Sandboxes: made}, err
}

func (b *box) snapshotToFork(ctx context.Context, s *session) (snapshot *record.Snapshot, err error) {
	if b.state() == statePaused {
		return b.rec.GetSnapshot(), b.verify(ctx)
	}
	if s == nil {
		return nil, refused("%s has no memory to fork, since it has %s; start it, or create a sandbox from its disk",
			b.name, b.state())
	}
	if err := s.capture(func(made *record.Snapshot) error { snapshot = made; return nil }); err != nil {
		return nil, err
	}
	s.resumeAfterCapture()
	s.dropCheckpoints(snapshot.GetCheckpoint())
	return snapshot, nil
}

// inherit gives a forked child its own branch of the parent's snapshot, and the parent's secrets.
func (b *box) inherit(ctx context.Context, machine string, parents *record.Snapshot, secrets []egress.Secret) error {
	if _, err := b.store.CreateBranch(ctx, &coppicev1.CreateBranchRequest{
		Source: machine, Name: b.machineDisk(), Labels: map[string]string{ownLabel: b.name},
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
