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

// inEngine is a single node's.
type inEngine struct{ *engine.Engine }

func (e inEngine) createIfMissing(ctx context.Context, spec *coppicev1.Mount) error {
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

func (e inEngine) opener(ctx context.Context, spec *coppicev1.Mount, ref engine.Ref) (vfs.Opener, error) {
	a, err := e.In(spec.GetTenant())
	if err == nil {
		d, _ := a.Disk(ctx, ref.Disk) // opening it meets any error too
		err = checkOutsideLink(spec.GetDir(), d.Link)
	}
	return a.Opener(ctx, ref, engine.OpenOptions{
		ReadOnly: spec.GetReadOnly(), Exclusive: spec.GetExclusive(), Force: spec.GetForce(), Holder: "the mount at " + spec.GetDir(),
		Machine: machine.Server(""),
	}), err
}

// throughSocket is that of a node in a cluster. Its mounts are remote ones, so they outlast any leader.
type throughSocket struct{ Config }

func (s throughSocket) client(spec *coppicev1.Mount) (*client.Client, error) {
	return client.New(client.Options{DataDir: s.DataDir, Tenant: spec.GetTenant()})
}

func (s throughSocket) createIfMissing(ctx context.Context, spec *coppicev1.Mount) error {
	c, err := s.client(spec)
	if err != nil || strings.Contains(spec.GetRef(), "@") {
		return err
	}
	defer c.Close()
	_, err = c.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: spec.GetRef()})
	if connect.CodeOf(err) == connect.CodeNotFound {
		_, err = c.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: spec.GetRef()})
		if connect.CodeOf(err) == connect.CodeAlreadyExists {
			return nil // another node was quicker
		}
	}
	return err
}

func (s throughSocket) opener(ctx context.Context, spec *coppicev1.Mount, ref engine.Ref) (vfs.Opener, error) {
	c, err := s.client(spec)
	if err != nil {
		return nil, err
	}
	return remote.Opener(ctx, c.DialMount, remote.Options{
		Ref: ref, ReadOnly: spec.GetReadOnly(), Exclusive: spec.GetExclusive(), Force: spec.GetForce(),
		Holder: "the mount at " + spec.GetDir() + " on node " + s.Cluster.Node, Machine: machine.Server(s.Cluster.Node), Log: s.Log.With("dir", spec.GetDir()),
	}), nil
}
