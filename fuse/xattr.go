package fuse

import (
	"errors"
	"strings"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/vfs"
)

func isACL(name string) bool { return name == vfs.AccessACL || name == vfs.DefaultACL }

// supported reports whether programs may use an extended attribute. Other "system." attributes, such as NFSv4 ACLs,
// would not be enforced, and cp and tar would then skip the chmod that they otherwise fall back on.
func supported(name string) bool { return isACL(name) || !strings.HasPrefix(name, "system.") }

// replyBytes copies a value into the reply. It returns only the size if the caller's buffer is too small.
func replyBytes(dest, value []byte) (uint32, gofuse.Status) {
	if copy(dest, value) < len(value) {
		return uint32(len(value)), gofuse.ERANGE
	}
	return uint32(len(value)), gofuse.OK
}

func (h *handler) GetXAttr(_ <-chan struct{}, in *gofuse.InHeader, name string, dest []byte) (uint32, gofuse.Status) {
	if !supported(name) {
		return 0, gofuse.ENOTSUP
	}
	value, err := h.fs.Xattr(node(in), name)
	if err != nil {
		return 0, h.status(err)
	}
	return replyBytes(dest, value)
}

func (h *handler) ListXAttr(_ <-chan struct{}, in *gofuse.InHeader, dest []byte) (uint32, gofuse.Status) {
	names, err := h.fs.Xattrs(node(in))
	if err != nil {
		return 0, h.status(err)
	}
	var list []byte
	for _, name := range names {
		if supported(name) && (in.Uid == 0 || !strings.HasPrefix(name, "trusted.")) {
			list = append(append(list, name...), 0)
		}
	}
	return replyBytes(dest, list)
}

var xattrModes = map[uint32]vfs.XattrMode{
	0:                  vfs.XattrAny,
	unix.XATTR_CREATE:  vfs.XattrCreate,
	unix.XATTR_REPLACE: vfs.XattrReplace,
}

func (h *handler) SetXAttr(_ <-chan struct{}, in *gofuse.SetXAttrIn, name string, value []byte) gofuse.Status {
	ino := node(&in.InHeader)
	mode, known := xattrModes[in.Flags]
	switch {
	case !known:
		return gofuse.EINVAL
	case !supported(name):
		return gofuse.ENOTSUP
	case name == vfs.AccessACL && in.SetXAttrFlags&gofuse.SETXATTR_ACL_KILL_SGID != 0:
		return h.setEnforced(ino, name, value, vfs.XattrDropSetGID)
	case isACL(name):
		return h.setEnforced(ino, name, value, vfs.XattrEnforced)
	}
	return h.status(h.fs.SetXattr(ino, name, value, mode))
}

// setEnforced sets an ACL or flags. The kernel has checked that the request makes sense, so if the server finds it
// invalid, the server does not support it.
func (h *handler) setEnforced(ino vfs.Ino, name string, value []byte, mode vfs.XattrMode) gofuse.Status {
	err := h.fs.SetXattr(ino, name, value, mode)
	switch {
	case errors.Is(err, vfs.ErrInvalid):
		return gofuse.ENOTSUP
	case errors.Is(err, vfs.ErrTooLarge):
		return gofuse.Status(syscall.E2BIG)
	}
	return h.status(err)
}

func (h *handler) RemoveXAttr(_ <-chan struct{}, in *gofuse.InHeader, name string) gofuse.Status {
	if !supported(name) {
		return gofuse.ENOTSUP
	}
	err := h.fs.RemoveXattr(node(in), name)
	if isACL(name) && errors.Is(err, vfs.ErrNoXattr) { // As on ext4, an ACL that is missing can be removed.
		return gofuse.OK
	}
	return h.status(err)
}
