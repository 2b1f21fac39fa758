package node

import (
	"context"
	"errors"
	"strings"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/vfs"
)

// disks is how a node's own mounts reach the store.
type disks interface {
	createIfMissing(ctx context.Context, spec *coppicev1.Mount) error
	opener(ctx context.Context, spec *coppicev1.Mount, ref engine.Ref) (vfs.Opener, error)
}

// localDisks is how a single server's mounts reach its engine.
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

func (e localDisks) opener(ctx context.Context, spec *coppicev1.Mount, ref engine.Ref) (vfs.Opener, error) {
	a, err := e.In(spec.GetTenant())
	if err != nil {
		return nil, err
	}
	d, _ := a.Disk(ctx, ref.Disk) // Opening the disk reports the same error.
	if err := checkOutsideLink(spec.GetDir(), d.Link); err != nil {
		return nil, err
	}
	return a.Opener(ctx, ref, engine.OpenOptions{
		ReadOnly: spec.GetReadOnly(), Exclusive: spec.GetExclusive(), Force: spec.GetForce(),
		Holder: "the mount at " + spec.GetDir(), Machine: machine.Server(""),
	}), nil
}

// clusterDisks is how the mounts of a cluster's node reach the store. They are remote mounts through the node's own
// socket, so they outlast any leader.
type clusterDisks struct{ Config }

func (s clusterDisks) client(spec *coppicev1.Mount) (*client.Client, error) {
	return client.New(client.Options{DataDir: s.DataDir, Tenant: spec.GetTenant()})
}

func (s clusterDisks) createIfMissing(ctx context.Context, spec *coppicev1.Mount) error {
	c, err := s.client(spec)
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

func (s clusterDisks) opener(ctx context.Context, spec *coppicev1.Mount, ref engine.Ref) (vfs.Opener, error) {
	c, err := s.client(spec)
	if err != nil {
		return nil, err
	}
	return remote.Opener(ctx, c.DialMount, remote.Options{
		Ref:       ref,
		ReadOnly:  spec.GetReadOnly(),
		Exclusive: spec.GetExclusive(),
		Force:     spec.GetForce(),
		Holder:    "the mount at " + spec.GetDir() + " on node " + s.Cluster.Node,
		Machine:   machine.Server(s.Cluster.Node),
		Log:       s.Log.With("dir", spec.GetDir()),
	}), nil
}
