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

// edition is one version of HEAD, and all that it leads to. It never changes.
type edition struct {
	Contents
	tables map[record.Shelf]table

	head    *record.Head // nil if the bucket has none
	keys    frame.Keyring
	keyUsed int // which of Options.Keys wraps them
	encoded string
	version backends.Version // empty until HEAD is in the bucket
	// lastGeneration is the highest of any spare HEAD, if this edition was loaded from one.
	lastGeneration uint64

	base  *edition // as of the first manifest
	spent int64    // on manifests since that one
}

// objects yields everything that the edition needs, but HEAD.
func (e *edition) objects() iter.Seq[*record.Object] {
	return func(yield func(*record.Object) bool) {
		for _, manifest := range e.head.GetManifests() {
			if !yield(manifest) {
				return
			}
		}
		for p := range e.packs() {
			if !yield(p.GetObject()) {
				return
			}
		}
	}
}

func (e *edition) packs() iter.Seq[*record.Pack] {
	return slices.Values(slices.Concat(slices.Collect(maps.Values(e.tables))...))
}

func (e *edition) names() map[string]bool {
	names := map[string]bool{}
	for object := range e.objects() {
		names[object.GetName()] = true
	}
	return names
}

// replace drops packs by name, and adds others.
func (e *edition) replace(dropped []string, added []*record.Pack) {
	drop := map[string]bool{}
	for _, name := range dropped {
		drop[name] = true
	}
	tables := map[record.Shelf]table{}
	for _, p := range append(slices.Collect(e.packs()), added...) {
		if !drop[nameOf(p)] {
			tables[p.Shelf()] = append(tables[p.Shelf()], p)
		}
	}
	for _, t := range tables {
		slices.SortFunc(t, func(a, b *record.Pack) int { return a.GetFrom().Journal().Compare(b.GetFrom().Journal()) })
	}
	e.tables = tables
}

func nameOf(p *record.Pack) string { return p.GetObject().GetName() }

// table is a shelf's packs, in order of address.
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
