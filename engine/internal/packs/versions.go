package packs

import (
	"context"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/bucketspec"
)

// A bucket with versioning keeps every pack that is deleted, and every HEAD that is replaced. This file deletes those
// versions. It leaves the old versions of an object that is in use, since somebody may have deleted or replaced that by
// mistake.

// purgeInterval is the least time between two routine purges, each of which lists the whole store.
const purgeInterval = 10 * time.Minute

// purgeBatch is about how many old versions are listed before they are deleted.
const purgeBatch = 100_000

// purger is what one purge remembers for the next. Store.mu guards it.
type purger struct {
	last    time.Time
	head    string // HEAD, as it was then
	warning string
}

// RetentionWarning says what the bucket keeps of the store's garbage, and how to stop that. It is empty if nothing
// stays, and until the first purge.
func (s *Store) RetentionWarning() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.purger.warning
}

// PurgeVersions deletes the old versions that the store has left. Unless it is forced, it does nothing soon after the
// last time, or while nothing has changed. A bucket that does not allow it is no failure.
func (s *Store) PurgeVersions(ctx context.Context, force bool) error {
	plain := s.opts.Bucket
	if s.reserve != nil {
		plain = s.reserve.Bucket
	}
	bucket, mayKeep := plain.(backends.Versioned)
	next := purger{last: s.opts.Now(), head: s.current.Load().encoded}
	s.mu.Lock()
	due := force || next.last.Sub(s.purger.last) >= purgeInterval && (next.head != s.purger.head || s.cleaner.deleted)
	s.mu.Unlock()
	if !mayKeep || !due {
		return nil
	}
	retention, err := bucket.Retention(ctx)
	if err != nil {
		return s.failed(err)
	}
	// A bucket whose versioning has been turned off may still have old versions.
	for more := retention.Versions || force; more; {
		more, err = s.purge(ctx, bucket)
	}
	if err != nil && !backends.Permanent(err) {
		return err
	}
	next.warning = retention.Warning(err != nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.purger, s.cleaner.deleted = next, false
	return nil
}

// purge deletes a batch of old versions, and reports whether there may be more. It deletes delete markers last, since
// an object whose marker went first would come back.
func (s *Store) purge(ctx context.Context, bucket backends.Versioned) (more bool, err error) {
	// A listing cannot always go on from a version that has been deleted, so it comes first.
	var found []backends.OldVersion
	var from backends.Token
	for more = true; more && len(found) < purgeBatch; more = from != "" {
		page, err := bucket.OldVersions(ctx, "", from)
		if err != nil {
			return false, s.failed(err)
		}
		unneeded, err := s.keepUnneeded(ctx, page.Versions)
		if err != nil {
			return false, err
		}
		found, from = append(found, unneeded...), page.Next
	}
	if more { // The last key's older versions may be on the next page, so its marker must wait for the next batch.
		last := slices.MaxFunc(found, func(a, b backends.OldVersion) int { return strings.Compare(a.Key, b.Key) })
		found = slices.DeleteFunc(found, func(v backends.OldVersion) bool { return v.Marker && v.Key == last.Key })
	}
	for _, markers := range []bool{false, true} {
		deletes, ctx := errgroup.WithContext(ctx)
		deletes.SetLimit(parallelDeletes)
		for _, v := range found {
			if v.Marker == markers {
				deletes.Go(func() error { return bucket.DeleteVersion(ctx, v) })
			}
		}
		if err := deletes.Wait(); err != nil {
			return false, s.failed(err)
		}
	}
	return more && len(found) > 0, nil
}

// keepUnneeded drops from a listing the versions that are not the store's, or that it might need. A later owner writes
// only after its swap. So if HEAD is still ours, the listing has nothing of theirs.
func (s *Store) keepUnneeded(ctx context.Context, found []backends.OldVersion) ([]backends.OldVersion, error) {
	if len(found) == 0 {
		return nil, nil
	}
	err := s.withHeadLocked(ctx, func(e *bucketState) error {
		if err := s.verify(ctx, e); err != nil {
			return err
		}
		id, inUse := journal.ID(e.head.GetJournal()), e.names()
		s.mu.Lock()
		defer s.mu.Unlock()
		found = slices.DeleteFunc(found, func(v backends.OldVersion) bool {
			isScratch := isMessage(v.Key) || isReserve(v.Key) || bucketspec.IsProbeKey(v.Key)
			isDead := belongsTo(id, v.Key) && !inUse[v.Key] && !s.uploading[v.Key]
			return v.Key != headName && !isScratch && !isDead
		})
		return nil
	})
	return found, err
}
