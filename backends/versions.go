package backends

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/coppicefs/coppice/internal/bucketspec"
)

// Versioned is a Bucket that may keep what is deleted or replaced.
type Versioned interface {
	// Retention says what the bucket keeps, as far as its settings and its answers so far have shown.
	Retention(ctx context.Context) (Retention, error)
	// OldVersions returns a page of the noncurrent versions and the delete markers of the keys that start with prefix.
	OldVersions(ctx context.Context, prefix string, from Token) (VersionPage, error)
	// DeleteVersion removes a version for good. It is not an error if the version is already gone.
	DeleteVersion(ctx context.Context, v OldVersion) error
}

// Retention is what a bucket keeps of deleted and replaced objects.
type Retention struct {
	// Versions is set if it keeps old versions. VersionsRule says how to let those go, if Coppice may not delete them.
	Versions     bool
	VersionsRule string
	// SoftDelete is set if it keeps deleted objects for a while, whatever Coppice does. SoftDeleteTime is that while,
	// or zero if it is not known. SoftDeleteRule says how to turn that off.
	SoftDelete     bool
	SoftDeleteTime time.Duration
	SoftDeleteRule string
}

// OldVersion is a noncurrent version of an object, or a delete marker.
type OldVersion struct {
	Key, ID string
	Marker  bool
}

// VersionPage is part of a listing of old versions.
type VersionPage struct {
	Versions []OldVersion
	Next     Token
}

// Warning returns what the retention costs, and how to end it. It is empty if nothing stays. Undeletable says that old
// versions could not be deleted.
func (r Retention) Warning(undeletable bool) string {
	const cost = "so deleted data is still billed, and whatever was stored before a key, or under an old key, can " +
		"still be read"
	var warnings []string
	if r.Versions && undeletable {
		warnings = append(warnings, fmt.Sprintf("the bucket keeps old versions for ever, and does not let them be "+
			"deleted, %s; %s", cost, r.VersionsRule))
	}
	if r.SoftDelete {
		period := "for a while"
		if r.SoftDeleteTime > 0 {
			period = fmt.Sprintf("for %.0f days", r.SoftDeleteTime.Hours()/24)
		}
		warnings = append(warnings, fmt.Sprintf("the bucket keeps deleted objects %s, %s for that long; %s", period,
			cost, r.SoftDeleteRule))
	}
	return strings.Join(warnings, ". Also, ")
}

// RetentionWarning returns Retention.Warning for a bucket that has just passed Probe. It deletes the old versions of
// probes, which shows whether that is allowed.
func RetentionWarning(ctx context.Context, b Versioned) (string, error) {
	retention, err := b.Retention(ctx)
	if err != nil || !retention.Versions {
		return retention.Warning(false), err
	}
	page, err := b.OldVersions(ctx, bucketspec.ProbePrefix, "")
	for _, v := range MarkersLast(page.Versions) {
		if err == nil {
			err = b.DeleteVersion(ctx, v)
		}
	}
	if Permanent(err) {
		return retention.Warning(true), nil
	}
	return retention.Warning(false), err
}

// MarkersLast puts versions in an order in which deleting them brings no object back.
func MarkersLast(versions []OldVersion) []OldVersion {
	isMarker := func(v OldVersion) bool { return v.Marker }
	markers := slices.DeleteFunc(slices.Clone(versions), func(v OldVersion) bool { return !v.Marker })
	return append(slices.DeleteFunc(slices.Clone(versions), isMarker), markers...)
}

// Retention is part of Versioned. A provider that is not one keeps nothing.
func (r *Reliable) Retention(ctx context.Context) (retention Retention, err error) {
	if _, ok := r.provider().(Versioned); !ok {
		return retention, nil
	}
	err = r.do(ctx, call{"describe", "", 0, func(ctx context.Context) (_ int64, err error) {
		retention, err = r.provider().(Versioned).Retention(ctx)
		return 0, err
	}})
	return retention, err
}

// OldVersions is part of Versioned.
func (r *Reliable) OldVersions(ctx context.Context, prefix string, from Token) (page VersionPage, err error) {
	if _, ok := r.provider().(Versioned); !ok {
		return page, nil
	}
	err = r.do(ctx, call{"list", prefix, 0, func(ctx context.Context) (_ int64, err error) {
		page, err = r.provider().(Versioned).OldVersions(ctx, prefix, from)
		return 0, err
	}})
	return page, err
}

// DeleteVersion is part of Versioned. It takes only what OldVersions has returned.
func (r *Reliable) DeleteVersion(ctx context.Context, v OldVersion) error {
	err := r.do(ctx, call{"delete", v.Key, 0, func(ctx context.Context) (int64, error) {
		return 0, r.provider().(Versioned).DeleteVersion(ctx, v)
	}})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}
