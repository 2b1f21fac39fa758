package index

import (
	"errors"
	"fmt"
	"hash/maphash"
	"maps"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Snapshot is the index as of one commit. Later commits do not change it.
type Snapshot struct {
	x       *Index
	db      *pebble.Snapshot
	Applied *record.Applied
}

// Snapshot returns the index as it is now. It must not be called while an update is running.
func (x *Index) Snapshot() (*Snapshot, error) {
	s := &Snapshot{x: x, Applied: x.Applied()}
	return s, x.guard(func() error {
		s.db = x.db.NewSnapshot()
		return nil
	})
}

// Close releases the snapshot.
func (s *Snapshot) Close() error { return s.x.guard(s.db.Close) }

// States visits the catalog in order of id.
func (s *Snapshot) States(visit func(*record.State) error) error { return s.x.states(s.db, visit) }

// EncodedStates is like States, but does not decode the states. The bytes are valid until visit returns.
func (s *Snapshot) EncodedStates(visit func(id uint64, state []byte)) error {
	return each(s.db, all(statePrefix), func(key, value []byte) error {
		encoded, err := s.x.decryptState(key, value)
		if err == nil {
			visit(number(key, 0), encoded)
		}
		return err
	})
}

// Live visits, in order, the referenced ranges of one bucket and lane, from one address up to another. Neither address
// may lie inside a node.
func (s *Snapshot) Live(partition record.Partition, from, to journal.Addr, visit func(journal.Range) error) error {
	if partition.Lane == record.Nodes {
		return eachNode(s.db, nodesBetween(from, to), func(node journal.Range, _ int64) error {
			if node.Account.Home() != partition.Home {
				return nil
			}
			return visit(node)
		})
	}
	return eachRun(s.db, span{
		from: windowOf(partition.Home, from).key(), to: window{partition.Home, to}.key(),
	}, func(r journal.Range, _ int64) error {
		r = r.Clip(from, to)
		if r.Len == 0 {
			return nil
		}
		return visit(r)
	})
}

// Homes returns the buckets that have live nodes from an address on. A bucket that has new data has a new leaf too.
func (s *Snapshot) Homes(from journal.Addr) (map[journal.Home]bool, error) {
	homes := map[journal.Home]bool{}
	return homes, eachNode(s.db, nodesBetween(from, journal.Last), func(node journal.Range, _ int64) error {
		homes[node.Account.Home()] = true
		return nil
	})
}

// Recount walks every tree, and returns an ErrCorrupt unless it finds the stored counts.
//
// A second table of counts would not fit in memory, so it keeps one number instead. A reference
// adds a hash of its range's end and takes away a hash of its start. However the ranges are cut,
// the sum is the same for the same counts, so taking away the stored runs must leave zero.
func (s *Snapshot) Recount(nodes Nodes, stop func() error) error {
	r := recount{Snapshot: s, nodes: nodes, stop: stop, seed: maphash.MakeSeed(), shared: map[journal.Addr]bool{}}
	err := s.States(func(state *record.State) error {
		deferredData(state, func(data journal.Range) { r.add(data, 1) })
		return r.visit(state.GetRoot().Journal())
	})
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
	used := map[journal.Account]int64{}
	subtract := func(stored journal.Range, count int64) error {
		r.add(stored, -count)
		live, used[stored.Account] = live+stored.Len, used[stored.Account]+stored.Len
		return stop()
	}
	usage, err := s.Usage()
	if err != nil {
		return err
	}
	if err := eachNode(s.db, all(nodePrefix), subtract); err != nil {
		return err
	}
	if err := eachRun(s.db, all(windowPrefix), subtract); err != nil {
		return err
	}
	if r.sum != 0 || live != s.Applied.GetLiveBytes() || !maps.Equal(used, usage) {
		return fmt.Errorf("%w: its reference counts differ from what the trees hold", ErrCorrupt)
	}
	return nil
}

type recount struct {
	*Snapshot
	nodes  Nodes
	stop   func() error
	seed   maphash.Seed
	sum    uint64
	shared map[journal.Addr]bool // nodes already visited that have other references
}

func (r *recount) add(stored journal.Range, count int64) {
	r.sum += uint64(count) * (maphash.Comparable(r.seed, stored.Next()) - maphash.Comparable(r.seed, stored.Addr))
}

func (r *recount) visit(node journal.Range) error {
	r.add(node, 1)
	if node.Len == 0 || r.shared[node.Addr] || node.Compare(r.Applied.GetUncounted().Journal()) < 0 {
		return nil
	}
	references, err := readNode(r.db, node.Addr)
	err = errors.Join(err, r.stop())
	if err != nil {
		return err
	}
	if references > 1 {
		r.shared[node.Addr] = true
	}
	var children []journal.Range
	err = r.nodes.Refs(node, true,
		func(child journal.Range) { children = append(children, child) },
		func(data journal.Range) { r.add(data, 1) })
	if errors.Is(err, errs.ErrDamaged) {
		return nil // Reading the live bytes reports the damage.
	}
	for i := 0; i < len(children) && err == nil; i++ {
		err = r.visit(children[i])
	}
	return err
}
