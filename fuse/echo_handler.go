package fuse

import (
	"os"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/internal/host/inotify"
	"github.com/coppicefs/coppice/vfs"
)

// echoHandler answers the requests of an echo's child, and passes all others on. None of the child's has any effect.
//
// To create a name again, the child is told that the name is free. To remove one again, it is told that the name leads
// to a phantom: an inode that the disk does not have. The kernel may cache neither answer, so no other program sees
// them.
type echoHandler struct{ *handler }

// The node ids of phantoms are a range of virtual numbers that the engine does not use.
const (
	firstPhantom = uint64(firstReportNode) + reportNodes
	phantomNodes = 1 << 30
)

func isPhantom(id uint64) bool { return id-firstPhantom < phantomNodes }

func (h echoHandler) isChild(in *gofuse.InHeader) bool {
	return in.Pid != 0 && in.Pid == h.echo.childPID.Load()
}

// fillPhantom gives the phantom to the child's user, so that the kernel asks nothing more about it.
func (h echoHandler) fillPhantom(out *gofuse.EntryOut, isDir bool) gofuse.Status {
	id := firstPhantom + h.echo.phantoms.Add(1)%phantomNodes
	*out = gofuse.EntryOut{NodeId: id, Attr: gofuse.Attr{
		Ino: id, Mode: syscall.S_IFREG | 0o600, Nlink: 1,
		Owner: gofuse.Owner{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())},
	}}
	if isDir {
		out.Mode = syscall.S_IFDIR | 0o700
	}
	out.SetAttrTimeout(longestCacheTime)
	return gofuse.OK
}

func (h echoHandler) Lookup(
	cancel <-chan struct{}, in *gofuse.InHeader, name string, out *gofuse.EntryOut,
) gofuse.Status {
	ev := h.echo.current.Load()
	switch {
	case ev == nil || !h.isChild(in):
	case isPhantom(in.NodeId):
		return h.lookUpGone(ev, out)
	case ev.inGone && node(in) == ev.gone:
		return h.fillPhantom(out, ev.Action == inotify.RemoveDir)
	case ev.name != vfs.Notice{Ino: node(in), Name: name} || ev.answered.Load():
	case ev.Action == inotify.LookUp:
		h.answer()
		return gofuse.ENOENT
	case ev.isRemoval():
		return h.fillPhantom(out, ev.Action == inotify.RemoveDir || ev.gone != 0)
	default:
		return gofuse.ENOENT
	}
	return h.handler.Lookup(cancel, in, name, out)
}

// lookUpGone gives a name to the very inode that some program is watching, unless that has one again.
func (h echoHandler) lookUpGone(ev *event, out *gofuse.EntryOut) gofuse.Status {
	attr, err := h.fs.Stat(ev.gone)
	if ev.gone == 0 || err == nil && attr.Links > 0 {
		return gofuse.EBUSY
	}
	h.fillPhantom(out, ev.inGone)
	if err == nil { // Somebody still has it open.
		attr.Links = 1
		fillAttr(&out.Attr, attr)
	}
	out.NodeId, out.Ino, out.Generation = uint64(ev.gone), uint64(ev.gone), uint64(ev.generation)
	out.SetAttrTimeout(0)
	return gofuse.OK
}

// GetAttr lets the child into a directory that has gone.
func (h echoHandler) GetAttr(cancel <-chan struct{}, in *gofuse.GetAttrIn, out *gofuse.AttrOut) gofuse.Status {
	ev := h.echo.current.Load()
	if ev == nil || !ev.inGone || node(&in.InHeader) != ev.gone || !h.isChild(&in.InHeader) {
		return h.handler.GetAttr(cancel, in, out)
	}
	var entry gofuse.EntryOut
	status := h.lookUpGone(ev, &entry)
	*out = gofuse.AttrOut{Attr: entry.Attr}
	return status
}

// answer ends the child's pretence that a name is free, or exists.
func (h echoHandler) answer() gofuse.Status {
	if ev := h.echo.current.Load(); ev != nil {
		ev.answered.Store(true)
	}
	return gofuse.OK
}

func (h echoHandler) Mknod(
	cancel <-chan struct{}, in *gofuse.MknodIn, name string, out *gofuse.EntryOut,
) gofuse.Status {
	if !h.isChild(&in.InHeader) {
		return h.handler.Mknod(cancel, in, name, out)
	}
	h.fillPhantom(out, false)
	return h.answer()
}

func (h echoHandler) Mkdir(
	cancel <-chan struct{}, in *gofuse.MkdirIn, name string, out *gofuse.EntryOut,
) gofuse.Status {
	if !h.isChild(&in.InHeader) {
		return h.handler.Mkdir(cancel, in, name, out)
	}
	h.fillPhantom(out, true)
	return h.answer()
}

func (h echoHandler) Unlink(cancel <-chan struct{}, in *gofuse.InHeader, name string) gofuse.Status {
	if !h.isChild(in) {
		return h.handler.Unlink(cancel, in, name)
	}
	return h.answerRemoval()
}

func (h echoHandler) Rmdir(cancel <-chan struct{}, in *gofuse.InHeader, name string) gofuse.Status {
	if !h.isChild(in) {
		return h.handler.Rmdir(cancel, in, name)
	}
	return h.answerRemoval()
}

// answerRemoval refuses if the name has come back. The kernel may then have the real inode under it, and would take
// that for deleted.
func (h echoHandler) answerRemoval() gofuse.Status {
	if ev := h.echo.current.Load(); ev != nil && ev.gone == 0 {
		if _, err := h.fs.Lookup(ev.name.Ino, ev.name.Name); err == nil {
			return gofuse.EBUSY
		}
	}
	return h.answer()
}

func (h echoHandler) SetAttr(cancel <-chan struct{}, in *gofuse.SetAttrIn, out *gofuse.AttrOut) gofuse.Status {
	if !h.isChild(&in.InHeader) {
		return h.handler.SetAttr(cancel, in, out)
	}
	attr, err := h.fs.Stat(node(&in.InHeader))
	status := h.replyAttr(out, attr, err)
	out.SetTimeout(0)
	return status
}

// Open gives the child a handle that no open file has.
func (h echoHandler) Open(cancel <-chan struct{}, in *gofuse.OpenIn, out *gofuse.OpenOut) gofuse.Status {
	if !h.isChild(&in.InHeader) {
		return h.handler.Open(cancel, in, out)
	}
	*out = gofuse.OpenOut{OpenFlags: gofuse.FOPEN_KEEP_CACHE | gofuse.FOPEN_NOFLUSH}
	return gofuse.OK
}
