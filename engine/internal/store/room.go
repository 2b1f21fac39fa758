package store

import (
	"cmp"
	"math"
)

// WriteRefusal returns why the store takes no writes at all, or nil if it takes any.
func (s *Store) WriteRefusal() error { return cmp.Or(s.requireWritable(), s.journal.OpsErr()) }

// Room returns about how many bytes the tenant can write before the journal, its share of that or the host's disk
// refuses any. It frees nothing, so more may fit.
func (a *Account) Room() int64 {
	s := a.store
	if s.WriteRefusal() != nil {
		return 0
	}
	room := s.opts.JournalSize - s.Unflushed()
	if s.hasShares() {
		room = min(room, a.shareLimit()-a.backlog())
	}
	return max(0, min(room, s.hostRoom()))
}

func (s *Store) hostRoom() int64 {
	free, known := s.HostFreeBytes()
	if !known {
		return math.MaxInt64
	}
	return free - s.hostNeeds()
}

// unlimited stands for the room in a bucket, whose size nobody knows.
const unlimited = 1 << 50

// FreeBytes returns about how much more the tenant can store, apart from its quota. While a bucket takes its data, that
// has no limit. Otherwise the data must fit on the host.
func (a *Account) FreeBytes() int64 {
	s := a.store
	switch {
	case s.flusher.state().stallError(s.opts.Now()) != nil, a.Bucket != nil && a.BucketIsBehind():
		return a.Room()
	case a.HasBucket():
		return unlimited
	}
	free, _ := s.HostFreeBytes() // If the host cannot say, nothing is reported as free.
	return max(0, free-s.dir.reserve)
}
