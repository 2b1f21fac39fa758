package engine

import (
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/objects"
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
	Versioning = objects.Versioning
	// DefaultRetention is a Mode and a number of Days or Years, which each new version gets unless it has a retention
	// of its own. Its zero value is none.
	DefaultRetention = objects.DefaultRetention
	// ObjectSettings are a disk's Versioning, whether it has ObjectLock turned on, and its Default retention.
	ObjectSettings = objects.Settings
)

// The modes of retention. Whoever may manage the tenant can bypass Governance, and nobody Compliance.
const (
	NoRetention = objectfs.NoRetention
	Governance  = objectfs.Governance
	Compliance  = objectfs.Compliance
)

// The states of versioning. A disk never returns to the first.
const (
	VersioningOff       = objects.VersioningOff
	VersioningEnabled   = objects.VersioningEnabled
	VersioningSuspended = objects.VersioningSuspended
)

// Settings returns the disk's settings as a bucket.
func (o *Objects) Settings() ObjectSettings { return objects.SettingsOf(o.disk.Info()) }

// SetVersioning enables or suspends versioning. With Object Lock, suspending fails with ErrNotPermitted.
func (o *Objects) SetVersioning(ctx context.Context, enabled bool) (err error) {
	defer o.a.audit(&err, "set versioning", o.ref, "enabled", enabled)
	return o.changeSettings(ctx, mayWrite, func(info *record.Entry) error {
		return objects.SetVersioning(info, enabled, o.a.e.opts.now())
	})
}

// SetObjectLock turns Object Lock on for good, which needs a token for the whole tenant. Unless
// versioning is enabled, it fails with ErrNotPermitted.
func (o *Objects) SetObjectLock(ctx context.Context, d DefaultRetention) (err error) {
	defer o.a.audit(&err, "set object lock", o.ref, "mode", d.Mode, "days", d.Days, "years", d.Years)
	return o.changeSettings(ctx, mayManage, func(info *record.Entry) error { return objects.SetObjectLock(info, d) })
}

func (o *Objects) changeSettings(ctx context.Context, want right, change func(*record.Entry) error) error {
	if err := o.require(want); err != nil {
		return err
	}
	d := o.disk.s.d
	return o.a.changeCatalog(ctx, want, journal.Metadata, d, func(c *catalogChange) error {
		info := d.copyInfo()
		c.put(info, 0)
		return change(info)
	})
}

// SetRetention changes a version's retention. One that is in force can only be made longer, unless it is bypassed
// as by a Deletion. It leaves a delete marker as it is.
func (o *Objects) SetRetention(ref ObjectRef, mode Retention, until time.Time, bypass bool) (Object, error) {
	bypass = bypass && o.a.rights() >= mayManage
	return o.setLock("set retention", ref, bypass, func(l *ObjectLock) { l.Mode, l.Until = mode, until })
}

// SetLegalHold puts a hold on a version, or takes one off. Taking one off needs a token for the whole tenant.
func (o *Objects) SetLegalHold(ref ObjectRef, on bool) (Object, error) {
	action := "set legal hold"
	if !on {
		action = "lift legal hold"
		if err := o.require(mayManage); err != nil {
			o.a.auditRead(&err, action, o.ref)
			return Object{}, err
		}
	}
	return o.setLock(action, ref, false, func(l *ObjectLock) { l.Hold = on })
}

func (o *Objects) setLock(action string, ref ObjectRef, bypass bool, set func(*ObjectLock)) (result Object, err error) {
	err = o.change(action, ref.Key, func() (err error) {
		result, err = o.bucket.SetLock(ref, bypass, set)
		return err
	})
	return result, err
}

// requireUnlocked guards whatever drops a disk's whole tree. It needs Engine.mu held for writing.
func (c *catalogChange) requireUnlocked(d *entry) error {
	info := d.info.Load()
	if info.GetObjectLock() == nil || info.GetDisk() != 0 {
		return nil
	}
	if err := d.ready(); err != nil {
		return err
	}
	locked, err := objectfs.NewView(filesys.View{Tree: &d.tree}, info).Locked(time.Unix(0, c.now))
	if locked {
		return errs.New(ErrRetained, "disk %q has versions under Object Lock, so it cannot be removed or rolled back "+
			"until their retentions and holds end; branch a checkpoint to return to it", info.GetName())
	}
	return err
}

// requireEmpty refuses a disk that S3's DeleteBucket must not remove. It needs Engine.mu held for writing.
func (d *entry) requireEmpty() error {
	if err := d.ready(); err != nil {
		return err
	}
	if d.loader.Load() != nil {
		return errs.New(ErrNotEmpty, "the disk shows a linked bucket")
	}
	empty, err := objectfs.NewView(filesys.View{Tree: &d.tree}, d.info.Load()).Empty()
	switch {
	case err != nil:
		return err
	case !empty:
		return errs.New(ErrNotEmpty, "the disk still has files or versions")
	case len(d.checkpoints) > 0:
		return errs.New(ErrNotEmpty, "the disk still has checkpoints")
	}
	return nil
}
