package attach

import (
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/vfs"
)

// mounting keeps two of this process's attachments from taking one directory.
var mounting sync.Mutex

func (a *Attachment) mountExt4() (err error) {
	part := a.device
	if a.session.Blank() && !a.info.ReadOnly {
		// The disk reads as zeros, so its tables and its journal need no clearing, now or once it is mounted.
		_, err = run("mkfs.ext4", "-q", "-b", "4096", "-m", "0",
			"-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1", part.path())
		if err != nil {
			err = fmt.Errorf("%s is not formatted, and may no longer be blank, so remove it and create it again: %w",
				a.info.Ref, err)
		}
	} else {
		part, err = a.findExt4()
	}
	if err != nil {
		return err
	}
	options := "noatime,errors=remount-ro,discard,noinit_itable"
	if a.info.ReadOnly {
		options = "ro"
	}
	if !a.opts.Privileged {
		options += ",nosuid,nodev"
	}
	if a.opts.NoExec {
		options += ",noexec"
	}
	mounting.Lock()
	defer mounting.Unlock()
	if err := mountpoint.Check(a.opts.Dir); err != nil {
		return err
	}
	if err := os.MkdirAll(a.opts.Dir, 0o755); err != nil {
		return err
	}
	if _, err := run("mount", "-t", "ext4", "-o", options, part.path(), a.opts.Dir); err != nil {
		return err
	}
	a.ext4 = part
	return nil
}

// superblock is the superblock of an ext4 file system.
type superblock [1024]byte

const superblockOffset = 1024

func (s *superblock) isExt4() bool        { return binary.LittleEndian.Uint16(s[0x38:]) == 0xef53 }
func (s *superblock) needsRecovery() bool { return binary.LittleEndian.Uint32(s[0x60:])&0x4 != 0 }

// findExt4 returns the device, or its one partition that holds ext4.
func (a *Attachment) findExt4() (device, error) {
	parts := a.device.partitions()
	if len(parts) == 0 {
		parts = append(parts, a.device)
	}
	var found []device
	var unclean bool
	for _, part := range parts {
		var s superblock
		if part.number("size")*sectorSize < superblockOffset+int64(len(s)) {
			continue
		}
		if err := a.read(s[:], part.number("start")*sectorSize+superblockOffset); err != nil {
			return "", err
		}
		if s.isExt4() {
			found, unclean = append(found, part), s.needsRecovery()
		}
	}
	switch ref := a.info.Ref; {
	case len(found) == 0 && a.session.Blank():
		return "", errs.New(vfs.ErrInvalid, "%s is blank, and cannot be formatted since it is read-only", ref)
	case len(found) == 0:
		return "", errs.New(vfs.ErrInvalid, "%s holds no ext4, and a disk that has been written is never formatted; "+
			"attach it to see what it holds", ref)
	case len(found) > 1:
		return "", errs.New(vfs.ErrInvalid, "%s has %d ext4 partitions; attach it, and mount the one that you want",
			ref, len(found))
	case unclean && a.info.ReadOnly:
		return "", errs.New(vfs.ErrInvalid, "the ext4 on %s was in use, and a read-only mount cannot replay its "+
			"journal; branch it, and mount the branch", ref)
	}
	return found[0], nil
}

// hasExt4Mounted reports whether the device's ext4 is still mounted in any namespace, or kept by an open file.
func (d device) hasExt4Mounted() bool {
	_, err := os.Stat("/sys/fs/ext4/" + string(d))
	return err == nil
}

// unmount removes the mount that an attachment made, wherever it has been moved to. Unless lazy is set, it fails if the
// device has another mount.
func (d device) unmount(lazy bool) error {
	mounts := d.mounts()
	if len(mounts) > 1 && !lazy {
		return errs.New(vfs.ErrBusy, "%s is busy: it is also mounted at %s", mounts[0].Mountpoint, mounts[1].Mountpoint)
	}
	for _, m := range mounts {
		if !d.isOnTop(m.Mountpoint) && lazy {
			continue
		}
		if !d.isOnTop(m.Mountpoint) {
			return errs.New(vfs.ErrBusy, "%s is busy: another file system is mounted over it", m.Mountpoint)
		}
		_, err := run("umount", m.Mountpoint)
		if err != nil && lazy {
			_, err = run("umount", "-l", m.Mountpoint)
		}
		if err != nil && strings.Contains(err.Error(), "busy") {
			return errs.New(vfs.ErrBusy, "%s is busy: a process has a file open or is working there, or something is "+
				"mounted inside it", m.Mountpoint)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// shutDownExt4 makes every later call to a file system fail. It writes nothing back, so it cannot wait on the device.
func shutDownExt4(root *os.File) error {
	const iocShutdown, noLogFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN and its flag, in linux/ext4.h
	return unix.IoctlSetPointerInt(int(root.Fd()), iocShutdown, noLogFlush)
}

// isOnTop reports whether a path leads to the device's file system.
func (d device) isOnTop(path string) bool {
	var at unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, 0, &at) == nil &&
		unix.Mkdev(at.Dev_major, at.Dev_minor) == d.id()
}
