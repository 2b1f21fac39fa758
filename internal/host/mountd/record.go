package mountd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/host/localrpc"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/socket"
)

// This file finds and controls the mounts of any process on the machine.

// Spec says what to mount.
type Spec struct {
	Ref, Dir string
	// Tenant is only reported. The client chooses the tenant.
	Tenant                                         string
	ReadOnly, Exclusive, Force, Privileged, NoExec bool
	// OverFiles allows a mount point that is not empty.
	OverFiles bool
	// Patience is how long calls wait while there is no server.
	Patience time.Duration
	// CacheDir and CacheSize choose the host cache.
	CacheDir  string
	CacheSize int64
	// TryKeys lists the tries that the mount is part of, besides those of its process.
	TryKeys string
	// DataDir is set for a server's own mount, and Node too if that server is a node of a cluster.
	DataDir, Node string
	// View is set for a mount that only one command is to see.
	View *View
}

// Record describes a mount. It holds no secret.
type Record struct {
	Spec
	// Lease tells the mount from every other.
	Lease uint64
	// Unwritable is set if the mount is read-only for any reason, such as its token.
	Unwritable bool
	PID        int
	Folder     string
	// Closed is set once the mount has been left dead on purpose, with all of its writes durable.
	Closed bool
}

// Message returns the mount as the API describes it.
func (r Record) Message() *coppicev1.Mount {
	return &coppicev1.Mount{
		Ref: r.Ref, Dir: r.Dir, Tenant: r.Tenant, ReadOnly: r.Unwritable, Exclusive: r.Exclusive, Force: r.Force,
		Privileged: r.Privileged, NoExec: r.NoExec,
	}
}

// Find returns the record of the mount at a canonical directory, whether that mount is alive or dead.
func Find(dir string) (r Record, found bool) {
	id, found, _ := mountpoint.Identify(dir)
	if !found {
		return r, false
	}
	return recordOf(id)
}

func recordOf(id mountpoint.Identity) (r Record, found bool) {
	f, err := findFolder(id)
	if err != nil {
		return r, false
	}
	defer f.close()
	r, err = f.read()
	return r, err == nil
}

// List returns the records of the mounts that this process can see, by the directories at which they are now.
func List() (map[string]Record, error) {
	mounts, err := mountpoint.All()
	records := map[string]Record{}
	for _, m := range mounts {
		if r, found := recordOf(mountpoint.IdentityOf(m)); found {
			records[m.Mountpoint] = r
		}
	}
	return records, err
}

// ErrNotServed means that no process serves a mount any more.
var ErrNotServed = errors.New("no process serves the mount")

// open opens the mount's folder, unless that has gone or is now another mount's.
func (r Record) open() (folder, error) {
	f, err := openFolder(r.Folder)
	if err != nil {
		return f, ErrNotServed
	}
	if now, err := f.read(); err != nil || now.Lease != r.Lease {
		f.close()
		return f, ErrNotServed
	}
	return f, nil
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// maxAttempts is how often a call is made if the process that it reaches is exiting, or handing its work over.
const maxAttempts = 5

// call calls the process that serves the mount. It fails with ErrNotServed if there is none.
func (r Record) call(ctx context.Context, method localrpc.Method[struct{}, struct{}]) error {
	f, err := r.open()
	if err != nil {
		return err
	}
	defer f.close()
	for range maxAttempts {
		_, err = method.Call(ctx, f.stablePath(), socket.Control, struct{}{})
		if isAbsent(err) {
			return ErrNotServed
		}
		if !errors.Is(err, localrpc.ErrDisconnected) {
			break
		}
	}
	return err
}

// IsServed reports whether a process has the mount's socket open.
func (r Record) IsServed(ctx context.Context) bool {
	f, err := r.open()
	if err != nil {
		return false
	}
	defer f.close()
	conn, err := socket.Dial(ctx, f.stablePath(), socket.Control)
	if err == nil {
		_ = conn.Close() // Nothing was sent.
	}
	return !isAbsent(err)
}

// Err returns why every call to the mount fails, or nil if it has not failed.
func (r Record) Err(ctx context.Context) error { return r.call(ctx, errMethod) }

// AwaitServer returns nil once the mount has a server, or why it has failed.
func (r Record) AwaitServer(ctx context.Context) error { return r.call(ctx, awaitServerMethod) }

// Settle makes the mount's writes durable, because its server is about to stop.
func (r Record) Settle(ctx context.Context) error { return r.call(ctx, settleMethod) }

// Close stops the mount, and leaves it dead in the tree.
func (r Record) Close(ctx context.Context) error { return r.call(ctx, closeMethod) }

// AwaitEnd returns once no process serves the mount, or ctx ends.
func (r Record) AwaitEnd(ctx context.Context) {
	delays := backoff.Backoff{First: time.Millisecond, Max: time.Second}
	for !errors.Is(r.call(ctx, awaitEndMethod), ErrNotServed) && delays.Wait(ctx) == nil {
	}
}

// Unmount has the mount's process remove it, wherever it is now. It fails with ErrNotServed if there is none.
func (r Record) Unmount(ctx context.Context, force bool) error {
	f, err := r.open()
	if err != nil {
		return err
	}
	defer f.close()
	_, err = f.unmount(ctx, &coppicev1.UnmountRequest{Dir: r.Dir, Force: force})
	return err
}

func (f folder) unmount(
	ctx context.Context, r *coppicev1.UnmountRequest,
) (response *coppicev1.UnmountResponse, err error) {
	c, err := client.New(client.Options{DataDir: f.stablePath()})
	if err != nil {
		return nil, err
	}
	defer c.Close()
	for range maxAttempts {
		response, err = c.Unmount(ctx, r)
		if isAbsent(err) {
			return nil, ErrNotServed
		}
		if err == nil || connect.IsWireError(err) {
			break
		}
	}
	return response, err
}

// ErrNotKept means that no mount with a folder is at a directory.
var ErrNotKept = errors.New("no remote mount is there")

// Unmount removes the mount at a directory, and needs no server if its writes are durable. It clears a dead mount.
func Unmount(ctx context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	dir, err := mountpoint.Canonical(r.GetDir())
	if err != nil {
		return nil, err
	}
	notKept := fmt.Errorf("%s: %w", dir, ErrNotKept)
	id, found, err := mountpoint.Identify(dir)
	if !found {
		return nil, errors.Join(err, notKept)
	}
	f, err := findFolder(id)
	if err != nil {
		return nil, notKept
	}
	defer f.close()
	response, err := f.unmount(ctx, r)
	if !errors.Is(err, ErrNotServed) {
		return response, err
	}
	record, _ := f.read() // Without a record, the mount is not known to have been closed.
	dead, err := mountpoint.ClearDead(dir)
	if err != nil {
		return nil, err
	}
	f.remove()
	switch {
	case !dead:
		return nil, notKept // The folder was that of an earlier mount with the same device number.
	case record.Closed:
		return &coppicev1.UnmountResponse{Mount: record.Message()}, nil
	}
	return nil, connect.NewWireError(connect.CodeDataLoss, fmt.Errorf(
		"%s is unmounted, but its process had died, so writes that were not synced may not be durable", dir))
}
