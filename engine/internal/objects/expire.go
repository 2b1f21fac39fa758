package objects

import (
	"errors"
	"iter"
	"reflect"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Expire carries out the disk's lifecycle rules, and returns how many things it deleted. Each deletion is made only if
// the version is as it was listed. Whatever is locked or immutable stays.
func (b Bucket) Expire(now time.Time) (deleted int, err error) {
	for _, rule := range LifecycleOf(b.disk.Info()) {
		if rule.Disabled {
			continue
		}
		s := sweep{Bucket: b, rule: rule, now: now}
		err := errors.Join(s.expireVersions(), s.abortUploads())
		deleted += s.deleted
		if err != nil {
			return deleted, err
		}
	}
	return deleted, nil
}

// sweep is one rule's pass over a disk.
type sweep struct {
	Bucket
	rule    LifecycleRule
	now     time.Time
	deleted int

	// These are about the key that is being listed.
	replaced   time.Time // when the next version was replaced, or zero if that is not known
	noncurrent int       // the older versions that have been passed
}

// errRuleChanged ends a sweep, so that a rule which has been withdrawn deletes at most the rest of one page.
var errRuleChanged = errs.New(errs.ErrBusy, "the lifecycle rules changed while they were being carried out")

func (s *sweep) all(
	list func(objectfs.View, objectfs.ListOptions) (objectfs.Listing, error),
) iter.Seq2[objectfs.Object, error] {
	const pageSize = 250
	return func(yield func(objectfs.Object, error) bool) {
		for next := (&objectfs.ListOptions{Prefix: s.rule.Prefix, Limit: pageSize}); next != nil; {
			page, err := s.List(*next, list)
			if err == nil && !slices.ContainsFunc(LifecycleOf(s.disk.Info()), s.rule.equal) {
				err = errRuleChanged
			}
			if err != nil {
				yield(objectfs.Object{}, err)
				return
			}
			for _, o := range page.Objects {
				if !yield(o, nil) {
					return
				}
			}
			next = page.Next
		}
	}
}

func (r LifecycleRule) equal(other LifecycleRule) bool { return reflect.DeepEqual(r, other) }

func (s *sweep) isDue(since time.Time, days int) bool {
	return days > 0 && !since.IsZero() && !daysAfter(since, days).After(s.now)
}

func (s *sweep) expireVersions() error {
	if r := s.rule; r.Days == 0 && r.Date.IsZero() && !r.RemovesMarkers && r.NoncurrentDays == 0 {
		return nil
	}
	for o, err := range s.all(objectfs.View.ListVersions) {
		switch {
		case err != nil:
		case o.Latest && o.DeleteMarker:
			err = s.expireMarker(o)
		case o.Latest:
			err = s.expireLatest(o)
		default:
			err = s.expireNoncurrent(o)
		}
		if err != nil {
			return err
		}
		if o.Latest {
			s.replaced, s.noncurrent = time.Time{}, 0
		}
		if stored := objectfs.Stored(o); !stored.IsZero() {
			s.replaced = stored
		}
	}
	return nil
}

// tagsOf returns a version's tags, if the rule depends on them.
func (s *sweep) tagsOf(o objectfs.Object) ([]objectfs.Pair, error) {
	if len(s.rule.Tags) == 0 || o.DeleteMarker {
		return nil, nil
	}
	d, err := s.Describe(Ref{Key: o.Key, Version: o.Version})
	if errors.Is(err, errs.ErrNotFound) {
		return nil, nil
	}
	return d.Tags, err
}

func (s *sweep) expireLatest(o objectfs.Object) error {
	tags, err := s.tagsOf(o)
	if at := s.rule.expiry(o, tags); err != nil || at.IsZero() || at.After(s.now) {
		return err
	}
	return s.delete(o, "")
}

func (s *sweep) expireNoncurrent(o objectfs.Object) error {
	if !o.DeleteMarker {
		s.noncurrent++
	}
	if !s.isDue(s.replaced, s.rule.NoncurrentDays) || !o.DeleteMarker && s.noncurrent <= s.rule.KeepNoncurrent {
		return nil
	}
	tags, err := s.tagsOf(o)
	if err != nil || !s.rule.covers(o, tags) {
		return err
	}
	return s.delete(o, o.Version)
}

// expireMarker removes a delete marker that has no version behind it. If a mount removed the file, it adds a marker
// instead, from whose time the older versions' days are counted.
func (s *sweep) expireMarker(o objectfs.Object) error {
	if objectfs.Stored(o).IsZero() && s.rule.NoncurrentDays > 0 {
		return s.delete(o, "")
	}
	if !s.rule.covers(o, nil) || !s.rule.RemovesMarkers && !s.isDue(objectfs.Stored(o), s.rule.Days) {
		return nil
	}
	page, err := s.List(objectfs.ListOptions{Prefix: o.Key, Limit: 2}, objectfs.View.ListVersions)
	if err != nil || len(page.Objects) == 2 && page.Objects[1].Key == o.Key {
		return err
	}
	return s.delete(o, o.Version)
}

var errNotAsListed = errors.New("the version has changed since it was listed")

// delete removes a listed version for good, or with no version deletes its key as a client would.
func (s *sweep) delete(listed objectfs.Object, version string) error {
	_, err := s.Delete(objectfs.Deletion{Key: listed.Key, Version: version, If: func(o *objectfs.Object) error {
		if o == nil || o.Latest != listed.Latest || o.Version != listed.Version ||
			!objectfs.Stored(*o).Equal(objectfs.Stored(listed)) {
			return errNotAsListed
		}
		return nil
	}})
	if errors.Is(err, errNotAsListed) || errors.Is(err, errs.ErrRetained) || errors.Is(err, vfs.ErrProtected) {
		return nil
	}
	if err == nil {
		s.deleted++
	}
	return err
}

func (s *sweep) abortUploads() error {
	if s.rule.UploadDays == 0 {
		return nil
	}
	for upload, err := range s.all(objectfs.View.ListUploads) {
		if err == nil && s.isDue(objectfs.Stored(upload), s.rule.UploadDays) {
			err = s.AbortUpload(upload.Key, upload.Upload)
			s.deleted++
		}
		if err != nil && !errors.Is(err, errs.ErrNotFound) {
			return err
		}
	}
	return nil
}
