package packs

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/bucketspec"
)

const (
	parallelDeletes = 16
	// probeLife is how long a probe may be another server's, and in use.
	probeLife = time.Hour
)

// garbage is an object that HEAD does not lead to, and never will again. Its grace runs from when some owner noticed,
// so it does not depend on the bucket's clock.
type garbage struct {
	size  int64
	since time.Time
	hash  uint64 // of its name
}

// discard notes what a swap has dropped.
func (s *Store) discard(last, next *bucketState) {
	now := s.opts.Now()
	for _, manifest := range last.head.GetManifests() {
		isIt := func(o *record.Object) bool { return o.GetName() == manifest.GetName() }
		if !slices.ContainsFunc(next.head.GetManifests(), isIt) {
			s.addGarbage(manifest.GetName(), manifest.GetSize(), now)
		}
	}
	dropped, _ := next.changedPacks(last)
	for _, p := range dropped {
		if !isResident(p) {
			s.addGarbage(nameOf(p), p.GetObject().GetSize(), now)
			s.noteUnrecorded()
		}
	}
}

// addGarbage reports whether the object was not known to be garbage.
func (s *Store) addGarbage(name string, size int64, since time.Time) bool {
	if s.opts.Cache != nil {
		s.evict(&record.Object{Name: name}, 0, size)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_, known := s.garbage[name]
	if !known {
		s.garbage[name] = garbage{size, since, hashName(name)}
		delete(s.cleaner.damaged, name)
	}
	return !known
}

// addLeftover notes garbage that a listing has found. It is given the times that earlier owners have recorded.
func (s *Store) addLeftover(o backends.Object, recorded map[uint64]int64) {
	now := s.opts.Now()
	if since, ok := recorded[hashName(o.Key)]; ok && since <= now.Unix() {
		s.addGarbage(o.Key, o.Size, time.Unix(since, 0))
	} else if s.addGarbage(o.Key, o.Size, now) {
		s.noteUnrecorded()
	}
}

func (s *Store) noteUnrecorded() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleaner.unrecorded = true
}

// GarbageBytes is the size of the objects that wait to be deleted.
func (s *Store) GarbageBytes() (total int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range s.garbage {
		total += g.size
	}
	return total
}

// FindLeftovers lists the bucket for what crashed or failed uploads have left. Unless forced, it does
// so only after a start or a failure.
func (s *Store) FindLeftovers(ctx context.Context, force bool) error {
	s.mu.Lock()
	needed := force || !s.cleaner.listed
	s.cleaner.listed = true
	s.mu.Unlock()
	if !needed {
		return nil
	}
	err := s.findLeftovers(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.cleaner.listed = false
		return err
	}
	s.cleaner.everListed = true
	return nil
}

func (s *Store) findLeftovers(ctx context.Context) error {
	if _, err := s.Settled(ctx); err != nil { // A pending claim may find that HEAD has dropped more.
		return err
	}
	before := s.current.Load()
	id, inUse := journal.ID(before.head.GetJournal()), before.names()
	var found []backends.Object
	if err := backends.Each(ctx, s.opts.Bucket, "", func(o backends.Object) error {
		if isReserve(o.Key) && s.reserve != nil {
			s.reserve.note(o.Key, o.Size)
		}
		if belongsTo(id, o.Key) && !inUse[o.Key] ||
			bucketspec.IsProbeKey(o.Key) && s.opts.Now().Sub(o.Modified) > probeLife {
			found = append(found, o)
		}
		return nil
	}); err != nil || len(found) == 0 {
		return s.failed(err)
	}
	// A later owner writes only after its swap. So if HEAD is still ours, the listing has nothing of theirs.
	return s.withHeadLocked(ctx, func(e *bucketState) error {
		if err := s.verify(ctx, e); err != nil {
			return err
		}
		inUse, recorded := e.names(), e.garbageTimes()
		for _, o := range found {
			s.mu.Lock()
			uploading := s.uploading[o.Key]
			s.mu.Unlock()
			if !uploading && !inUse[o.Key] {
				s.addLeftover(o, recorded)
			}
		}
		return nil
	})
}

// DeleteGarbage deletes what has been garbage for at least the grace period, and returns its size.
func (s *Store) DeleteGarbage(ctx context.Context, grace time.Duration) (deleted int64, err error) {
	var due []string
	s.mu.Lock()
	for name, g := range s.garbage {
		if grace <= 0 || s.opts.Now().Sub(g.since) >= grace {
			due = append(due, name)
		}
	}
	s.mu.Unlock()
	if len(due) == 0 {
		return 0, nil
	}
	if err := s.Verify(ctx); err != nil {
		return 0, err
	}

	deletes, ctx := errgroup.WithContext(ctx)
	deletes.SetLimit(parallelDeletes)
	for _, name := range due {
		deletes.Go(func() error {
			if err := s.opts.Bucket.Delete(ctx, name); err != nil {
				return s.failed(err)
			}
			s.memory.files.Forget(name)
			s.mu.Lock()
			defer s.mu.Unlock()
			deleted, s.cleaner.deleted = deleted+s.garbage[name].size, true
			delete(s.garbage, name)
			return nil
		})
	}
	err = deletes.Wait()
	return deleted, err
}
