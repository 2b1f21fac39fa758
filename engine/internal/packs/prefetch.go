package packs

import (
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Prefetch starts to fetch the given data into the cache. It returns once all of it is under way,
// and gives up quietly. All read-ahead shares one budget, apart from that of reads that somebody waits on.
func (s *Store) Prefetch(ranges []journal.Range) {
	if s.opts.Cache == nil {
		return
	}
	p := prefetcher{Store: s, tables: s.current.Load().tables}
	defer p.depart()
	for _, r := range ranges { // every footer first, so that none holds up the rest
		p.wantFooters(r)
	}
	for _, r := range ranges {
		if !p.wantData(r) {
			return
		}
	}
}

// prefetcher gathers neighbouring chunks into flights.
type prefetcher struct {
	*Store
	tables map[record.Shelf]table
	last   chunk // the last that was asked for
	next   []chunk
}

func (p *prefetcher) tableOf(r journal.Range) table {
	return p.tables[record.Shelf{Home: r.Account.Home(), Lane: record.Data}]
}

// wantFooters goes one pack past a large range, since read-ahead would stand still while that footer came.
func (p *prefetcher) wantFooters(r journal.Range) {
	for _, pack := range p.tableOf(r).from(r.Addr) {
		past := pack.GetFrom().Journal().Compare(r.Next()) >= 0
		if _, known := p.memory.footers.get(nameOf(pack)); !known && (!past || r.Len >= chunkSize) {
			p.want(pack.GetObject(), pack.GetFooter(), pack.GetObject().GetSize()-pack.GetFooter())
		}
		if past {
			return
		}
	}
}

func (p *prefetcher) wantData(r journal.Range) bool {
	for pack := p.tableOf(r).find(r.Addr); r.Len > 0 && pack != nil; pack = p.tableOf(r).find(r.Addr) {
		f, known := p.memory.footers.get(nameOf(pack))
		if !known {
			p.depart()
			var err error
			if f, err = p.footer(pack, true); err != nil {
				return false
			}
		}
		at, ok := f.locate(r)
		if !ok {
			break
		}
		offset, size := f.frameAt(at.frame)
		p.want(pack.GetObject(), offset, size)
		r = r.Slice(at.len, r.Len-at.len)
	}
	return true
}

func (p *prefetcher) want(object *record.Object, offset, n int64) {
	for c := range chunks(object, offset, n) {
		if c == p.last {
			continue
		}
		if c != (chunk{p.last.object, p.last.offset + chunkSize}) || len(p.next) == maxFlight {
			p.depart()
		}
		if p.last = c; p.lacks(c) {
			p.next = append(p.next, c)
		} else {
			p.depart()
		}
	}
}

func (p *prefetcher) lacks(c chunk) bool {
	_, underWay := p.flightOf(c)
	return !underWay && !p.opts.Cache.Has(c.name())
}

// depart sends for the gathered chunks. They board only once there is room in the budget, so no read
// waits behind read-ahead.
func (p *prefetcher) depart() {
	next := p.next
	if p.next = nil; len(next) == 0 || p.memory.prefetches.Acquire(p.life, int64(len(next))) != nil {
		return
	}
	for len(next) > 0 {
		f := newFlight()
		for len(next) > 0 && p.lacks(next[0]) && p.board(f, next[0]) == nil {
			next = next[1:]
		}
		if len(f.chunks) == 0 { // a read got there first
			next = next[1:]
			p.memory.prefetches.Release(1)
			continue
		}
		p.memory.work.Go(func() {
			defer p.memory.prefetches.Release(int64(len(f.chunks)))
			p.flyAhead(f)
		})
	}
}
