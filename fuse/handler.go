package fuse

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/vfs"
)

const (
	// longestCacheTime is how long the kernel may cache an answer. It is only a safety net, since the engine announces
	// changes.
	longestCacheTime = time.Minute
	blockSize        = 4096
	// ioSize is what stat tells programs to read and write at a time. Each write is a round trip.
	ioSize = 128 << 10
)

// capabilities are the features of FUSE that the handler needs, if the kernel has them.
//
// DIRECT_IO_ALLOW_MMAP must not be among them, since bypassing the cache is the only way to refuse a shared mapping.
const capabilities = gofuse.CAP_HANDLE_KILLPRIV_V2 | // This saves a round trip before each write.
	gofuse.CAP_ASYNC_DIO | // This lets a loop device queue requests.
	gofuse.CAP_POSIX_ACL |
	gofuse.CAP_DONT_MASK | // A default ACL takes the place of the umask, so the kernel must not apply that.
	gofuse.CAP_SETXATTR_EXT | // This says when an ACL must clear the setgid bit.
	gofuse.CAP_EXPORT_SUPPORT | // This keeps a file handle valid after the kernel has forgotten its inode.
	capSyncFS

// capSyncFS is FUSE_HAS_SYNCFS, which has the kernel pass on sync(2) and syncfs(2). Only root is offered it.
const capSyncFS = 1 << 43

// handler answers the kernel's requests.
type handler struct {
	gofuse.RawFileSystem // It answers ENOSYS to the other requests, which the kernel then stops sending.
	fs                   *xattrCache
	cacheTime            time.Duration
	files                fileTable
	reports              reportTable
	echo                 *echo
	log                  *slog.Logger
	logged               rate.Sometimes
	// expireAttrs has the kernel drop an inode's attributes, after a request that changes more than it expects.
	expireAttrs func(vfs.Ino)
	// mounted ends when the kernel closes the connection, and ends every wait for a lock.
	mounted   context.Context
	unmounted context.CancelFunc
}

func newHandler(fs vfs.FileSystem, e *echo, log *slog.Logger) *handler {
	h := &handler{
		RawFileSystem: gofuse.NewDefaultRawFileSystem(), fs: &xattrCache{FileSystem: fs}, echo: e, log: log,
		logged:    rate.Sometimes{Interval: time.Second},
		cacheTime: cmp.Or(fs.CacheTime(), longestCacheTime),
	}
	h.mounted, h.unmounted = context.WithCancel(context.Background())
	return h
}

// cacheTimeOf returns how long the kernel may cache an inode. That is zero for a virtual inode, whose changes the
// engine does not announce.
func (h *handler) cacheTimeOf(ino vfs.Ino) time.Duration {
	if vfs.IsVirtual(ino) {
		return 0
	}
	return h.cacheTime
}

func node(in *gofuse.InHeader) vfs.Ino {
	if isReport(in.NodeId) {
		return vfs.StatusIno
	}
	return vfs.Ino(in.NodeId)
}

func sectors(a vfs.Attr) uint64 { return uint64(a.Allocated+511) / 512 }

func fillAttr(out *gofuse.Attr, a vfs.Attr) {
	*out = gofuse.Attr{
		Ino: uint64(a.Ino), Mode: a.Mode, Nlink: a.Links, Rdev: a.Device, Owner: gofuse.Owner{Uid: a.UID, Gid: a.GID},
		Size: uint64(a.Size), Blocks: sectors(a), Blksize: ioSize,
	}
	out.SetTimes(&a.Accessed, &a.Modified, &a.Changed)
}

func (h *handler) fillEntry(out *gofuse.EntryOut, a vfs.Attr) {
	// A crash may lose a file, whose number then goes to another, while a remote mount's kernel still knows the first.
	// The generation tells the two apart.
	out.NodeId, out.Generation = uint64(a.Ino), uint64(a.Born.UnixNano())
	if a.Ino == vfs.Root { // The kernel made this inode itself.
		out.Generation = 0
	}
	out.SetEntryTimeout(h.cacheTimeOf(a.Ino))
	out.SetAttrTimeout(h.cacheTimeOf(a.Ino))
	fillAttr(&out.Attr, a)
}

func (h *handler) replyAttr(out *gofuse.AttrOut, a vfs.Attr, err error) gofuse.Status {
	out.SetTimeout(h.cacheTimeOf(a.Ino))
	fillAttr(&out.Attr, a)
	return h.status(err)
}

func (h *handler) Forget(id, lookups uint64) {
	if isReport(id) {
		h.reports.forget(id, lookups)
	} else {
		h.echo.dirs.forget(vfs.Ino(id))
		h.fs.Forget(vfs.Ino(id))
	}
}

// stat returns the attributes of a request's inode, through an open file if the request's flags name one.
func (h *handler) stat(in *gofuse.InHeader, flags uint32, fh uint64) (vfs.Attr, error) {
	if r := h.reports.get(in.NodeId); r != nil {
		return r.attr, nil
	}
	if flags&gofuse.FUSE_GETATTR_FH != 0 {
		if f := h.files.get(fh); f != nil {
			return h.fs.watch(f.Stat)
		}
	}
	return h.fs.Stat(node(in))
}

func (h *handler) GetAttr(_ <-chan struct{}, in *gofuse.GetAttrIn, out *gofuse.AttrOut) gofuse.Status {
	attr, err := h.stat(&in.InHeader, in.Flags(), in.Fh())
	return h.replyAttr(out, attr, err)
}

// Statx is GetAttr for a program that also asks when the inode was made.
func (h *handler) Statx(_ <-chan struct{}, in *gofuse.StatxIn, out *gofuse.StatxOut) gofuse.Status {
	a, err := h.stat(&in.InHeader, in.GetattrFlags, in.Fh)
	out.SetTimeout(h.cacheTimeOf(a.Ino))
	out.Statx = gofuse.Statx{
		Mask: unix.STATX_BASIC_STATS | unix.STATX_BTIME,
		Ino:  uint64(a.Ino), Mode: uint16(a.Mode), Nlink: a.Links, Uid: a.UID, Gid: a.GID,
		RdevMajor: unix.Major(uint64(a.Device)), RdevMinor: unix.Minor(uint64(a.Device)),
		Size: uint64(a.Size), Blocks: sectors(a), Blksize: ioSize,
		Atime: statxTime(a.Accessed), Mtime: statxTime(a.Modified),
		Ctime: statxTime(a.Changed), Btime: statxTime(a.Born),
	}
	return h.status(err)
}

func statxTime(t time.Time) gofuse.SxTime {
	return gofuse.SxTime{Sec: uint64(t.Unix()), Nsec: uint32(t.Nanosecond())}
}

func (h *handler) SetAttr(_ <-chan struct{}, in *gofuse.SetAttrIn, out *gofuse.AttrOut) gofuse.Status {
	change := vfs.AttrChange{
		Mode: optional(in.GetMode()), UID: optional(in.GetUID()), GID: optional(in.GetGID()),
		Accessed: optional(in.GetATime()), Modified: optional(in.GetMTime()),
		// Before it lets a setuid file be written, the kernel sends a request that sets nothing.
		DropSetID: in.Valid&gofuse.FATTR_KILL_SUIDGID != 0 || in.Valid&^(gofuse.FATTR_FH|gofuse.FATTR_CTIME) == 0,
	}
	const bothNow = gofuse.FATTR_ATIME_NOW | gofuse.FATTR_MTIME_NOW
	change.Touch = in.Valid&bothNow == bothNow
	if size, ok := in.GetSize(); ok {
		change.Size = new(int64(size))
	}
	if in.Valid&gofuse.FATTR_MTIME_NOW != 0 && change.Size != nil {
		change.Modified = nil // Truncating sets it, to the same instant as the change time.
	}
	set := func(c vfs.AttrChange) (vfs.Attr, error) { return h.fs.SetAttr(node(&in.InHeader), c) }
	if fh, ok := in.GetFh(); ok {
		if f := h.files.get(fh); f != nil {
			set = f.SetAttr
		}
	}
	attr, err := h.setAttrAs(&in.InHeader, change, set)
	return h.replyAttr(out, attr, err)
}

func optional[T any](value T, set bool) *T {
	if !set {
		return nil
	}
	return &value
}

func (h *handler) Readlink(_ <-chan struct{}, in *gofuse.InHeader) ([]byte, gofuse.Status) {
	target, err := h.fs.Readlink(node(in))
	return []byte(target), h.status(err)
}

func (h *handler) StatFs(_ <-chan struct{}, _ *gofuse.InHeader, out *gofuse.StatfsOut) gofuse.Status {
	const freeInodes = math.MaxInt32 // There is no limit, and 32-bit programs must be able to read the number.
	u, err := h.fs.Usage()
	used, free := uint64(u.Used+blockSize-1)/blockSize, uint64(u.Free)/blockSize
	*out = gofuse.StatfsOut{
		Bsize: blockSize, Frsize: blockSize, Blocks: used + free, Bfree: free, Bavail: free,
		Files: uint64(u.Inodes) + freeInodes, Ffree: freeInodes, NameLen: vfs.MaxFileName,
	}
	return h.status(err)
}
