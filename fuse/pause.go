package fuse

import (
	"context"
	"encoding/binary"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/internal/backoff"
)

// This file brings a mount's loop to rest. The kernel queues new requests meanwhile, so programs only wait.

const (
	opSetLkw    = 33
	opInterrupt = 36
)

// drain returns once no reader is inside the gate, which must be shut or have ended.
func (l *loop) drain(ctx context.Context) error {
	// A reader may be blocked in read(2). A signal restarts that call, which then finds the device non-blocking.
	l.device.setNonblocking(true)
	defer l.device.setNonblocking(false)
	delays := backoff.Backoff{First: time.Millisecond, Max: 16 * time.Millisecond}
	for !l.gate.isEmpty() {
		l.suspendLockWaits()
		signalling.Do(signalAllThreads)
		if err := delays.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// signalling lets the mounts that are draining at one time share their signals.
var signalling = rate.Sometimes{Interval: 2 * time.Millisecond}

// signalAllThreads restarts the system calls of this process. It sends the signal with which Go preempts goroutines,
// so every thread expects it at any time.
func signalAllThreads() {
	threads, _ := os.ReadDir("/proc/self/task") // Without /proc, nothing could have been mounted.
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil {
			_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG) // The thread may have exited.
		}
	}
}

// lockWaits holds the requests that are waiting for locks. Such a request may wait for ever, so a pause does not wait
// for its answer. The pause withdraws it from the session, and whoever serves the mount next makes it again.
type lockWaits struct {
	mu   sync.Mutex
	byID map[uint64]*lockWait
}

type lockWait struct {
	request   request
	suspended bool // set if a pause has interrupted it, and not its own program
}

// awaitLock is handle for a request that may wait for a lock. The reply is empty if the gate has ended meanwhile.
func (l *loop) awaitLock(q request, out []byte) []byte {
	defer l.waits.forget(q)
	for {
		l.waits.begin(q)
		reply := l.handle(q, out)
		if !l.waits.isSuspended(q) || replyError(reply) != syscall.EINTR {
			return reply
		}
		l.gate.leave()
		if !l.gate.enter() {
			return nil
		}
	}
}

// replyError returns the error in the header of a reply.
func replyError(reply []byte) syscall.Errno {
	return syscall.Errno(-int32(binary.NativeEndian.Uint32(reply[4:])))
}

// suspendLockWaits interrupts each wait as the kernel would for a signal. The parser refuses that for a request which
// it does not have yet, or which has been interrupted already.
func (l *loop) suspendLockWaits() {
	l.waits.mu.Lock()
	defer l.waits.mu.Unlock()
	out := make([]byte, headroom)
	for id, wait := range l.waits.byID {
		interrupt := gofuse.InterruptIn{InHeader: gofuse.InHeader{Opcode: opInterrupt}, Unique: id}
		interrupt.Length = uint32(binary.Size(interrupt))
		q, _ := binary.Append(nil, binary.NativeEndian, interrupt) // A struct of fixed size always encodes.
		if refusal := l.handle(q, out); len(refusal) == 0 {
			wait.suspended = true
		}
	}
}

func (w *lockWaits) begin(q request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.byID == nil {
		w.byID = map[uint64]*lockWait{}
	}
	w.byID[q.id()] = &lockWait{request: q}
}

func (w *lockWaits) isSuspended(q request) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.byID[q.id()].suspended
}

func (w *lockWaits) forget(q request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.byID, q.id())
}

// requests returns copies of the waiting requests.
func (w *lockWaits) requests() (all [][]byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, wait := range w.byID {
		all = append(all, slices.Clone(wait.request))
	}
	return all
}

// inheritLockWait answers a request that was waiting for a lock when another process paused the mount.
func (l *loop) inheritLockWait(q request) {
	defer l.gate.leave()
	if l.gate.enter() {
		l.reply(q, l.awaitLock(q, make([]byte, headroom)))
	}
}
