package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"sync"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/server/e2b/internal/envd"
)

var eventTypes = map[string]envd.FileEvent_Type{
	"create": envd.FileEvent_EVENT_TYPE_CREATE, "write": envd.FileEvent_EVENT_TYPE_WRITE,
	"remove": envd.FileEvent_EVENT_TYPE_REMOVE, "rename": envd.FileEvent_EVENT_TYPE_RENAME,
	"chmod": envd.FileEvent_EVENT_TYPE_CHMOD,
}

// watch is a watch that has begun.
type watch struct {
	changes      *connect.ServerStreamForClient[coppicev1.WatchGuestFilesResponse]
	includeEntry bool
}

func (v *visit) beginWatch(ctx context.Context, c *client.Client, r *envd.WatchRequest) (*watch, error) {
	changes, err := c.WatchGuestFiles(ctx,
		&coppicev1.WatchGuestFilesRequest{At: v.at(r.GetPath()), Recursive: r.GetRecursive()})
	if err != nil {
		return nil, err
	}
	if !changes.Receive() {
		defer func() { _ = changes.Close() }()
		return nil, cmp.Or(changes.Err(), io.ErrUnexpectedEOF)
	}
	return &watch{changes, r.GetIncludeEntry()}, nil
}

// each calls found for every change, until the watch or found fails.
func (w *watch) each(found func(*envd.FileEvent) error) error {
	for w.changes.Receive() {
		change := w.changes.Msg()
		event := &envd.FileEvent{Name: text(change.GetPath()), Type: eventTypes[change.GetKind()]}
		if w.includeEntry {
			event.Entry = entryOf(change.GetFile())
		}
		if err := found(event); err != nil {
			return err
		}
	}
	return cmp.Or(w.changes.Err(), io.ErrUnexpectedEOF)
}

func (v *visit) watchDir(
	ctx context.Context, r *envd.WatchRequest, stream *connect.ServerStream[envd.WatchResponse],
) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w, err := v.beginWatch(ctx, v.Client, r)
	if err != nil {
		return err
	}
	defer func() { cancel(); _ = w.changes.Close() }()
	send, stop := keepAlive(stream, &envd.WatchResponse{Keepalive: &envd.Empty{}})
	defer stop()
	if err := send(&envd.WatchResponse{Start: &envd.Empty{}}); err != nil {
		return err
	}
	return w.each(func(event *envd.FileEvent) error { return send(&envd.WatchResponse{Filesystem: event}) })
}

const (
	// maxUnread is how many events a watcher holds for its client.
	maxUnread = 10_000
	// watcherLife is how long a watcher lasts after it was last polled.
	watcherLife = time.Hour
)

// watchers are the watches that clients poll.
type watchers struct {
	serving context.Context
	byID    sync.Map
}

func newWatchers(serving context.Context) *watchers { return &watchers{serving: serving} }

type watcher struct {
	sandboxID string
	expiry    *time.Timer // ends the watcher when it fires

	mu     sync.Mutex
	unread []*envd.FileEvent
	err    error
}

func (w *watcher) add(event *envd.FileEvent) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.unread) >= maxUnread {
		return failure(connect.CodeResourceExhausted, "the watcher has stopped, since %d events were unread", maxUnread)
	}
	w.unread = append(w.unread, event)
	return nil
}

func (v *visit) createWatcher(ctx context.Context, r *envd.WatchRequest) (*envd.Watcher, error) {
	c, err := v.gateway.clientFor(v.grant.Token) // The visit's own is closed when the request ends.
	if err != nil {
		return nil, err
	}
	all, id := v.gateway.watchers, rand.Text()
	watching, cancel := context.WithCancel(all.serving)
	defer context.AfterFunc(ctx, cancel)()
	begun, err := v.beginWatch(watching, c, r)
	if err != nil {
		cancel()
		c.Close()
		return nil, err
	}
	w := &watcher{sandboxID: v.sandbox.GetId(), expiry: time.AfterFunc(watcherLife, func() {
		all.byID.Delete(id)
		cancel()
	})}
	all.byID.Store(id, w)
	go func() {
		defer c.Close()
		err := begun.each(w.add)
		cancel()
		_ = begun.changes.Close()
		w.mu.Lock()
		defer w.mu.Unlock()
		w.err = err
	}()
	return &envd.Watcher{WatcherId: id}, nil
}

func (v *visit) findWatcher(id string) (*watcher, error) {
	if w, found := v.gateway.watchers.byID.Load(id); found && w.(*watcher).sandboxID == v.sandbox.GetId() {
		return w.(*watcher), nil
	}
	return nil, failure(connect.CodeNotFound, "there is no watcher %.40q", id)
}

// watcherEvents reports that a watch has ended only after the events that came before.
func (v *visit) watcherEvents(_ context.Context, r *envd.Watcher) (*envd.FileEventList, error) {
	w, err := v.findWatcher(r.GetWatcherId())
	if err != nil {
		return nil, err
	}
	w.expiry.Reset(watcherLife)
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.unread) == 0 && w.err != nil {
		return nil, w.err
	}
	list := &envd.FileEventList{Events: w.unread}
	w.unread = nil
	return list, nil
}

func (v *visit) removeWatcher(_ context.Context, r *envd.Watcher) (*envd.Empty, error) {
	w, err := v.findWatcher(r.GetWatcherId())
	if err != nil {
		return nil, err
	}
	v.gateway.watchers.byID.Delete(r.GetWatcherId())
	w.expiry.Reset(0)
	return &envd.Empty{}, nil
}
