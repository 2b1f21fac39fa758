package sandbox

import (
	"context"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// service implements the API's SandboxService. This file has its simpler calls.
type service struct{ *Host }

const reasonRequested = "it was asked to"

// describe returns the sandbox's present state. The caller must hold the sandbox's lock.
func (b *box) describe() *coppicev1.Sandbox {
	if s := b.h.session(b.key); s != nil {
		return s.currentRecord.Load().GetSandbox()
	}
	return b.rec.GetSandbox()
}

func (h service) GetSandbox(
	ctx context.Context, r *coppicev1.GetSandboxRequest,
) (*coppicev1.GetSandboxResponse, error) {
	b, err := h.findReadable(ctx, r.GetName())
	if err != nil {
		return nil, err
	}
	return &coppicev1.GetSandboxResponse{Sandbox: b.describeTo(callerOf(ctx))}, nil
}

func (b *box) describeTo(c caller) *coppicev1.Sandbox {
	sandbox := proto.CloneOf(b.rec.GetSandbox())
	sandbox.Id, sandbox.Settings = b.rec.GetId(), c.visibleSettings(b.settings())
	return sandbox
}

func (h service) ListSandboxes(
	ctx context.Context, r *coppicev1.ListSandboxesRequest,
) (*coppicev1.ListSandboxesResponse, error) {
	c := callerOf(ctx)
	boxes, next, err := h.listReadable(ctx, r, func(b *box) bool { return !b.isTemplate() })
	if err != nil {
		return nil, err
	}
	response := &coppicev1.ListSandboxesResponse{NextCursor: next}
	for _, b := range boxes {
		response.Sandboxes = append(response.Sandboxes, b.describeTo(c))
	}
	if c.require(mayAdminister, "") == nil {
		if err := h.sweepTenants(ctx); err != nil {
			h.opts.Log.Warn("cannot clean up after a removed tenant", "error", err)
		}
	}
	return response, nil
}

// listReadable returns a page of the wanted sandboxes or templates that the caller may read.
func (h *Host) listReadable(
	ctx context.Context, r rpc.PageRequest, wanted func(*box) bool,
) (boxes []*box, next string, err error) {
	after, err := rpc.DecodeCursor(r)
	if err != nil {
		return nil, "", err
	}
	names, err := h.coveredNames(ctx)
	if err != nil {
		return nil, "", err
	}
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return name <= after }) {
		b, err := h.findRecord(ctx, name, mayRead)
		switch {
		case isCode(err, connect.CodeNotFound):
			if err := h.sweep(ctx, callerOf(ctx).key(name)); err != nil {
				h.opts.Log.Warn("cannot clean up after a removed sandbox", "sandbox", name, "error", err)
			}
		case err != nil:
			return nil, "", err
		case !wanted(b):
		case r.GetLimit() > 0 && len(boxes) == int(r.GetLimit()):
			return boxes, rpc.EncodeCursor(boxes[len(boxes)-1].name), nil
		default:
			boxes = append(boxes, b)
		}
	}
	return boxes, "", nil
}

// coveredNames returns, in order, the names of the records whose disks the caller's token covers.
func (h *Host) coveredNames(ctx context.Context) ([]string, error) {
	c := callerOf(ctx)
	names, err := h.records.names(ctx, c.status.GetTenant())
	slices.Sort(names)
	if err != nil || !c.status.GetLimited() {
		return names, err
	}
	covered, err := c.ListDisks(ctx, &coppicev1.ListDisksRequest{})
	return slices.DeleteFunc(names, func(name string) bool {
		return !slices.ContainsFunc(covered.GetDisks(), func(d *coppicev1.Disk) bool { return d.GetName() == name })
	}), err
}

// change locks a sandbox for some work, and describes it afterwards.
func (h service) change(ctx context.Context, name string, work func(*box, *session) error) (*coppicev1.Sandbox, error) {
	b, s, unlock, err := h.lockSandbox(ctx, name, mayWrite)
	if err != nil {
		return nil, err
	}
	defer unlock()
	err = work(b, s)
	return b.describe(), err
}

func (h service) StartSandbox(
	ctx context.Context, r *coppicev1.StartSandboxRequest,
) (*coppicev1.StartSandboxResponse, error) {
	now, err := h.change(ctx, r.GetName(), func(b *box, s *session) error {
		switch {
		case s != nil:
			return nil
		case b.state() == statePaused:
			return b.launch(context.WithoutCancel(ctx)) // Giving up halfway could leave the root disk changed.
		case b.rec.GetKernelSize() == 0:
			return refused("the creation of %s was interrupted; remove it", b.name)
		}
		err := b.launch(ctx)
		if err == nil && b.state() == stateDied { // It may still have the stored memory of an earlier resume or fork.
			b.logFailure(b.forgetMemory(ctx))
		}
		return err
	})
	return &coppicev1.StartSandboxResponse{Sandbox: now}, err
}

func (h service) ResumeSandbox(
	ctx context.Context, r *coppicev1.ResumeSandboxRequest,
) (*coppicev1.ResumeSandboxResponse, error) {
	now, err := h.change(ctx, r.GetName(), func(b *box, s *session) error {
		if b.state() == statePaused {
			return b.launch(context.WithoutCancel(ctx))
		}
		if s == nil {
			return refused("%s has %s, so its processes are lost; start it to boot from its files", b.name, b.state())
		}
		return nil
	})
	return &coppicev1.ResumeSandboxResponse{Sandbox: now}, err
}

func (h service) PauseSandbox(
	ctx context.Context, r *coppicev1.PauseSandboxRequest,
) (*coppicev1.PauseSandboxResponse, error) {
	now, err := h.change(ctx, r.GetName(), func(b *box, s *session) error {
		if s != nil {
			return s.pause(reasonRequested)
		}
		if b.state() != statePaused {
			return refused("%s has %s, so it has no memory to keep", b.name, b.state())
		}
		return nil
	})
	return &coppicev1.PauseSandboxResponse{Sandbox: now}, err
}

func (h service) StopSandbox(
	ctx context.Context, r *coppicev1.StopSandboxRequest,
) (*coppicev1.StopSandboxResponse, error) {
	now, err := h.change(ctx, r.GetName(), func(b *box, s *session) (err error) {
		snapshot := b.rec.GetSnapshot()
		if s != nil {
			err = s.stop(reasonRequested)
		} else if snapshot != nil {
			err = b.update(func(rec *record.Record) {
				markEnded(rec, stateStopped,
					stoppedReport("it was stopped while paused", snapshot.GetRootCreated(), snapshot.GetSynced()))
			})
		} else if b.state() == stateDied { // The report of its death still applies.
			err = b.update(func(rec *record.Record) { rec.Sandbox.State = stateStopped })
		}
		if err == nil {
			b.logFailure(b.forgetMemory(context.WithoutCancel(ctx)))
		}
		return err
	})
	return &coppicev1.StopSandboxResponse{Sandbox: now}, err
}

// RemoveSandbox removes the root disk with the caller's token, so the server decides whether the caller may.
func (h service) RemoveSandbox(
	ctx context.Context, r *coppicev1.RemoveSandboxRequest,
) (*coppicev1.RemoveSandboxResponse, error) {
	_, err := h.change(ctx, r.GetName(), func(b *box, _ *session) error {
		return b.remove(context.WithoutCancel(ctx), callerOf(ctx).Client)
	})
	return &coppicev1.RemoveSandboxResponse{}, err
}

// remove removes the root disk through a client, and then the rest.
func (b *box) remove(ctx context.Context, as *client.Client) error {
	_, err := as.Remove(b.pastGuard(ctx), &coppicev1.RemoveRequest{
		Ref: b.name, Force: b.h.session(b.key) != nil || b.state() == stateDied,
	})
	if err != nil {
		return err
	}
	return b.discard(ctx)
}
