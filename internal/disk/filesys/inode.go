package filesys

import (
	"encoding/binary"
	"math"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/internal/disk/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

// Inode is the stored form of an inode. It is encoded as varints, in this order:
//
//	version mode uid gid links device size allocated changes lastCookie xattrBytes
//	accessed modified changed born   each as signed seconds, then nanoseconds
//	written                          signed nanoseconds after changed
//	rewritten                        as a count back from changes
//	provisional
type Inode struct {
	Attr
	// Changes counts the changes to the inode, and so rises whatever the clock does.
	Changes uint64
	// Written is when the content last changed, or a directory was last renamed, in Unix nanoseconds. It too rises
	// whatever the clock does.
	Written int64
	// Rewritten is the value of Changes at the last change that did more to the content than append to it.
	Rewritten uint64
	// Provisional is set if the inode came from a linked bucket's listing, and its mode, owner and times are still
	// defaults because its object's metadata has not been read.
	Provisional bool

	lastCookie Cookie // the last cookie that a directory handed out
	xattrBytes int64  // the length of the list of extended attributes' names
}

// isHidden reports whether the inode came from NewHidden.
func (n *Inode) isHidden() bool { return n.Type() == 0 }

const inodeVersion = 1

func (n *Inode) times() [4]*time.Time {
	return [...]*time.Time{&n.Accessed, &n.Modified, &n.Changed, &n.Born}
}

func (n *Inode) encode(buf []byte) []byte {
	for _, v := range [...]uint64{
		inodeVersion, uint64(n.Mode), uint64(n.UID), uint64(n.GID), uint64(n.Links), uint64(n.Device),
		uint64(n.Size), uint64(n.Allocated), n.Changes, uint64(n.lastCookie), uint64(n.xattrBytes),
	} {
		buf = binary.AppendUvarint(buf, v)
	}
	for _, t := range n.times() {
		buf = appendTime(buf, *t)
	}
	buf = binary.AppendUvarint(binary.AppendVarint(buf, n.Written-n.Changed.UnixNano()), n.Changes-n.Rewritten)
	if n.Provisional {
		return append(buf, 1)
	}
	return append(buf, 0)
}

func (n *Inode) decode(ino Ino, b []byte) error {
	in := wire.NewReader(b)
	if err := errs.Version("an inode", in.Uint(), inodeVersion); err != nil {
		return err
	}
	n.Ino = ino
	n.Mode, n.UID, n.GID, n.Links, n.Device = in.Uint32(), in.Uint32(), in.Uint32(), in.Uint32(), in.Uint32()
	n.Size, n.Allocated = in.Size(MaxFileSize), in.Size(math.MaxInt64)
	n.Changes, n.lastCookie = in.Uint(), Cookie(in.Uint())
	n.setXattrBytes(in.Size(maxXattrList))
	for _, t := range n.times() {
		*t = readTime(&in)
	}
	n.Written = n.Changed.UnixNano() + in.Int()
	n.Rewritten, n.Provisional = n.Changes-in.Uint(), in.Size(1) == 1
	return in.Finish("an inode")
}

func (n *Inode) setXattrBytes(length int64) { n.xattrBytes, n.NoXattrs = length, length == 0 }

func (n *Inode) noteWrite(now time.Time) {
	n.Modified, n.Written = now, max(n.Written+1, now.UnixNano())
}

// noteSpan records where a change to the content starts. It must be called before the size changes.
func (n *Inode) noteSpan(from int64) {
	if from < n.Size {
		n.Rewritten = n.Changes
	}
}

// RequireFile refuses anything but a regular file.
func RequireFile(a Attr) error {
	switch a.Type() {
	case syscall.S_IFREG:
		return nil
	case syscall.S_IFDIR:
		return errs.ErrIsDir
	}
	return errs.New(errs.ErrInvalid, "not a regular file")
}
