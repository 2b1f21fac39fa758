package fuse

import (
	"context"
	"errors"
	"syscall"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/vfs"
)

// releaseGrace is how long a non-blocking lock request waits after all, if the file that holds the lock may have been
// closed. The kernel reports a file's last close only after close(2) has returned.
const releaseGrace = 20 * time.Millisecond

var (
	lockModes = map[uint32]vfs.LockMode{
		syscall.F_UNLCK: vfs.LockNone, syscall.F_RDLCK: vfs.LockShared, syscall.F_WRLCK: vfs.LockExclusive,
	}
	lockTypes = map[vfs.LockMode]uint32{
		vfs.LockNone: syscall.F_UNLCK, vfs.LockShared: syscall.F_RDLCK, vfs.LockExclusive: syscall.F_WRLCK,
	}
)

func lockOf(in *gofuse.LkIn) vfs.Lock {
	return vfs.Lock{
		Mode: lockModes[in.Lk.Typ], First: int64(in.Lk.Start), Last: int64(in.Lk.End),
		Owner: in.Owner, Flock: in.LkFlags&gofuse.FUSE_LK_FLOCK != 0, PID: in.Lk.Pid,
	}
}

func (h *handler) GetLk(_ <-chan struct{}, in *gofuse.LkIn, out *gofuse.LkOut) gofuse.Status {
	return h.with(in.Fh, func(f *openFile) error {
		closing, _ := h.files.isClosing(f.ino)
		l, held, err := f.TestLock(lockOf(in))
		if held && closing {
			h.files.awaitClosed(f.ino, releaseGrace)
			l, _, err = f.TestLock(lockOf(in))
		}
		out.Lk = gofuse.FileLock{Typ: lockTypes[l.Mode], Start: uint64(l.First), End: uint64(l.Last), Pid: l.PID}
		return err
	})
}

func (h *handler) SetLk(_ <-chan struct{}, in *gofuse.LkIn) gofuse.Status {
	return h.with(in.Fh, func(f *openFile) error {
		f.locked.Store(true)
		closing, _ := h.files.isClosing(f.ino)
		err := f.TryLock(lockOf(in))
		if !errors.Is(err, vfs.ErrLocked) || !closing && !h.fs.Shared() { // Another mount does not announce its closes.
			return err
		}
		grace, cancel := context.WithTimeout(context.Background(), releaseGrace)
		defer cancel()
		if f.Lock(grace, lockOf(in)) == nil {
			return nil
		}
		if !closing {
			return err
		}
		h.files.awaitClosed(f.ino, 0)
		return f.TryLock(lockOf(in))
	})
}

func (h *handler) SetLkw(cancel <-chan struct{}, in *gofuse.LkIn) gofuse.Status {
	wait, stop := context.WithCancel(&gofuse.Context{Cancel: cancel})
	defer stop()
	defer context.AfterFunc(h.mounted, stop)()
	return h.with(in.Fh, func(f *openFile) error {
		f.locked.Store(true)
		return f.Lock(wait, lockOf(in))
	})
}

// Flush drops all of the process's fcntl locks on the file. The kernel sends it with every close(2).
func (h *handler) Flush(_ <-chan struct{}, in *gofuse.FlushIn) gofuse.Status {
	return h.with(in.Fh, func(f *openFile) error {
		if f.locked.Load() {
			h.files.markClosing(f)
		}
		return f.TryLock(vfs.Lock{Mode: vfs.LockNone, Last: vfs.LockToEnd, Owner: in.LockOwner})
	})
}
