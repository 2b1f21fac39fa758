package attach

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// device is the kernel's name for a block device or a partition, such as "nbd0".
type device string

func (d device) path() string   { return "/dev/" + string(d) }
func (d device) driver() string { return strings.TrimRight(string(d), "0123456789") }

// attribute returns one of the device's attributes in sysfs, or "" if it has none of that name.
func (d device) attribute(name string) string {
	text, _ := os.ReadFile(filepath.Join("/sys/class/block", string(d), name))
	return strings.TrimSpace(string(text))
}

func (d device) number(attribute string) int64 {
	n, _ := strconv.ParseInt(d.attribute(attribute), 10, 64)
	return n
}

// id returns the device's major and minor numbers, or zero if the device does not exist.
func (d device) id() uint64 {
	var major, minor uint32
	_, _ = fmt.Sscanf(d.attribute("dev"), "%d:%d", &major, &minor)
	return unix.Mkdev(major, minor)
}

// devicesLike returns the devices whose paths under /sys/block match a pattern.
func devicesLike(pattern string) (found []device) {
	paths, _ := filepath.Glob("/sys/block/" + pattern) // The patterns are well formed.
	for _, path := range paths {
		found = append(found, device(filepath.Base(path)))
	}
	return found
}

func (d device) partitions() []device { return devicesLike(fmt.Sprintf("%s/%[1]sp*", d)) }

func (d device) withPartitions() []device { return append(d.partitions(), d) }

// mounts returns the device's mounts in this process's mount namespace.
func (d device) mounts() []*mountinfo.Info {
	id := d.id()
	// If the mount table cannot be read, it is safe to report no mounts.
	mounts, _ := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return id == 0 || unix.Mkdev(uint32(m.Major), uint32(m.Minor)) != id, false
	})
	return mounts
}

// prepare opens a new device once. That makes the kernel read its partitions, and clears any error that the device's
// last user left for the next fsync.
func (d device) prepare() error {
	var node unix.Stat_t
	if unix.Stat(d.path(), &node) != nil || node.Rdev != d.id() {
		return errs.New(
			vfs.ErrNoSpace,
			"there is no free device: the kernel's next is %s, which this machine's /dev lacks; "+
				"detach another, or give the container the host's /dev",
			d,
		)
	}
	_, _ = run("sync", d.path())
	return nil
}

// writeBack has the kernel write and flush all that it holds for the device, and for any file system on it.
func (d device) writeBack() error {
	var nodes, mounts []string
	for _, part := range d.withPartitions() {
		if _, err := os.Stat(part.path()); err == nil {
			nodes = append(nodes, part.path())
		}
		for _, m := range part.mounts() {
			mounts = append(mounts, m.Mountpoint)
		}
	}
	if len(nodes) == 0 {
		return nil
	}
	// Only blockdev reaches mounts in other namespaces, but only the two calls of sync report a failed write.
	_, err := run("blockdev", append([]string{"--flushbufs"}, nodes...)...)
	if err == nil && len(mounts) > 0 {
		_, err = run("sync", append([]string{"-f"}, mounts...)...)
	}
	if err == nil {
		_, err = run("sync", nodes...)
	}
	return err
}

// retryBriefly repeats a check that a device is free, since programs such as udev open a device for a moment.
func retryBriefly(check func() error) error {
	return backoff.Briefly(check, func(error) bool { return true })
}

func (d device) requireClosed() error {
	var ids []uint64
	for _, part := range d.withPartitions() {
		ids = append(ids, part.id())
	}
	if user := findUser(ids); user != "" {
		return errs.New(vfs.ErrBusy, "%s is busy: %s has it open", d.path(), user)
	}
	return nil
}

func (d device) requireIdle() error {
	for _, part := range d.withPartitions() {
		if mounts := part.mounts(); len(mounts) > 0 {
			return errs.New(vfs.ErrBusy, "%s is busy: %s is mounted at %s", d.path(), part.path(), mounts[0].Mountpoint)
		}
	}
	if err := d.requireClosed(); err != nil {
		return err
	}
	claim, err := os.OpenFile(d.path(), os.O_RDONLY|os.O_EXCL, 0)
	if errors.Is(err, unix.EBUSY) {
		return errs.New(vfs.ErrBusy, "%s is busy: it is mounted in another namespace, or is part of another device",
			d.path())
	}
	if err == nil {
		_ = claim.Close() // Nothing was written.
	}
	return nil
}

// findUser names a process that has one of the devices open, or returns "". It searches /proc, since a VMM does not
// open its drives exclusively, and the kernel reports no other kind of use.
func findUser(ids []uint64) string {
	processes, _ := filepath.Glob("/proc/[0-9]*") // The pattern is well formed.
	for _, process := range processes {
		open, _ := os.ReadDir(process + "/fd") // The process may have ended.
		for _, fd := range open {
			var file unix.Statx_t
			err := unix.Statx(unix.AT_FDCWD, process+"/fd/"+fd.Name(), unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &file)
			if err == nil && file.Mode&unix.S_IFMT == unix.S_IFBLK &&
				slices.Contains(ids, unix.Mkdev(file.Rdev_major, file.Rdev_minor)) {
				name, _ := os.ReadFile(process + "/comm")
				return fmt.Sprintf("%s (pid %s)", strings.TrimSpace(string(name)), filepath.Base(process))
			}
		}
	}
	return ""
}
