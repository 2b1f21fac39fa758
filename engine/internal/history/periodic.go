package history

import (
	"context"
	"errors"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
)

// This file makes the checkpoints that disks' schedules ask for.

func (h *History) checkpointDueDisks(ctx context.Context, now int64) (err error) {
	h.Catalog.RLock()
	due := h.timetable.takeDueDisks(now)
	h.Catalog.RUnlock()
	slices.SortFunc(due, catalog.ByID)
	for _, disk := range due {
		switch {
		case !h.wantsPeriodic(disk):
		case disk.Leases.HoldsWritesBack():
			h.checkpointInBackground(ctx, disk)
		default:
			err = errors.Join(err, h.CheckpointPeriodically(ctx, disk))
		}
	}
	return err
}

// wantsPeriodic reports whether a disk has changed since its last checkpoint. A checkpoint that will expire does not
// count, unless it is periodic.
func (h *History) wantsPeriodic(disk *catalog.Entry) bool {
	h.Catalog.Lock()
	defer h.Catalog.Unlock()
	if same := h.unchangedSince(disk); same != nil && same.Info().GetExpiresUnixNano() != 0 {
		return disk.Resume().GetWrittenUnixNano() > lastPeriodic(disk)
	}
	return disk.Edited()
}

// periodicCheckpoints returns a disk's, oldest first. It needs the catalog locked.
func periodicCheckpoints(disk *catalog.Entry) []*catalog.Entry {
	return slices.DeleteFunc(disk.Checkpoints(), func(c *catalog.Entry) bool { return !c.Info().GetPeriodic() })
}

// lastPeriodic returns when the newest of those was made, or zero.
func lastPeriodic(disk *catalog.Entry) int64 {
	if all := periodicCheckpoints(disk); len(all) > 0 {
		return all[len(all)-1].Info().GetCreatedUnixNano()
	}
	return 0
}

// checkpointInBackground checkpoints a disk whose client must be asked first, so that one slow client holds up no
// other disk.
func (h *History) checkpointInBackground(ctx context.Context, disk *catalog.Entry) {
	if !h.timetable.beginPause(disk) {
		return
	}
	h.life.Go(func() {
		defer h.timetable.endPause(disk)
		resume, err := disk.Leases.Gather(ctx)
		if err == nil {
			err = h.CheckpointPeriodically(ctx, disk)
			resume()
		}
		h.logFailure("a periodic checkpoint failed", err)
	})
}

// CheckpointPeriodically makes one periodic checkpoint, and has the oldest expire if there are then too many.
func (h *History) CheckpointPeriodically(ctx context.Context, disk *catalog.Entry) error {
	operator := h.operatorFor(disk)
	err := h.Catalog.ChangeCheckpoints(ctx, operator, journal.Metadata, disk, func(ch *catalog.Change) error {
		schedule := catalog.ScheduleOf(disk.Info())
		if schedule.Every == 0 {
			return nil
		}
		ch.Privileged = false // Any tenant can ask for these checkpoints.
		info := h.addAutomatic(ch, disk, "periodic-", "")
		info.Periodic = true
		if schedule.KeepFor > 0 {
			info.ExpiresUnixNano = ch.Now + int64(schedule.KeepFor)
		} else if schedule.Keep > 0 {
			info.ExpiresUnixNano = 0
		}
		if schedule.Keep > 0 {
			older := periodicCheckpoints(disk)
			for _, surplus := range older[:max(0, len(older)+1-schedule.Keep)] {
				if !surplus.Info().IsExpired(ch.Now) {
					ch.Edit(surplus).ExpiresUnixNano = ch.Now
				}
			}
		}
		return nil
	})
	if disk.Removed() {
		return nil
	}
	return err
}
