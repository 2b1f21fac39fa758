package objectfs

import (
	"math"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Retention says who may shorten a lock.
type Retention int

// These are the modes of retention, in the order of record.Retention.
const (
	NoRetention Retention = iota
	Governance            // A caller with the right to bypass the lock may shorten it.
	Compliance            // Nobody may shorten the lock.
)

// ObjectLock keeps a version from being deleted: until a time, or while a legal hold is on.
type ObjectLock struct {
	Mode  Retention
	Until time.Time
	Hold  bool
}

func (l ObjectLock) encode(disk uint64) *record.Lock {
	if l == (ObjectLock{}) {
		return nil
	}
	m := &record.Lock{Disk: disk, Mode: record.Retention(l.Mode), Hold: l.Hold}
	if l.Mode != NoRetention {
		m.UntilUnixMilli = l.Until.UnixMilli()
	}
	return m
}

// decodeLock returns no lock if another disk set it, so a branch has the version but not its lock.
func decodeLock(m *record.Lock, disk uint64) ObjectLock {
	if m == nil || m.GetDisk() != disk {
		return ObjectLock{}
	}
	l := ObjectLock{Mode: Retention(m.GetMode()), Hold: m.GetHold()}
	if l.Mode != NoRetention {
		l.Until = time.UnixMilli(m.GetUntilUnixMilli())
	}
	return l
}

func (l ObjectLock) checkDelete(now time.Time, bypass bool) error {
	if l.Hold {
		return errs.New(errs.ErrRetained, "the version is under a legal hold")
	}
	return l.checkChange(ObjectLock{}, now, bypass)
}

// checkChange lets a retention that is in force only get longer, unless it is bypassed.
func (l ObjectLock) checkChange(next ObjectLock, now time.Time, bypass bool) error {
	expired := !l.Until.After(now)
	extended := next.Mode == l.Mode && !next.Until.Before(l.Until)
	if expired || extended || l.Mode == Governance && bypass {
		return nil
	}
	return errs.New(errs.ErrRetained, "the version is retained until %s", l.Until.UTC().Format(time.RFC3339))
}

var errNoObjectLock = errs.New(errs.ErrInvalid, "the disk does not have Object Lock turned on")

// validateLock returns an error unless l is a valid lock with which to replace the lock before.
func (t *Txn) validateLock(l, before ObjectLock) error {
	switch {
	case t.objectLock == nil:
		return errNoObjectLock
	case l.Mode < NoRetention || l.Mode > Compliance || (l.Mode == NoRetention) != l.Until.IsZero():
		return errs.New(errs.ErrInvalid, "a retention must have both a mode and a date")
	case l.Mode != NoRetention && !l.Until.Equal(before.Until) && !l.Until.After(t.fs.Now):
		return errs.New(errs.ErrInvalid, "a retention's date must be in the future")
	}
	return nil
}

// initialLock gives a new version the disk's default retention, unless it has a retention of its own.
func (t *Txn) initialLock(l ObjectLock) (ObjectLock, error) {
	byDefault := t.objectLock
	if l.Mode == NoRetention && byDefault.GetMode() != record.Retention_RETENTION_NONE {
		l.Mode = Retention(byDefault.GetMode())
		l.Until = t.fs.Now.AddDate(int(byDefault.GetYears()), 0, int(byDefault.GetDays()))
	}
	if l == (ObjectLock{}) {
		return l, nil
	}
	return l, t.validateLock(l, ObjectLock{})
}

// SetLock changes the lock of a version, or with no id of the latest. A live version becomes a kept one, since a
// mount could still change it. It leaves a delete marker as it is.
func (t *Txn) SetLock(objectKey, id string, change func(*ObjectLock), bypass bool) (Object, error) {
	if t.objectLock == nil {
		return Object{}, errNoObjectLock
	}
	h, ver, err := t.findVersion(objectKey, id)
	if err != nil {
		return Object{}, err
	}
	o, err := t.describe(h, ver)
	if err != nil || o.DeleteMarker {
		return o, err
	}
	before := o.Lock
	change(&o.Lock)
	if o.Lock.Mode != NoRetention {
		o.Lock.Until = o.Lock.Until.Truncate(time.Millisecond)
	}
	if err := t.validateLock(o.Lock, before); err != nil {
		return o, err
	}
	if err := before.checkChange(o.Lock, t.fs.Now, bypass); err != nil {
		return o, err
	}

	if ver.live {
		kept, err := t.keepLive(h, o.Lock)
		if err != nil {
			return o, err
		}
		h.file.label.Kept = uint64(kept)
		putLabel(t.fs, &h.file.Inode, h.file.label)
		return o, nil
	}
	l, err := t.loadLabelled(ver.ino)
	if err != nil {
		return o, err
	}
	l.label.Lock = o.Lock.encode(t.disk)
	putLabel(t.fs, &l.Inode, l.label)
	t.indexLock(ver.ino, before, o.Lock)
	return o, nil
}

// end returns when a lock expires, in Unix milliseconds.
func (l ObjectLock) end() uint64 {
	if l.Hold {
		return math.MaxUint64
	}
	return uint64(l.Until.UnixMilli())
}

// indexLock keeps the disk's locks in order of their ends, so that one lookup finds any that is in force.
func (t *Txn) indexLock(ino vfs.Ino, before, after ObjectLock) {
	if before != (ObjectLock{}) {
		t.fs.Batch.Delete(fskey.New(0, fskey.Lock, t.disk, before.end(), uint64(ino)))
	}
	if after != (ObjectLock{}) {
		t.fs.Batch.Put(tree.Item{Key: fskey.New(0, fskey.Lock, t.disk, after.end(), uint64(ino))})
	}
}

// Locked reports whether any version's lock is in force.
func (v View) Locked(now time.Time) (bool, error) {
	return v.HasAny(fskey.New(0, fskey.Lock, v.disk, uint64(now.UnixMilli())+1), fskey.New(0, fskey.Lock, v.disk+1))
}
