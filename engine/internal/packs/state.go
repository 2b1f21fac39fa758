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
	return slices.Values(slices.Concat(slices.Collect(maps.Values(e.tables))...))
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

// replace drops packs by name, and adds others.
func (e *bucketState) replace(dropped []string, added []*record.Pack) {
	drop := map[string]bool{}
	for _, name := range dropped {
		drop[name] = true
	}
	tables := map[record.Partition]table{}
	for _, p := range append(slices.Collect(e.packs()), added...) {
		if !drop[nameOf(p)] {
			tables[p.Partition()] = append(tables[p.Partition()], p)
		}
	}
	for _, t := range tables {
		slices.SortFunc(t, func(a, b *record.Pack) int { return a.GetFrom().Journal().Compare(b.GetFrom().Journal()) })
	}
	e.tables = tables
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
