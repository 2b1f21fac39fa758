package fuse

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/vfs"
)

const (
	maxRequest = 1 << 20
	// maxBackground is how many requests that nobody waits for yet, such as read-ahead, the kernel sends at once.
	maxBackground = 64
	// drainTime bounds the wait for the kernel to let go of a mount that is out of the tree.
	drainTime = time.Second
)

// Options adjust a mount.
type Options struct {
	// Source names the mount in /proc/mounts.
	Source string
	// Privileged honours setuid bits and device nodes, which only root can ask for.
	Privileged bool
	// OverFiles allows a mount point that is not empty.
	OverFiles bool
	// Lean takes an eighth of the memory, in smaller requests, for a process that has many mounts.
	Lean bool
	Log  *slog.Logger
}

// Mount is a mounted file system.
type Mount struct {
	entry  *mountinfo.Info // as it was mounted
	fs     vfs.FileSystem
	server atomic.Pointer[gofuse.Server]

	released chan struct{} // closed when the kernel lets go
	finish   func() error
	done     chan struct{}
}

// New mounts a session at dir, which it creates if need be, and returns once the mount is usable.
// Root's mounts are open to all users, under the usual permissions; anyone else's only to them.
func New(dir string, open vfs.Opener, opts Options) (*Mount, error) {
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	if err := opts.check(dir); err != nil { // first, since a session may push others out
		return nil, err
	}
	m := &Mount{released: make(chan struct{}), done: make(chan struct{})}
	m.finish = sync.OnceValue(m.endSession)
	var err error
	if m.fs, err = open((*kernelCache)(m)); err != nil {
		return nil, err
	}
	if err := mountpoint.Make(dir); err != nil {
		return nil, errors.Join(err, m.fs.Close())
	}
	h, terms := newHandler(m.fs, opts.Log), mountOptions(opts, m.fs.ReadOnly())
	server, err := newServer(h, dir, terms)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("mount %s: %w", dir, err), m.fs.Close())
	}
	m.server.Store(server)
	go func() {
		serve(server, h, terms)
		close(m.released)
		if err := m.finish(); err != nil {
			opts.Log.Error("the last writes to a mount are not durable", "dir", dir, "error", err)
		}
	}()
	if err = server.WaitMount(); err == nil {
		m.entry, err = mountpoint.Top(dir)
	}
	if err != nil || m.entry == nil {
		return nil, errors.Join(fmt.Errorf("the mount at %s did not come up", dir), err, mountpoint.Unmount(dir, true), m.finish())
	}
	return m, nil
}

func (opts Options) check(dir string) error {
	if err := kernel.CheckFUSE(); err != nil {
		return err
	} else if opts.Privileged && os.Geteuid() != 0 {
		return errs.New(vfs.ErrNotPermitted, "only a mount served by root can honour setuid bits and device nodes")
	} else if err := mountpoint.Check(dir); !opts.OverFiles || !errors.Is(err, mountpoint.ErrHasFiles) {
		return err
	}
	opts.Log.Warn("the mount hides files that were written there while it was down; unmount it to see them")
	return nil
}

// newServer keeps the device from child processes, which the library does not when it mounts by itself. A child that held it
// would keep the mount from ending when this process dies.
func newServer(h *handler, dir string, opts *gofuse.MountOptions) (*gofuse.Server, error) {
	if opts.DirectMountStrict { // otherwise it starts a child of its own
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
	}
	server, err := gofuse.NewServer(h, dir, opts)
	if err == nil {
		withDevice(server, syscall.CloseOnExec)
	}
	return server, err
}

func mountOptions(opts Options, readOnly bool) *gofuse.MountOptions {
	root := os.Geteuid() == 0
	m := &gofuse.MountOptions{
		Name: mountpoint.Subtype, FsName: opts.Source, Options: []string{"default_permissions"},
		AllowOther: root, DirectMountStrict: root, DirectMountFlags: syscall.MS_NOATIME | syscall.MS_NOSUID | syscall.MS_NODEV,
		MaxWrite: maxRequest, MaxBackground: maxBackground,
		EnableLocks: true, EnableSymlinkCaching: true, ExplicitDataCacheControl: true, DisableSplice: true,
		ExtraCapabilities: gofuse.CAP_HANDLE_KILLPRIV_V2 | // saves a round trip before each write
			gofuse.CAP_ASYNC_DIO | // lets a loop device queue requests
			gofuse.CAP_DIRECT_IO_ALLOW_MMAP,
		Logger: slog.NewLogLogger(opts.Log.Handler(), slog.LevelDebug),
		// After a panic the trees in memory cannot be trusted, and the journal can.
		PanicHandler: func(cause any) gofuse.Status { panic(cause) },
	}
	if opts.Lean {
		m.MaxWrite /= 8
	}
	if !root {
		m.Options = append(m.Options, "noatime")
	}
	if readOnly {
		m.Options = append(m.Options, "ro")
	}
	if opts.Privileged {
		m.Options = append(m.Options, "suid", "dev")
	}
	return m
}

// Done is closed once the mount is gone, whoever unmounted it.
func (m *Mount) Done() <-chan struct{} { return m.done }

// Dir returns where the mount is now, since a directory above it may have been renamed. It is empty
// once the mount has left the tree, or the kernel has cut it off.
func (m *Mount) Dir() string {
	if own, _, _ := m.locate(); own != nil {
		return own.Mountpoint
	}
	return ""
}

// locate finds nothing once the kernel has hung up, since another mount may have this one's numbers by then.
// That can be long before the last request has been answered.
func (m *Mount) locate() (own, above *mountinfo.Info, err error) {
	own, above, err = mountpoint.Locate(m.entry)
	device := []unix.PollFd{{Revents: unix.POLLERR}} // as it stays if the descriptor has been closed
	withDevice(m.server.Load(), func(fd int) {
		device[0] = unix.PollFd{Fd: int32(fd)}
		_, _ = unix.Poll(device, 0) // only a device that has nothing to report is interrupted
	})
	if device[0].Revents != 0 {
		return nil, nil, nil
	}
	return own, above, err
}

// Unmount removes the mount and makes everything written to it durable. It fails with
// vfs.ErrBusy while a process or another mount is using it, unless forced; they then get errors.
func (m *Mount) Unmount(force bool) error {
	own, above, err := m.locate()
	switch {
	case err != nil:
		return err
	case above != nil && !force:
		return errs.New(vfs.ErrBusy, "%s is busy: a %s file system is mounted at %s", own.Mountpoint, above.FSType, above.Mountpoint)
	case own == nil, above != nil && above.Mountpoint == own.Mountpoint: // unmounting by name would hit that one
		return m.finish()
	}
	err = mountpoint.Unmount(own.Mountpoint, false)
	if errors.Is(err, vfs.ErrBusy) && force {
		mountpoint.WriteBack(own.Mountpoint)
		if err := mountpoint.Unmount(own.Mountpoint, true); err != nil {
			return err
		}
		return m.finish()
	} else if err != nil {
		return err
	}
	select {
	case <-m.released:
	case <-time.After(drainTime): // a copy lives on in another mount namespace
	}
	return m.finish()
}

// endSession runs once, when the mount has left the tree.
func (m *Mount) endSession() error {
	defer close(m.done)
	return m.fs.Close()
}
