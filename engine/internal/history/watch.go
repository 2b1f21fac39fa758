package history

import (
	"cmp"
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A watch pins a disk's state, waits for a write, and reports the diff to the next state that it pins. So it sees every
// kind of change, and costs the writers nothing.

const (
	// watchInterval is how often a watch looks for writes.
	watchInterval = 20 * time.Millisecond
	// eventsPerCall is the most events that a watch delivers at once.
	eventsPerCall = 256
)

// Event is a change to a path of a watched disk.
type Event struct {
	Kind       compare.Kind
	Path, From string
	// Mode has the type of what is at the path, or of what was removed.
	Mode uint32
	// Cursor lets a later watch go on after this event.
	Cursor string
}

// WatchOptions say where a watch starts. The default is the present.
type WatchOptions struct {
	Cursor string
	Since  vfs.Ref
}

// Watch delivers a disk's changes until ctx ends. The first call of deliver has no events. Each call has the cursor
// that follows its events.
func (h *History) Watch(
	ctx context.Context, caller *auth.Caller, name string, opts WatchOptions, deliver func([]Event, string) error,
) error {
	disk, err := h.Catalog.LookUp(ctx, caller, vfs.Ref{Disk: name}, auth.MayRead)
	if err != nil {
		return err
	}
	if disk.IsBlock() {
		return errs.New(errs.ErrInvalid, "%s is a block disk, which has no paths to watch", name)
	}
	ctx, done, err := h.life.BeginCall(ctx)
	if err != nil {
		return err
	}
	defer done()
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	f, position, err := h.feedFor(ctx, caller, disk, opts, interrupt)
	if err != nil {
		return err
	}
	defer h.park(f)
	err = h.follow(ctx, caller, f, position, deliver)
	return cmp.Or(lifetime.Cause(h.life), context.Cause(ctx), err)
}

// follow delivers a feed's events from a position on, until it fails.
func (h *History) follow(
	ctx context.Context, caller *auth.Caller, f *feed, position uint64, deliver func([]Event, string) error,
) error {
	ref := vfs.Ref{Disk: f.disk.Name()}
	if err := deliver(nil, f.cursorAt(position)); err != nil {
		return err
	}
	deliverNew := func() error {
		events := f.eventsAfter(position)
		if len(events) == 0 {
			return nil
		}
		position += uint64(len(events))
		if err := h.Store.Confirm(); err != nil {
			return err
		}
		return deliver(events, f.cursorAt(position))
	}
	for {
		if err := h.advance(ctx, f, deliverNew); err != nil {
			return err
		}
		select {
		case <-time.After(watchInterval):
		case <-ctx.Done():
			return ctx.Err()
		}
		now, err := h.Catalog.LookUp(ctx, caller, ref, auth.MayRead)
		if err != nil {
			return err
		}
		if now != f.disk {
			return errs.New(errs.ErrNotFound, "disk %q was removed, and another has taken its name", ref.Disk)
		}
	}
}

// feedFor returns the feed that a watch is to read, and how many of its events the watcher has had.
func (h *History) feedFor(
	ctx context.Context, caller *auth.Caller, disk *catalog.Entry, opts WatchOptions, interrupt context.CancelCauseFunc,
) (_ *feed, position uint64, err error) {
	start := disk
	switch {
	case opts.Cursor != "" && opts.Since != (vfs.Ref{}):
		return nil, 0, errs.New(errs.ErrInvalid, "a watch starts at a cursor or at a ref, and not at both")
	case opts.Cursor != "":
		return h.feeds.resume(ctx, disk, opts.Cursor, interrupt)
	case opts.Since != (vfs.Ref{}):
		if start, err = h.Catalog.LookUp(ctx, caller, opts.Since, auth.MayRead); err != nil {
			return nil, 0, err
		}
		if err := requireOneKind(opts.Since, vfs.Ref{Disk: disk.Name()}, start, disk); err != nil {
			return nil, 0, err
		}
	}
	if err := start.Leases.Drain(ctx); err != nil { // A write that has returned already is no news.
		return nil, 0, err
	}
	f := newFeed(disk, interrupt)
	if f.older, err = h.pinTreeOf(start, true); err != nil {
		return nil, 0, err
	}
	if err := h.feeds.add(f); err != nil {
		h.unpin(f)
		return nil, 0, err
	}
	return f, 0, nil
}

// advance adds the disk's latest changes to a feed, and calls deliverNew as they gather. If that fails, the next call
// goes on with the same two states.
func (h *History) advance(ctx context.Context, f *feed, deliverNew func() error) (err error) {
	if err := deliverNew(); err != nil {
		return err
	}
	if f.newer.Copy == nil {
		written := f.disk.LastWrite()
		if written == f.written {
			return nil
		}
		if f.newer, err = h.pinTreeOf(f.disk, true); err != nil {
			return err
		}
		f.written, f.reported = written, 0
	}
	c, err := h.beginComparison(ctx)
	if err != nil {
		return err
	}
	defer c.end()
	found := 0
	older, newer := c.stateOf(f.older.Copy, f.older.Root), c.stateOf(f.newer.Copy, f.newer.Root)
	err = c.Diff(older, newer, func(change compare.Change) error {
		found++
		if found <= f.reported {
			return nil
		}
		f.add(change)
		f.reported++
		if f.reported%eventsPerCall == 0 {
			return deliverNew()
		}
		return nil
	})
	if err != nil {
		return err
	}
	h.Catalog.Unpin(f.older.Copy)
	f.older, f.newer = f.newer, catalog.PinnedTree{}
	return deliverNew()
}

// park keeps a feed whose watcher has gone, until another takes it over or it is no longer worth its pins.
func (h *History) park(f *feed) {
	resumed := h.feeds.release(f)
	h.life.Go(func() {
		for began := time.Now(); time.Since(began) < cursorLife && !h.isGone(f.disk); {
			select {
			case <-time.After(time.Second):
			case <-resumed:
				return
			case <-f.evicted:
				began = time.Time{}
			case <-h.life.Done():
				return
			}
		}
		if h.feeds.remove(f, resumed) {
			h.unpin(f)
		}
	})
}

func (h *History) isGone(disk *catalog.Entry) bool {
	h.Catalog.RLock()
	defer h.Catalog.RUnlock()
	return h.Catalog.Visible(disk.ID()) != disk
}

func (h *History) unpin(f *feed) {
	for _, pinned := range []catalog.PinnedTree{f.older, f.newer} {
		if pinned.Copy != nil {
			h.Catalog.Unpin(pinned.Copy)
		}
	}
}
