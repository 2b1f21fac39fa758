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
	_ = s.finishKeyChange() // It is tried again after the next flush.
}

// hasChangedBucket reports whether the bucket is not the last one. Options.Salvage accepts any change.
func (s *Store) hasChangedBucket() bool {
	last := s.dir.owner.state().GetFlushedTo()
	return last != "" && last != s.bucketID() && !s.opts.Salvage
}

// requireNoOldCopy refuses a bucket that is not the last one, and lacks a flush which that one has.
func (s *Store) requireNoOldCopy() error {
	known := s.dir.owner.state()
	isOlder := s.Flushed().Position.Byte < known.GetFlushedPlace()
	if log := s.dir.replica; log != nil && log.LastCommitRecord >= s.Flushed().End.Byte {
		isOlder = true // A replica that is opened alone may not have heard that its leader flushed that commit.
	}
	if !isOlder || !s.hasChangedBucket() {
		return nil
	}
	last := known.GetFlushedTo()
	if last == bucketDir {
		last = s.dir.path(bucketDir)
	}
	return errs.New(errs.ErrFenced, "%s is an old copy of this data directory's bucket, %s, which has had flushes "+
		"since; pass that one, or copy it again while no server runs. If it is lost, pass --salvage to go on in this "+
		"copy", s.opts.BucketName, last)
}

// mayBeOldCopy reports whether a node's bucket is not its last one, and lacks a commit that its log has. A follower
// learns of flushes only every few seconds, so a leader may have flushed that commit to the last bucket.
func (s *Store) mayBeOldCopy() bool {
	return s.hasChangedBucket() && s.group.HasCommitAfter(s.Flushed().End.Byte)
}

// noteBucket records a follower's bucket as its last one, once the cluster is known to use that bucket.
func (s *Store) noteBucket(node Standby) {
	if !s.member.bucketConfirmed.Load() {
		return
	}
	if node.HasLeader() || !s.mayBeOldCopy() {
		s.noteFlushed()
		return
	}
	s.opts.Log.Warn("this node does not stand for election, because its --bucket has changed, and lacks changes that "+
		"the last one may have. Start the nodes on the last bucket, stop them cleanly, and copy it again. If it is "+
		"lost, pass --salvage to go on in this one", "bucket", s.opts.BucketName, "last_bucket",
		s.dir.owner.state().GetFlushedTo())
}
