package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"path/filepath"
	"slices"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/ask"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/vfs"
)

// This file reaches the attachments of any process on the machine, and clears up after those that have died.

// ErrNotAttached means that a path is neither the device of an attachment nor where its ext4 is mounted.
var ErrNotAttached = errors.New("no disk is attached there")

const died = "its process has died"

// request is what an attachment's control socket takes. Every answer is its Info.
type request struct{ Detach, Force bool }

func (f *folder) listen(a *Attachment) error {
	l, err := socket.Listen(context.Background(), f.path, socket.Control)
	if err != nil {
		return err
	}
	f.stop = func() { _ = l.Close() }
	go func() {
		defer close(a.answered)
		socket.Serve(context.Background(), l, a.opts.Log, func(ctx context.Context, conn net.Conn) {
			_ = ask.Answer(ctx, conn, a.answer) // if that fails, the caller has gone
		})
	}()
	return nil
}

func (a *Attachment) answer(_ context.Context, r request) (Info, error) {
	if !r.Detach {
		return a.Info(), nil
	}
	return a.info, a.Detach(r.Force)
}

// List describes the machine's attachments, whichever processes serve them.
func List(ctx context.Context) (all []Info, err error) {
	if err := kernel.CheckAttach(); err != nil {
		return nil, err
	}
	silent := map[int]bool{}
	for _, f := range folders() {
		info, err := f.read()
		if err != nil || !f.owns(device(filepath.Base(info.Device))) { // it is on its way in or out
			continue
		}
		var now Info
		if !silent[info.PID] {
			now, err = ask.Call[Info](ctx, f.path, socket.Control, request{})
		}
		if silent[info.PID] = silent[info.PID] || errors.Is(err, ask.ErrSilent); silent[info.PID] {
			now.Error = ask.ErrSilent.Error()
		} else if errors.Is(err, unix.ECONNREFUSED) {
			now.Error = died
		}
		info.Error = now.Error
		all = append(all, info)
	}
	slices.SortFunc(all, func(a, b Info) int {
		return cmp.Or(cmp.Compare(len(a.Device), len(b.Device)), cmp.Compare(a.Device, b.Device))
	})
	return all, ctx.Err()
}

// Detach is Attachment.Detach for any of the machine's, given its device or its mount. It clears one whose process has died,
// and then fails, since that may have lost writes. The client is only used to tell that one's server.
func Detach(ctx context.Context, c *client.Client, path string, force bool) (Info, error) {
	f, err := findFolder(path)
	if err != nil {
		return Info{}, err
	} else if err := kernel.CheckAttach(); err != nil {
		return Info{}, err
	}
	info, err := ask.Call[Info](ctx, f.path, socket.Control, request{Detach: true, Force: force})
	if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist) {
		return info, err
	} else if err := f.lock(); err != nil {
		return info, errs.New(vfs.ErrBusy, "%s is being attached or detached; try again", path)
	} else if info, err = f.clear(ctx, c, true, force); err != nil || info.ReadOnly {
		return info, err
	}
	return info, fmt.Errorf("%s is detached, but %s, so writes that were not flushed may be lost", path, died)
}

// findFolder asks nothing of what is mounted at the path, which may be waiting for its server.
func findFolder(path string) (*folder, error) {
	var at unix.Statx_t
	isDevice := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &at) == nil && at.Mode&unix.S_IFMT == unix.S_IFBLK
	dir, _ := mountpoint.Canonical(path) // what has no such name is no mount
	var once *folder                     // it was mounted there, and has been covered, or is held elsewhere
	for _, f := range folders() {
		info, err := f.read()
		if d := device(filepath.Base(info.Device)); err != nil || !f.owns(d) {
			continue
		} else if isDevice && d.id() == unix.Mkdev(at.Rdev_major, at.Rdev_minor) || info.Dir != "" && d.isMountedAt(dir) {
			return f, nil
		} else if info.Dir != "" && info.Dir == dir {
			once = f
		}
	}
	if _, other, _ := mountpoint.Identify(dir); once != nil && !other {
		return once, nil
	}
	return nil, fmt.Errorf("%s: %w", path, ErrNotAttached)
}

func (d device) isMountedAt(dir string) bool {
	for _, part := range d.withPartitions() {
		if part.isOnTop(dir) && slices.ContainsFunc(part.mounts(), func(m *mountinfo.Info) bool { return m.Mountpoint == dir }) {
			return true
		}
	}
	return false
}

// reclaiming makes an attachment wait for the disk that another is clearing.
var reclaiming sync.Mutex

// reclaim clears what dead attachments have left, unless it is in use. It leaves their mounts too, but for one at dir:
// writes to those fail, where they would otherwise land unnoticed in the directory below.
func reclaim(ctx context.Context, c *client.Client, dir string) {
	reclaiming.Lock()
	defer reclaiming.Unlock()
	for _, f := range folders() {
		if f.lock() == nil {
			info, _ := f.read() // clear meets any error too
			inTheWay := dir != "" && info.Dir == dir
			_, _ = f.clear(ctx, c, inTheWay, inTheWay) // a later attachment tries again
		}
	}
}

// clear is given a dead attachment's folder, locked, and lets go of it.
func (f *folder) clear(ctx context.Context, c *client.Client, unmount, force bool) (Info, error) {
	info, _ := f.read() // without it, the lease expires by itself
	ref, _ := vfs.ParseRef(info.Ref)
	// The client may be for another server or token. The folder then stays for one that can end the lease.
	leased := f.sinceFoundDead() < vfs.LeaseTime && !remote.Abandon(ctx, c.DialMount, ref, f.lease)
	err := f.clearDevice(unmount && info.Dir != "", force)
	if err == nil {
		_, err = mountpoint.ClearDead(filepath.Dir(f.image()))
	}
	if err != nil || leased {
		f.unlock()
	} else {
		f.remove()
	}
	return info, err
}

func (f *folder) clearDevice(unmount, force bool) error {
	d := f.findDevice()
	if d == "" {
		return nil
	} else if d.driver() == "nbd" { // requests that it died with would wait for the kernel's timeout, and the rest for them
		if err := disconnectNBD(d); err != nil {
			return err
		}
	}
	for _, part := range d.withPartitions() {
		if unmount {
			part.thaw()
			if err := part.unmount(force); err != nil {
				return err
			}
		}
	}
	if f.owns(d) && !force {
		if err := d.requireIdle(); err != nil {
			return err
		}
	}
	return f.disconnect(d)
}
