package history

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// cursorLife is how long a feed outlasts its watcher.
	cursorLife = 5 * time.Minute
	// keptEvents is how far back a cursor can lie.
	keptEvents = 4096
	// These bound the feeds, with or without watchers: those of the server, and those of one tenant.
	maxFeeds, maxTenantFeeds = 1024, 256
)

// feed is the state of one watch.
type feed struct {
	id      string
	disk    *catalog.Entry
	evicted chan struct{} // closed when it must make room for another

	// feedTable.mu guards these. While the feed has a watcher, interrupt ends that one's call.
	interrupt context.CancelCauseFunc
	changed   chan struct{} // closed when the feed gains or loses its watcher
	parkedAt  time.Time

	// The rest belong to its watcher.
	older, newer catalog.PinnedTree // newer is set while their diff is being reported
	written      int64              // the disk's last write when it was last pinned
	reported     int                // the changes of that diff that are events already
	count        uint64             // all of its events so far
	recent       []Event
}

func newFeed(disk *catalog.Entry, interrupt context.CancelCauseFunc) *feed {
	return &feed{
		id: strings.ToLower(rand.Text()), disk: disk, written: -1, interrupt: interrupt,
		evicted: make(chan struct{}), changed: make(chan struct{}),
	}
}

func (f *feed) cursorAt(position uint64) string { return f.id + "-" + strconv.FormatUint(position, 10) }

func (f *feed) add(c compare.Change) {
	f.count++
	f.recent = append(f.recent[max(0, len(f.recent)+1-keptEvents):], Event{
		Kind: c.Kind, Path: c.Path, From: c.From, Mode: cmp.Or(c.New.Mode, c.Old.Mode), Cursor: f.cursorAt(f.count),
	})
}

func (f *feed) has(position uint64) bool {
	return position <= f.count && f.count-position <= uint64(len(f.recent))
}

func (f *feed) eventsAfter(position uint64) []Event {
	return slices.Clone(f.recent[len(f.recent)-int(f.count-position):])
}

// feedTable finds feeds by their cursors. Its mutex is a leaf.
type feedTable struct {
	mu    sync.Mutex
	feeds map[string]*feed
}

// add makes room, if it must, by evicting the feed that has had no watcher for longest.
func (t *feedTable) add(f *feed) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	var all, own []*feed
	for _, other := range t.feeds {
		all = append(all, other)
		if other.disk.Tenant() == f.disk.Tenant() {
			own = append(own, other)
		}
	}
	if len(own) >= maxTenantFeeds && !t.evictOneOf(own) || len(t.feeds) >= maxFeeds && !t.evictOneOf(all) {
		return errs.New(errs.ErrTooLarge, "a tenant may have %d watches at once, and a server %d; end some",
			maxTenantFeeds, maxFeeds)
	}
	if t.feeds == nil {
		t.feeds = map[string]*feed{}
	}
	t.feeds[f.id] = f
	return nil
}

func (t *feedTable) evictOneOf(feeds []*feed) bool {
	parked := slices.DeleteFunc(feeds, func(f *feed) bool { return f.interrupt != nil })
	if len(parked) == 0 {
		return false
	}
	oldest := slices.MinFunc(parked, func(a, b *feed) int { return a.parkedAt.Compare(b.parkedAt) })
	delete(t.feeds, oldest.id)
	close(oldest.evicted)
	return true
}

var errCursorTaken = errs.New(errs.ErrStale, "another watch has taken over this one's cursor")

// resume gives a feed a new watcher. It ends the call of an earlier one, whose connection may be dead.
func (t *feedTable) resume(
	ctx context.Context, disk *catalog.Entry, cursor string, interrupt context.CancelCauseFunc,
) (*feed, uint64, error) {
	id, number, _ := strings.Cut(cursor, "-")
	position, err := strconv.ParseUint(number, 10, 64)
	if err != nil {
		return nil, 0, errs.New(errs.ErrInvalid, "%.60q is not the cursor of a watch", cursor)
	}
	for {
		f, released, err := t.take(disk, id, position, interrupt)
		if released == nil {
			return f, position, err
		}
		select {
		case <-released:
		case <-ctx.Done():
			return nil, 0, context.Cause(ctx)
		}
	}
}

// take returns a channel instead of the feed if that still has a watcher.
func (t *feedTable) take(
	disk *catalog.Entry, id string, position uint64, interrupt context.CancelCauseFunc,
) (_ *feed, released <-chan struct{}, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.feeds[id]
	if f != nil && f.disk == disk && f.interrupt != nil {
		f.interrupt(errCursorTaken)
		return nil, f.changed, nil
	}
	if f == nil || f.disk != disk || !f.has(position) {
		return nil, nil, errs.New(errs.ErrWouldLose,
			"the cursor has expired, or is of another disk, so changes may have been missed; start from a checkpoint")
	}
	f.setWatcher(interrupt)
	return f, nil, nil
}

func (f *feed) setWatcher(interrupt context.CancelCauseFunc) {
	close(f.changed)
	f.interrupt, f.changed, f.parkedAt = interrupt, make(chan struct{}), time.Now()
}

// release takes a feed's watcher away. The channel is closed if it gets another.
func (t *feedTable) release(f *feed) (resumed chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f.setWatcher(nil)
	return f.changed
}

// remove forgets a feed, unless it has had a watcher since release returned the channel.
func (t *feedTable) remove(f *feed, resumed chan struct{}) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f.changed != resumed {
		return false
	}
	delete(t.feeds, f.id)
	return true
}
