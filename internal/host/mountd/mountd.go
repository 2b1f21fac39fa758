// Package mountd is the mount daemon: the process that a command leaves running, on a machine that may have no server.
// A daemon serves either one remote mount or several attachments.
//
// A mount's daemon has a folder named for the mount's device number, which holds a control socket and perhaps a log.
// The socket takes only Unmount. Through it another process learns whether the mount's last writes are durable, which
// the kernel's own unmount cannot say.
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

// Config describes a daemon.
type Config struct {
	Client *client.Client
	Mount  *coppicev1.Mount
	// Patience is how long calls wait while there is no server.
	Patience time.Duration
	Log      *slog.Logger
	// Ready is called once the mount is usable, with the daemon's folder. If it fails, so does the mount.
	Ready func(made *coppicev1.Mount, folder string) error
}

// Run serves a mount until it is unmounted, or ctx ends. It fails unless every write to it is durable.
func Run(ctx context.Context, config Config) error {
	d := &daemon{spec: config.Mount}
	if err := d.mount(ctx, config); err != nil {
		return err
	}
	folder, err := makeFolder(d.spec.GetDir())
	if err != nil {
		return errors.Join(err, d.live.Unmount(true))
	}
	defer folder.remove()
	l, err := socket.Listen(ctx, folder.stablePath(), socket.Control)
	if err != nil {
		return errors.Join(err, d.live.Unmount(true))
	}
	_, handler := coppicev1.NewNodeServiceHandler(d, rpc.KnownFields())
	server := &http.Server{Handler: handler, Protocols: new(http.Protocols), ReadHeaderTimeout: time.Minute}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	go func() { _ = server.Serve(l) }()                                // It fails once it is shut down.
	defer func() { _ = server.Shutdown(context.WithoutCancel(ctx)) }() // This lets an Unmount answer first.

	if err := config.Ready(d.spec, folder.path); err != nil {
		return errors.Join(err, d.live.Unmount(true))
	}
	select {
	case <-ctx.Done():
	case <-d.live.Done():
	}
	return d.live.Unmount(true)
}

type daemon struct {
	coppicev1.UnimplementedNodeServiceHandler
	spec *coppicev1.Mount
	live *fuse.Mount
}

func (d *daemon) mount(ctx context.Context, config Config) error {
	spec := d.spec
	ref, err := vfs.ParseRef(spec.GetRef())
	if err != nil {
		return err
	}
	if spec.Dir, err = mountpoint.Canonical(spec.GetDir()); err != nil {
		return err
	}
	host, _ := os.Hostname() // The name only helps people to find the mount.
	open := remote.Opener(ctx, config.Client.DialMount, remote.Options{
		Ref: ref, ReadOnly: spec.GetReadOnly(), Exclusive: spec.GetExclusive(), Force: spec.GetForce(),
		Holder: fmt.Sprintf("the mount at %s:%s", host, spec.GetDir()), Machine: machine.Mount(spec.GetDir()),
		Patience: config.Patience, Log: config.Log,
	})
	d.live, err = fuse.New(spec.GetDir(), func(cache vfs.Cache) (vfs.FileSystem, error) {
		session, err := open(cache)
		spec.ReadOnly = err == nil && session.ReadOnly() // A checkpoint or a read-only token makes it so.
		return session, err
	}, fuse.Options{Source: ref.String(), Privileged: spec.GetPrivileged(), Log: config.Log})
	return err
}

// Unmount is the one method of NodeService that a daemon has.
func (d *daemon) Unmount(_ context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	err := d.live.Unmount(r.GetForce())
	if errors.Is(err, vfs.ErrBusy) {
		return nil, connect.NewError(connect.CodeFailedPrecondition, err)
	}
	if err != nil && d.live.Dir() == "" {
		return nil, connect.NewError(
			connect.CodeDataLoss,
			fmt.Errorf("%s is unmounted, but its last writes may not be durable: %w", r.GetDir(), err),
		)
	}
	if err != nil {
		return nil, err
	}
	return &coppicev1.UnmountResponse{Mount: d.spec}, nil
}

// ErrNotKept means that no daemon has the mount, so it is a server's own if it is there at all.
var ErrNotKept = errors.New("no remote mount is there")

// Unmount asks the daemon of a mount to remove it. It clears a mount whose daemon has died.
func Unmount(ctx context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	dir, err := mountpoint.Canonical(r.GetDir())
	if err != nil {
		return nil, err
	}
	noDaemon := fmt.Errorf("%s: %w", dir, ErrNotKept)
	folder, err := findFolder(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, noDaemon
	}
	if err != nil {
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
	_ = os.RemoveAll(folder) // If this fails, a later daemon removes it.
	dead, err := mountpoint.ClearDead(dir)
	if err != nil {
		return nil, err
	}
	if !dead {
		return nil, noDaemon // The folder was that of an earlier mount with the same device number.
	}
	return nil, fmt.Errorf("%s is unmounted, but its process had died, so writes that were not synced may not be "+
		"durable", dir)
}
