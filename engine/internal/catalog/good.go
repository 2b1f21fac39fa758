package catalog

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

// A good mark says that a checkpoint is one to roll back to. When a try is rolled back, some marks go with it: those on
// checkpoints that were made during the try, whoever set them, and those that its own command set on older checkpoints.
// Everything here needs the catalog locked.

// LastGood returns the disk's newest checkpoint that is marked good, or nil.
func (e *Entry) LastGood() *Entry { return e.lastGoodWithout(nil) }

// lastGoodAfterRollback returns the checkpoint that will be the disk's last good one if its running try is rolled back.
// It is nil if no try is running.
func (e *Entry) lastGoodAfterRollback() *Entry {
	if try := e.Try(); try != nil {
		return e.lastGoodWithout(try.Begun)
	}
	return nil
}

// lastGoodWithout ignores the marks that go with a try, which may be nil.
func (e *Entry) lastGoodWithout(try *record.Try) (last *Entry) {
	for _, checkpoint := range e.checkpoints {
		info := checkpoint.Info()
		if info.GetGood() && !markGoesWith(try, info) && (last == nil || checkpoint.ID() > last.ID()) {
			last = checkpoint
		}
	}
	return last
}

// markGoesWith reports whether a checkpoint's good mark is lost if a try on its disk is rolled back. The try may be
// nil.
func markGoesWith(try *record.Try, checkpoint *record.Entry) bool {
	if try == nil || !checkpoint.GetGood() {
		return false
	}
	madeDuring := checkpoint.GetId() > try.GetLastId()
	if try.GetLastId() == 0 { // Release 1 began the try.
		madeDuring = checkpoint.GetCreatedUnixNano() > try.GetBeganUnixNano()
	}
	return madeDuring || checkpoint.GetMarkedGoodByTry() == try.GetId()
}

// MarkGood marks an existing checkpoint, given its next record.
func (ch *Change) MarkGood(ctx context.Context, checkpoint *record.Entry) {
	disk := ch.catalog.entries[checkpoint.GetDisk()]
	switch try := disk.Resume().GetRunning(); {
	case !volume.TryKeysOf(ctx).Include(disk.Volume, try):
		checkpoint.MarkedGoodByTry = 0
	case !checkpoint.GetGood():
		checkpoint.MarkedGoodByTry = try.GetId()
	}
	checkpoint.Good = true
}

// DropGoodMarks has the op remove the marks that go with a try.
func (ch *Change) DropGoodMarks(disk *Entry, try *record.Try) {
	for checkpoint := range disk.AllCheckpoints {
		if markGoesWith(try, checkpoint.Info()) {
			info := ch.Edit(checkpoint)
			info.Good, info.MarkedGoodByTry = false, 0
		}
	}
}
