package engine

import (
	"cmp"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Handle is what a client knows of a file that it has open.
type Handle struct {
	Ino      Ino
	Writable bool
	// Born, unless it is zero, tells the file from another that has had its inode number since a crash.
	Born time.Time
	// Era is that of the disk at some time when the file was not stale.
	Era int64
}

// Era changes with each rollback of the disk.
func (h *Lease) Era() int64 {
	h.d.mu.RLock()
	defer h.d.mu.RUnlock()
	if all := h.d.leases.rollbacks; len(all) > 0 {
		return all[len(all)-1].GetUnixNano()
	}
	return 0
}

// Number gives a file that has just been opened its client's number, by which its locks are kept.
func (h *Lease) Number(f *File, number uint64) {
	h.d.mu.Lock()
	defer h.d.mu.Unlock()
	f.handle = number
}

// Reopen opens a file that an earlier connection had open. It fails with ErrStale if that file is gone, or
// if a rollback has changed it since.
func (h *Lease) Reopen(was Handle) (f *File, err error) {
	if was.Writable && h.readOnly {
		return nil, ErrReadOnly
	} else if IsVirtual(was.Ino) {
		return h.reopenVirtual(was)
	}
	err = h.e.warming(func(wait bool) error {
		h.d.mu.Lock()
		defer h.d.mu.Unlock()
		attr, err := h.e.view(&h.d.tree, wait).Stat(was.Ino)
		if err = cmp.Or(h.err(), err); err != nil {
			return err
		} else if filesys.RequireFile(attr) != nil || !was.Born.IsZero() && !was.Born.Equal(attr.Born) {
			return errs.New(ErrStale, "inode %d is gone", was.Ino)
		} else if err := h.e.checkEra(h.d, was); err != nil {
			return err
		}
		f = h.openFile(attr, was.Writable)
		return nil
	})
	return f, err
}

// reopenVirtual cannot give the status file what it held before.
func (h *Lease) reopenVirtual(was Handle) (*File, error) {
	if was.Ino == StatusIno {
		return nil, errs.New(ErrStale, "the status has changed")
	}
	return h.openVirtual(was.Ino, was.Writable)
}

// checkEra takes a file to have changed in any rollback whose two sides can no longer be compared. It needs entry.mu.
func (e *Engine) checkEra(d *entry, was Handle) error {
	all := d.leases.rollbacks
	seen := slices.IndexFunc(all, func(r *record.Rollback) bool { return r.GetUnixNano() == was.Era })
	if seen < 0 && (was.Era != 0 || len(all) == keptRollbacks) {
		return errRolledBack
	}
	e.mu.RLock()
	defer e.mu.RUnlock()
	for _, r := range all[seen+1:] {
		before, after := e.catalog.byID[r.GetBefore()], e.catalog.byID[r.GetAfter()]
		if before == nil || after == nil || d.isBlock() {
			return errRolledBack
		} else if err := cmp.Or(before.ready(), after.ready()); err != nil {
			return err
		} else if same, err := e.view(&before.tree, false).Same(e.view(&after.tree, false), was.Ino); err != nil || !same {
			return cmp.Or(err, errRolledBack)
		}
	}
	return nil
}
