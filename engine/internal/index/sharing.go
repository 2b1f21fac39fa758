package index

import (
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// A tree has some bytes to itself if they have one reference, and so has every node on the path to them.

// Root returns the root node of a catalog entry's tree. It is empty if there is no such entry.
func (s *Snapshot) Root(id uint64) (journal.Range, error) {
	key, state := newKey(statePrefix, id), &record.State{}
	err := get(s.db, key, func(b []byte) error { return s.x.decodeState(key, b, state) })
	return state.GetRoot().Journal(), err
}

// NodeHasOneReference is false for every node until a restored store has been counted.
func (s *Snapshot) NodeHasOneReference(node journal.Addr) (bool, error) {
	references, err := readNode(s.db, node)
	return references == 1 && s.Applied.GetUncounted().Journal() == journal.Addr{}, err
}

// DataHasOneReference reports whether that is so for every byte of a range.
func (s *Snapshot) DataHasOneReference(r journal.Range) (bool, error) {
	var single int64
	for w := windowOf(r.Account.Home(), r.Addr); w.start.Offset < r.End(); w.start.Offset += windowSize {
		counted, err := readWindow(s.db, w)
		if err != nil {
			return false, err
		}
		for _, c := range counted {
			if c.count == 1 {
				single += max(0, min(w.start.Offset+c.to, r.End())-max(w.start.Offset+c.from, r.Offset))
			}
		}
	}
	return single == r.Len, nil
}
