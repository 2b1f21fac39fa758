package main

import (
	"encoding/binary"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// These are all that a relay knows of FUSE, from linux/fuse.h.
const (
	opForget, opWrite, opInterrupt, opBatchForget = 2, 16, 36, 42
	opFlush, opSetLock, opAwaitLock               = 25, 32, 33

	opcodeAt, uniqueAt, nodeAt, writeFlagsAt = 4, 8, 16, 60
	replyHeaderBytes                         = 16
	requestHeadroom                          = 4096
	// interruptBit turns a request's id into that of its interrupt.
	interruptBit = 1
	// fromPageCache marks a write of pages that were changed through a mapping.
	fromPageCache = 1
)

// workspace relays the messages of one mount. While it has no host, the mount's users wait.
type workspace struct {
	guest.Mount
	device *os.File            // is never closed, so that fd never names another file
	fd     int                 // for writes, which must not wait for each other as those of a File do
	root   func() (int, error) // returns a descriptor of the mount's top directory

	// mayBeLocked is set, at the remainder of its id, for each file for which a lock has ever been asked. Only
	// forwardRequests uses it.
	mayBeLocked [1 << 14]bool

	sending sync.Mutex // held while requests are sent, and while conn is replaced
	conn    atomic.Pointer[guest.Conn]

	mu         sync.Mutex
	unanswered map[uint64][]byte // requests, by id
	// These count the writes from the page cache.
	writeBacksBegun, writeBacksEnded int
	// notifications holds the work that the kernel may hold up, in order. A goroutine is at it unless it is empty.
	notifications []func()
}

// startWorkspace takes the device of a new mount. Only a device that has been mounted can be polled.
func startWorkspace(m guest.Mount, fd int) *workspace {
	w := &workspace{Mount: m, device: os.NewFile(uintptr(fd), "/dev/fuse"), fd: fd, unanswered: map[uint64][]byte{}}
	w.root = sync.OnceValues(func() (int, error) {
		return unix.Open(m.Path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	})
	go func() { _, _ = w.root() }() // This comes before anything can move the mount. A sync reports any failure.
	go w.forwardRequests()
	return w
}

// forwardRequests returns when the mount ends.
func (w *workspace) forwardRequests() {
	descriptor, _ := w.device.SyscallConn() // It fails only for a nil file.
	buffer := make([]byte, w.MaxRead+requestHeadroom)
	for {
		n, err := rawIO{descriptor}.Read(buffer)
		if errors.Is(err, unix.ENOENT) { // The kernel has withdrawn a request.
			continue
		}
		if err != nil {
			return
		}
		if w.answerLocally(buffer[:n]) {
			continue
		}
		request := slices.Clone(buffer[:n])
		w.sending.Lock()
		w.remember(request)
		if conn := w.conn.Load(); conn != nil {
			_ = conn.Send(guest.KindFUSE, request) // If this fails, the next connection has the request.
		}
		w.sending.Unlock()
	}
}

// answerLocally reports whether it has answered a request. The kernel sends a flush at each close, and all that the
// host does for one is to drop the caller's locks on the file.
func (w *workspace) answerLocally(request []byte) bool {
	mayBeLocked := &w.mayBeLocked[binary.NativeEndian.Uint64(request[nodeAt:])%uint64(len(w.mayBeLocked))]
	op := opcodeOf(request)
	if op == opSetLock || op == opAwaitLock {
		*mayBeLocked = true
	}
	if op != opFlush || *mayBeLocked {
		return false
	}
	var success [replyHeaderBytes]byte
	binary.NativeEndian.PutUint32(success[:], replyHeaderBytes)
	binary.NativeEndian.PutUint64(success[uniqueAt:], idOf(request))
	_, _ = rawCall(unix.SYS_WRITE, uintptr(w.fd), success[:]) // It fails if the kernel has given the request up.
	return true
}

func opcodeOf(request []byte) uint32 { return binary.NativeEndian.Uint32(request[opcodeAt:]) }

func idOf(message []byte) uint64 { return binary.NativeEndian.Uint64(message[uniqueAt:]) }

func isWriteBack(request []byte) bool {
	return len(request) > writeFlagsAt && opcodeOf(request) == opWrite &&
		binary.NativeEndian.Uint32(request[writeFlagsAt:])&fromPageCache != 0
}

func (w *workspace) remember(request []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	id, op := idOf(request), opcodeOf(request)
	if op == opForget || op == opBatchForget || op == opInterrupt && w.unanswered[id&^interruptBit] == nil {
		return
	}
	w.unanswered[id] = request
	if isWriteBack(request) {
		w.writeBacksBegun++
	}
}

// relayOver makes a connection the workspace's, and passes what comes from it to the kernel until it ends.
func (w *workspace) relayOver(conn *guest.Conn) {
	if old := w.conn.Load(); old != nil {
		_ = old.Close() // This ends a send that is waiting for the last VM's host.
	}
	w.sending.Lock()
	w.conn.Store(conn)
	go func() {
		defer w.sending.Unlock()
		for _, request := range w.unansweredInOrder() {
			_ = conn.Send(guest.KindFUSE, request) // If this fails, the next connection has the request.
		}
	}()
	for {
		kind, payload, err := conn.Receive()
		if err != nil {
			return
		}
		confirm := func() { _ = conn.Send(kind, payload) } // The host may have gone.
		switch kind {
		case guest.KindFUSE:
			w.reply(payload)
		case guest.KindNotification:
			// The kernel refuses only one about something that it has not cached.
			w.notify(func() { _, _ = unix.Write(w.fd, payload) })
		case guest.KindFlushReplies:
			go confirm()
		case guest.KindFlushNotifications:
			w.notify(confirm)
		default:
		}
	}
}

func (w *workspace) unansweredInOrder() (requests [][]byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(w.unanswered)) {
		requests = append(requests, w.unanswered[id])
	}
	return requests
}

func (w *workspace) reply(message []byte) {
	if len(message) < replyHeaderBytes {
		return
	}
	_, _ = rawCall(unix.SYS_WRITE, uintptr(w.fd), message) // It fails if the kernel has given the request up.
	w.mu.Lock()
	defer w.mu.Unlock()
	id := idOf(message)
	if isWriteBack(w.unanswered[id]) {
		w.writeBacksEnded++
	}
	delete(w.unanswered, id)
	delete(w.unanswered, id|interruptBit)
}

func (w *workspace) notify(work func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.notifications = append(w.notifications, work)
	if len(w.notifications) > 1 {
		return
	}
	go func() {
		for ; work != nil; work = w.nextNotification() {
			work()
		}
	}()
}

// nextNotification drops the first, which is done, and returns the one after it or nil.
func (w *workspace) nextNotification() func() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.notifications = w.notifications[1:]
	if len(w.notifications) == 0 {
		w.notifications = nil
		return nil
	}
	return w.notifications[0]
}

func (w *workspace) writeBacks() (begun, ended int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.writeBacksBegun, w.writeBacksEnded
}

// sync makes what has been written durable. For FUSE, syncfs only starts to write back the pages of mappings, and an
// fsync of a directory syncs the whole disk. So that is repeated until no write-back has overlapped it.
func (w *workspace) sync() error {
	const maxRounds = 10_000 // Another process may never stop writing.
	if w.ReadOnly {
		return nil
	}
	root, err := w.root()
	if err != nil {
		return err
	}
	if err := unix.Syncfs(root); err != nil {
		return err
	}
	for range maxRounds {
		_, endedBefore := w.writeBacks()
		if err := unix.Fsync(root); err != nil {
			return err
		}
		if begun, _ := w.writeBacks(); begun == endedBefore {
			break
		}
	}
	return nil
}
