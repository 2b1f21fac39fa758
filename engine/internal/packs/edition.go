package packs

import (
	"iter"
	"slices"
	"sort"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Contents is the commit that a bucket holds. It is zero before the first flush.
type Contents struct {
	Position, End journal.Position
	LastID        uint64
	// Time is a moment before which every write is included.
	Time time.Time
	// States are the catalog's entries, encoded. They must not be changed.
	States map[uint64]string
}

// Limit is the address before which the bucket has every live byte of a lane.
func (c Contents) Limit(lane record.Lane) journal.Addr { return limitOf(lane, c.Position, c.End) }

// A commit's nodes lie between its position and its end, among data that only later commits hold.
func limitOf(lane record.Lane, position, end journal.Position) journal.Addr {
	if lane == record.Nodes {
		return end.Addr()
	}
	return position.Addr()
}

// edition is one version of HEAD, and all that it leads to. It never changes.
type edition struct {
	Contents
	tables [len(record.Lanes)]table

	head    *record.Head // nil if the bucket has none
	keys    frame.Keyring
	keyUsed int // which of Options.Keys wraps them
	encoded string
	version backends.Version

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
	return slices.Values(slices.Concat(e.tables[:]...))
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
	for _, lane := range record.Lanes {
		t := slices.DeleteFunc(slices.Clone(e.tables[lane]), func(p *record.Pack) bool { return drop[nameOf(p)] })
		for _, p := range added {
			if p.GetLane() == lane {
				t = append(t, p)
			}
		}
		slices.SortFunc(t, func(a, b *record.Pack) int { return a.GetFrom().Journal().Compare(b.GetFrom().Journal()) })
		e.tables[lane] = t
	}
}

func nameOf(p *record.Pack) string { return p.GetObject().GetName() }

// table is a lane's packs, in order of address.
type table []*record.Pack

// from returns the packs that end past an address.
func (t table) from(addr journal.Addr) table {
	return t[sort.Search(len(t), func(i int) bool { return t[i].GetTo().Journal().Compare(addr) > 0 }):]
}

// upTo returns the packs that end no later than an address.
func (t table) upTo(addr journal.Addr) table { return t[:len(t)-len(t.from(addr))] }

// find returns the only pack that may hold an address, or nil.
func (t table) find(addr journal.Addr) *record.Pack {
	if t = t.from(addr); len(t) == 0 || t[0].GetFrom().Journal().Compare(addr) > 0 {
		return nil
	}
	return t[0]
}
