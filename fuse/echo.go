package fuse

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/internal/host/inotify"
	"github.com/coppicefs/coppice/vfs"
)

// The kernel tells watchers only of changes that come through their own mount. So each change that comes from elsewhere
// is echoed: a child process repeats it on the mount, and echoHandler answers the child with no effect. Nothing is
// echoed unless some program watches it.

const (
	// maxEchoes bounds the changes that wait to be echoed.
	maxEchoes = 1 << 18
	// childLinger is how long the child waits for another change.
	childLinger = 10 * time.Second
	// echoPatience is how long an unmount waits for the child.
	echoPatience = 5 * time.Second
)

// anyChange stands for changes that were too many to list, or that came while the mount had no connection.
var anyChange = vfs.Notice{}

// echo raises the events for one mount's changes, in the background.
type echo struct {
	mount *Mount
	log   *slog.Logger
	dirs  dirNames

	// The handler reads these.
	childPID atomic.Uint32
	current  atomic.Pointer[event]
	phantoms atomic.Uint64

	childMu sync.Mutex // held during each call, and while the child starts or stops
	child   *inotify.Child
	linger  *time.Timer

	mu            sync.Mutex
	queued        map[vfs.Notice]struct{}
	lastQueued    time.Time
	running       bool
	paused, ended bool
}

func (e *echo) add(notices []vfs.Notice) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.queued == nil {
		e.queued = map[vfs.Notice]struct{}{}
	}
	for _, n := range notices {
		if len(e.queued) >= maxEchoes {
			n = anyChange
		}
		e.queued[n] = struct{}{}
	}
	e.lastQueued = time.Now()
	e.start()
}

// start needs mu.
func (e *echo) start() {
	if len(e.queued) > 0 && !e.running && !e.paused && !e.ended {
		e.running = true
		go e.run()
	}
}

// take returns the changes so far, and when the last of them came. If there are none, run must return.
func (e *echo) take() (notices map[vfs.Notice]struct{}, last time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.paused && !e.ended {
		notices, e.queued = e.queued, nil
	}
	e.running = len(notices) > 0
	return notices, e.lastQueued
}

func (e *echo) run() {
	for notices, last := e.take(); len(notices) > 0; notices, last = e.take() {
		m := e.mount
		device := inotify.Device{Major: m.entry.Major, Minor: m.entry.Minor}
		watched := inotify.Watches(device, last)
		if len(watched) == 0 || m.fs.ReadOnly() && !m.canEchoReadOnly() {
			continue
		}
		events, err := e.eventsFor(notices, watched)
		root := m.Dir()
		for i := 0; i < len(events) && err == nil && root != ""; i++ {
			events[i].Device, events[i].Root, events[i].ReadOnly = device, root, m.fs.ReadOnly()
			err = e.raise(events[i])
		}
		if err != nil && !errors.Is(err, errEchoPaused) && m.Dir() != "" {
			e.log.Warn("programs that watch the mount have not been told of some changes", "error", err)
		}
	}
}

// canEchoReadOnly reports whether the child can make a writable copy of a read-only mount, which stays read-only.
func (m *Mount) canEchoReadOnly() bool {
	return os.Geteuid() == 0 && slices.Contains(strings.Split(m.entry.Options, ","), "ro")
}

var errEchoPaused = errors.New("the mount is being unmounted, or handed over")

// raise ignores a call that fails, which usually means that its path has changed again.
func (e *echo) raise(ev *event) (err error) {
	e.childMu.Lock()
	defer e.childMu.Unlock()
	if e.isStopped() {
		return errEchoPaused
	}
	if e.child == nil {
		if err := e.startChild(ev.Call); err != nil {
			return err
		}
	}
	e.linger.Reset(childLinger)
	e.current.Store(ev)
	defer e.current.Store(nil)
	err = e.call(ev)
	if _, isCallError := errors.AsType[syscall.Errno](err); err == nil || isCallError {
		return nil
	}
	e.stopIdleChild()
	return err
}

// startChild needs childMu. It makes sure that the handler knows the child's requests, which have other process ids if
// the mount was made in another PID namespace. They would then have their real effects.
func (e *echo) startChild(next inotify.Call) error {
	child, err := inotify.StartChild()
	if err != nil {
		return err
	}
	e.child, e.linger = child, time.AfterFunc(childLinger, e.stopChild)
	e.childPID.Store(child.PID())
	next.Action, next.Path = inotify.LookUp, rand.Text()
	probe := &event{Call: next, name: vfs.Notice{Ino: vfs.Root, Name: next.Path}}
	e.current.Store(probe)
	defer e.current.Store(nil)
	if err := child.Make(probe.Call); !probe.answered.Load() {
		e.stopIdleChild()
		return errors.Join(errors.New("the mount cannot tell this process's child from other programs"), err)
	}
	return nil
}

// call tries a removal again if some program has meanwhile made the kernel cache that the name is missing.
func (e *echo) call(ev *event) (err error) {
	const attempts = 5
	for range attempts {
		if ev.isRemoval() {
			(*kernelCache)(e.mount).InvalidateName(ev.name.Ino, ev.name.Name)
		}
		if err = e.child.Make(ev.Call); !ev.isRemoval() || !errors.Is(err, syscall.ENOENT) {
			break
		}
	}
	return err
}

func (e *echo) isStopped() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.paused || e.ended
}

func (e *echo) stopChild() {
	e.childMu.Lock()
	defer e.childMu.Unlock()
	e.stopIdleChild()
}

// stopIdleChild needs childMu.
func (e *echo) stopIdleChild() {
	if e.child != nil {
		e.linger.Stop()
		e.child.Stop(func() { e.childPID.Store(0) })
		e.child = nil
	}
}

// pause returns once there is no child, which may have to wait for the server, or once ctx has ended.
func (e *echo) pause(ctx context.Context) error {
	e.mu.Lock()
	e.paused = true
	e.mu.Unlock()
	stopped := make(chan struct{})
	go func() {
		e.stopChild()
		close(stopped)
	}()
	select {
	case <-stopped:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (e *echo) resume() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.paused = false
	e.start()
}

// end does not wait, since a call may be waiting for the very session that is about to be closed.
func (e *echo) end() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.ended, e.queued = true, nil
	go e.stopChild()
}
