package store

import (
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A store may move to a copy of its bucket. A copy that was made before the last flush is a backup, though. Going on in
// it would leave the real bucket behind, where the next take-over would still look.

// noteFlushed records the flush that the bucket is known to hold. If that fails, the record is merely older.
func (s *Store) noteFlushed() {
	place := s.Flushed().Position.Byte
	_ = s.dir.owner.update(func(next *record.Owner) { next.FlushedTo, next.FlushedPlace = s.bucketID(), place })
}

// requireNoOldCopy refuses a bucket that is not the last one, and lacks a flush which that one has.
func (s *Store) requireNoOldCopy() error {
	known := s.dir.owner.state()
	isOlder := s.Flushed().Position.Byte < known.GetFlushedPlace()
	if !isOlder || known.GetFlushedTo() == s.bucketID() || s.opts.Salvage {
		return nil
	}
	last := known.GetFlushedTo()
	if last == bucketDir {
		last = s.dir.path(bucketDir)
	}
	return errs.New(errs.ErrFenced, "%s is an old copy of this data directory's bucket, %s, which has had flushes since; "+
		"pass that one, or copy it again while no server runs. If it is lost, pass --salvage to go on in this copy",
		s.opts.BucketName, last)
}
