package fuse

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/sys/mountinfo"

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
	// NoExec refuses to run programs from the mount.
	NoExec bool
	// OverFiles allows a mount point that is not empty.
	OverFiles bool
	// Temporary removes the mount point together with the mount.
	Temporary bool
	// Lean uses smaller requests, which take an eighth of the memory. It suits a process that has many mounts.
	Lean bool
	Log  *slog.Logger
}

// Mount is a mounted file system.
type Mount struct {
	entry     *mountinfo.Info // its line in the mount table, as it was when mounted
	fs        vfs.FileSystem
	lean      bool
	temporary bool
	echo      *echo
	loop      *loop
	device    atomic.Pointer[device] // nil until the kernel has agreed on the protocol

	handedOver atomic.Bool
	released   chan struct{} // closed when the kernel lets go
	finish     func() error
	done       chan struct{}
}

// New mounts a session at dir, which it creates if need be, and returns once the mount is usable. It replaces a mount
// there whose process has died. Root's mounts are open to all users, under the usual permissions; anyone else's only to
// them.
func New(dir string, open vfs.Opener, opts Options) (*Mount, error) {
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	if err := opts.check(dir); err != nil { // This comes first, since opening a session may cut other sessions off.
		return nil, err
	}
	m, err := newMount(open, opts)
	if err != nil {
		return nil, err
	}
	if err := mountpoint.Make(dir); err != nil {
		return nil, errors.Join(err, m.fs.Close())
	}
	if err := m.start(dir, opts); err != nil {
		return nil, errors.Join(fmt.Errorf("mount %s: %w", dir, err), m.finish())
	}
	return m, nil
}

func newMount(open vfs.Opener, opts Options) (m *Mount, err error) {
	m = &Mount{lean: opts.Lean, temporary: opts.Temporary, released: make(chan struct{}), done: make(chan struct{})}
	m.finish, m.echo = sync.OnceValue(m.endSession), &echo{mount: m, log: opts.Log, paused: true}
	m.fs, err = open((*kernelCache)(m))
	return m, err
}

// start mounts the session and serves it in the background. If it fails, it leaves nothing mounted.
func (m *Mount) start(dir string, opts Options) error {
	dev, err := mountDevice(dir, opts, m.fs.ReadOnly())
	if err != nil {
		return err
	}
	l := newLoop(dev, newHandler(m.fs, m.echo, opts.Log), opts, 0)
	if err := l.handshake(); err != nil {
		dev.close()
		return errors.Join(err, mountpoint.Unmount(dir, true))
	}
	m.serve(l, dir)
	if err := m.awaitUsable(dir); err != nil {
		return errors.Join(err, mountpoint.Unmount(dir, true))
	}
	m.echo.resume()
	return nil
}

// serve runs the loop in the background, and then ends the session.
func (m *Mount) serve(l *loop, dir string) {
	m.loop = l
	m.device.Store(l.device)
	go func() {
		l.serve()
		if m.handedOver.Load() {
			time.Sleep(drainTime) // This lets the session's last invalidations reach the kernel.
		}
		l.device.close()
		close(m.released)
		if err := m.finish(); err != nil {
			l.handler.log.Error("the last writes to a mount are not durable", "dir", dir, "error", err)
		}
	}()
}

// awaitUsable returns once the mount has answered a request, and records its entry in the mount table.
func (m *Mount) awaitUsable(dir string) (err error) {
	if err := disablePolling(dir); err != nil {
		return err
	}
	m.entry, err = mountpoint.Top(dir)
	if err == nil && m.entry == nil {
		return errors.New("the new mount is not in the mount table")
	}
	return err
}

// check returns an error unless this process can make such a mount at dir.
func (opts Options) check(dir string) error {
	if err := kernel.CheckFUSE(); err != nil {
		return err
	}
	if opts.Privileged && os.Geteuid() != 0 {
		return errs.New(vfs.ErrNotPermitted, "only a mount served by root can honour setuid bits and device nodes")
	}
	if mountpoint.IsDead(dir) { // It keeps writes from the folder beneath until the new mount is ready.
		return nil
	}
	err := mountpoint.Check(dir)
	if opts.OverFiles && errors.Is(err, mountpoint.ErrHasFiles) {
		opts.Log.Warn("the mount hides files that were written there while it was down; unmount it to see them")
		return nil
	}
	return err
}

// maxRequest returns the most data that one request or reply may carry.
func (opts Options) maxRequest() int {
	if opts.Lean {
		return maxRequest / 8
	}
	return maxRequest
}

// Done is closed once this process no longer serves the mount, whoever unmounted it.
func (m *Mount) Done() <-chan struct{} { return m.done }

// Dir returns where the mount is now, since a directory above it may have been renamed. It is empty
// once the mount has left the tree, or the kernel has cut it off.
func (m *Mount) Dir() string {
	if own, _, _ := m.locate(); own != nil {
		return own.Mountpoint
	}
	return ""
}

// locate finds the mount in the mount table, and any mount that covers it or lies inside it. It finds nothing once the
// kernel has hung up, since another mount may have this one's numbers by then. That can be long before the last
// request has been answered.
func (m *Mount) locate() (own, above *mountinfo.Info, err error) {
	own, above, err = mountpoint.Locate(m.entry)
	if m.device.Load().hasHungUp() {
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
		return errs.New(vfs.ErrBusy, "%s is busy: a %s file system is mounted at %s",
			own.Mountpoint, above.FSType, above.Mountpoint)
	case own == nil, above != nil && above.Mountpoint == own.Mountpoint:
		// Unmounting by name would remove the other mount.
		return m.finish()
	}
	ctx, cancel := context.WithTimeout(context.Background(), echoPatience)
	defer cancel()
	_ = m.echo.pause(ctx) // If it fails, the child keeps the mount busy, as any other program would.
	defer m.echo.resume()
	err = mountpoint.Unmount(own.Mountpoint, false)
	isCutOff := errors.Is(err, vfs.ErrBusy) && force
	if isCutOff {
		mountpoint.WriteBack(own.Mountpoint)
		err = mountpoint.Unmount(own.Mountpoint, true)
	}
	if err != nil {
		return err
	}
	if m.temporary {
		_ = os.Remove(own.Mountpoint) // This also ends the copies of the mount in other mount namespaces.
	}
	if isCutOff {
		return m.finish()
	}
	select {
	case <-m.released:
	case <-time.After(drainTime): // A copy of the mount still exists in another mount namespace.
	}
	return m.finish()
}

// Disconnect makes everything written to the mount durable, and stops serving it. The dead mount stays in the tree, so
// calls fail with ENOTCONN and do not reach the folder beneath. New replaces such a mount.
func (m *Mount) Disconnect() error {
	if dir := m.Dir(); dir != "" {
		mountpoint.WriteBack(dir)
	}
	err := m.finish()
	m.loop.device.mute()
	m.loop.gate.end()
	_ = m.loop.drain(context.Background()) // It fails only if its context ends.
	<-m.released
	return err
}

// endSession runs once, when this process stops serving the mount.
func (m *Mount) endSession() error {
	defer close(m.done)
	m.echo.end()
	return m.fs.Close()
}
