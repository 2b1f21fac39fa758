package history

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file rolls back orphaned tries, which are those that have nobody left to end them. Each reason is for the
// report.

// QuietTime is how long a disk must go unwritten before an orphaned try is rolled back. The try's command may take a
// moment to die, and what it wrote after the rollback would stay.
const QuietTime = 200 * time.Millisecond

// UndoTriesOfLastRun is the last step of a start. It leaves a disk for the background if the disk's clients may still
// be replaying, or if the rollback might have to wait for its tenant's own bucket.
func (h *History) UndoTriesOfLastRun() {
	const reason = "the server stopped"
	h.Catalog.Lock()
	disks := h.Catalog.Select(func(e *catalog.Entry) bool {
		return e.Resume().GetRunning() != nil && !e.Info().IsDeleted()
	})
	tries := make([]*volume.Try, len(disks))
	for i, disk := range disks {
		tries[i] = disk.StartOrphanedTry()
	}
	h.Catalog.Unlock()
	if h.ReadOnly {
		return
	}
	for i, disk := range disks {
		if disk.Leases.AwaitsReplays() || disk.Tenant().Bucket != nil {
			go h.undoWhenQuiet(disk, tries[i], reason)
		} else {
			h.undoNowOrLater(disk, tries[i], reason)
		}
	}
}

// Restore is the catalog's, and also rolls back a try that was running when the disk was deleted.
func (h *History) Restore(ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts catalog.RestoreOptions) error {
	disk, orphan, err := h.Catalog.Restore(ctx, caller, ref, opts)
	if orphan != nil {
		h.undoNowOrLater(disk, orphan, "its disk was removed")
	}
	return err
}

func (h *History) undoNowOrLater(disk *catalog.Entry, try *volume.Try, reason string) {
	if h.undo(disk, try, reason) != nil {
		go h.undoWhenQuiet(disk, try, reason)
	}
}

// undoWhenQuiet goes on until the try is over, or the engine or the disk is gone.
func (h *History) undoWhenQuiet(disk *catalog.Entry, try *volume.Try, reason string) {
	try.Orphan()
	if disk.AwaitReplays(h.life) != nil || !h.awaitQuiet(disk, try) {
		return
	}
	for logged := false; ; logged = true {
		err := h.undo(disk, try, reason)
		if err == nil || store.IsEnding(err) || errors.Is(err, errs.ErrNotFound) {
			return
		}
		if !logged {
			h.Log.Error("an interrupted try cannot be rolled back yet", "disk", disk.Name(), "error", err)
		}
		if !h.life.Await(time.After(time.Second), try.Over()) {
			return
		}
	}
}

// awaitQuiet waits until the disk has gone unwritten for QuietTime, or for volume.LongestOrphanWait. It reports false
// if the engine closes first.
func (h *History) awaitQuiet(disk *catalog.Entry, try *volume.Try) bool {
	for began := time.Now(); time.Since(began) < volume.LongestOrphanWait; {
		last := disk.LastWrite()
		if !h.life.Await(time.After(QuietTime), try.Over()) {
			return false
		}
		if disk.LastWrite() == last {
			break
		}
	}
	return true
}

func (h *History) undo(disk *catalog.Entry, try *volume.Try, reason string) error {
	return h.life.Run(func() error {
		result := TryResult{Outcome: volume.TryCrashed, Detail: reason}
		_, err := h.endTry(h.life, h.operatorFor(disk), disk, try.Begun.GetId(), result)
		if err == nil {
			h.Log.Warn("rolled back an interrupted try", "disk", disk.Name(), "reason", reason)
		}
		return err
	})
}

// operatorFor returns the caller for the engine's own changes to an entry.
func (h *History) operatorFor(e *catalog.Entry) *auth.Caller {
	return h.Catalog.Registry.Operator(e.Tenant())
}
