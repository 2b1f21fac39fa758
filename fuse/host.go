package fuse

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
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine"
)

const (
	device  = "/dev/fuse"
	helper  = "fusermount3"
	subtype = "coppice"
)

// hostError is a plain message about the host that matches one of the engine's errors.
type hostError struct {
	error
	kind error
}

func (e hostError) Is(target error) bool { return target == e.kind }

func failure(kind error, format string, args ...any) error {
	return hostError{fmt.Errorf(format, args...), kind}
}

// checkHost says what is missing, if this process cannot mount.
func checkHost(opts Options) error {
	f, err := os.OpenFile(device, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return failure(engine.ErrNotPermitted,
			"%s is missing; load the fuse module, or give the container the device with --device %[1]s", device)
	} else if err != nil {
		return failure(engine.ErrNotPermitted, "this user cannot use FUSE: %w", err)
	}
	_ = f.Close() // nothing was written
	if os.Geteuid() == 0 {
		return nil
	}
	if opts.Privileged {
		return failure(engine.ErrNotPermitted, "only a mount served by root can honour setuid bits and device nodes")
	}
	if _, err := exec.LookPath(helper); err != nil {
		return failure(engine.ErrNotPermitted, "mounting without root needs %s; install the fuse3 package", helper)
	}
	return nil
}

// Canonical returns the name that the kernel gives a mount point. It works on a dead mount, and
// on a directory that does not exist yet.
func Canonical(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil || dir == "/" {
		return dir, err
	}
	if _, found, _ := Identify(dir); found { // looking at it would wait for a server that may be away
		return dir, nil
	} else if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		return resolved, nil
	}
	parent, err := Canonical(filepath.Dir(dir))
	if err != nil {
		return "", err
	}
	dir = filepath.Join(parent, filepath.Base(dir))
	if target, err := os.Readlink(dir); err == nil { // it leads to a dead mount, or to nothing yet
		if !filepath.IsAbs(target) {
			target = filepath.Join(parent, target)
		}
		return filepath.Clean(target), nil
	}
	return dir, nil
}

// topMount returns the mount that dir leads to, if dir is a mount point.
func topMount(dir string) (*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != dir, false })
	if len(mounts) == 0 {
		return nil, err
	}
	return mounts[len(mounts)-1], nil
}

// locate finds a mount in the tree as it is now, and one that covers it or else lies inside it.
func locate(was *mountinfo.Info) (own, above *mountinfo.Info, err error) {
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
	top, err := topMount(dir)
	if top == nil || top.FSType != "fuse."+subtype {
		return id, false, err
	}
	_, owner, _ := strings.Cut(top.VFSOptions, "user_id=")
	owner, _, _ = strings.Cut(owner, ",")
	id.Device = fmt.Sprintf("%d:%d", top.Major, top.Minor)
	id.Owner, err = strconv.Atoi(owner)
	return id, err == nil, err
}

// ClearDead removes a mount that a Coppice process left at dir when it died, and reports whether
// there was one. It leaves every other mount alone.
func ClearDead(dir string) (bool, error) {
	top, err := topMount(dir)
	// The kernel answers stat from its cache, but always passes statfs on.
	if top == nil || top.FSType != "fuse."+subtype || !errors.Is(unix.Statfs(dir, &unix.Statfs_t{}), syscall.ENOTCONN) {
		return false, err
	}
	return true, unmount(dir, true)
}

func badMountPoint(dir string, err error) error {
	return failure(engine.ErrInvalid, "%s cannot be a mount point: %w", dir, err)
}

// CheckMountPoint returns an error unless dir is empty or missing, with nothing mounted there. It clears a dead mount.
func CheckMountPoint(dir string) error { return checkMountPoint(dir, Options{}) }

func checkMountPoint(dir string, opts Options) error {
	if _, err := ClearDead(dir); err != nil {
		return err
	}
	if top, err := topMount(dir); err != nil {
		return err
	} else if top != nil {
		return failure(engine.ErrBusy, "%s is busy: a file system (%s) is already mounted there", dir, top.FSType)
	}
	d, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return badMountPoint(dir, err)
	}
	defer d.Close()
	if _, err := d.Readdirnames(1); errors.Is(err, io.EOF) {
		return nil
	} else if !opts.OverFiles {
		return failure(engine.ErrBusy, "%s is not empty, and a mount would hide its files; choose an empty directory", dir)
	}
	opts.Log.Warn("the mount hides files that were written there while it was down; unmount it to see them")
	return nil
}

// writeBack has the kernel hand over what was written through mmap, as far as it can.
func writeBack(dir string) {
	if fd, err := unix.Open(dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		_, _ = unix.Syncfs(fd), unix.Close(fd)
	}
}

// unmount takes a mount out of the tree: at once if lazy, and otherwise only if nothing uses it.
func unmount(dir string, lazy bool) (err error) {
	// The kernel closes files in the background, so a mount may look busy for a moment after its last use.
	for pause := 5 * time.Millisecond; pause < 200*time.Millisecond; pause *= 2 {
		if err = unmountOnce(dir, lazy); !errors.Is(err, syscall.EBUSY) {
			return err
		}
		time.Sleep(pause)
	}
	return failure(engine.ErrBusy, "%s is busy: a process has a file open or is working there", dir)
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
	output, err := exec.Command(helper, option, "--", dir).CombinedOutput()
	if bytes.Contains(output, []byte("busy")) {
		return syscall.EBUSY
	} else if err != nil {
		return fmt.Errorf("unmount %s: %w: %s", dir, err, bytes.TrimSpace(output))
	}
	return nil
}
