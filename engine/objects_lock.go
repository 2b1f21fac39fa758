package engine

import (
	"cmp"
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

type (
	// ObjectLock keeps a version from being deleted: in some Mode Until a time, or while a legal Hold is on.
	// Meanwhile its disk can be neither removed nor rolled back. A branch has the version, but not the lock.
	ObjectLock = objectfs.ObjectLock
	// Retention says who may shorten a lock.
	Retention = objectfs.Retention
	// Versioning says whether a disk keeps the objects that are replaced or deleted.
	Versioning int
)

// The modes of retention. Whoever may manage the tenant can bypass Governance, and nobody Compliance.
const (
	NoRetention = objectfs.NoRetention
	Governance  = objectfs.Governance
	Compliance  = objectfs.Compliance
)

// The states of versioning, in the order of record.Versioning. A disk never returns to the first.
const (
	VersioningOff Versioning = iota
	VersioningEnabled
	VersioningSuspended
)

// DefaultRetention is given to each new version that has none. Its zero value is none.
type DefaultRetention struct {
	Mode        Retention
	Days, Years int
}

// maxRetentionYears bounds a default retention.
const maxRetentionYears = 100

// ObjectSettings are those of a disk.
type ObjectSettings struct {
	Versioning Versioning
	// ObjectLock is set if versions can be locked.
	ObjectLock bool
	Default    DefaultRetention
}

// Settings returns the disk's.
func (o *Objects) Settings() ObjectSettings {
	info := o.s.d.info.Load()
	lock := info.GetObjectLock()
	return ObjectSettings{
		Versioning(info.GetVersioning()), lock != nil, DefaultRetention{Retention(lock.GetMode()), int(lock.GetDays()), int(lock.GetYears())},
	}
}

// SetVersioning enables or suspends versioning. With Object Lock, suspending fails with ErrNotPermitted.
func (o *Objects) SetVersioning(ctx context.Context, enabled bool) (err error) {
	defer o.a.audit(&err, "set versioning", o.ref, "enabled", enabled)
	return o.changeSettings(ctx, mayWrite, func(info *record.Entry) error {
		info.VersionedUnixNano = cmp.Or(info.GetVersionedUnixNano(), o.a.e.opts.now().UnixNano())
		if info.Versioning = record.Versioning_VERSIONING_ENABLED; enabled {
			return nil
		} else if info.Versioning = record.Versioning_VERSIONING_SUSPENDED; info.GetObjectLock() != nil {
			return errs.New(ErrNotPermitted, "a disk with Object Lock always keeps versions")
		}
		return nil
	})
}

// SetObjectLock turns Object Lock on for good, which needs a token for the whole tenant. Unless
// versioning is enabled, it fails with ErrNotPermitted.
func (o *Objects) SetObjectLock(ctx context.Context, d DefaultRetention) (err error) {
	defer o.a.audit(&err, "set object lock", o.ref, "mode", d.Mode, "days", d.Days, "years", d.Years)
	return o.changeSettings(ctx, mayManage, func(info *record.Entry) error {
		switch {
		case d != DefaultRetention{} && (d.Mode != Governance && d.Mode != Compliance || (d.Days == 0) == (d.Years == 0) ||
			min(d.Days, d.Years) < 0 || d.Days > 365*maxRetentionYears || d.Years > maxRetentionYears):
			return errs.New(ErrInvalid, "a default retention is a mode, and days or years up to %d years", maxRetentionYears)
		case info.GetVersioning() != record.Versioning_VERSIONING_ENABLED:
			return errs.New(ErrNotPermitted, "Object Lock needs versioning to be enabled")
		}
		info.ObjectLock = &record.ObjectLock{Mode: record.Retention(d.Mode), Days: int32(d.Days), Years: int32(d.Years)}
		return nil
	})
}

func (o *Objects) changeSettings(ctx context.Context, want right, change func(*record.Entry) error) error {
	if err := o.require(want); err != nil {
		return err
	}
	return o.a.changeCatalog(ctx, want, journal.Adjusting, o.s.d, func(c *catalogChange) error {
		info := o.s.d.copyInfo()
		if info.GetLinkedTo() != 0 {
			return errs.New(ErrNotPermitted, "a disk that shows a linked bucket keeps no versions; turn them on in that bucket")
		}
		c.put(info, 0)
		return change(info)
	})
}

// SetRetention changes a version's. One that is in force can only be made longer, unless it is bypassed
// as by a Deletion. It leaves a delete marker as it is.
func (o *Objects) SetRetention(ref ObjectRef, mode Retention, until time.Time, bypass bool) (Object, error) {
	return o.setLock("set retention", ref, bypass && o.a.rights() >= mayManage, func(l *ObjectLock) { l.Mode, l.Until = mode, until })
}

// SetLegalHold puts a hold on a version. Taking one off needs a token for the whole tenant.
func (o *Objects) SetLegalHold(ref ObjectRef, on bool) (_ Object, err error) {
	if !on {
		if err := o.require(mayManage); err != nil {
			o.a.auditRead(&err, "lift legal hold", o.ref)
			return Object{}, err
		}
	}
	return o.setLock(map[bool]string{true: "set legal hold", false: "lift legal hold"}[on], ref, false, func(l *ObjectLock) { l.Hold = on })
}

func (o *Objects) setLock(action string, ref ObjectRef, bypass bool, change func(*ObjectLock)) (changed Object, err error) {
	err = o.change(objectChange{action, ref.Key, journal.Adjusting, nil}, func(t *objectfs.Txn) (err error) {
		changed, err = t.SetLock(ref.Key, ref.Version, change, bypass)
		return err
	})
	return changed, err
}

// requireUnlocked guards whatever drops a disk's whole tree. It needs Engine.mu held for writing.
func (c *catalogChange) requireUnlocked(d *entry) error {
	if info := d.info.Load(); info.GetObjectLock() == nil || info.GetDisk() != 0 {
		return nil
	} else if err := d.ready(); err != nil {
		return err
	}
	locked, err := objectfs.NewView(filesys.View{Tree: &d.tree}, d.info.Load()).Locked(time.Unix(0, c.now))
	if locked {
		return errs.New(ErrRetained, "disk %q has versions under Object Lock, so it cannot be removed or rolled back until their "+
			"retentions and holds end; branch a checkpoint to return to it", d.info.Load().GetName())
	}
	return err
}

// requireEmpty needs Engine.mu held for writing.
func (d *entry) requireEmpty() error {
	if err := d.ready(); err != nil {
		return err
	} else if d.visitor.Load() != nil {
		return errs.New(ErrNotEmpty, "it shows a linked bucket")
	}
	empty, err := objectfs.NewView(filesys.View{Tree: &d.tree}, d.info.Load()).Empty()
	if err == nil && !empty {
		return errs.New(ErrNotEmpty, "it still has files or versions")
	} else if err == nil && len(d.checkpoints) > 0 {
		return errs.New(ErrNotEmpty, "it still has checkpoints")
	}
	return err
}
