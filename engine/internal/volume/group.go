// Package volume is one disk or checkpoint in memory: its tree, its sessions, their open files and their locks.
//
// Every change to a tree is one op. Volume.edit works the op out, appends it to the journal and applies it, and
// everything that can fail comes before the append. An operation may be run more than once, because it starts again
// when it needs something from a bucket (see Group.RetryCold) or when a commit overtakes it.
//
// Two locks matter here. Each Volume has its own. The Group's Barrier is shared by whoever appends and applies an op of
// one volume, which includes most checkpoints. It is held exclusively by a commit that freezes the trees, and by any
// other change to the catalog. So:
//
//   - Changing a volume's tree, totals or resume record takes its lock and the barrier.
//   - Reading them takes either its lock, or the barrier held exclusively.
//   - A checkpoint's tree changes only under the exclusive barrier, so the shared barrier is enough to read it.
package volume

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// Catalog is what volumes need of the table that holds them.
type Catalog interface {
	// Pin adds a nameless copy of a volume, which keeps the present state's data alive until Unpin. Unless the copy
	// keeps the volume's link, write-back preserves nothing for it. The caller holds the barrier exclusively.
	Pin(v *Volume, keepLink bool) (*Volume, error)
	// Unpin removes a nameless volume. The caller does not hold the barrier, and nor do the callers of the rest.
	Unpin(v *Volume)
	// CheckpointOf returns a disk's checkpoint with a name, or nil.
	CheckpointOf(disk *Volume, name string) *Volume
	// CheckpointsOf returns a disk's checkpoints, in no order.
	CheckpointsOf(disk *Volume) []*Volume
}

// Config is what a Group needs.
type Config struct {
	Store   *store.Store
	Catalog Catalog
	Now     func() time.Time
	Log     *slog.Logger
	// ReadOnly is set on a read-only server.
	ReadOnly               bool
	CacheSize, JournalSize int64
	// StatusFile returns the content of a mount's status.json. Without it, there is no such file.
	StatusFile func(ctx context.Context, caller *auth.Caller, disk string) ([]byte, error)
}

// Group is what all the volumes of one store share.
type Group struct {
	Config
	trees *tree.Store
	life  *lifetime.Lifetime

	// Barrier keeps a commit, and a change to the catalog, from seeing half of an op.
	Barrier   lockorder.RWMutex[lockorder.Barrier]
	frozenAt  journal.Addr  // where a commit last froze the trees; the barrier guards it
	lastBreak *record.Break // the last start that may have lost synced changes; the barrier guards it
	// freezeMu is shared by writers who must not be overtaken by another commit.
	freezeMu lockorder.LongRWMutex[lockorder.Freeze]

	readAheads    *semaphore.Weighted // limits how many files read ahead at once
	waitingLocked atomic.Int32        // operations that are past MaxFetches

	mu      sync.Mutex
	changed map[uint64]struct{}  // the catalog entries that the next commit must write
	unswept map[*Volume]struct{} // the volumes that the next Sweep must look at
}

// NewGroup returns a group with no volumes.
func NewGroup(config Config) *Group {
	return &Group{
		Config: config, trees: config.Store.Trees(), life: config.Store.Lifetime(),
		freezeMu:   lockorder.NewLongRWMutex[lockorder.Freeze](),
		readAheads: semaphore.NewWeighted(maxReadAheads),
		changed:    map[uint64]struct{}{}, unswept: map[*Volume]struct{}{},
	}
}

// Stop ends the store's lifetime for a reason, and returns once nothing can change the catalog or a tree any more.
func (g *Group) Stop(reason error) {
	g.Barrier.Lock() // An edit that has found the store open finishes first.
	g.life.End(reason)
	g.Barrier.Unlock()
	g.life.Wait()
}

// AwaitReadAheads returns once no file is reading ahead, and lets none start again. It follows Stop.
func (g *Group) AwaitReadAheads() {
	_ = g.readAheads.Acquire(context.Background(), maxReadAheads) // It cannot fail.
}

// Freeze calls mark and then save with the barrier held exclusively, for a commit. From then on, an edit is refused if
// its new data lies before the position that mark returned.
func (g *Group) Freeze(mark func() journal.Position, save func()) {
	g.freezeMu.Lock()
	defer g.freezeMu.Unlock()
	g.Barrier.Lock()
	defer g.Barrier.Unlock()
	g.frozenAt = mark().Addr()
	save()
}

// MarkChanged has the next commit write a catalog entry, or its removal.
func (g *Group) MarkChanged(id uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.changed[id] = struct{}{}
}

// UnmarkChanged undoes MarkChanged, for an entry that has come and gone since the last commit.
func (g *Group) UnmarkChanged(id uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.changed, id)
}

// TakeChanged returns, in order, the ids that have been marked since it was last called.
func (g *Group) TakeChanged() []uint64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	ids := slices.Sorted(maps.Keys(g.changed))
	clear(g.changed)
	return ids
}
