package linked

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

const (
	writeBackInterval = time.Second
	// pruneInterval is longer, since pruning reads all of a link's history.
	pruneInterval = 30 * time.Second
)

// WorkerHost is what a Worker needs of the engine.
type WorkerHost interface {
	// MayWork reports whether the engine has started its background work.
	MayWork() bool
	// Tidy prunes the link's history, or removes the link once nothing shows its bucket.
	Tidy(ctx context.Context) error
	// KeepsHistory reports whether Tidy must leave the history whole for now.
	KeepsHistory() bool
	// ReportFailure receives the first of each run of failures.
	ReportFailure(err error)
}

// Worker writes a link's changes back, and tidies its history. Its goroutine runs only while it has something to do.
type Worker struct {
	link *Link
	host WorkerHost

	wanted, running atomic.Bool
}

// NewWorker returns a worker that is asleep.
func NewWorker(link *Link, host WorkerHost) *Worker { return &Worker{link: link, host: host} }

// Wake tells the worker that there may be work. It is cheap enough to call after every write.
func (w *Worker) Wake() {
	if !w.wanted.Load() { // A load spares writers the contention of a store.
		w.wanted.Store(true)
	}
	if w.running.Load() || !w.host.MayWork() {
		return
	}
	if w.running.CompareAndSwap(false, true) {
		w.link.Go(w.run)
	}
}

func (w *Worker) run() {
	ctx := w.link.Ended()
	var pruned time.Time
	for busy, failing := true, false; busy || w.wanted.Load(); {
		select {
		case <-time.After(writeBackInterval):
		case <-ctx.Done():
			return
		}
		w.wanted.Store(false)
		pending, err := w.link.WriteBack()
		if err == nil && time.Since(pruned) >= pruneInterval {
			pruned = time.Now()
			err = w.host.Tidy(ctx)
		}
		busy = pending || w.link.NeedsPrune() && !w.host.KeepsHistory()
		err = errors.Join(err, w.link.Fault())
		if err != nil && !failing && ctx.Err() == nil {
			w.host.ReportFailure(err)
		}
		failing = err != nil
	}
	w.running.Store(false)
	if w.wanted.Load() { // A Wake came just before the line above, and so started nothing.
		w.Wake()
	}
}
