package control

import (
	"context"
	"net/http"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// watcherPatience is how long a watcher may leave its events unread. Other large comparisons may be waiting meanwhile.
const watcherPatience = 5 * time.Second

func (diskService) Watch(
	ctx context.Context, r *coppicev1.WatchRequest, stream *connect.ServerStream[coppicev1.WatchResponse],
) (err error) {
	opts := engine.WatchOptions{Cursor: r.GetCursor()}
	if r.GetSince() != "" {
		if opts.Since, err = engine.ParseRef(r.GetSince()); err != nil {
			return err
		}
	}
	response := ctx.Value(responseKey{}).(*http.ResponseController)
	return caller(ctx).Watch(ctx, r.GetDisk(), opts, func(events []engine.Event, cursor string) error {
		if err := response.SetWriteDeadline(time.Now().Add(watcherPatience)); err != nil {
			return err
		}
		defer func() { _ = response.SetWriteDeadline(time.Time{}) }()
		return stream.Send(&coppicev1.WatchResponse{Events: messages(events, eventMessage), Cursor: cursor})
	})
}

func eventMessage(e engine.Event) *coppicev1.Event {
	return &coppicev1.Event{
		Path: []byte(e.Path), Change: string(e.Kind), From: []byte(e.From), Type: typeName(e.Mode), Cursor: e.Cursor,
	}
}
