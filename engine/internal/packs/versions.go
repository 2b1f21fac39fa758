package packs

import (
	"context"
	"slices"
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

// purger is what one purge remembers for the next. Store.mu guards it.
type purger struct {
	last    time.Time
	head    string // HEAD, as it was then
	warning string
}

// RetentionWarning says what the bucket keeps of the store's garbage, and how to stop that. It is empty if nothing stays,
// and until the first purge.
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
	s.cleaner.deleted = s.cleaner.deleted && !due
	s.mu.Unlock()
	if !mayKeep || !due {
		return nil
	}
	retention, err := bucket.Retention(ctx)
	if err != nil {
		return s.failed(err)
	}
	if retention.Versions {
		err = s.purge(ctx, bucket)
	}
	if err != nil && !backends.Permanent(err) {
		return err
	}
	next.warning = retention.Warning(err != nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.purger = next
	return nil
}

// purge deletes delete markers last, since an object whose marker went first would come back.
func (s *Store) purge(ctx context.Context, bucket backends.Versioned) error {
	// A listing cannot always go on from a version that has been deleted, so it comes first.
	const mostAtOnce = 100_000
	var found []backends.OldVersion
	for from, first := backends.Token(""), true; (first || from != "") && len(found) < mostAtOnce; first = false {
		page, err := bucket.OldVersions(ctx, "", from)
		if err != nil {
			return s.failed(err)
		}
		found, from = append(found, page.Versions...), page.Next
	}
	found, err := s.keepUnneeded(ctx, found)
	if err != nil {
		return err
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
			return s.failed(err)
		}
	}
	return nil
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
