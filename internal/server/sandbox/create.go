package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

type createStream = connect.ClientStream[coppicev1.CreateSandboxRequest]

// CreateSandbox leaves nothing behind if it fails.
func (h service) CreateSandbox(ctx context.Context, stream *createStream) (*coppicev1.CreateSandboxResponse, error) {
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), errIncompleteStream)
	}
	var made []*coppicev1.Sandbox
	var err error
	if stream.Msg().GetTemplate() != "" {
		made, err = h.createFromTemplate(ctx, stream.Msg())
	} else {
		made, err = h.createFromDisk(ctx, stream)
	}
	if err != nil {
		return nil, err
	}
	return &coppicev1.CreateSandboxResponse{Sandbox: made[0]}, nil
}

func (h *Host) createFromDisk(ctx context.Context, stream *createStream) ([]*coppicev1.Sandbox, error) {
	c, r := callerOf(ctx), stream.Msg()
	settings, err := h.completeSettings(c, r.GetSettings())
	if err != nil {
		return nil, err
	}
	rec := &record.Record{Sandbox: &coppicev1.Sandbox{Settings: settings}}
	if err := changeRules(c, rec, &coppicev1.SetEgressRequest{Allow: r.GetAllow()}); err != nil {
		return nil, err
	}
	if err := h.addWorkspaces(ctx, rec, r.GetWorkspaces()); err != nil {
		return nil, err
	}
	roots, err := h.branchRoots(ctx, &coppicev1.CreateBranchRequest{
		Source: r.GetSource(), Name: r.GetName(), Image: r.GetImage(),
	})
	if err != nil {
		return nil, err
	}
	return h.registerSandboxes(ctx, roots, rec, createdReport(r.GetSource()), func(boxes []*box) error {
		if err := checkMachine(); err != nil {
			return err
		}
		if roots[0].GetKind() != string(engine.KindBlock) {
			return invalid("%s is a files disk, but a sandbox needs a block disk that holds ext4", r.GetSource())
		}
		if err := boxes[0].receiveBootFiles(ctx, stream); err != nil {
			return err
		}
		return boxes[0].launch(ctx)
	})
}

func newID() string {
	var id [16]byte
	_, _ = rand.Read(id[:]) // rand.Read never fails.
	return hex.EncodeToString(id[:])
}

// newRoot is the root disk of a sandbox that has no record yet, and the id that the sandbox will have.
type newRoot struct {
	*coppicev1.Disk
	id       string
	branches map[string]*coppicev1.Disk // for a fork, those of its writable workspaces, by path
}

// branchRoots makes root disks with the caller's token, either all of them or none. If the request has no name, each is
// named after its sandbox's id.
func (h *Host) branchRoots(ctx context.Context, r *coppicev1.CreateBranchRequest) (roots []newRoot, err error) {
	c := callerOf(ctx)
	if r.GetName() != "" {
		if err := engine.CheckName(r.GetName()); err != nil {
			return nil, err
		}
		branched, err := c.CreateBranch(ctx, r)
		for _, disk := range branched.GetDisks() {
			roots = append(roots, newRoot{Disk: disk, id: newID()})
		}
		return roots, err
	}
	for range max(1, r.GetCount()) {
		id := newID()
		branched, err := c.CreateBranch(ctx,
			&coppicev1.CreateBranchRequest{Source: r.GetSource(), Image: r.GetImage(), Name: id})
		if err != nil {
			for _, root := range roots {
				err = errors.Join(err, h.purgeDisk(ctx, c.key(root.GetName())))
			}
			return nil, err
		}
		roots = append(roots, newRoot{Disk: branched.GetDisks()[0], id: id})
	}
	return roots, nil
}

// purgeDisk removes a disk of a sandbox that could not be made.
func (h *Host) purgeDisk(ctx context.Context, k key) error {
	store, err := h.operator(k.tenant)
	if err == nil {
		_, err = store.Remove(context.WithoutCancel(ctx),
			&coppicev1.RemoveRequest{Ref: k.name, Force: true, Purge: true, NoWait: true})
	}
	return err
}

// registerSandboxes records a stopped sandbox for each new root disk, as a copy of model, and calls finish to do the
// rest. If anything fails, it removes them all, with their root disks.
func (h *Host) registerSandboxes(
	ctx context.Context, roots []newRoot, model *record.Record, why *report, finish func([]*box) error,
) (made []*coppicev1.Sandbox, err error) {
	c, cleanupCtx := callerOf(ctx), context.WithoutCancel(ctx)
	var boxes []*box
	for _, root := range roots {
		unlock, lockErr := h.lock(cleanupCtx, c.key(root.GetName()))
		err = cmp.Or(err, lockErr)
		if lockErr == nil {
			defer unlock()
		}
		b, boxErr := h.newBox(c.key(root.GetName()), recordFor(root, model, why))
		if boxErr != nil {
			return nil, boxErr
		}
		boxes = append(boxes, b)
		if err == nil {
			err = h.discardIfStale(ctx, b.key)
		}
		if err == nil {
			err = b.update(func(*record.Record) {})
		}
	}
	if err == nil {
		err = finish(boxes)
	}
	for _, b := range boxes {
		if err == nil {
			made = append(made, b.describe())
		} else {
			b.logFailure(errors.Join(h.purgeDisk(ctx, b.key), b.discard(cleanupCtx)))
		}
	}
	return made, err
}

func recordFor(root newRoot, model *record.Record, why *report) *record.Record {
	rec, name := proto.CloneOf(model), root.GetName()
	rec.Version, rec.Id = recordVersion, root.id
	rec.Checkpoints, rec.Sandbox.Checkpoints, rec.TryCheckpoint = nil, nil, ""
	rec.Sandbox.Name, rec.Sandbox.Id = name, root.id
	rec.Sandbox.Created, rec.Sandbox.DiskSize = root.GetCreated(), root.GetSize()
	rec.Sandbox.MachineDisk = name[:min(len(name), 44)] + "-vm-" + rec.GetId()[:12]
	takeBranches(rec, root.branches)
	markEnded(rec, stateStopped, why)
	return rec
}
