package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file has good marks go with a try that is rolled back. Those are the marks on checkpoints that were made during
// the try, whoever set them, and the marks that its own command set on older checkpoints. All of it needs Engine.mu.

// goesWith reports whether a checkpoint's good mark is lost if a try on its disk is rolled back. The try may be nil.
func goesWith(try *record.Try, checkpoint *record.Entry) bool {
	if try == nil || !checkpoint.GetGood() {
		return false
	}
	madeDuring := checkpoint.GetId() > try.GetLastId()
	if try.GetLastId() == 0 { // Release 1 began the try.
		madeDuring = checkpoint.GetCreatedUnixNano() > try.GetBeganUnixNano()
	}
	return madeDuring || checkpoint.GetMarkedGoodByTry() == try.GetId()
}

// markGood marks an existing checkpoint, given its next description.
func (c *catalogChange) markGood(ctx context.Context, checkpoint *record.Entry) {
	disk := c.byID[checkpoint.GetDisk()]
	switch try := disk.resume.GetRunning(); {
	case !tryKeysOf(ctx).include(disk, try):
		checkpoint.MarkedGoodByTry = 0
	case !checkpoint.GetGood():
		checkpoint.MarkedGoodByTry = try.GetId()
	}
	checkpoint.Good = true
}

// dropGoodMarks has the op remove the marks that go with a try.
func (c *catalogChange) dropGoodMarks(d *entry, try *record.Try) {
	for checkpoint := range d.allCheckpoints {
		if goesWith(try, checkpoint.info.Load()) {
			info := checkpoint.copyInfo()
			info.Good, info.MarkedGoodByTry = false, 0
			c.put(info, 0)
		}
	}
}

// lastGoodAfterRollback returns the checkpoint that is the disk's last good one if its running try is rolled back.
func (d *entry) lastGoodAfterRollback() (last *entry) {
	run := d.try.Load()
	if run == nil {
		return nil
	}
	for _, c := range d.checkpoints {
		info := c.info.Load()
		if info.GetGood() && !goesWith(run.begun, info) && (last == nil || c.id() > last.id()) {
			last = c
		}
	}
	return last
}
