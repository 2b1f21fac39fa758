package fuse

import (
	"errors"
	"io"
	"math"
	"syscall"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/vfs"
)

func (h *handler) Open(_ <-chan struct{}, in *gofuse.OpenIn, out *gofuse.OpenOut) gofuse.Status {
	if r := h.reports.get(in.NodeId); r != nil {
		return h.openReport(r, in, out)
	}
	ino := node(&in.InHeader)
	writable := in.Flags&syscall.O_ACCMODE != syscall.O_RDONLY
	f, err := h.fs.Open(ino, writable)
	if err != nil {
		return h.status(err)
	}
	out.OpenFlags = h.caching(in.Flags)
	if writable {
		mayMap, err := h.admitWriter(f, ino, in.Flags)
		if err != nil {
			_ = f.Close() // Nothing was written.
			return h.status(err)
		}
		if !mayMap {
			out.OpenFlags |= gofuse.FOPEN_DIRECT_IO // The kernel then fails a shared mapping with ENODEV.
		}
	}
	out.Fh = h.files.add(f, ino, out.OpenFlags)
	return gofuse.OK
}

// admitWriter refuses to open a file for writing if its flags forbid that. Otherwise it reports whether what is written
// through a shared mapping of the file would be kept.
func (h *handler) admitWriter(f vfs.File, ino vfs.Ino, openFlags uint32) (mayMap bool, err error) {
	var otherWriter bool
	if openFlags&syscall.O_ACCMODE == syscall.O_RDWR && h.caching(openFlags)&gofuse.FOPEN_DIRECT_IO == 0 {
		otherWriter, err = h.hasOtherWriter(f)
		if err != nil {
			return false, err
		}
	}
	flags, err := h.flags(ino)
	appendOnly := flags&vfs.FlagAppendOnly != 0
	if flags&vfs.FlagImmutable != 0 || appendOnly && openFlags&syscall.O_APPEND == 0 {
		return false, vfs.ErrProtected
	}
	return !otherWriter && !appendOnly, err
}

// hasOtherWriter reports whether another session had a file open for writing first. It gives that session a moment to
// say that it has closed the file, since a kernel reports that only after close(2) has returned.
func (h *handler) hasOtherWriter(f vfs.File) (bool, error) {
	if !h.fs.Shared() {
		return false, nil
	}
	for pause := time.Millisecond; ; pause *= 2 {
		attr, err := h.fs.watch(f.Stat)
		if err != nil || !attr.OtherWriter || pause > releaseGrace/4 {
			return attr.OtherWriter, err
		}
		time.Sleep(pause)
	}
}

// caching returns the cache flags for a file that is being opened. Appends bypass the page cache, which would split an
// append at a page's edge and let another mount's append land in between. A file that is also open for reading keeps
// the cache, unless the disk is shared.
func (h *handler) caching(openFlags uint32) uint32 {
	if openFlags&syscall.O_APPEND != 0 && (openFlags&syscall.O_ACCMODE == syscall.O_WRONLY || h.fs.Shared()) {
		return gofuse.FOPEN_KEEP_CACHE | gofuse.FOPEN_DIRECT_IO
	}
	return gofuse.FOPEN_KEEP_CACHE
}

func (h *handler) Create(_ <-chan struct{}, in *gofuse.CreateIn, name string, out *gofuse.CreateOut) gofuse.Status {
	f, attr, err := h.fs.Create(node(&in.InHeader), name, specOf(&in.InHeader, in.Mode, in.Umask))
	if errors.Is(err, vfs.ErrExists) && in.Flags&syscall.O_EXCL == 0 {
		// Another mount has just made the file. ESTALE makes the kernel look it up again, check permission, and open
		// it.
		return gofuse.Status(syscall.ESTALE)
	}
	if err != nil {
		return h.status(err)
	}
	h.fillEntry(&out.EntryOut, attr)
	out.OpenFlags = h.caching(in.Flags)
	out.Fh = h.files.add(f, attr.Ino, out.OpenFlags)
	return gofuse.OK
}

func (h *handler) Tmpfile(cancel <-chan struct{}, in *gofuse.CreateIn, out *gofuse.CreateOut) gofuse.Status {
	status := h.Create(cancel, in, "", out)
	out.Nlink = 1 // The kernel subtracts one link.
	return status
}

func (h *handler) Release(_ <-chan struct{}, in *gofuse.ReleaseIn) {
	h.with(in.Fh, func(f *openFile) error {
		f.releasing.Store(true)
		return f.Close()
	})
	h.files.remove(in.Fh)
}

func (h *handler) with(fh uint64, use func(*openFile) error) gofuse.Status {
	f := h.files.get(fh)
	if f == nil {
		return gofuse.EBADF
	}
	return h.status(use(f))
}

func (h *handler) Read(_ <-chan struct{}, in *gofuse.ReadIn, buf []byte) (gofuse.ReadResult, gofuse.Status) {
	var n int
	status := h.with(in.Fh, func(f *openFile) (err error) {
		n, err = f.ReadAt(buf[:in.Size], int64(in.Offset))
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
	if !status.Ok() {
		return nil, status // Given a result, go-fuse would report success.
	}
	return gofuse.ReadResultData(buf[:n]), gofuse.OK
}

func (h *handler) Write(_ <-chan struct{}, in *gofuse.WriteIn, data []byte) (uint32, gofuse.Status) {
	opts := vfs.WriteOptions{
		// The kernel knows where the file ends, unless another session has changed its size. It also sets O_APPEND on
		// writes that asked not to append, so its offset is used whenever the disk is not shared.
		Append:    in.Flags&syscall.O_APPEND != 0 && h.fs.Shared(),
		DropSetID: in.WriteFlags&gofuse.WRITE_KILL_SUIDGID != 0,
		Mapped:    in.WriteFlags&gofuse.WRITE_CACHE != 0,
	}
	return uint32(len(data)), h.with(in.Fh, func(f *openFile) error {
		if opts.DropSetID && !f.cached {
			// The kernel leaves the setuid bits to this write, and would go on honouring the mode that it has cached.
			defer h.expireAttrs(f.ino)
		}
		err := f.Write(data, int64(in.Offset), opts)
		// The kernel sends no fsync after an asynchronous direct write.
		if err == nil && in.Flags&syscall.O_DSYNC != 0 {
			err = f.Sync()
		}
		return err
	})
}

func (h *handler) Fsync(_ <-chan struct{}, in *gofuse.FsyncIn) gofuse.Status {
	return h.with(in.Fh, func(f *openFile) error { return f.Sync() })
}

func (h *handler) Fallocate(_ <-chan struct{}, in *gofuse.FallocateIn) gofuse.Status {
	if in.Mode&^(unix.FALLOC_FL_KEEP_SIZE|unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) != 0 {
		return gofuse.ENOTSUP
	}
	return h.with(in.Fh, func(f *openFile) error {
		if in.Mode&unix.FALLOC_FL_PUNCH_HOLE != 0 {
			return f.Punch(int64(in.Offset), int64(in.Length))
		}
		return f.Allocate(int64(in.Offset), int64(in.Length), vfs.AllocateOptions{
			KeepSize: in.Mode&unix.FALLOC_FL_KEEP_SIZE != 0, Zero: in.Mode&unix.FALLOC_FL_ZERO_RANGE != 0,
		})
	})
}

func (h *handler) Lseek(_ <-chan struct{}, in *gofuse.LseekIn, out *gofuse.LseekOut) gofuse.Status {
	return h.with(in.Fh, func(f *openFile) error {
		seek := f.SeekData
		if in.Whence == unix.SEEK_HOLE {
			seek = f.SeekHole
		}
		offset, err := seek(int64(in.Offset))
		out.Offset = uint64(offset)
		return err
	})
}

func (h *handler) CopyFileRange(_ <-chan struct{}, in *gofuse.CopyFileRangeIn) (uint32, gofuse.Status) {
	source := h.files.get(in.FhIn)
	if source == nil {
		return 0, gofuse.EBADF
	}
	if vfs.IsVirtual(source.ino) { // After EXDEV, the kernel copies the bytes itself.
		return 0, gofuse.EXDEV
	}
	var copied int64
	status := h.with(in.FhOut, func(f *openFile) (err error) {
		n := int64(min(in.Len, math.MaxInt32&^(blockSize-1)))
		copied, err = h.fs.Copy(f.File, int64(in.OffOut), source.File, int64(in.OffIn), n)
		if copied > 0 {
			return nil // The next call meets the error again.
		}
		return err
	})
	return uint32(copied), status
}
