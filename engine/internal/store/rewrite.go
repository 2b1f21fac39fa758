package store

import (
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file serves defragmentation, which writes live data again at a new address. Nobody has asked for that, so it
// uses only the room that nobody needs.

const (
	// Rewriting stops once the bucket lacks one part in rewriteShare of the journal's limit.
	rewriteShare = 16
	// rewriteQuotaMargin is the part of a quota that must be free. A tenant's old copies can count for a moment longer
	// than the commit that replaces them, if their nodes have just left the host.
	rewriteQuotaMargin = 16
)

// CountReferences commits, and returns the counts as of that commit or a later one. The caller closes the snapshot.
func (s *Store) CountReferences() (*index.Snapshot, error) {
	if err := s.Commit(); err != nil {
		return nil, err
	}
	if err := s.drainLocal(); err != nil {
		return nil, err
	}
	return s.LastCommit()
}

// LastCommit returns a snapshot of the index as it is. The caller must close it.
func (s *Store) LastCommit() (*index.Snapshot, error) {
	commit, _, err := s.snapshot()
	return commit, err
}

// HasRoomToRewrite reports whether commits, flushes and cleaning are all keeping up, and both the host and the tenant's
// quota have space to spare.
func (a *Account) HasRoomToRewrite() bool {
	s := a.store
	if s.Fault() != nil || s.commitsDue() > 0 || s.Unflushed() >= s.opts.JournalSize/rewriteShare {
		return false
	}
	if a.Bucket != nil && (a.Bucket.Fault() != nil || a.Bucket.mayBeReleased() || a.BucketIsBehind()) {
		return false
	}
	if quota := a.Settings().GetQuota(); quota > 0 && a.Used() > quota-quota/rewriteQuotaMargin {
		return false
	}
	return s.hostHasSpareSpace()
}

// ReadToRewrite reads data from the data directory, and otherwise fails with ErrCold. It leaves the cache alone, which
// would take the read for a sign that the data is wanted.
func (a *Account) ReadToRewrite(p []byte, addr journal.Addr) error {
	switch s := a.store; {
	case s.journal.Holds(addr):
		return s.journal.ReadOnce(p, addr)
	case a.HasBucket():
		return errs.ErrCold
	default:
		return s.readAt(record.Data, p, addr, WaitForHost)
	}
}

// PutRewritten is Put for a copy that will replace its original. It does not add to Used, since the commit that counts
// the copy also releases the original.
func (a *Account) PutRewritten(p []byte) (journal.Range, error) {
	stored, _, err := a.store.journal.Append(journal.Data, journal.UserData, p)
	if err != nil {
		return journal.Range{}, err
	}
	a.store.backlog.add(0, len(p))
	a.noteWriter()
	stored.Account = a.ID
	return stored, nil
}
