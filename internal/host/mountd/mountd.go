// Package mountd is the process that stays behind a command, on a machine that may have no server. It serves one
// remote mount, or some attachments.
//
// A mount's keeper has a folder named for its mount's device, which holds a control socket and perhaps a log. The
// socket takes only Unmount. It is how another process learns whether the mount's last writes are durable,
// which the kernel's own unmount cannot say.
package mountd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"syscall"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/fuse"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/vfs"
)

// Config describes a keeper.
type Config struct {
	Client *client.Client
	Mount  *coppicev1.Mount
	// Patience is remote.Options'.
	Patience time.Duration
	Log      *slog.Logger
	// Ready is called once the mount is usable, with the keeper's folder. If it fails, so does the mount.
	Ready func(made *coppicev1.Mount, folder string) error
}

// Run serves a mount until it is unmounted, or ctx ends. It fails unless every write to it is durable.
func Run(ctx context.Context, config Config) error {
	k := &keeper{spec: config.Mount}
	if err := k.mount(ctx, config); err != nil {
		return err
	}
	folder, err := makeFolder(k.spec.GetDir())
	if err != nil {
		return errors.Join(err, k.live.Unmount(true))
	}
	defer folder.remove()
	l, err := socket.Listen(ctx, folder.own(), socket.Control)
	if err != nil {
		return errors.Join(err, k.live.Unmount(true))
	}
	_, handler := coppicev1.NewNodeServiceHandler(k, rpc.KnownFields())
	server := &http.Server{Handler: handler, Protocols: new(http.Protocols), ReadHeaderTimeout: time.Minute}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	go func() { _ = server.Serve(l) }()                                // until the shutdown
	defer func() { _ = server.Shutdown(context.WithoutCancel(ctx)) }() // which lets an Unmount answer

	if err := config.Ready(k.spec, folder.path); err != nil {
		return errors.Join(err, k.live.Unmount(true))
	}
	select {
	case <-ctx.Done():
	case <-k.live.Done():
	}
	return k.live.Unmount(true)
}

type keeper struct {
	coppicev1.UnimplementedNodeServiceHandler
	spec *coppicev1.Mount
	live *fuse.Mount
}

func (k *keeper) mount(ctx context.Context, config Config) error {
	spec := k.spec
	ref, err := vfs.ParseRef(spec.GetRef())
	if err != nil {
		return err
	} else if spec.Dir, err = mountpoint.Canonical(spec.GetDir()); err != nil {
		return err
	}
	host, _ := os.Hostname() // it only helps people to find the mount
	open := remote.Opener(ctx, config.Client.DialMount, remote.Options{
		Ref: ref, ReadOnly: spec.GetReadOnly(), Exclusive: spec.GetExclusive(), Force: spec.GetForce(),
		Holder: fmt.Sprintf("the mount at %s:%s", host, spec.GetDir()), Machine: machine.Mount(spec.GetDir()),
		Patience: config.Patience, Log: config.Log,
	})
	k.live, err = fuse.New(spec.GetDir(), func(cache vfs.Cache) (vfs.FileSystem, error) {
		session, err := open(cache)
		spec.ReadOnly = err == nil && session.ReadOnly() // a checkpoint is, as is whatever a read-only token mounts
		return session, err
	}, fuse.Options{Source: ref.String(), Privileged: spec.GetPrivileged(), Log: config.Log})
	return err
}

// Unmount is the NodeService's.
func (k *keeper) Unmount(_ context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	if err := k.live.Unmount(r.GetForce()); errors.Is(err, vfs.ErrBusy) {
		return nil, connect.NewError(connect.CodeFailedPrecondition, err)
	} else if err != nil && k.live.Dir() == "" {
		return nil, connect.NewError(connect.CodeDataLoss, fmt.Errorf("%s is unmounted, but its last writes may not be durable: %w", r.GetDir(), err))
	} else if err != nil {
		return nil, err
	}
	return &coppicev1.UnmountResponse{Mount: k.spec}, nil
}

// ErrNotKept means that no keeper has the mount, so it is a server's own if it is there at all.
var ErrNotKept = errors.New("no remote mount is there")

// Unmount asks the keeper of a mount to remove it. It clears a mount whose keeper has died.
func Unmount(ctx context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	dir, err := mountpoint.Canonical(r.GetDir())
	if err != nil {
		return nil, err
	}
	notKept := fmt.Errorf("%s: %w", dir, ErrNotKept)
	folder, err := findFolder(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, notKept
	} else if err != nil {
		return nil, err
	}
	c, err := client.New(client.Options{DataDir: folder})
	if err != nil {
		return nil, err
	}
	defer c.Close()
	response, err := c.Unmount(ctx, r)
	if !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist) {
		return response, err
	}
	_ = os.RemoveAll(folder) // or a later keeper will
	if dead, err := mountpoint.ClearDead(dir); err != nil {
		return nil, err
	} else if !dead {
		return nil, notKept // the folder was that of an earlier mount on the same device
	}
	return nil, fmt.Errorf("%s is unmounted, but its process had died, so writes that were not synced may not be durable", dir)
}
