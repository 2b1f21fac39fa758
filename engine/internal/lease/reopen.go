package lease

import (
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/vfs"
)

// Handle is what a client knows of a file that it has open.
type Handle struct {
	Ino      vfs.Ino
	Writable bool
	// Born, unless it is zero, tells the file from another that has had its inode number since a crash.
	Born time.Time
	// Era is what Lease.Era returned at some time when the file was not stale.
	Era int64
}

// Era returns the time of the volume's last rollback, or zero.
func (c *Conn) Era() int64 {
	t := c.lease.table
	t.volume.RLock()
	defer t.volume.RUnlock()
	if len(t.rollbacks) == 0 {
		return 0
	}
	return t.rollbacks[len(t.rollbacks)-1].GetUnixNano()
}

// Reopen opens a file that an earlier connection had open, unless it is gone or a rollback has changed it since.
func (c *Conn) Reopen(was Handle) (*volume.File, error) {
	return c.Session.Reopen(was.Ino, was.Writable, was.Born, func() error { return c.lease.table.checkUnchanged(was) })
}

// checkUnchanged refuses a file that a rollback since its era has changed, or may have. It needs the volume's lock.
func (t *Table) checkUnchanged(was Handle) error {
	lastSeen := slices.IndexFunc(t.rollbacks, func(r *record.Rollback) bool { return r.GetUnixNano() == was.Era })
	missedForgottenOnes := lastSeen < 0 && (was.Era != 0 || len(t.rollbacks) == keptRollbacks)
	if missedForgottenOnes {
		return volume.ErrRolledBack
	}
	t.manager.Volumes.Barrier.RLock()
	defer t.manager.Volumes.Barrier.RUnlock()
	for _, rollback := range t.rollbacks[lastSeen+1:] {
		if err := t.checkLeftAlone(rollback, was.Ino); err != nil {
			return err
		}
	}
	return nil
}

// checkLeftAlone compares an inode in the checkpoints on both sides of a rollback.
func (t *Table) checkLeftAlone(rollback *record.Rollback, ino vfs.Ino) error {
	before, after := t.manager.Catalog.Volume(rollback.GetBefore()), t.manager.Catalog.Volume(rollback.GetAfter())
	if before == nil || after == nil || t.volume.IsBlock() {
		return volume.ErrRolledBack
	}
	if err := before.Ready(); err != nil {
		return err
	}
	if err := after.Ready(); err != nil {
		return err
	}
	same, err := before.View(false).Same(after.View(false), ino)
	if err == nil && !same {
		return volume.ErrRolledBack
	}
	return err
}
