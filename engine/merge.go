package engine

import (
	"context"
	"errors"
	"io"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A merge is planned with no lock held, since that may read data and wait for buckets. Then one op checkpoints
// the disk and makes every edit, if nothing that the plan depends on has changed. Otherwise it is planned again.

type (
	// Side is one of the two in a merge.
	Side = compare.Side
	// MergePath is a path in the outcome of a merge. It points to its directory's path, and String builds its text.
	MergePath = compare.Path
	// MergeChange is what a merge does to a Path: its Kind, the path that it is renamed From, the Aspects that differ,
	// and its Old and New attributes.
	MergeChange = compare.PlannedChange
	// MergeConflict is a Path that both sides have changed, and what Ours and Theirs each did to it.
	MergeConflict = compare.Conflict
)

// Ours is the disk that is merged into, and Theirs is the source.
const (
	Ours   = compare.Ours
	Theirs = compare.Theirs
)

// mergeTries bounds how often writers may overtake one merge.
const mergeTries = 5

// MergeOptions adjust Merge.
type MergeOptions struct {
	// Base defaults to the newest checkpoint that both sides have, by a branch or a merge.
	Base Ref
	// Prefer decides every conflict.
	Prefer Side
	// DryRun changes nothing.
	DryRun bool
}

// Merge is the outcome of a merge.
type Merge struct {
	// Merged is set if it was carried out, or if there was nothing to do.
	Merged bool
	// Base is zero if the caller may not see it. Of several that were combined, it is the newest.
	Base Ref
	// Saved is the checkpoint of the disk from just before, if it was changed.
	Saved Ref
	// Changes are what it does to the disk, or would do. Both are in order of path.
	Changes   []MergeChange
	Conflicts []MergeConflict
	// FastForward is set, with no Changes, if the disk takes all of the source's state.
	FastForward bool
}

// Merge gives a disk what another state has changed since their base, in one step that shares the data. If there
// are conflicts and no side is preferred, it changes nothing and returns them with no error. A block disk only
// fast-forwards. The files that the merge changes get its time. If it replaces a file that is open for writing, that
// handle fails with ErrStale.
func (a *Access) Merge(ctx context.Context, source Ref, disk string, opts MergeOptions) (done Merge, err error) {
	m := &merging{a: a, opts: opts, from: source, into: Ref{Disk: disk}}
	defer func() {
		if done.Saved != (Ref{}) {
			a.audit(&err, "merge", disk, "source", source.String())
		} else {
			a.auditRead(&err, "merge", disk)
		}
	}()
	defer a.pinCheckpoint(ctx, source)()
	defer a.pinCheckpoint(ctx, opts.Base)()
	if err := m.find(ctx); err != nil {
		return done, err
	}
	if err := m.awaitSource(ctx); err != nil {
		return done, err
	}
	resume, err := m.source.pauseDevice(ctx)
	if err != nil {
		return done, err
	}
	defer resume()
	for range mergeTries {
		if done, err = m.attempt(ctx); !errors.Is(err, compare.ErrOvertaken) {
			return done, err
		}
	}
	return Merge{}, errs.New(ErrBusy,
		"%s is being written at the paths that the merge needs, so nothing was merged; stop those writes first", disk)
}

// merging is one call of Merge, which may take several attempts.
type merging struct {
	a                  *Access
	opts               MergeOptions
	from, into         Ref
	source, disk, base *entry
	// replaceFiles is set once someone has opened a file that a plan was to rewrite in place. Later plans then
	// replace every file that they change.
	replaceFiles bool
}

// find checks the options, and looks up the entries that the merge names.
func (m *merging) find(ctx context.Context) (err error) {
	if side := m.opts.Prefer; side != "" && side != Ours && side != Theirs {
		return errs.New(ErrInvalid, "%.40q is not a side: use %q or %q", side, Ours, Theirs)
	}
	a, want := m.a, mayWrite
	if m.opts.DryRun {
		want = mayRead
	}
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	m.source, err = a.find(ctx, m.from, want)
	if err != nil {
		return err
	}
	m.disk, err = a.find(ctx, m.into, want)
	switch {
	case err != nil:
		return err
	case m.source == m.disk:
		return errs.New(ErrInvalid, "%s cannot be merged into itself", m.into)
	case m.disk.linkIsReadOnly() && !m.opts.DryRun:
		return errs.New(ErrReadOnly, "%s may not write its linked bucket", m.into)
	}
	if err := requireOneKind(m.from, m.into, m.source, m.disk); err != nil || m.opts.Base == (Ref{}) {
		return err
	}
	m.base, err = a.find(ctx, m.opts.Base, mayRead)
	if err != nil {
		return err
	}
	return requireOneKind(m.opts.Base, m.into, m.base, m.disk)
}

// awaitSource refuses a source that holds the unfinished work of another caller's try. It lets a rollback that is on
// its way happen first. A try that begins later is caught by keepSource.
func (m *merging) awaitSource(ctx context.Context) error {
	if m.opts.DryRun {
		return nil
	}
	if err := m.source.awaitOrphanedTry(ctx); err != nil {
		return err
	}
	m.source.mu.RLock()
	defer m.source.mu.RUnlock()
	return m.source.admitMergeFrom(tryKeysOf(ctx))
}

// mergeStates are the three states of one attempt.
type mergeStates struct {
	*comparison
	base, ours, theirs pinnedState
}

func (m *merging) attempt(ctx context.Context) (done Merge, err error) {
	var s mergeStates
	if s.comparison, err = m.a.e.beginComparison(ctx); err != nil {
		return done, err
	}
	defer s.end()
	s.ours, err = s.pinState(m.disk, !m.disk.isBlock())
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
	m.a.e.mu.RLock()
	done.Base = m.a.refOf(base.id())
	m.a.e.mu.RUnlock()
	if m.disk.isBlock() {
		return done, m.mergeBlocks(s, &done)
	}
	err = m.mergeFiles(s, &done)
	if errors.Is(err, ErrTooLarge) {
		err = m.forwardFiles(s, base, &done, err)
	}
	return done, err
}

func (m *merging) mergeFiles(s mergeStates, done *Merge) error {
	e, d := m.a.e, m.disk
	plan, err := s.Plan(compare.Merge{
		Base: s.base.State, Ours: s.ours.State, Theirs: s.theirs.State, Prefer: m.opts.Prefer, DryRun: m.opts.DryRun,
		IsOpen: func(ino Ino) bool { return m.replaceFiles || d.isOpen(ino) },
	})
	if err != nil {
		return m.explainFailedPlan(s, err)
	}
	done.Changes, done.Conflicts = plan.Changes, plan.Conflicts
	// What both sides did alike moves the base too. Otherwise a later undoing of it would look like no change.
	nothing := len(plan.Changes)+len(plan.Conflicts) == 0 && !plan.Agreed
	if nothing || m.opts.DryRun || len(plan.Conflicts) > 0 && m.opts.Prefer == "" {
		done.Merged = nothing && !m.opts.DryRun
		if err := s.checkPlan(d, plan); err != nil {
			return err
		}
		return e.confirm()
	}
	source, err := m.keepSource(s)
	if err != nil {
		return err
	}
	var edits mergeEdits
	prepare := func() (err error) {
		if plan.RewritesAny(d.inUse) {
			m.replaceFiles = true
			return compare.ErrOvertaken
		}
		edits, err = e.rehearse(d, plan)
		return err
	}
	err = m.a.changeCatalogAfter(s.ctx, mayWrite, journal.UserData, d, prepare, func(c *catalogChange) error {
		saved, _, err := m.begin(c, s, source)
		if err != nil {
			return err
		}
		if len(edits.Batch) > 0 {
			c.op.Edit = &record.Edit{
				Disk: d.id(), Batch: edits.Batch, Totals: encodeTotals(edits.Totals), UnixNano: c.now,
			}
		}
		c.after = func() {
			done.Merged, done.Saved = true, c.refOf(saved.GetId())
			d.afterMerge(&edits)
		}
		c.markChanged(d.id()) // even if the rest fails, a commit must take what Prepare copied
		return d.tree.Prepare(edits.Batch)
	})
	if err != nil {
		return err
	}
	return edits.tellCaches(d)
}

// explainFailedPlan returns ErrOvertaken if planning may have failed only because the disk changed under it.
func (m *merging) explainFailedPlan(s mergeStates, planErr error) error {
	vanished := errors.Is(planErr, ErrStale) || errors.Is(planErr, ErrNotFound) || errors.Is(planErr, ErrNotDir) ||
		errors.Is(planErr, io.EOF)
	if !vanished {
		return planErr
	}
	now, err := s.pinState(m.disk, true)
	if err == nil && !now.Root.Same(s.ours.Root) {
		return compare.ErrOvertaken
	}
	return planErr
}

func (s mergeStates) checkPlan(d *entry, plan *compare.Plan) error {
	now, err := s.pinState(d, true)
	if err != nil {
		return err
	}
	return plan.Check(now.Root)
}

// keepSource returns a checkpoint of the state that is being merged, which will be the next merge's base. If the
// source has changed since it was pinned, the next attempt merges that checkpoint. The merge's own sync makes it
// durable.
func (m *merging) keepSource(s mergeStates) (*entry, error) {
	d, same := m.source, true
	if s.theirs.info.GetDisk() != 0 {
		return d, nil
	}
	_, err := m.a.beginChange(withoutReceipt(s.ctx), mayWrite, journal.UserData, d, nil, func(c *catalogChange) error {
		if err := d.admitMergeFrom(tryKeysOf(s.ctx)); err != nil {
			return err
		}
		id := c.automaticUnlessSame(d, "merged-", "merged into "+m.into.Disk).GetId()
		same = d.tree.Freeze().Same(s.theirs.Root)
		c.after = func() { m.source = c.byID[id] }
		return nil
	})
	if err == nil && !same {
		return nil, compare.ErrOvertaken
	}
	return m.source, err
}

// begin adds what the op of every merge has: a checkpoint of the disk, and the disk with its new ancestors.
func (m *merging) begin(c *catalogChange, s mergeStates, source *entry) (saved, info *record.Entry, err error) {
	d := m.disk
	if !sameAncestors(s.ours.info, d.info.Load()) {
		return nil, nil, compare.ErrOvertaken // by another merge, or a rollback
	}
	if err := d.admitUnregisteredWriter(); err != nil {
		return nil, nil, err
	}
	saved = c.automatic(d, "before-merge-", "before the merge of "+m.from.String())
	info = d.copyInfo()
	info.Parent, info.Ancestors = saved.GetId(), c.mergedAncestors(info, source.info.Load())
	c.put(info, 0)
	return saved, info, nil
}

// mergeEdits are what a plan does to a disk's tree.
type mergeEdits struct {
	treeSwap
	compare.Edits
}

// rehearse carries a plan out on a copy of the disk's tree. It needs entry.mu, and holds up no other disk.
func (e *Engine) rehearse(d *entry, plan *compare.Plan) (edits mergeEdits, err error) {
	e.mu.Lock()
	before := d.tree.Freeze()
	e.mu.Unlock()
	if err := d.ready(); err != nil {
		return edits, err
	}
	if err := plan.Check(before); err != nil {
		return edits, err
	}
	scratch := e.trees.Open(before)
	edits.Edits, err = plan.ApplyTo(&scratch, filesys.Txn{
		Totals: d.totals, Now: e.opts.now(), InUse: d.inUse, Queues: d.isLinkedDisk(),
	})
	edits.before = before
	size := d.info.Load().GetSize()
	if err == nil && size > 0 && scratch.Mapped() > max(size, before.Mapped()) {
		return edits, errs.New(ErrNoSpace,
			"the merge would take disk %q past its size; resize it first", d.info.Load().GetName())
	}
	return edits, err
}

// afterMerge needs entry.mu and Engine.mu held for writing.
func (d *entry) afterMerge(edits *mergeEdits) {
	edits.after = d.tree.Freeze()
	for _, ino := range edits.Replaced {
		for _, f := range d.open[ino] {
			if f.writable {
				f.end(errs.New(ErrStale, "a merge has replaced the file"))
			}
		}
	}
	d.account.e.catalog.markUnswept(d)
	if d.isLinkedDisk() {
		d.loader.Load().origin.wake()
	}
}

func (d *entry) isOpen(ino Ino) bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.inUse(ino)
}
