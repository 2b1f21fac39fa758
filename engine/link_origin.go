package engine

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// origin is a link's place in the catalog, and its linked.Host. It lasts as long as any entry shows its bucket.
type origin struct {
	*linked.Link
	e           *Engine
	past        *entry
	disk        atomic.Pointer[entry] // nil once the linked disk is removed
	deletedDisk atomic.Pointer[entry] // the linked disk, while it can be restored
	clock       atomic.Uint64         // never ahead of the past's

	wanted, working atomic.Bool

	mu     sync.Mutex
	others map[*entry]uint64 // the checkpoints, branches and pins, with the AsOf of each
	ticks  []uint64          // nil when it is out of date
}

// visitor is an entry's way to its linked bucket.
type visitor struct {
	*linked.Visitor
	origin *origin
}

func (d *entry) isLinkedDisk() bool {
	info := d.info.Load()
	return info.GetLinkedTo() != 0 && info.GetAsOf() == 0
}

// linkIsReadOnly reports whether the entry is a linked disk that may not write its bucket.
func (d *entry) linkIsReadOnly() bool {
	v := d.visitor.Load()
	return v != nil && d.isLinkedDisk() && v.origin.settings().GetReadOnly()
}

// inheritLink gives a new entry its source's. It needs Engine.mu held for writing, as do the next two.
func (c *catalog) inheritLink(info, source *record.Entry) {
	info.LinkedTo, info.AsOf = source.GetLinkedTo(), source.GetAsOf()
	if o := c.origins[info.GetLinkedTo()]; o != nil && info.GetAsOf() == 0 {
		info.AsOf = linkfs.Clock(o.past.totals)
	}
}

// setLink follows a new description of an entry.
func (c *catalog) setLink(d *entry, was *record.Entry) error {
	info := d.info.Load()
	if info.GetKind() == record.Kind_KIND_LINK && c.origins[info.GetId()] == nil {
		o := &origin{e: c.e, past: d, others: map[*entry]uint64{}}
		o.Link, c.origins[info.GetId()] = linked.New(c.e.life, c.e.links, o, info), o
	}
	deletedOrRestored := was != nil && isDeleted(was) != isDeleted(info)
	if o := c.origins[info.GetLinkedTo()]; o != nil && d.isLinkedDisk() && deletedOrRestored {
		o.setDisk(d)
		o.wake()
	}
	if was.GetLinkedTo() == info.GetLinkedTo() && was.GetAsOf() == info.GetAsOf() && (d.visitor.Load() != nil) == (info.GetLinkedTo() != 0) {
		return nil
	} else if c.dropLink(d); info.GetLinkedTo() == 0 {
		return nil
	}
	o := c.origins[info.GetLinkedTo()]
	if o == nil {
		return missingEntry(info.GetLinkedTo())
	} else if d.isLinkedDisk() {
		o.setDisk(d)
	} else {
		o.changeOthers(func() { o.others[d] = info.GetAsOf() })
	}
	d.visitor.Store(&visitor{o.Visitor(lentTree{d}, info.GetAsOf()), o})
	return nil
}

// setDisk gives the link its disk. A deleted one neither follows the bucket nor writes back to it.
func (o *origin) setDisk(d *entry) {
	if isDeleted(d.info.Load()) {
		o.deletedDisk.Store(d)
		o.disk.Store(nil)
	} else {
		o.disk.Store(d)
		o.deletedDisk.Store(nil)
	}
}

// dropLink is for an entry that no longer shows a bucket, or is the link itself and has gone.
func (c *catalog) dropLink(d *entry) {
	if o := c.origins[d.id()]; o != nil && d.removed {
		delete(c.origins, d.id())
		o.Close()
	}
	v := d.visitor.Load()
	if v == nil {
		return
	} else if !d.removed { // or a late reader would take it for a disk like any other
		d.visitor.Store(nil)
	}
	o := v.origin
	o.disk.CompareAndSwap(d, nil)
	o.deletedDisk.CompareAndSwap(d, nil)
	o.changeOthers(func() { delete(o.others, d) })
	o.Untidy()
	o.wake()
}

func (o *origin) changeOthers(change func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	change()
	o.ticks = nil
}

func (o *origin) settings() *record.Link { return o.past.info.Load().GetLink() }

// ReadAt is part of linked.Host, as are the rest.
func (o *origin) ReadAt(p []byte, addr journal.Addr) error {
	return o.e.store.Reader(store.WaitForBucket).ReadAt(p, addr)
}

func (o *origin) Open() (backends.Origin, error) {
	return o.past.account.openOrigin(o.settings(), false)
}

func (o *origin) Past() linked.Tree { return lentTree{o.past} }

func (o *origin) Disk() linked.Disk {
	if d := o.disk.Load(); d != nil {
		return lentTree{d}
	}
	return nil
}

func (o *origin) Ticks() (asOf []uint64, clock uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ticks == nil {
		o.ticks = slices.Compact(slices.Sorted(maps.Values(o.others)))
	}
	if clock = max(1, o.clock.Load()); len(o.ticks) > 0 {
		clock = max(clock, o.ticks[len(o.ticks)-1])
	}
	return o.ticks, clock
}

func (o *origin) Sync() error {
	if err := o.e.store.SyncAll(); err != nil {
		return err
	} else if err := o.past.account.Bucket.TakenOver(); err != nil {
		return err
	}
	return o.e.confirm()
}
