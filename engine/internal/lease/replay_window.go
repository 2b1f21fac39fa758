package lease

import (
	"context"
	"sync"
	"time"

	"github.com/coppicefs/coppice/vfs"
)

// reconnectTime is how long a start waits for a client to connect again. A client that has may go on replaying until
// vfs.LeaseTime after the start.
const reconnectTime = 2 * time.Second

// replayWindow is the time after a start in which only replays may change a volume. A nil one is over.
type replayWindow struct {
	over chan struct{}

	mu      sync.Mutex
	awaited map[*lease]bool // The value is true once the lease's client has connected again.
}

func (t *Table) openReplayWindow(writers []*lease) {
	if len(writers) == 0 {
		return
	}
	w := &replayWindow{over: make(chan struct{}), awaited: map[*lease]bool{}}
	for _, l := range writers {
		w.awaited[l] = false
	}
	t.window.Store(w)
	go func() {
		life := t.manager.Store.Lifetime()
		if !life.Await(time.After(reconnectTime), w.over) {
			return
		}
		w.stopAwaiting(func(_ *lease, connected bool) bool { return !connected })
		if !life.Await(time.After(vfs.LeaseTime-reconnectTime), w.over) {
			return
		}
		w.stopAwaiting(func(*lease, bool) bool { return true })
		t.window.Store(nil)
	}()
}

// noteReturn has the window wait for a client that has connected again to finish its replay.
func (w *replayWindow) noteReturn(l *lease) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, awaited := w.awaited[l]; awaited {
		w.awaited[l] = true
	}
}

// excuse is for a client that has nothing more to replay.
func (w *replayWindow) excuse(l *lease) {
	if w != nil {
		w.stopAwaiting(func(other *lease, _ bool) bool { return other == l })
	}
}

// stopAwaiting gives up on the clients that match. The window is over once it awaits none.
func (w *replayWindow) stopAwaiting(match func(l *lease, connected bool) bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for l, connected := range w.awaited {
		if !match(l, connected) {
			continue
		}
		delete(w.awaited, l)
		if len(w.awaited) == 0 {
			close(w.over)
		}
	}
}

// AwaitsReplays reports whether clients may still be replaying. It needs no lock.
func (t *Table) AwaitsReplays() bool { return t.window.Load() != nil }

// AwaitReplays is part of volume.Leases.
func (t *Table) AwaitReplays(ctx context.Context) error {
	w := t.window.Load()
	if w == nil {
		return nil
	}
	life := t.manager.Store.Lifetime()
	select {
	case <-w.over:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-life.Done():
		return context.Cause(life)
	}
}
