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
