package engine

import (
	"sync/atomic"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// origin ties a link to the catalog, and is its linked.Host. It lasts as long as any entry shows the link's bucket.
type origin struct {
	*linked.Link
	snapshots linked.Snapshots
	worker    *linked.Worker

	e           *Engine
	history     *entry                // the link's own entry, whose tree is its history
	disk        atomic.Pointer[entry] // the linked disk, or nil once that is removed
	deletedDisk atomic.Pointer[entry] // the linked disk, while it is deleted but can be restored
}

// loader imports into one entry's tree from its linked bucket.
type loader struct {
	*linked.Loader
	origin *origin
}

func (d *entry) isLinkedDisk() bool {
	info := d.info.Load()
	return info.GetLinkedTo() != 0 && info.GetAsOf() == 0
}

// linkIsReadOnly reports whether the entry is a linked disk that may not write its bucket.
func (d *entry) linkIsReadOnly() bool {
	v := d.loader.Load()
	return v != nil && d.isLinkedDisk() && v.origin.settings().GetReadOnly()
}

// inheritLink makes a new entry show its source's linked bucket, as that is now. It needs Engine.mu held for
// writing, as do setLink and dropLink.
func (c *catalog) inheritLink(info, source *record.Entry) {
	info.LinkedTo, info.AsOf = source.GetLinkedTo(), source.GetAsOf()
	if o := c.origins[info.GetLinkedTo()]; o != nil && info.GetAsOf() == 0 {
		info.AsOf = linkfs.Clock(o.history.totals)
	}
}

// setLink brings an entry's ties to its link up to date with its new description. Was is the old one, or nil.
func (c *catalog) setLink(d *entry, was *record.Entry) error {
	info := d.info.Load()
	if info.GetKind() == record.Kind_KIND_LINK && c.origins[info.GetId()] == nil {
		o := &origin{e: c.e, history: d}
		o.Link = linked.New(c.e.life, c.e.links, o, info)
		o.worker = linked.NewWorker(o.Link, o)
		c.origins[info.GetId()] = o
	}
	o := c.origins[info.GetLinkedTo()]
	deletedOrRestored := was != nil && isDeleted(was) != isDeleted(info)
	if o != nil && d.isLinkedDisk() && deletedOrRestored {
		o.setDisk(d)
		o.wake()
	}
	isLinked := info.GetLinkedTo() != 0
	sameLink := was.GetLinkedTo() == info.GetLinkedTo() && was.GetAsOf() == info.GetAsOf()
	if sameLink && isLinked == (d.loader.Load() != nil) {
		return nil
	}

	c.dropLink(d)
	switch {
	case !isLinked:
		return nil
	case o == nil:
		return missingEntry(info.GetLinkedTo())
	case d.isLinkedDisk():
		o.setDisk(d)
	default:
		o.snapshots.Add(d, info.GetAsOf())
	}
	d.loader.Store(&loader{o.Loader(linkedTree{d}, info.GetAsOf()), o})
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

// dropLink unties an entry that no longer shows a bucket. If the entry is a link that was removed, it closes that.
func (c *catalog) dropLink(d *entry) {
	if o := c.origins[d.id()]; o != nil && d.removed {
		delete(c.origins, d.id())
		o.Close()
	}
	v := d.loader.Load()
	if v == nil {
		return
	}
	if !d.removed { // A late reader of a removed entry must not take it for a disk with no link.
		d.loader.Store(nil)
	}
	o := v.origin
	o.disk.CompareAndSwap(d, nil)
	o.deletedDisk.CompareAndSwap(d, nil)
	o.snapshots.Remove(d)
	o.RequestPrune()
	o.wake()
}

func (o *origin) settings() *record.Link { return o.history.info.Load().GetLink() }

// ReadAt is part of linked.Host, as are the rest.
func (o *origin) ReadAt(p []byte, addr journal.Addr) error {
	return o.e.store.Reader(store.WaitForBucket).ReadAt(p, addr)
}

func (o *origin) Open() (backends.Origin, error) {
	return o.history.account.openOrigin(o.settings(), false)
}

func (o *origin) History() linked.Tree { return linkedTree{o.history} }

func (o *origin) Disk() linked.Disk {
	if d := o.disk.Load(); d != nil {
		return linkedTree{d}
	}
	return nil
}

func (o *origin) Ticks() (asOf []uint64, clock uint64) { return o.snapshots.Ticks() }

func (o *origin) Sync() error {
	if err := o.e.store.SyncAll(); err != nil {
		return err
	}
	if err := o.history.account.Bucket.TakenOver(); err != nil {
		return err
	}
	return o.e.confirm()
}
