package filesys

import (
	"math"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Retention says who may shorten a lock.
type Retention int

// The modes of retention, in the order of record.Retention.
const (
	NoRetention Retention = iota
	Governance            // whoever may bypass it
	Compliance            // nobody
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

func decodeLock(m *record.Lock, disk uint64) (l ObjectLock) {
	if m == nil || m.GetDisk() != disk {
		return l
	} else if l.Mode, l.Hold = Retention(m.GetMode()), m.GetHold(); l.Mode != NoRetention {
		l.Until = time.UnixMilli(m.GetUntilUnixMilli())
	}
	return l
}

func (l ObjectLock) allowsDelete(now time.Time, bypass bool) error {
	if l.Hold {
		return errs.New(errs.ErrRetained, "the version is under a legal hold")
	}
	return l.allows(ObjectLock{}, now, bypass)
}

// allows lets a retention that is in force only get longer, unless it is bypassed.
func (l ObjectLock) allows(next ObjectLock, now time.Time, bypass bool) error {
	if !l.Until.After(now) || next.Mode == l.Mode && !next.Until.Before(l.Until) || l.Mode == Governance && bypass {
		return nil
	}
	return errs.New(errs.ErrRetained, "the version is retained until %s", l.Until.UTC().Format(time.RFC3339))
}

var errNoObjectLock = errs.New(errs.ErrInvalid, "the disk does not have Object Lock turned on")

func (t *Txn) checkLock(l ObjectLock, before ObjectLock) error {
	if t.ObjectLock == nil {
		return errNoObjectLock
	} else if l.Mode < NoRetention || l.Mode > Compliance || (l.Mode == NoRetention) != l.Until.IsZero() {
		return errs.New(errs.ErrInvalid, "a retention has both a mode and a date")
	} else if l.Mode != NoRetention && !l.Until.Equal(before.Until) && !l.Until.After(t.Now) {
		return errs.New(errs.ErrInvalid, "a retention's date must be in the future")
	}
	return nil
}

// initialLock gives a new version the disk's default retention, unless it has one.
func (t *Txn) initialLock(l ObjectLock) (ObjectLock, error) {
	if d := t.ObjectLock; l.Mode == NoRetention && d.GetMode() != record.Retention_RETENTION_NONE {
		l.Mode, l.Until = Retention(d.GetMode()), t.Now.AddDate(int(d.GetYears()), 0, int(d.GetDays()))
	}
	if l == (ObjectLock{}) {
		return l, nil
	}
	return l, t.checkLock(l, ObjectLock{})
}

// SetLock changes the lock of a version, or with no id of the latest. A live one is kept first.
func (t *Txn) SetLock(objectKey, id string, change func(*ObjectLock), bypass bool) (Object, error) {
	if t.ObjectLock == nil {
		return Object{}, errNoObjectLock
	}
	h, ver, o, err := t.versionToChange(objectKey, id)
	if err != nil || o.DeleteMarker {
		return o, err
	}
	before := o.Lock
	if change(&o.Lock); o.Lock.Mode != NoRetention {
		o.Lock.Until = o.Lock.Until.Truncate(time.Millisecond)
	}
	if err := t.checkLock(o.Lock, before); err != nil {
		return o, err
	} else if err := before.allows(o.Lock, t.Now, bypass); err != nil {
		return o, err
	}

	if ver.live {
		kept, err := t.keepLive(h, o.Lock)
		h.file.label.Kept = uint64(kept)
		t.putLabel(&h.file.inode, h.file.label)
		return o, err
	}
	l, err := t.loadLabelled(ver.ino)
	if err == nil {
		l.label.Lock = o.Lock.encode(t.Disk)
		t.putLabel(&l.inode, l.label)
		t.indexLock(ver.ino, before, o.Lock)
	}
	return o, err
}

// ends is when a lock lets go, in Unix milliseconds.
func (l ObjectLock) ends() uint64 {
	if l.Hold {
		return math.MaxUint64
	}
	return uint64(l.Until.UnixMilli())
}

// indexLock keeps the disk's locks in order of their ends, so that one lookup finds any that is in force.
func (t *Txn) indexLock(ino Ino, before, after ObjectLock) {
	if before != (ObjectLock{}) {
		t.batch.Delete(key(0, kindLock, t.Disk, before.ends(), uint64(ino)))
	}
	if after != (ObjectLock{}) {
		t.batch.Put(tree.Item{Key: key(0, kindLock, t.Disk, after.ends(), uint64(ino))})
	}
}

// Locked reports whether any version's lock is in force.
func (v View) Locked(now time.Time) (locked bool, err error) {
	err = v.Tree.Scan(key(0, kindLock, v.Disk, uint64(now.UnixMilli())+1), key(0, kindLock, v.Disk+1), func(tree.Item) bool {
		locked = true
		return false
	})
	return locked, err
}
