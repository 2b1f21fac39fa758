// Package mountpoint finds, checks and removes Coppice's FUSE mounts in the host's mount table. It asks nothing of a
// mount that could wait for its server.
package mountpoint

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/kernel"
)

// Subtype follows "fuse." in the type of a Coppice mount.
const Subtype = "coppice"

// Canonical returns the name that the kernel gives a mount point. It works on a dead mount, and
// on a directory that does not exist yet.
func Canonical(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil || dir == "/" {
		return dir, err
	}
	if _, found, _ := Identify(dir); found { // A stat would wait for a server that may be away.
		return dir, nil
	}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		return resolved, nil
	}
	parent, err := Canonical(filepath.Dir(dir))
	if err != nil {
		return "", err
	}
	dir = filepath.Join(parent, filepath.Base(dir))
	if target, err := os.Readlink(dir); err == nil { // The link leads to a dead mount, or to nothing yet.
		if !filepath.IsAbs(target) {
			target = filepath.Join(parent, target)
		}
		return filepath.Clean(target), nil
	}
	return dir, nil
}

// Top returns the mount that dir leads to, if dir is a mount point.
func Top(dir string) (*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != dir, false })
	if len(mounts) == 0 {
		return nil, err
	}
	return mounts[len(mounts)-1], nil
}

// Holding returns the mount that a directory is on. The directory's path has no symbolic links.
func Holding(dir string) (holder *mountinfo.Info, err error) {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return !strings.HasPrefix(dir+"/", strings.TrimSuffix(m.Mountpoint, "/")+"/"), false
	})
	for _, m := range mounts { // Of two at one place, the later is on top.
		if holder == nil || len(m.Mountpoint) >= len(holder.Mountpoint) {
			holder = m
		}
	}
	return holder, err
}

// Locate finds a mount in the mount table as it is now. It also returns a mount that covers it, or else one that lies
// inside it.
func Locate(was *mountinfo.Info) (own, above *mountinfo.Info, err error) {
	mounts, err := mountinfo.GetMounts(nil)
	for _, m := range mounts {
		if m.ID == was.ID && m.Major == was.Major && m.Minor == was.Minor && m.Source == was.Source {
			own = m
		}
	}
	for _, m := range mounts {
		if own != nil && m.Parent == own.ID && (above == nil || m.Mountpoint == own.Mountpoint) {
			above = m
		}
	}
	return own, above, err
}

// Identity tells a mount from every other on the machine, wherever it is moved, for as long as it is there.
type Identity struct {
	Device string // such as "0:57"
	Owner  int    // the user that mounted it
}

// Identify reports whether a Coppice mount is at dir, and which. It asks nothing of the mount itself.
func Identify(dir string) (id Identity, found bool, err error) {
	top, err := Top(dir)
	if top == nil || top.FSType != "fuse."+Subtype {
		return id, false, err
	}
	return IdentityOf(top), true, nil
}

// IdentityOf returns the identity of a Coppice mount in the mount table.
func IdentityOf(m *mountinfo.Info) Identity {
	_, owner, _ := strings.Cut(m.VFSOptions, "user_id=")
	owner, _, _ = strings.Cut(owner, ",")
	user, _ := strconv.Atoi(owner) // The kernel gives every FUSE mount this option.
	return Identity{Device: fmt.Sprintf("%d:%d", m.Major, m.Minor), Owner: user}
}

// All returns the Coppice mounts in the mount table.
func All() ([]*mountinfo.Info, error) {
	return mountinfo.GetMounts(mountinfo.FSTypeFilter("fuse." + Subtype))
}

// IsDead reports whether dir has a Coppice mount that no process serves any more. For a live mount, it waits while the
// mount's server is away.
func IsDead(dir string) bool {
	if _, found, _ := Identify(dir); !found {
		return false
	}
	err := unix.Statfs(dir, &unix.Statfs_t{}) // The kernel answers stat from its cache, but always passes statfs on.
	return errors.Is(err, syscall.ENOTCONN) || errors.Is(err, syscall.ECONNABORTED)
}

// ClearDead removes a mount that a Coppice process left at dir when it died, and reports whether
// there was one. It leaves every other mount alone.
func ClearDead(dir string) (bool, error) {
	if !IsDead(dir) {
		return false, nil
	}
	return true, Unmount(dir, true)
}

// Abort ends the connection of the Coppice mount at dir, as far as this user can, and leaves the mount there dead.
func Abort(dir string) {
	id, found, _ := Identify(dir)
	_, connection, _ := strings.Cut(id.Device, ":")
	if !found || os.WriteFile("/sys/fs/fuse/connections/"+connection+"/abort", []byte("1"), 0) == nil {
		return
	}
	if busy, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0); err == nil {
		_ = unix.Unmount(dir, unix.MNT_FORCE) // This aborts the connection, and then fails since the mount is busy.
		_ = unix.Close(busy)
	}
}

// Make creates a mount point, if it is missing.
func Make(dir string) error {
	if _, found, _ := Identify(dir); found {
		return nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return badMountPoint(dir, err)
	}
	return nil
}

func badMountPoint(dir string, err error) error {
	return errs.New(errs.ErrInvalid, "%s cannot be a mount point: %w", dir, err)
}

// ErrHasFiles is part of Check's error for a directory that would do if it were empty.
var ErrHasFiles = errors.New("is not empty")

// Check returns an error unless dir is empty or missing, with nothing mounted there. It clears a dead mount.
func Check(dir string) error {
	if _, err := ClearDead(dir); err != nil {
		return err
	}
	top, err := Top(dir)
	if err != nil {
		return err
	}
	if top != nil {
		return errs.New(errs.ErrBusy, "%s is busy: a file system (%s) is already mounted there", dir, top.FSType)
	}
	d, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return badMountPoint(dir, err)
	}
	defer d.Close()
	if _, err := d.Readdirnames(1); errors.Is(err, io.EOF) {
		return nil
	}
	return errs.New(errs.ErrBusy, "%s %w, and a mount would hide its files; choose an empty directory",
		dir, ErrHasFiles)
}

// WriteBack makes the kernel pass on what was written through mmap, as far as it can.
//
// It leaves the wait to a child. If the process that serves the mount were killed while it waited itself, the waiting
// thread would keep its descriptors open, and all of its mounts would hang.
func WriteBack(dir string) {
	if err := exec.Command("sync", "-f", dir).Run(); !errors.Is(err, exec.ErrNotFound) {
		return
	}
	if fd, err := unix.Open(dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		_, _ = unix.Syncfs(fd), unix.Close(fd)
	}
}

// Unmount takes a mount out of the tree: at once if lazy, and otherwise only if nothing uses it.
func Unmount(dir string, lazy bool) error {
	// The kernel closes files in the background, so a mount may look busy for a moment after its last use.
	isBusy := func(err error) bool { return errors.Is(err, syscall.EBUSY) }
	err := backoff.Briefly(func() error { return unmountOnce(dir, lazy) }, isBusy)
	if !isBusy(err) {
		return err
	}
	return errs.New(errs.ErrBusy, "%s is busy: a process has a file open or is working there", dir)
}

func unmountOnce(dir string, lazy bool) error {
	if os.Geteuid() == 0 {
		flags := 0
		if lazy {
			flags = unix.MNT_DETACH
		}
		if err := unix.Unmount(dir, flags); err != nil {
			return fmt.Errorf("unmount %s: %w", dir, err)
		}
		return nil
	}
	option := "-u"
	if lazy {
		option = "-uz"
	}
	output, err := exec.Command(kernel.FUSEHelper, option, "--", dir).CombinedOutput()
	if bytes.Contains(output, []byte("busy")) {
		return syscall.EBUSY
	}
	if err != nil {
		return fmt.Errorf("unmount %s: %w: %s", dir, err, bytes.TrimSpace(output))
	}
	return nil
}
