package workspace

import (
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/vfs"
)

// maxQueued is how many requests may wait to be served. A flush cannot be confirmed behind more than that.
const maxQueued = 512

// link is the fuse.Link to a guest. Until it is connected, it drops what it is given.
type link struct {
	conn atomic.Pointer[guest.Conn]

	mu        sync.Mutex
	lastFlush uint64
	flushes   map[uint64]chan struct{} // each is closed when the guest confirms it
}

func (l *link) send(kind guest.Kind, message []byte) {
	if conn := l.conn.Load(); conn != nil {
		_ = conn.Send(kind, message) // It fails only once the VM has ended.
	}
}

func (l *link) Reply(message []byte)  { l.send(guest.KindFUSE, message) }
func (l *link) Notify(message []byte) { l.send(guest.KindNotification, message) }

// AwaitNotifications gives a guest as long as a server gives any mount.
func (l *link) AwaitNotifications() { _ = l.flush(guest.KindFlushNotifications, vfs.CacheLease) }

// flush waits until the guest has given its kernel what has been sent.
func (l *link) flush(kind guest.Kind, timeout time.Duration) error {
	if l.conn.Load() == nil {
		return nil
	}
	confirmed := make(chan struct{})
	l.mu.Lock()
	l.lastFlush++
	id := l.lastFlush
	l.flushes[id] = confirmed
	l.mu.Unlock()
	defer l.endFlush(id)
	go l.send(kind, binary.BigEndian.AppendUint64(nil, id)) // A guest that has stopped reading would block this.
	select {
	case <-confirmed:
		return nil
	case <-time.After(timeout):
		return errors.New("the guest has not answered in " + timeout.String())
	}
}

func (l *link) endFlush(id uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if confirmed := l.flushes[id]; confirmed != nil {
		close(confirmed)
		delete(l.flushes, id)
	}
}

// receive queues the guest's requests until its connection ends.
func (l *link) receive(requests chan<- []byte) error {
	for {
		kind, payload, err := l.conn.Load().Receive()
		switch {
		case err != nil:
			return err
		case kind == guest.KindFUSE:
			requests <- payload
		case len(payload) == 8:
			l.endFlush(binary.BigEndian.Uint64(payload))
		}
	}
}
