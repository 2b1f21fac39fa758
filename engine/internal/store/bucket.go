package store

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/dir"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file opens the server's bucket, or the folder that takes its place.

// InFolder reports whether the bucket is the folder in the data directory.
func (s *Store) InFolder() bool { return s.opts.Bucket == nil }

// bucketID returns the name under which the owner file records the bucket.
func (s *Store) bucketID() string {
	if s.InFolder() {
		return bucketDir
	}
	return s.opts.BucketName
}

func (s *Store) openBucket() (err error) {
	s.openCache()
	if !s.InFolder() {
		s.packs = s.newMirroredPacks(s.cache)
		return nil
	}
	s.opts.BucketName = s.dir.path(bucketDir)
	s.packs, err = s.openFolder()
	return err
}

func (s *Store) openFolder() (*packs.Store, error) {
	path := s.dir.path(bucketDir)
	if s.folder = s.opts.Folder; s.folder == nil {
		if _, err := s.opts.FS.Stat(path); s.dir.wasInFolder() && errors.Is(err, fs.ErrNotExist) {
			return nil, s.errFolderGone() // A new, empty folder would get in the way of putting it back.
		}
		if err := s.dir.makeDirs(path); err != nil {
			return nil, errs.New(errs.ErrFailed, "create the bucket's folder: %w", err)
		}
		folder, err := dir.Open(path)
		if err != nil {
			return nil, errs.New(errs.ErrFailed, "open the bucket's folder: %w", err)
		}
		s.folder = folder.Paced(s.pacer)
	}
	return s.newPacks(s.folder, path), nil
}

// newPacks returns a view of a bucket that has neither a cache nor a mirror.
func (s *Store) newPacks(b backends.Bucket, name string) *packs.Store {
	return packs.New(s.life, s.packMemory, s.packOptions(b, name, nil))
}

// newMirroredPacks returns a view of the server's bucket that keeps the data directory's mirror up to date.
func (s *Store) newMirroredPacks(c *cache.Cache) *packs.Store {
	opts := s.packOptions(s.opts.Bucket, s.opts.BucketName, c)
	opts.Mirror, opts.ReadOnly = mirror{s.dir}, s.opts.ReadOnly
	return packs.New(s.life, s.packMemory, opts)
}

func (s *Store) packOptions(b backends.Bucket, name string, c *cache.Cache) packs.Options {
	return packs.Options{
		Bucket: b, Name: name, Cache: c, Keys: keyList(s.opts.Key, s.opts.OldKey), PackBytes: s.opts.PackBytes,
		Fetches: min(s.opts.Memory>>25, 128), Local: s.readLocal, Fenced: s.fence, Now: s.opts.Now,
		Format: s.Format, Origin: s.originAfter, Segments: segments{s}, LacksJournalBefore: s.dir.lacksJournalBefore,
	}
}

func keyList(keys ...[]byte) [][]byte {
	return slices.DeleteFunc(keys, func(key []byte) bool { return key == nil })
}

func (s *Store) probe(ctx context.Context) error {
	if s.InFolder() {
		return nil
	}
	if err := backends.Probe(ctx, s.opts.Bucket); err != nil {
		return errs.New(errs.ErrBucket, "%s: %w", s.opts.BucketName, err)
	}
	return nil
}

// prepareUnused proves that a bucket with no HEAD can be given this store.
func (s *Store) prepareUnused(ctx context.Context) error {
	if err := s.packs.RequireUnused(ctx, s.dir.id.Journal); err != nil {
		return err
	}
	return s.probe(ctx)
}

// Flushed returns what the bucket holds of this data directory's history.
func (s *Store) Flushed() packs.Contents {
	if s.deposed {
		return packs.Contents{}
	}
	return s.packs.Contents()
}

// NewBucketView returns a second view of the server's bucket, which has not read it yet. It is for following what the
// bucket's owner flushes while this store is read-only.
func (s *Store) NewBucketView() *packs.Store {
	return s.newPacks(s.opts.Bucket, s.opts.BucketName)
}
