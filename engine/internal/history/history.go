// Package history saves a disk's states, returns to them, and compares and combines them. It has checkpoints, branches,
// rollbacks, tries, diffs, merges and watches, the resume report, and the background work of periodic checkpoints and
// expiry.
//
// Each of those is one or more changes to the catalog. The package's own state is the timetable of the background work,
// the watches' feeds, and the limit on large comparisons. The callers of its methods hold no lock. engine.Access
// documents them for users.
package history

import (
	"log/slog"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/advice"
)

// Config is what a History needs.
type Config struct {
	Store   *store.Store
	Catalog *catalog.Catalog
	Now     func() time.Time
	Log     *slog.Logger
	// ReadOnly is set on a read-only server.
	ReadOnly bool
	// KeepAutomatic is how long a checkpoint that nobody asked for is kept. Negative is for ever.
	KeepAutomatic time.Duration
	// ComparisonBytes is the most memory for one diff or merge.
	ComparisonBytes int64
	// Advisor tells merges what files mean.
	Advisor advice.Advisor
}

// History is safe for concurrent use.
type History struct {
	Config
	life      *lifetime.Lifetime
	timetable *timetable
	feeds     feedTable
	// largeComparisons admits one large diff, large merge or copy of an image's files at a time.
	largeComparisons *semaphore.Weighted
}

// New returns a History that does nothing in the background yet.
func New(config Config) *History {
	return &History{
		Config: config, life: config.Store.Lifetime(),
		timetable: newTimetable(), largeComparisons: semaphore.NewWeighted(1),
	}
}

// Watcher must be given to the catalog before that is loaded.
func (h *History) Watcher() catalog.Watcher { return h.timetable }
