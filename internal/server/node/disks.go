package node

import (
	"context"
	"errors"
	"strings"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
)

// disks is what a node's own mounts need of the store, besides their sessions.
type disks interface {
	createIfMissing(ctx context.Context, spec *coppicev1.Mount) error
	checkMount(ctx context.Context, spec *coppicev1.Mount, ref engine.Ref) error
	// awaitRollback returns once a try that the last run left on the mount's disk has been rolled back.
	awaitRollback(ctx context.Context, spec *coppicev1.Mount)
}

// localDisks is a single server's engine.
type localDisks struct{ *engine.Engine }

func (e localDisks) createIfMissing(ctx context.Context, spec *coppicev1.Mount) error {
	a, err := e.In(spec.GetTenant())
	if err != nil || strings.Contains(spec.GetRef(), "@") {
		return err
	}
	_, err = a.Disk(ctx, spec.GetRef())
	if errors.Is(err, engine.ErrNotFound) {
		_, err = a.Create(ctx, spec.GetRef(), engine.CreateOptions{})
	}
	return err
}

func (e localDisks) checkMount(ctx context.Context, spec *coppicev1.Mount, ref engine.Ref) error {
	a, err := e.In(spec.GetTenant())
	if err != nil {
		return err
	}
	d, _ := a.Disk(ctx, ref.Disk) // Opening the disk reports the same error.
	return checkOutsideLink(spec.GetDir(), d.Link)
}

func (e localDisks) awaitRollback(ctx context.Context, spec *coppicev1.Mount) {
	a, err := e.In(spec.GetTenant())
	if err == nil && !spec.GetReadOnly() {
		_, _ = a.ResumeReport(ctx, spec.GetRef()) // This waits for the rollback. An error is the mount's to report.
	}
}

// clusterDisks reaches a cluster's store through the node's own socket, and so through whichever node leads.
type clusterDisks struct{ Config }

func (s clusterDisks) createIfMissing(ctx context.Context, spec *coppicev1.Mount) error {
	c, err := client.New(s.target(spec))
	if err != nil || strings.Contains(spec.GetRef(), "@") {
		return err
	}
	defer c.Close()
	_, err = c.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: spec.GetRef()})
	if connect.CodeOf(err) == connect.CodeNotFound {
		_, err = c.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: spec.GetRef()})
		if connect.CodeOf(err) == connect.CodeAlreadyExists {
			return nil // Another node created the disk first.
		}
	}
	return err
}

func (clusterDisks) checkMount(context.Context, *coppicev1.Mount, engine.Ref) error { return nil }

// awaitRollback does not wait, since a change of leader is no more this node's start than any other node's.
func (clusterDisks) awaitRollback(context.Context, *coppicev1.Mount) {}

// fleetDisks is a single server's engine for the tenants that it has, and its socket for the fleet's others.
type fleetDisks struct {
	here      localDisks
	elsewhere clusterDisks
}

func (n *node) disksOf(e *engine.Engine) disks {
	if n.config.Fleet == nil {
		return localDisks{e}
	}
	return fleetDisks{localDisks{e}, clusterDisks{n.config}}
}

func (f fleetDisks) of(spec *coppicev1.Mount) disks {
	if tenant := spec.GetTenant(); tenant == "" || f.here.WhereIsTenant(tenant).Here {
		return f.here
	}
	return f.elsewhere
}

func (f fleetDisks) createIfMissing(ctx context.Context, spec *coppicev1.Mount) error {
	return f.of(spec).createIfMissing(ctx, spec)
}

func (f fleetDisks) checkMount(ctx context.Context, spec *coppicev1.Mount, ref engine.Ref) error {
	return f.of(spec).checkMount(ctx, spec, ref)
}

func (f fleetDisks) awaitRollback(ctx context.Context, spec *coppicev1.Mount) {
	f.of(spec).awaitRollback(ctx, spec)
}
