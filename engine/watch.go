package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/history"
)

type (
	// Event is a change to a Path of a watched disk: its Kind, the path that it was renamed From, the Mode of what is
	// there, and the Cursor that follows it.
	Event = history.Event
	// WatchOptions start a watch after a Cursor, or with the changes Since a ref.
	WatchOptions = history.WatchOptions
)

// Watch delivers each change to a disk's files, whoever makes it, until ctx ends. Changes to one path in quick
// succession may come as one. The first call of deliver has no events, and each has the cursor that follows its events.
//
// A cursor lasts for five minutes after its watch has ended, while the engine stays open. After that, Watch fails with
// ErrWouldLose.
func (a *Access) Watch(
	ctx context.Context, disk string, opts WatchOptions, deliver func(events []Event, cursor string) error,
) (err error) {
	defer a.auditRefusal(&err, "watch", disk)
	return a.engine.history.Watch(ctx, a.caller, disk, opts, deliver)
}

// Holders returns who has the disk of a ref open, and who had it last. The same follows for each disk that it was
// branched from, nearest first. Of a disk that the caller does not cover, it tells only where that was mounted when the
// checkpoint or the branch was made.
func (a *Access) Holders(ctx context.Context, ref Ref) ([][]string, error) {
	return a.engine.history.Holders(ctx, a.caller, ref)
}
