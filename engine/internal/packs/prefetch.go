package packs

import (
	"github.com/coppicefs/coppice/engine/internal/fetch"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Prefetch starts to fetch the given data into the cache. It returns once all of it is under way, and reports no
// failure. All read-ahead shares one budget, which is apart from that of the reads that somebody waits for.
func (s *Store) Prefetch(ranges []journal.Range) {
	if s.opts.Cache == nil {
		return
	}
	p := prefetcher{Store: s, tables: s.current.Load().tables}
	defer p.send()
	for _, r := range ranges { // Every footer goes first, so that none holds up the data behind it.
		p.wantFooters(r)
	}
	for _, r := range ranges {
		if err := p.wantData(r); err != nil {
			return
		}
	}
}

// prefetcher gathers consecutive chunks into requests.
type prefetcher struct {
	*Store
	tables map[record.Partition]table

	// The last chunk that was wanted is the one before end in pack. The last few of those may not have been sent for.
	pack        chunkedPack
	end, unsent int64
}

func (p *prefetcher) tableOf(r journal.Range) table {
	return p.tables[record.Partition{Home: r.Account.Home(), Lane: record.Data}]
}

// wantFooters asks for the footers of a range's packs. For a large range it also asks for the next pack's, since
// read-ahead would stand still while that footer came.
func (p *prefetcher) wantFooters(r journal.Range) {
	for _, pack := range p.tableOf(r).from(r.Addr) {
		pastRange := pack.GetFrom().Journal().Compare(r.Next()) >= 0
		_, known := p.memory.footers.Get(nameOf(pack))
		if !known && (!pastRange || r.Len >= fetch.ChunkSize) {
			p.want(pack.GetObject(), pack.GetFooter(), pack.GetObject().GetSize()-pack.GetFooter())
		}
		if pastRange {
			return
		}
	}
}

// wantData asks for the frames that hold a range, as far as the packs hold it.
func (p *prefetcher) wantData(r journal.Range) error {
	for r.Len > 0 {
		pack := p.tableOf(r).find(r.Addr)
		if pack == nil {
			return nil
		}
		if _, known := p.memory.footers.Peek(nameOf(pack)); !known {
			p.send() // What has been gathered should not wait for the footer.
		}
		f, err := p.footer(pack, waitForBucket)
		if err != nil {
			return err
		}
		at, ok := f.locate(r)
		if !ok {
			return nil
		}
		from := f.spanOf(at)
		p.want(pack.GetObject(), from.offset, from.size)
		r = r.Slice(at.len, r.Len-at.len)
	}
	return nil
}

// want gathers the chunks that hold n bytes of a pack.
func (p *prefetcher) want(object *record.Object, offset, n int64) {
	pack := chunkedPack{p.Store, object}
	for index := offset / fetch.ChunkSize; index*fetch.ChunkSize < offset+n; index++ {
		if pack == p.pack && index == p.end-1 {
			continue
		}
		missing := p.fetcher.Missing(pack, index, 1)
		if missing == 0 || pack != p.pack || index != p.end || p.unsent == fetch.MaxChunks {
			p.send()
		}
		p.pack, p.end = pack, index+1
		p.unsent += missing
	}
}

// send starts to fetch the gathered chunks. It claims them only once the budget has room, so that a read never waits
// behind read-ahead that has yet to start.
func (p *prefetcher) send() {
	budget, n := p.memory.prefetches, p.unsent
	p.unsent = 0
	if n == 0 {
		return
	}
	if err := budget.Acquire(p.life, n); err != nil {
		return
	}
	for first := p.end - n; first < p.end; {
		missing := p.fetcher.Missing(p.pack, first, p.end-first)
		taken := p.fetcher.Prefetch(p.pack, first, missing, true, budget.Release)
		if taken == 0 { // A read got to this chunk first.
			budget.Release(1)
		}
		first += max(taken, 1)
	}
}
