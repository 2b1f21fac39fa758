package filesys

import (
	"encoding/binary"
	"math"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

// inode is stored as varints, in this order:
//
//	version mode uid gid links device size allocated changes cookies xattrBytes
//	accessed modified changed born          each as signed seconds, then nanoseconds
//	written                                 signed nanoseconds after changed
//	rewritten sketch                        the first as a count back from changes
type inode struct {
	Attr
	changes    uint64 // rises with every change, whatever the clock does
	cookies    Cookie // the last that a directory handed out
	xattrBytes int64  // the length of the list of xattr names
	written    int64  // when its content last changed, in Unix nanoseconds; it rises whatever the clock does
	rewritten  uint64 // changes, at the last one that did more to its content than add to the end
	sketch     bool   // it came from a linked bucket's listing, and has yet to be given its traits
}

const inodeVersion = 1

func (n *inode) times() [4]*time.Time {
	return [...]*time.Time{&n.Accessed, &n.Modified, &n.Changed, &n.Born}
}

func (n *inode) encode(buf []byte) []byte {
	for _, v := range [...]uint64{
		inodeVersion, uint64(n.Mode), uint64(n.UID), uint64(n.GID), uint64(n.Links), uint64(n.Device),
		uint64(n.Size), uint64(n.Allocated), n.changes, uint64(n.cookies), uint64(n.xattrBytes),
	} {
		buf = binary.AppendUvarint(buf, v)
	}
	for _, t := range n.times() {
		buf = appendTime(buf, *t)
	}
	buf = binary.AppendUvarint(binary.AppendVarint(buf, n.written-n.Changed.UnixNano()), n.changes-n.rewritten)
	if n.sketch {
		return append(buf, 1)
	}
	return append(buf, 0)
}

func (n *inode) decode(ino Ino, b []byte) error {
	in := wire.NewReader(b)
	if err := errs.Version("an inode", in.Uint(), inodeVersion); err != nil {
		return err
	}
	n.Ino, n.Mode, n.UID, n.GID, n.Links, n.Device = ino, in.Uint32(), in.Uint32(), in.Uint32(), in.Uint32(), in.Uint32()
	n.Size, n.Allocated = in.Size(MaxFileSize), in.Size(math.MaxInt64)
	n.changes, n.cookies, n.xattrBytes = in.Uint(), Cookie(in.Uint()), in.Size(maxXattrList)
	for _, t := range n.times() {
		*t = readTime(&in)
	}
	n.written = n.Changed.UnixNano() + in.Int()
	n.rewritten, n.sketch = n.changes-in.Uint(), in.Size(1) == 1
	return in.Finish("an inode")
}

func (n *inode) noteWrite(now time.Time) {
	n.Modified, n.written = now, max(n.written+1, now.UnixNano())
}

// noteSpan is told where a change to the content starts, before the size changes.
func (n *inode) noteSpan(from int64) {
	if from < n.Size {
		n.rewritten = n.changes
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
