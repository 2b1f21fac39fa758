package objects

import (
	"time"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Versioning says whether a disk keeps the objects that are replaced or deleted.
type Versioning int

// These are the states of versioning, in the order of record.Versioning. A disk never returns to the first.
const (
	VersioningOff Versioning = iota
	VersioningEnabled
	VersioningSuspended
)

// DefaultRetention is given to each new version that has no retention of its own. Its zero value is none.
type DefaultRetention struct {
	Mode        objectfs.Retention
	Days, Years int
}

// maxRetentionYears bounds a default retention.
const maxRetentionYears = 100

func (d DefaultRetention) valid() bool {
	if d == (DefaultRetention{}) {
		return true
	}
	hasMode := d.Mode == objectfs.Governance || d.Mode == objectfs.Compliance
	inDays := d.Years == 0 && 0 < d.Days && d.Days <= 365*maxRetentionYears
	inYears := d.Days == 0 && 0 < d.Years && d.Years <= maxRetentionYears
	return hasMode && (inDays || inYears)
}

// Settings are the settings that a disk has as a bucket.
type Settings struct {
	Versioning Versioning
	// ObjectLock is set if versions can be locked.
	ObjectLock bool
	Default    DefaultRetention
}

// SettingsOf returns the settings in a disk's catalog entry.
func SettingsOf(info *record.Entry) Settings {
	lock := info.GetObjectLock()
	return Settings{
		Versioning: Versioning(info.GetVersioning()),
		ObjectLock: lock != nil,
		Default:    DefaultRetention{objectfs.Retention(lock.GetMode()), int(lock.GetDays()), int(lock.GetYears())},
	}
}

var errLinked = errs.New(errs.ErrNotPermitted,
	"a disk that shows a linked bucket keeps no versions; turn them on in that bucket")

// SetVersioning enables or suspends versioning in a disk's catalog entry.
func SetVersioning(info *record.Entry, enabled bool, now time.Time) error {
	switch {
	case info.GetLinkedTo() != 0:
		return errLinked
	case enabled:
		info.Versioning = record.Versioning_VERSIONING_ENABLED
	case info.GetObjectLock() != nil:
		return errs.New(errs.ErrNotPermitted, "a disk with Object Lock always keeps versions")
	default:
		info.Versioning = record.Versioning_VERSIONING_SUSPENDED
	}
	if info.GetVersionedUnixNano() == 0 {
		info.VersionedUnixNano = now.UnixNano()
	}
	return nil
}

// SetObjectLock turns Object Lock on in a disk's catalog entry, and sets its default retention.
func SetObjectLock(info *record.Entry, d DefaultRetention) error {
	switch {
	case info.GetLinkedTo() != 0:
		return errLinked
	case !d.valid():
		return errs.New(errs.ErrInvalid,
			"a default retention must have a mode, and either days or years, up to %d years", maxRetentionYears)
	case info.GetVersioning() != record.Versioning_VERSIONING_ENABLED:
		return errs.New(errs.ErrNotPermitted, "Object Lock needs versioning to be enabled")
	}
	info.ObjectLock = &record.ObjectLock{Mode: record.Retention(d.Mode), Days: int32(d.Days), Years: int32(d.Years)}
	return nil
}
