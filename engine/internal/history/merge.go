package history

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A merge is planned with no lock held, since planning may read data and wait for buckets. Then one op checkpoints the
// disk and makes every edit, if nothing that the plan depends on has changed. Otherwise the merge is planned again.

// mergeAttempts bounds how often writers may overtake one merge.
const mergeAttempts = 5

// MergeOptions adjust Merge.
type MergeOptions struct {
	// Base defaults to the newest checkpoint that both sides have, by a branch or a merge.
	Base vfs.Ref
	// At decides the conflicts at or under some paths. It is an error if one of those has none.
	At map[string]compare.Side
	// Markers writes both sides of the other conflicts in text files, as git does.
	Markers bool
	// Prefer decides every conflict that is left.
	Prefer compare.Side
	// WholeFiles makes a conflict of any file that both sides have changed in different ways.
	WholeFiles bool
	// DryRun changes nothing.
	DryRun bool
}

// choices checks the options that decide conflicts, and cleans their paths.
func (o MergeOptions) choices() (compare.Choices, error) {
	c := compare.Choices{At: map[string]compare.Side{}, Markers: o.Markers, Prefer: o.Prefer}
	for _, side := range append(slices.Collect(maps.Values(o.At)), cmp.Or(o.Prefer, compare.Ours)) {
		if side != compare.Ours && side != compare.Theirs {
			return c, errs.New(errs.ErrInvalid, "%.40q is not a side: use %q or %q", side, compare.Ours, compare.Theirs)
		}
	}
	for typed, side := range o.At {
		at := path.Clean("./" + typed)
		if typed == "" || cmp.Or(c.At[at], side) != side {
			return c, errs.New(errs.ErrInvalid, "the path %.200q is empty, or is given to both sides", typed)
		}
		c.At[at] = side
	}
	if o.Markers && o.WholeFiles {
		return c, errs.New(errs.ErrInvalid, "a merge of whole files cannot write conflict markers")
	}
	return c, nil
}

// Merge is the outcome of a merge.
type Merge struct {
	// Merged is set if the merge was carried out, or if there was nothing to do.
	Merged bool
	// Base is zero if the caller may not see it. Of several bases that were combined, it is the newest.
	Base vfs.Ref
	// Saved is the checkpoint of the disk from just before, if the disk was changed.
	Saved vfs.Ref
	// Changes are what the merge does to the disk, or would do. They and the Conflicts are in order of path.
	Changes   []compare.PlannedChange
	Conflicts []compare.Conflict
	// Notes say what else the caller should know, such as where commits have been kept.
	Notes []compare.Note
	// FastForward is set, with no Changes, if the disk takes all of the source's state.
	FastForward bool
}

// Merge gives a disk what another state has changed since their base.
func (h *History) Merge(
	ctx context.Context, caller *auth.Caller, source vfs.Ref, disk string, opts MergeOptions,
) (Merge, error) {
	releaseSource, releaseBase := h.Catalog.Hold(ctx, caller, source), h.Catalog.Hold(ctx, caller, opts.Base)
	defer releaseSource()
	defer releaseBase()
	m := &merger{History: h, caller: caller, opts: opts, from: source, into: vfs.Ref{Disk: disk}}
	if err := m.find(ctx); err != nil {
		return Merge{}, err
	}
	if err := m.awaitSource(ctx); err != nil {
		return Merge{}, err
	}
	resume, err := m.source.Leases.Gather(ctx)
	if err != nil {
		return Merge{}, err
	}
	defer resume()
	if !opts.DryRun {
		release, err := m.disk.Leases.Recall(ctx)
		if err != nil {
			return Merge{}, err
		}
		defer release()
		m.disk.CollectMappedWrites()
	}
	for range mergeAttempts {
		if done, err := m.attempt(ctx); !errors.Is(err, compare.ErrOvertaken) {
			return done, err
		}
	}
	return Merge{}, errs.New(errs.ErrBusy,
		"%s is being written at the paths that the merge needs, so nothing was merged; stop those writes first", disk)
}

// merger is one call of Merge, which may take several attempts.
type merger struct {
	*History
	caller             *auth.Caller
	opts               MergeOptions
	choices            compare.Choices
	from, into         vfs.Ref
	source, disk, base *catalog.Entry // The base is nil unless the options name it.
	// replaceFiles is set once someone has opened a file that a plan was to rewrite in place. Later plans then replace
	// every file that they change.
	replaceFiles bool
}

// find checks the options, and looks up the entries that the merge names.
func (m *merger) find(ctx context.Context) (err error) {
	if m.choices, err = m.opts.choices(); err != nil {
		return err
	}
	c, want := m.Catalog, auth.MayWrite
	if m.opts.DryRun {
		want = auth.MayRead
	}
	c.RLock()
	defer c.RUnlock()
	m.source, err = c.Find(ctx, m.caller, m.from, want)
	if err != nil {
		return err
	}
	m.disk, err = c.Find(ctx, m.caller, m.into, want)
	switch {
	case err != nil:
		return err
	case m.source == m.disk:
		return errs.New(errs.ErrInvalid, "%s cannot be merged into itself", m.into)
	case m.disk.LinkIsReadOnly() && !m.opts.DryRun:
		return errs.New(errs.ErrReadOnly, "%s may not write its linked bucket", m.into)
	}
	if err := requireOneKind(m.from, m.into, m.source, m.disk); err != nil || m.opts.Base == (vfs.Ref{}) {
		return err
	}
	m.base, err = c.Find(ctx, m.caller, m.opts.Base, auth.MayRead)
	if err != nil {
		return err
	}
	return requireOneKind(m.opts.Base, m.into, m.base, m.disk)
}

// awaitSource refuses a source that holds the unfinished work of another caller's try. It lets a rollback that is on
// its way happen first. A try that begins later is caught by checkpointSource.
func (m *merger) awaitSource(ctx context.Context) error {
	if m.opts.DryRun {
		return nil
	}
	if err := m.source.AwaitOrphanedTry(ctx); err != nil {
		return err
	}
	m.source.RLock()
	defer m.source.RUnlock()
	return m.source.AdmitMergeFrom(volume.TryKeysOf(ctx))
}

// mergeStates are the three states of one attempt.
type mergeStates struct {
	*comparison
	base, ours, theirs pinnedState
}

func (m *merger) attempt(ctx context.Context) (done Merge, err error) {
	var s mergeStates
	s.comparison, err = m.beginComparison(ctx)
	if err != nil {
		return done, err
	}
	defer s.end()
	s.ours, err = s.pinState(m.disk, !m.disk.IsBlock())
	if err != nil {
		return done, err
	}
	s.theirs, err = s.pin(m.source)
	if err != nil {
		return done, err
	}
	base, err := m.findBase(&s)
	if err != nil {
		return done, err
	}
	m.Catalog.RLock()
	done.Base = m.Catalog.RefFor(m.caller, base.ID())
	m.Catalog.RUnlock()
	if m.disk.IsBlock() {
		err = m.mergeBlocks(s, &done)
		return done, err
	}
	err = m.mergeFiles(s, &done)
	if errors.Is(err, errs.ErrTooLarge) {
		err = m.forwardFiles(s, base, &done, err)
	}
	return done, err
}

// checkpointSource returns a checkpoint of the state that is being merged, which will be the next merge's base. If the
// source has changed since it was pinned, the next attempt merges that checkpoint. The merge's own sync makes it
// durable.
func (m *merger) checkpointSource(s mergeStates) (*catalog.Entry, error) {
	source := m.source
	if source.IsCheckpoint() {
		return source, nil
	}
	var unchanged bool
	request := catalog.Request{Right: auth.MayWrite, Priority: journal.UserData, Disk: source, KeepsTree: true}
	err := m.Catalog.ChangeUnsynced(catalog.WithoutReceipt(s.ctx), m.caller, request, func(ch *catalog.Change) error {
		if err := source.AdmitMergeFrom(volume.TryKeysOf(s.ctx)); err != nil {
			return err
		}
		checkpoint := m.addAutomaticIfChanged(ch, source, "merged-", "merged into "+m.into.Disk)
		unchanged = source.FreezeTree().Same(s.theirs.Root)
		ch.After = func() { m.source = m.Catalog.Entry(checkpoint.GetId()) }
		return nil
	})
	if err == nil && !unchanged {
		return nil, compare.ErrOvertaken
	}
	return m.source, err
}

// beginOp adds what the op of every merge has: a checkpoint of the disk, and the disk's next record, with its new
// ancestors.
func (m *merger) beginOp(
	ch *catalog.Change, s mergeStates, source *catalog.Entry,
) (saved, next *record.Entry, err error) {
	if !catalog.SameAncestors(s.ours.info, m.disk.Info()) { // Another merge, or a rollback, has come first.
		return nil, nil, compare.ErrOvertaken
	}
	if err := m.disk.AdmitOutsideWriter(); err != nil {
		return nil, nil, err
	}
	saved = m.addAutomatic(ch, m.disk, "before-merge-", "before the merge of "+m.from.String())
	next = ch.Edit(m.disk)
	next.Parent, next.Ancestors = saved.GetId(), m.mergedAncestors(next, source.Info())
	return saved, next, nil
}
