package catalog

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Space is what removing a disk or a checkpoint would free, once it has been purged.
type Space struct {
	Ref vfs.Ref
	// ID tells deleted ones of the same name apart.
	ID      uint64
	Deleted bool
	// Exclusive counts the data and the metadata that nothing else shares. A disk counts with its checkpoints.
	Exclusive int64
	// Partial is set if measuring was cut short.
	Partial bool

	entries []uint64 // those that would be removed
}

// SpaceOptions adjust Space.
type SpaceOptions struct {
	// Disk limits the result to one disk and its checkpoints.
	Disk string
	// Stale allows the latest changes to be left out, if another Stale call has just paid for a commit.
	Stale bool
	// Limit, if it is set, is how long measuring may take once the commit has been made.
	Limit time.Duration
	// Select, if it is set, is given all that would be measured, and returns the part that is wanted.
	Select func([]Space) []Space
}

// Space measures the caller's disks and checkpoints, in order of name. If the deadline of ctx passes, it returns what
// it has measured.
func (c *Catalog) Space(ctx context.Context, caller *auth.Caller, opts SpaceOptions) ([]Space, error) {
	spaces, disks, err := c.spacesOf(ctx, caller, opts.Disk)
	if err != nil {
		return nil, err
	}
	if opts.Select != nil {
		spaces = opts.Select(spaces)
	}
	ctx, done, err := c.Store.Lifetime().BeginCall(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return spaces, nil
	}
	if err != nil {
		return nil, err
	}
	defer done()
	commit, err := c.commitToMeasure(ctx, disks, opts.Stale)
	if err != nil {
		return nil, err
	}
	defer func() { _ = commit.Close() }() // It was only read.
	if opts.Limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, opts.Limit)
		defer cancel()
	}
	err = c.measure(ctx, commit, caller.Tenant().ID(), spaces)
	if errors.Is(err, context.DeadlineExceeded) {
		return spaces, nil
	}
	return spaces, err
}

// commitToMeasure returns a commit with all the changes to some disks, unless it may be stale.
func (c *Catalog) commitToMeasure(ctx context.Context, disks []*Entry, mayBeStale bool) (*index.Snapshot, error) {
	const staleFor = 5 * time.Second
	if mayBeStale {
		now := time.Now()
		if last := c.measuredAt.Load(); last != nil && now.Sub(*last) < staleFor {
			return c.Store.LastCommit()
		}
		c.measuredAt.Store(&now)
	}
	for _, disk := range disks {
		_ = disk.Leases.Drain(ctx) // A client that does not answer has its last writes left out.
	}
	return c.Store.CountReferences()
}

// spacesOf lists what is to be measured, and the disks among that which can be written.
func (c *Catalog) spacesOf(ctx context.Context, caller *auth.Caller, name string) (_ []Space, disks []*Entry, _ error) {
	c.RLock()
	defer c.RUnlock()
	if err := caller.Require(ctx, auth.MayRead); err != nil {
		return nil, nil, err
	}
	disks = c.coveredDisks(caller)
	if name != "" {
		disk, err := c.Find(ctx, caller, vfs.Ref{Disk: name}, auth.MayRead)
		if err != nil {
			return nil, nil, err
		}
		disks = []*Entry{disk}
	}
	var listed []*Entry
	for _, disk := range disks {
		listed = slices.AppendSeq(append(listed, disk), disk.AllCheckpoints)
	}
	for e := range c.deletedEntries(caller.Tenant().ID()) {
		if name == "" && !e.IsCheckpoint() && c.Covers(caller, e.Volume) {
			listed = append(listed, e)
		}
	}
	spaces := make([]Space, len(listed))
	for i, e := range listed {
		s := Space{Ref: c.lastRefOf(e.Volume), ID: e.ID(), Deleted: c.IsHidden(e), Partial: true}
		s.entries = []uint64{e.ID()}
		for checkpoint := range e.AllCheckpoints {
			s.entries = append(s.entries, checkpoint.ID())
		}
		spaces[i] = s
	}
	slices.SortFunc(spaces, func(a, b Space) int {
		return cmp.Or(cmp.Compare(a.Ref.Disk, b.Ref.Disk), cmp.Compare(a.Ref.Checkpoint, b.Ref.Checkpoint),
			cmp.Compare(a.ID, b.ID))
	})
	return spaces, disks, nil
}

// measure takes checkpoints first, so that one large disk does not use all of the time.
func (c *Catalog) measure(ctx context.Context, commit *index.Snapshot, tenant uint64, spaces []Space) error {
	if commit.Applied.GetUncounted().Journal() != (journal.Addr{}) {
		return errs.New(errs.ErrBusy, "the store is still counting its data after a restore; try again soon")
	}
	var pins []uint64 // Diffs, exports and watches hold these nameless copies only for a while.
	err := commit.States(func(state *record.State) error {
		if info := state.GetEntry(); info.GetTenant() == tenant && info.HoldsFiles() && info.GetName() == "" {
			pins = append(pins, info.GetId())
		}
		return nil
	})
	if err != nil {
		return err
	}
	unpinned := commit.NewRelease(c.Store.Trees())
	if err := unpinned.Drop(ctx, pins...); err != nil {
		return err
	}
	for _, checkpoints := range []bool{true, false} {
		for i := range spaces {
			s := &spaces[i]
			if (s.Ref.Checkpoint != "") != checkpoints {
				continue
			}
			release := unpinned.Then()
			err := release.Drop(ctx, s.entries...)
			s.Exclusive, s.Partial = release.Freed, err != nil
			if err != nil && !errors.Is(err, context.DeadlineExceeded) {
				return err
			}
		}
	}
	return nil
}
