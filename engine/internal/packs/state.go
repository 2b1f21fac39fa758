package packs

import (
	"iter"
	"maps"
	"slices"
	"sort"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// bucketState is one version of HEAD, and all that it leads to. It never changes.
type bucketState struct {
	Contents
	tables map[record.Partition]table

	head    *record.Head // nil if the bucket has none
	keys    frame.Keyring
	keyUsed int // the index in Options.Keys of the key that wraps keys
	encoded string
	version backends.Version // empty until HEAD is in the bucket
	// lastGeneration is the highest of any spare HEAD, if this state was loaded from one.
	lastGeneration uint64

	base       *bucketState // as of the first manifest
	deltaBytes int64        // the bytes of the manifests that have been stored since then
}

// objects yields every object that the state needs, except HEAD.
func (e *bucketState) objects() iter.Seq[*record.Object] {
	return func(yield func(*record.Object) bool) {
		for _, manifest := range e.head.GetManifests() {
			if !yield(manifest) {
				return
			}
		}
		for p := range e.packs() {
			if !isResident(p) && !yield(p.GetObject()) {
				return
			}
		}
	}
}

func (e *bucketState) packs() iter.Seq[*record.Pack] {
	return func(yield func(*record.Pack) bool) {
		for _, t := range e.tables {
			for _, p := range t {
				if !yield(p) {
					return
				}
			}
		}
	}
}

// names returns those of the manifests and the packs.
func (e *bucketState) names() map[string]bool {
	names := map[string]bool{}
	for _, manifest := range e.head.GetManifests() {
		names[manifest.GetName()] = true
	}
	for p := range e.packs() {
		names[nameOf(p)] = true
	}
	return names
}

// replace drops packs by name, and adds others. A table that does not change stays shared with earlier states.
func (e *bucketState) replace(dropped []string, added []*record.Pack) {
	drop := map[string]bool{}
	for _, name := range dropped {
		drop[name] = true
	}
	isDropped := func(p *record.Pack) bool { return drop[nameOf(p)] }
	additions := map[record.Partition]table{}
	for _, p := range added {
		additions[p.Partition()] = append(additions[p.Partition()], p)
	}
	tables := map[record.Partition]table{}
	maps.Copy(tables, additions)
	maps.Copy(tables, e.tables)
	for key := range tables {
		old, more := e.tables[key], additions[key]
		if len(more) == 0 && (len(drop) == 0 || !slices.ContainsFunc(old, isDropped)) {
			continue
		}
		kept := slices.DeleteFunc(append(make(table, 0, len(old)+len(more)), old...), isDropped)
		tables[key] = kept.merge(slices.DeleteFunc(more, isDropped))
	}
	maps.DeleteFunc(tables, func(_ record.Partition, t table) bool { return len(t) == 0 })
	e.tables = tables
}

func byAddress(a, b *record.Pack) int { return a.GetFrom().Journal().Compare(b.GetFrom().Journal()) }

// merge adds packs to a table in place. It sorts only the part from the first of them on, which is usually the end.
func (t table) merge(added table) table {
	if len(added) == 0 {
		return t
	}
	first, _ := slices.BinarySearchFunc(t, slices.MinFunc(added, byAddress), byAddress)
	t = append(t, added...)
	slices.SortFunc(t[first:], byAddress)
	return t
}

// changedPacks returns the packs that an earlier state has and this one lacks, and the other way round.
func (e *bucketState) changedPacks(earlier *bucketState) (dropped, added table) {
	for key, old := range earlier.tables {
		now := e.tables[key]
		for len(old) > 0 && len(now) > 0 {
			switch {
			case old[0] == now[0] || nameOf(old[0]) == nameOf(now[0]):
				old, now = old[1:], now[1:]
			case byAddress(old[0], now[0]) <= 0:
				dropped, old = append(dropped, old[0]), old[1:]
			default:
				added, now = append(added, now[0]), now[1:]
			}
		}
		dropped, added = append(dropped, old...), append(added, now...)
	}
	for key, t := range e.tables {
		if earlier.tables[key] == nil {
			added = append(added, t...)
		}
	}
	return dropped, added
}

func (e *bucketState) manifestBytes() (total int64) {
	for _, manifest := range e.head.GetManifests() {
		total += manifest.GetSize()
	}
	return total
}

func nameOf(p *record.Pack) string { return p.GetObject().GetName() }

// table is the packs of one bucket and lane, in order of address.
type table []*record.Pack

// from returns the packs that end past an address.
func (t table) from(addr journal.Addr) table {
	return t[sort.Search(len(t), func(i int) bool { return t[i].GetTo().Journal().Compare(addr) > 0 }):]
}

// upTo returns the packs that end no later than an address.
func (t table) upTo(addr journal.Addr) table { return t[:len(t)-len(t.from(addr))] }

// find returns the only pack that may hold an address, or nil.
func (t table) find(addr journal.Addr) *record.Pack {
	t = t.from(addr)
	if len(t) == 0 || t[0].GetFrom().Journal().Compare(addr) > 0 {
		return nil
	}
	return t[0]
}
