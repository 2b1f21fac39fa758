package sandbox

import (
	"context"
	"slices"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// This file holds a tenant's sandboxes still while the tenant moves to another cluster. Package fleet copies their
// records.

// holdTimeout is how long a move waits for the changes to a tenant's sandboxes that are under way.
const holdTimeout = time.Minute

var errMoving = failure(connect.CodeUnavailable, "the tenant is moving to another cluster; try again")

// hold has the locks of a tenant's sandboxes.
type hold struct {
	h       *Host
	tenant  string
	names   []string
	unlocks []func()
	paused  []string
}

// Hold refuses a tenant's calls, and pauses its sandboxes, unless one of them runs on another node. Release ends
// that, and can resume the sandboxes that were paused.
func (h *Host) Hold(ctx context.Context, tenant string) (release func(resume bool), err error) {
	if err := h.checkPaused(ctx, tenant, true); err != nil {
		return nil, err
	}
	held := &hold{h: h, tenant: tenant}
	h.movingTenants.Store(tenant, held)
	if err = held.lock(ctx); err == nil {
		err = held.pause()
	}
	if err != nil {
		held.release(true)
		return nil, err
	}
	stop := context.AfterFunc(h.closing, held.unlock) // Close waits for the locks.
	return func(resume bool) {
		stop()
		held.release(resume)
	}, nil
}

func (held *hold) lock(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, holdTimeout,
		failure(connect.CodeUnavailable, "one of them has been changing for %v", holdTimeout))
	defer cancel()
	if held.names, err = held.h.records.names(ctx, held.tenant); err != nil {
		return err
	}
	slices.Sort(held.names)
	for _, name := range held.names {
		unlock, err := held.h.lock(ctx, key{held.tenant, name})
		if err != nil {
			return err
		}
		held.unlocks = append(held.unlocks, unlock)
	}
	return nil
}

func (held *hold) unlock() {
	for _, unlock := range held.unlocks {
		unlock()
	}
}

func (held *hold) pause() error {
	var pauses errgroup.Group
	pauses.SetLimit(maxParallel)
	for _, name := range held.names {
		if s := held.h.session(key{held.tenant, name}); s != nil && !s.endIfDead() {
			held.paused = append(held.paused, name)
			pauses.Go(func() error { return s.pause("its tenant was moving to another cluster") })
		}
	}
	return pauses.Wait()
}

func (held *hold) release(resume bool) {
	defer held.h.movingTenants.CompareAndDelete(held.tenant, held)
	defer held.unlock()
	if !resume || held.h.closing.Err() != nil {
		return
	}
	var resumes errgroup.Group
	resumes.SetLimit(maxParallel)
	for _, name := range held.paused {
		resumes.Go(func() error { return held.h.resumeHeld(key{held.tenant, name}) })
	}
	if err := resumes.Wait(); err != nil {
		held.h.opts.Log.Error("cannot resume a sandbox that was paused for a move", "tenant", held.tenant, "error", err)
	}
}

// resumeHeld needs the sandbox's lock.
func (h *Host) resumeHeld(k key) error {
	b, err := h.findAsOperator(context.Background(), k)
	if err != nil || b.state() != statePaused {
		return err
	}
	return b.launch(context.Background())
}

func (h *Host) findAsOperator(ctx context.Context, k key) (*box, error) {
	store, err := h.operator(k.tenant)
	if err != nil {
		return nil, err
	}
	root, err := store.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: k.name})
	if err != nil {
		return nil, err
	}
	return h.find(ctx, k, root)
}

// CheckPaused fails if any of a tenant's sandboxes is running. If that is on this node, another Hold may succeed.
func (h *Host) CheckPaused(ctx context.Context, tenant string) error {
	return h.checkPaused(ctx, tenant, false)
}

func (h *Host) checkPaused(ctx context.Context, tenant string, onlyElsewhere bool) error {
	names, err := h.records.names(ctx, tenant)
	if err != nil {
		return err
	}
	for _, name := range names {
		b, err := h.findAsOperator(ctx, key{tenant, name})
		switch {
		case isCode(err, connect.CodeNotFound):
		case err != nil:
			return err
		case b.state() != stateRunning:
		case b.rec.GetSandbox().GetNode() != h.opts.Node:
			return refused("%s is running on node %s, which does not lead its cluster; pause it first",
				name, b.rec.GetSandbox().GetNode())
		case !onlyElsewhere && h.session(b.key) != nil:
			return failure(connect.CodeUnavailable, "%s has just been started", name)
		}
	}
	return nil
}

// Forget removes this host's secrets of the sandboxes of a tenant that has moved away. It needs their records.
func (h *Host) Forget(ctx context.Context, tenant string) error {
	names, err := h.records.names(ctx, tenant)
	if err != nil {
		return err
	}
	for _, name := range names {
		rec, err := h.records.load(ctx, key{tenant, name})
		if err != nil {
			return err
		}
		if rec.GetId() == "" {
			continue
		}
		if err := (&box{h: h, rec: rec}).saveSecrets(nil); err != nil {
			return err
		}
	}
	return nil
}
