// Package links ties linked buckets to the volumes that show them. Package linked makes the requests and the
// write-back.
//
// A link is a catalog entry whose tree is the history of what write-back has changed in the bucket. One linked disk
// follows the bucket. That disk's checkpoints and branches see the bucket as of a tick of the history's clock. A link
// lasts as long as any of those volumes does.
package links

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
)

// Catalog is what links need of the table that holds the volumes.
type Catalog interface {
	volume.Catalog
	// RemoveLink journals and applies the removal of a link's entry. The caller holds the barrier exclusively.
	RemoveLink(id uint64) error
}

// Config is what a Table needs.
type Config struct {
	Store   *store.Store
	Volumes *volume.Group
	Catalog Catalog
	// OpenOrigin opens a linked bucket, and makes no request. Without it, no disk can be linked.
	OpenOrigin func(Bucket) (backends.Origin, error)
	Now        func() time.Time
	Log        *slog.Logger
	// ReadOnly is set on a read-only server.
	ReadOnly          bool
	Memory, CacheSize int64
	Sizes             linked.Sizes
}

// Table is a store's links. It is safe for concurrent use.
type Table struct {
	Config
	shared         *linked.Shared // nil until Load
	workersEnabled atomic.Bool

	mu    sync.Mutex
	links map[uint64]*link
}

// NewTable returns one with no links.
func NewTable(config Config) *Table { return &Table{Config: config, links: map[uint64]*link{}} }

// Load is called once the store has its cache, and before the first Update.
func (t *Table) Load() {
	t.shared = linked.NewShared(t.Store.Cache(), t.Memory, t.CacheSize, t.Sizes, t.Now)
}

// Start lets the links write back in the background.
func (t *Table) Start() {
	t.workersEnabled.Store(true)
	for _, l := range t.all() {
		l.worker.Wake()
	}
}

// ReleaseMemory frees the memory that only saves time.
func (t *Table) ReleaseMemory() { t.shared.ReleaseMemory() }

// Close ends the links' requests, and waits for them.
func (t *Table) Close() {
	for _, l := range t.all() {
		l.Close()
	}
	if t.shared != nil {
		t.shared.Close()
	}
}

func (t *Table) find(id uint64) *link {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.links[id]
}

func (t *Table) all() []*link {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.links))
}

// Disks returns the linked disks of every tenant.
func (t *Table) Disks() (disks []*volume.Volume) {
	for _, l := range t.all() {
		if disk := l.disk.Load(); disk != nil {
			disks = append(disks, disk)
		}
	}
	return disks
}

// Tidy drops what no volume needs of each link's history, and removes the links that no volume shows.
func (t *Table) Tidy(ctx context.Context) (err error) {
	for _, l := range t.all() {
		err = errors.Join(err, l.Tidy(ctx))
	}
	return err
}

// The rest of these are called by the catalog as it builds and applies an op.

// Inherit makes a new entry show its source's linked bucket, as that is now. If the source is a linked disk, it needs
// the exclusive barrier until the entry has been added, so that the history's clock stands still.
func (t *Table) Inherit(info, source *record.Entry) {
	info.LinkedTo, info.AsOf = source.GetLinkedTo(), source.GetAsOf()
	if l := t.find(info.GetLinkedTo()); l != nil && info.GetAsOf() == 0 {
		info.AsOf = linkfs.Clock(l.history.Totals())
	}
}

// Update brings a volume's ties to its link up to date with its new record. Was is the previous record, or nil.
func (t *Table) Update(v *volume.Volume, was *record.Entry) error {
	info := v.Info()
	if info.GetKind() == record.Kind_KIND_LINK && t.find(v.ID()) == nil {
		t.add(v)
	}
	l := t.find(info.GetLinkedTo())
	deletedOrRestored := was != nil && was.IsDeleted() != info.IsDeleted()
	if l != nil && v.IsLinkedDisk() && deletedOrRestored {
		l.setDisk(v)
		l.worker.Wake()
	}
	isLinked := info.GetLinkedTo() != 0
	sameLink := was.GetLinkedTo() == info.GetLinkedTo() && was.GetAsOf() == info.GetAsOf()
	if sameLink && isLinked == (ViewOf(v) != nil) {
		return nil
	}

	if old := ViewOf(v); old != nil {
		v.SetLink(nil)
		old.link.untie(v)
	}
	switch {
	case !isLinked:
		return nil
	case l == nil:
		return errs.New(errs.ErrDamaged, "a disk shows link %d, which does not exist", info.GetLinkedTo())
	case v.IsLinkedDisk():
		l.setDisk(v)
	default:
		l.snapshots.Add(v, info.GetAsOf())
	}
	v.SetLink(&View{Loader: l.Loader(linkedTree{t, v}, info.GetAsOf()), link: l})
	return nil
}

func (t *Table) add(history *volume.Volume) {
	l := &link{table: t, history: history}
	l.Link = linked.New(t.Store.Lifetime(), t.shared, l, history.Info())
	l.worker = linked.NewWorker(l.Link, l)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.links[history.ID()] = l
}

// Retire unties a volume that has left the catalog, and closes the link if the volume is one's history. The volume
// keeps its View, so that a late reader does not take it for a disk with no link.
func (t *Table) Retire(v *volume.Volume) {
	if l := t.find(v.ID()); l != nil {
		t.mu.Lock()
		delete(t.links, v.ID())
		t.mu.Unlock()
		l.Close()
	}
	if view := ViewOf(v); view != nil {
		view.link.untie(v)
	}
}
