package fuse

import (
	"strings"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/vfs"
)

// supported reports whether an extended attribute may be stored. ACLs and the other "system." attributes may not, since
// they would not be enforced, and cp and tar would then skip the chmod that they otherwise fall back on.
func supported(name string) bool { return !strings.HasPrefix(name, "system.") }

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
		if in.Uid == 0 || !strings.HasPrefix(name, "trusted.") {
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
	mode, ok := xattrModes[in.Flags]
	if !ok {
		return gofuse.EINVAL
	}
	if !supported(name) {
		return gofuse.ENOTSUP
	}
	return h.status(h.fs.SetXattr(node(&in.InHeader), name, value, mode))
}

func (h *handler) RemoveXAttr(_ <-chan struct{}, in *gofuse.InHeader, name string) gofuse.Status {
	if !supported(name) {
		return gofuse.ENOTSUP
	}
	return h.status(h.fs.RemoveXattr(node(in), name))
}
