package store

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// A copy of the server's bucket names the same tenants' buckets as its original. This file keeps a server on such a
// copy from claiming them.

// ownerID identifies this server's data directory, or its cluster.
func (s *Store) ownerID() uint64 {
	if s.group != nil {
		return hashName(s.group.Cluster().GetId())
	}
	return s.dir.owner.state().GetDirectory()
}

func hashName(name string) uint64 {
	sum := sha256.Sum256([]byte(name))
	return binary.BigEndian.Uint64(sum[:])
}

// wasLastUsedHere reports whether the tenant's bucket was last claimed by this server or cluster, or last written by a
// server on the same bucket, which this one has fenced.
func (b *TenantBucket) wasLastUsedHere(c *connection) bool {
	head, held := c.Latest()
	switch {
	case head.Directory == b.store.ownerID(), held.Basis.Bucket == b.basis().Bucket, held.Position.Byte == 0:
		return true
	case held.Basis == packs.Basis{}: // Release 1 recorded neither.
		server, _ := b.store.packs.Head()
		return b.store.originAfter(server) != 0
	}
	return false
}

// originAfter returns a hash of the bucket's name, if the store there is known to be the very one that release 1
// served, and otherwise zero.
func (s *Store) originAfter(last packs.Head) uint64 {
	here := hashName(s.bucketID())
	switch {
	case s.mayBeCopy && (last.Origin != here || s.InFolder()):
		return 0
	case last.Format == 1, last.Origin != 0:
		return here
	}
	return 0
}

// requireNoOtherServer keeps a server that runs on a copy of its bucket from fencing the original. Even one that has
// stopped cleanly may start again, and needs what the tenant's bucket holds.
func (b *TenantBucket) requireNoOtherServer(c *connection) error {
	s := b.store
	// With no bucket, --take-over can only mean the tenants' buckets. With one, it means only that bucket.
	if b.wasLastUsedHere(c) || s.opts.Salvage || s.InFolder() && s.opts.TakeOver {
		return nil
	}
	head, _ := c.Head()
	flag := "--salvage"
	if s.InFolder() {
		flag = "--take-over"
	}
	return errs.New(errs.ErrInvalid, "%s belongs to a server on %q, of whose store this one may be a copy. If that "+
		"server is gone for good, restart this one with %s", nameOfBucket(c.settings), head.Host, flag)
}

// basis says what the server's bucket knows of the tenant's.
func (b *TenantBucket) basis() packs.Basis {
	basis := packs.Basis{Bucket: hashName(b.store.opts.BucketName), Place: b.store.Flushed().Homes[b.home].Flushed.Byte}
	if b.store.InFolder() { // Its name does not tell it from a copy on another machine.
		basis.Bucket = b.store.dir.owner.state().GetDirectory()
	}
	return basis
}

// requireNoNewerHistory keeps a server that runs on a copy of its bucket from overwriting what the original has flushed
// to the tenant's. That bucket is written first, so it may also be ahead by a flush that its server never finished.
func (b *TenantBucket) requireNoNewerHistory(c *connection) error {
	s, held := b.store, c.Contents()
	ours, known := b.basis(), s.Flushed().Homes[b.home].Flushed
	switch {
	case held.Position == known, held.Basis == packs.Basis{}, s.opts.Salvage:
		return nil
	case held.Basis.Bucket == ours.Bucket && held.Basis.Place <= ours.Place:
		return nil
	}
	inJournal, _, err := compareNonce(s.journal, held)
	if err != nil || inJournal {
		return err
	}
	return errs.New(errs.ErrInvalid, "%s has later changes than %s knows of, so the server's bucket must be an old "+
		"copy. To read those changes, serve the tenant's bucket with --read-only; to drop them, restart this server "+
		"with --salvage", nameOfBucket(c.settings), s.opts.BucketName)
}
