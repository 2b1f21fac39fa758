package index

import (
	"errors"
	"fmt"
	"hash/maphash"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Snapshot is the index as of one commit. Later commits go on beside it.
type Snapshot struct {
	x         *Index
	db        *pebble.Snapshot
	LiveBytes int64
}

// Snapshot must not run beside an Apply or a Drain.
func (x *Index) Snapshot() (*Snapshot, error) {
	s := &Snapshot{x: x, LiveBytes: x.Applied().GetLiveBytes()}
	return s, x.guard(func() error {
		s.db = x.db.NewSnapshot()
		return nil
	})
}

// Close releases the snapshot.
func (s *Snapshot) Close() error { return s.x.guard(s.db.Close) }

// States visits the catalog in order of id.
func (s *Snapshot) States(visit func(*record.State) error) error { return states(s.db, visit) }

// Live visits every counted range in order of address.
func (s *Snapshot) Live(visit func(r journal.Range, count int64) error) error {
	return each(s.db, windowPrefix, func(key, value []byte) error {
		window := journal.Range{Addr: keyAddr(key)}
		rs, err := decodeRuns(value)
		for i := 0; i < len(rs) && err == nil; i++ {
			err = visit(window.Slice(rs[i].from, rs[i].to-rs[i].from), rs[i].count)
		}
		return err
	})
}

// Recount walks every tree, and returns an ErrCorrupt unless it finds the stored counts.
//
// A second table of counts would not fit in memory, so it keeps one number instead. A reference
// adds a hash of its range's end and takes away a hash of its start. However the ranges are cut,
// the sum is the same for the same counts, so taking away the stored runs must leave zero.
func (s *Snapshot) Recount(nodes Nodes, stop func() error) error {
	r := recount{db: s.db, nodes: nodes, stop: stop, seed: maphash.MakeSeed(), shared: map[journal.Addr]bool{}}
	err := s.States(func(state *record.State) error { return r.visit(state.GetRoot().Journal()) })
	if err != nil {
		return err
	}
	err = queue(s.db, func(node journal.Range, references uint64) error {
		r.add(node, int64(references)-1)
		return r.visit(node)
	})
	if err != nil {
		return err
	}
	var live int64
	err = s.Live(func(stored journal.Range, count int64) error {
		r.add(stored, -count)
		live += stored.Len
		return stop()
	})
	if err == nil && (r.sum != 0 || live != s.LiveBytes) {
		err = fmt.Errorf("%w: its reference counts differ from what the trees hold", ErrCorrupt)
	}
	return err
}

type recount struct {
	db     pebble.Reader
	nodes  Nodes
	stop   func() error
	seed   maphash.Seed
	sum    uint64
	shared map[journal.Addr]bool // nodes already visited that have other references
}

func (r *recount) add(stored journal.Range, count int64) {
	end := journal.Addr{Epoch: stored.Epoch, Offset: stored.End()}
	r.sum += uint64(count) * (maphash.Comparable(r.seed, end) - maphash.Comparable(r.seed, stored.Addr))
}

func (r *recount) visit(node journal.Range) error {
	if r.add(node, 1); node.Len == 0 || r.shared[node.Addr] {
		return nil
	}
	window, err := readWindow(r.db, windowOf(node.Addr))
	if err = errors.Join(err, r.stop()); err != nil {
		return err
	}
	if window.countAt(node.Addr) > 1 {
		r.shared[node.Addr] = true
	}
	var children []journal.Range
	err = r.nodes.Refs(node,
		func(child journal.Range) { children = append(children, child) },
		func(data journal.Range) { r.add(data, 1) })
	if errors.Is(err, errs.ErrDamaged) {
		return nil // reading the live bytes reports it
	}
	for i := 0; i < len(children) && err == nil; i++ {
		err = r.visit(children[i])
	}
	return err
}
