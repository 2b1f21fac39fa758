package store

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/internal/disk/address"
)

// This file has what a client's machine needs in order to cache the store's bytes by address.

// EpochScope names the bytes of one epoch. Wherever two stores give the same scope, an offset has the same bytes in
// both. The epoch alone cannot promise that, since two starts from one backup may use the same one.
//
// A scope outlasts restarts, failovers and take-overs. That of an epoch which is older than the lineage changes now and
// then, and one that the lineage cannot identify at all lasts only as long as this Store. The result is false for an
// epoch of another journal, or one that has not begun. EpochScope takes no lock.
//
// A snapshot of a running process's memory keeps that run's id. If both the original and the snapshot go on, their
// writes share a scope.
func (s *Store) EpochScope(epoch address.Epoch) (scope [32]byte, ok bool) {
	if current := s.journal.Began().Epoch; epoch.ID() != current.ID() || epoch > current {
		return scope, false
	}
	name := binary.BigEndian.AppendUint64([]byte("coppice epoch scope"), uint64(epoch))
	name = binary.BigEndian.AppendUint64(name, cmp.Or(s.runs.Witness(epoch.Number()).GetId(), s.privateID))
	return sha256.Sum256(name), true
}

// HostCacheKey returns the key with which clients encrypt their caches, or nil if the store has no key. It is derived
// one way from the user's key, so every node has the same one until that key is changed.
func (s *Store) HostCacheKey() []byte {
	if s.opts.Key == nil {
		return nil
	}
	return frame.DeriveKey(s.opts.Key, "coppice host cache")
}
