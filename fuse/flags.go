package fuse

import (
	"encoding/binary"
	"errors"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/vfs"
)

// This file serves chattr and lsattr. Linux has two pairs of ioctls for the same flags, and a chattr uses both.

// These are FS_IOC_FSGETXATTR and FS_IOC_FSSETXATTR, whose argument is an fsxattr.
const (
	ioctlGetFsxattr = unix.FS_IOC_GETFLAGS&iocDirection | fsxattrSize<<16 | 'X'<<8 | 31
	ioctlSetFsxattr = unix.FS_IOC_SETFLAGS&iocDirection | fsxattrSize<<16 | 'X'<<8 | 32
	iocDirection    = 0xe000_0000
	fsxattrSize     = 28
)

// fsxattr is struct fsxattr of linux/fs.h.
type fsxattr struct {
	Flags, ExtentSize, Extents, Project, CowExtentSize uint32
	_                                                  [8]byte
}

// fsxattrFlags has the bit of each flag in an fsxattr.
var fsxattrFlags = map[vfs.Flags]uint32{
	vfs.FlagImmutable: 0x08, vfs.FlagAppendOnly: 0x10, vfs.FlagNoAtime: 0x40, vfs.FlagNoDump: 0x80,
}

func fsxattrOf(flags vfs.Flags) (x fsxattr) {
	for flag, bit := range fsxattrFlags {
		if flags&flag != 0 {
			x.Flags |= bit
		}
	}
	return x
}

// flags returns the flags in an fsxattr, and reports whether it asks for nothing else.
func (x fsxattr) flags() (flags vfs.Flags, supported bool) {
	for flag, bit := range fsxattrFlags {
		if x.Flags&bit != 0 {
			flags |= flag
		}
	}
	x.Extents = 0 // It is only ever reported.
	return flags, x == fsxattrOf(flags)
}

func (h *handler) Ioctl(
	_ <-chan struct{}, in *gofuse.IoctlIn, input []byte, _ *gofuse.IoctlOut, output []byte,
) gofuse.Status {
	switch in.Cmd {
	case unix.FS_IOC_GETFLAGS:
		flags, err := h.flags(node(&in.InHeader))
		return h.replyIoctl(output, flags, err)
	case ioctlGetFsxattr:
		flags, err := h.flags(node(&in.InHeader))
		return h.replyIoctl(output, fsxattrOf(flags), err)
	case unix.FS_IOC_SETFLAGS:
		var flags vfs.Flags
		if _, err := binary.Decode(input, binary.NativeEndian, &flags); err != nil {
			return gofuse.EINVAL
		}
		return h.setFlags(&in.InHeader, flags)
	case ioctlSetFsxattr:
		var x fsxattr
		if _, err := binary.Decode(input, binary.NativeEndian, &x); err != nil {
			return gofuse.EINVAL
		}
		flags, supported := x.flags()
		if !supported {
			return gofuse.ENOTSUP
		}
		return h.setFlags(&in.InHeader, flags)
	}
	return gofuse.Status(syscall.ENOTTY)
}

func (h *handler) replyIoctl(output []byte, result any, err error) gofuse.Status {
	clear(output) // All of it is sent.
	if _, tooShort := binary.Encode(output, binary.NativeEndian, result); tooShort != nil {
		return gofuse.EINVAL
	}
	return h.status(err)
}

func (h *handler) flags(ino vfs.Ino) (vfs.Flags, error) {
	value, err := h.fs.Xattr(ino, vfs.FlagsXattr)
	if errors.Is(err, vfs.ErrNoXattr) {
		return 0, nil
	}
	flags, _ := vfs.DecodeFlags(value)
	return flags, err
}

// setFlags checks who is asking, since kernels before Linux 5.13 do not.
func (h *handler) setFlags(in *gofuse.InHeader, flags vfs.Flags) gofuse.Status {
	old, err := h.flags(node(in))
	if err != nil {
		return h.status(err)
	}
	attr, err := h.fs.Stat(node(in))
	needsRoot := in.Uid != attr.UID || (old^flags)&(vfs.FlagImmutable|vfs.FlagAppendOnly) != 0
	switch {
	case err != nil:
		return h.status(err)
	case needsRoot && in.Uid != 0:
		return gofuse.EPERM
	case flags == old:
		return gofuse.OK
	}
	defer h.expireAttrs(node(in)) // The change time moves.
	return h.setEnforced(node(in), vfs.FlagsXattr, flags.Encode(), vfs.XattrEnforced)
}
