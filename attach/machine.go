package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/localrpc"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/vfs"
)

// This file finds the attachments of any process on the machine.

// ErrNotAttached means that a path is neither the device of an attachment nor where its ext4 is mounted.
var ErrNotAttached = errors.New("no disk is attached there")

const died = "its process has died"

// List describes the machine's attachments, whichever processes serve them.
func List(ctx context.Context) (all []Info, err error) {
	if err := kernel.CheckAttach(); err != nil {
		return nil, err
	}
	unresponsive := map[int]bool{} // By PID, so that the timeout is waited out once for each process.
	for _, f := range folders() {
		info, err := f.read()
		if err != nil || !f.owns(device(filepath.Base(info.Device))) {
			continue // It is being attached or detached.
		}
		var now Info
		err = localrpc.ErrUnresponsive
		if !unresponsive[info.PID] {
			now, err = describeMethod.Call(ctx, f.path, controlSocket, struct{}{})
			err = f.explainMissingSocket(ctx, info, err)
		}
		switch {
		case errors.Is(err, localrpc.ErrUnresponsive):
			unresponsive[info.PID] = true
			info.Error = err.Error()
		case errors.Is(err, errRelease1):
			info.Error = err.Error()
		case errors.Is(err, unix.ECONNREFUSED):
			info.Error = died
		default:
			info.Error = now.Error
		}
		all = append(all, info)
	}
	slices.SortFunc(all, func(a, b Info) int {
		return cmp.Or(cmp.Compare(len(a.Device), len(b.Device)), cmp.Compare(a.Device, b.Device))
	})
	return all, ctx.Err()
}

// ImageMounts returns the directories of the FUSE mounts that are behind a process's loop devices. It does not call
// the process.
func ImageMounts(pid int) (dirs []string) {
	for _, f := range folders() {
		if info, err := f.read(); err == nil && info.PID == pid && info.Driver == "loop" {
			dirs = append(dirs, filepath.Dir(f.image()))
		}
	}
	return dirs
}

// Detach is like Attachment.Detach, for any attachment on the machine, given the path of its device or of its mount.
//
// If the attachment's process has died, Detach removes what it left, and then fails, since writes may have been lost.
// The client is used only in that case, to end the attachment's lease on the server.
func Detach(ctx context.Context, c *client.Client, path string, force bool) (Info, error) {
	f, info, err := findFolder(path)
	if err != nil {
		return Info{}, err
	}
	if err := kernel.CheckAttach(); err != nil {
		return Info{}, err
	}
	_, err = detachMethod.Call(ctx, f.path, controlSocket, detachRequest{Force: force})
	err = f.explainMissingSocket(ctx, info, err)
	if errors.Is(err, errRelease1) {
		return info, fmt.Errorf("%s is still attached: %w", path, err)
	}
	if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist) {
		return info, err
	}
	if err := f.lock(); err != nil {
		return info, errs.New(vfs.ErrBusy, "%s is being attached or detached; try again", path)
	}
	info, err = f.clear(ctx, c, true, force)
	if err != nil || info.ReadOnly {
		return info, err
	}
	return info, fmt.Errorf("%s is detached, but %s, so writes that were not flushed may be lost", path, died)
}

// findFolder returns the attachment whose device or mount is at path. It asks nothing of what is mounted there, which
// may be waiting for its server.
func findFolder(path string) (*folder, Info, error) {
	var at unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &at)
	isDevice := err == nil && at.Mode&unix.S_IFMT == unix.S_IFBLK
	dir, _ := mountpoint.Canonical(path) // A path with no canonical name is not a mount point.

	// An attachment that was mounted at dir may have been covered since, or be held only by another mount namespace.
	var former *folder
	var formerInfo Info
	for _, f := range folders() {
		info, err := f.read()
		d := device(filepath.Base(info.Device))
		if err != nil || !f.owns(d) {
			continue
		}
		if isDevice && d.id() == unix.Mkdev(at.Rdev_major, at.Rdev_minor) || info.Dir != "" && d.isMountedAt(dir) {
			return f, info, nil
		}
		if info.Dir != "" && info.Dir == dir {
			former, formerInfo = f, info
		}
	}
	if _, isFUSEMount, _ := mountpoint.Identify(dir); former != nil && !isFUSEMount {
		return former, formerInfo, nil
	}
	return nil, Info{}, fmt.Errorf("%s: %w", path, ErrNotAttached)
}

func (d device) isMountedAt(dir string) bool {
	isAtDir := func(m *mountinfo.Info) bool { return m.Mountpoint == dir }
	for _, part := range d.withPartitions() {
		if part.isOnTop(dir) && slices.ContainsFunc(part.mounts(), isAtDir) {
			return true
		}
	}
	return false
}
