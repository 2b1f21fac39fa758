package objects

import (
	"slices"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Day is the unit of expiry. As in S3, things expire only at midnight UTC.
const Day = 24 * time.Hour

const (
	maxLifecycleRules = 100
	maxRuleID         = 255
	maxDays           = 365 * maxRetentionYears
)

// LifecycleRule says when objects expire. A number or a time that is zero is not set.
type LifecycleRule struct {
	ID       string
	Disabled bool

	// The rule covers the objects that have the Prefix and all of the Tags, and whose size is at least MinSize and is
	// SmallerThan. BarePrefix says that the rule was written with no filter around its prefix.
	Prefix               string
	BarePrefix           bool
	Tags                 []objectfs.Pair
	MinSize, SmallerThan int64

	// An object is deleted Days after it was stored, or from a Date on.
	Days int
	Date time.Time
	// RemovesMarkers removes a delete marker once its key has no other version. So does Days.
	RemovesMarkers bool
	// An older version is removed NoncurrentDays after it was replaced, unless it is among the newest KeepNoncurrent.
	NoncurrentDays, KeepNoncurrent int
	// An upload is aborted UploadDays after its last part.
	UploadDays int
}

// daysAfter returns the first midnight that is at least so many days after a time.
func daysAfter(t time.Time, days int) time.Time {
	return t.Add(time.Duration(days)*Day + Day - 1).Truncate(Day).UTC()
}

// covers takes the object's tags, which the caller need not have read unless the rule has some.
func (r LifecycleRule) covers(o objectfs.Object, tags []objectfs.Pair) bool {
	isMissing := func(tag objectfs.Pair) bool { return !slices.Contains(tags, tag) }
	return !r.Disabled && strings.HasPrefix(o.Key, r.Prefix) && !slices.ContainsFunc(r.Tags, isMissing) &&
		o.Size >= r.MinSize && (r.SmallerThan == 0 || o.Size < r.SmallerThan)
}

// expiry returns when the rule deletes a key's latest version, or the zero time. A directory never expires.
func (r LifecycleRule) expiry(o objectfs.Object, tags []objectfs.Pair) time.Time {
	switch {
	case !o.Latest || o.DeleteMarker || strings.HasSuffix(o.Key, "/") || !r.covers(o, tags):
		return time.Time{}
	case r.Days > 0:
		return daysAfter(objectfs.Stored(o), r.Days)
	}
	return r.Date
}

// Expiry returns when the rules delete an object, and the id of the rule that does. The time is zero if none does.
func Expiry(rules []LifecycleRule, o objectfs.Object, tags []objectfs.Pair) (at time.Time, id string) {
	for _, r := range rules {
		if t := r.expiry(o, tags); !t.IsZero() && (at.IsZero() || t.Before(at)) {
			at, id = t, r.ID
		}
	}
	return at, id
}

func (r LifecycleRule) check() error {
	counts := []int{r.Days, r.NoncurrentDays, r.KeepNoncurrent, r.UploadDays}
	expires, hasFilter := r.Days > 0 || !r.Date.IsZero(), len(r.Tags) > 0 || r.MinSize > 0 || r.SmallerThan > 0
	var problem string
	switch {
	case len(r.ID) > maxRuleID:
		problem = "has an id of over 255 bytes"
	case slices.Min(counts) < 0 || slices.Max(counts) > maxDays || r.MinSize < 0 || r.SmallerThan < 0:
		problem = "has a number that is out of range"
	case !expires && !r.RemovesMarkers && r.NoncurrentDays == 0 && r.UploadDays == 0:
		problem = "does nothing"
	case r.Days > 0 && !r.Date.IsZero() || expires && r.RemovesMarkers:
		problem = "may have only one of days, a date and the removal of delete markers"
	case !r.Date.IsZero() && (r.Date.Unix() <= 0 || !r.Date.Truncate(Day).Equal(r.Date)):
		problem = "has a date that is not at midnight UTC"
	case r.KeepNoncurrent > 0 && r.NoncurrentDays == 0:
		problem = "keeps some older versions, but does not say when the others expire"
	case hasFilter && (r.RemovesMarkers || r.UploadDays > 0):
		problem = "cannot choose delete markers or uploads by tag or by size"
	case r.SmallerThan > 0 && r.SmallerThan <= r.MinSize:
		problem = "covers no size"
	default:
		return nil
	}
	return errs.New(errs.ErrInvalid, "the lifecycle rule %.80q %s", r.ID, problem)
}

// LifecycleOf returns the rules in a disk's catalog entry.
func LifecycleOf(info *record.Entry) (rules []LifecycleRule) {
	for _, m := range info.GetLifecycle() {
		r := LifecycleRule{
			ID: m.GetId(), Disabled: m.GetDisabled(), Prefix: m.GetPrefix(), BarePrefix: m.GetBarePrefix(),
			MinSize: m.GetMinSize(), SmallerThan: m.GetSmallerThan(), Days: int(m.GetDays()),
			RemovesMarkers: m.GetRemovesMarkers(), NoncurrentDays: int(m.GetNoncurrentDays()),
			KeepNoncurrent: int(m.GetKeepNoncurrent()), UploadDays: int(m.GetUploadDays()),
		}
		if m.GetDateUnix() != 0 {
			r.Date = time.Unix(m.GetDateUnix(), 0).UTC()
		}
		for _, tag := range m.GetTags() {
			r.Tags = append(r.Tags, objectfs.Pair{Name: tag.GetKey(), Value: tag.GetValue()})
		}
		rules = append(rules, r)
	}
	return rules
}

// SetLifecycle replaces the rules in a disk's catalog entry.
func SetLifecycle(info *record.Entry, rules []LifecycleRule) error {
	if len(rules) > 0 && info.GetLinkedTo() != 0 {
		return errs.New(errs.ErrNotPermitted,
			"a disk that shows a linked bucket has no lifecycle rules; set them on that bucket")
	}
	if len(rules) > maxLifecycleRules {
		return errs.New(errs.ErrInvalid, "a disk may have at most %d lifecycle rules", maxLifecycleRules)
	}
	info.Lifecycle = nil
	for i, r := range rules {
		if err := r.check(); err != nil {
			return err
		}
		if r.ID != "" && slices.ContainsFunc(rules[:i], func(other LifecycleRule) bool { return other.ID == r.ID }) {
			return errs.New(errs.ErrInvalid, "two lifecycle rules have the id %.80q", r.ID)
		}
		m := &record.LifecycleRule{
			Id: r.ID, Disabled: r.Disabled, Prefix: r.Prefix, BarePrefix: r.BarePrefix, MinSize: r.MinSize,
			SmallerThan: r.SmallerThan, Days: int32(r.Days), RemovesMarkers: r.RemovesMarkers,
			NoncurrentDays: int32(r.NoncurrentDays), KeepNoncurrent: int32(r.KeepNoncurrent),
			UploadDays: int32(r.UploadDays),
		}
		if !r.Date.IsZero() {
			m.DateUnix = r.Date.Unix()
		}
		for _, tag := range r.Tags {
			m.Tags = append(m.Tags, &record.Entry_Label{Key: tag.Name, Value: tag.Value})
		}
		info.Lifecycle = append(info.Lifecycle, m)
	}
	return nil
}
