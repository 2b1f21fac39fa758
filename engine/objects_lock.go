package engine

import (
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/record"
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
func (o *Objects) Settings() ObjectSettings { return objects.SettingsOf(o.entry.Info()) }

// SetVersioning enables or suspends versioning. With Object Lock, suspending fails with ErrNotPermitted.
func (o *Objects) SetVersioning(ctx context.Context, enabled bool) (err error) {
	defer o.access.audit(&err, "set versioning", o.ref, "enabled", enabled)
	return o.changeSettings(ctx, auth.MayWrite, func(info *record.Entry) error {
		return objects.SetVersioning(info, enabled, o.access.engine.opts.now())
	})
}

// SetObjectLock turns Object Lock on for good, which needs a token for the whole tenant. Unless
// versioning is enabled, it fails with ErrNotPermitted.
func (o *Objects) SetObjectLock(ctx context.Context, d DefaultRetention) (err error) {
	defer o.access.audit(&err, "set object lock", o.ref, "mode", d.Mode, "days", d.Days, "years", d.Years)
	return o.changeSettings(ctx, auth.MayManage, func(info *record.Entry) error {
		return objects.SetObjectLock(info, d)
	})
}

func (o *Objects) changeSettings(ctx context.Context, want auth.Right, change func(*record.Entry) error) error {
	if err := o.require(want); err != nil {
		return err
	}
	request := catalog.Request{Right: want, Priority: journal.Metadata, Disk: o.entry, KeepsTree: true}
	return o.access.change(ctx, request, func(ch *catalog.Change) error { return change(ch.Edit(o.entry)) })
}

// SetRetention changes a version's retention. One that is in force can only be made longer, unless it is bypassed
// as by a Deletion. It leaves a delete marker as it is.
func (o *Objects) SetRetention(ref ObjectRef, mode Retention, until time.Time, bypass bool) (Object, error) {
	bypass = bypass && o.access.caller.Has(auth.MayManage)
	return o.setLock("set retention", ref, bypass, func(l *ObjectLock) { l.Mode, l.Until = mode, until })
}

// SetLegalHold puts a hold on a version, or takes one off. Taking one off needs a token for the whole tenant.
func (o *Objects) SetLegalHold(ref ObjectRef, on bool) (Object, error) {
	action := "set legal hold"
	if !on {
		action = "lift legal hold"
		if err := o.require(auth.MayManage); err != nil {
			o.access.auditRefusal(&err, action, o.ref)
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
