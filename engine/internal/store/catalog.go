package store

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// Catalog is all that a Store needs of the layer above it, which holds the entries and their trees in memory.
type Catalog interface {
	// Load builds the entries from the last commit and the ops after it. It is called once, during Start, and may
	// append ops and commit.
	Load(*Recovered) error
	// Freeze returns what has changed since it was last called. It must call mark once, at a moment when no op is half
	// applied, and return the trees as they were at that moment. From then on it must refuse any edit that points to
	// data from before the marked position, since the commit takes such data for dead.
	Freeze(mark func() journal.Position) Changes
	// MarkChanged has the next Freeze include entries again, after their commit has failed.
	MarkChanged(ids []uint64)
	// Sweep finishes deletes and edits that were put off. Unless it may fetch, it must not wait for a bucket.
	Sweep(fetch bool) error
	// Purge removes for good what can be spared, when the host or the bucket is full. After each step it calls collect,
	// and it stops once that fails or enough reports true.
	Purge(enough func() bool, collect func() error) error
	// RemoveTenant removes the entry of a tenant that is leaving, once its bucket has been erased.
	RemoveTenant(ctx context.Context, id uint64) error
	// TenantOf returns the tenant that an entry is or belongs to, and false if there is no such entry.
	TenantOf(id uint64) (uint64, bool)
	// Rest lets go of caches, once the store has been idle for a while.
	Rest()
}

// Recovered is what a start has found.
type Recovered struct {
	// States are the entries as of the last commit.
	States []*record.State
	// Committed is that commit's position, and LastID the highest id that had been given out.
	Committed journal.Position
	LastID    uint64
	// Ops are those after the commit that still verify, in order. A gap in their numbers is damage.
	Ops []Op
	// JournalDir is for messages.
	JournalDir string

	// JournalStart is the place at which this data directory's journal began. It changes whenever the directory goes on
	// from the bucket, and so may have lost what only the last owner had. In a cluster it has no such meaning.
	JournalStart int64
	// LeftCluster is set if the directory was a replica until this start.
	LeftCluster bool
}

// Op is one change in the journal.
type Op struct {
	// Number counts the ops before it.
	Number  uint64
	Payload []byte
}

// Changes are the entries that a commit must write.
type Changes struct {
	// Changed and Removed are in order of id.
	Changed []Change
	Removed []uint64
	// LastID is the highest id that has been given out, and Entries how many entries the whole catalog has.
	LastID  uint64
	Entries int
}

// Change is one entry as it was frozen.
type Change struct {
	// State lacks its root, which the commit fills in.
	State *record.State
	Root  tree.Ref
	// Account is the one to write the tree's new nodes under.
	Account *Account
}
