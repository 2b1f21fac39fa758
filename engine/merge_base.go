package engine

import (
	"strconv"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Two states may have several checkpoints in common, none of which contains another: say, once both have merged a
// third. With any one of those as the base, the undoing of another's change would look like no change. So the base is
// then the merge of those checkpoints, made in memory.

// maxBaseMerges bounds how many of those one merge may take, since they may have several bases too.
const maxBaseMerges = 32

// baseFinder is for one attempt at a merge.
type baseFinder struct {
	*merging
	states mergeStates
	merges int
}

// combined is a base, with what it takes to merge another into it.
type combined struct {
	pinnedState
	totals filesys.Totals
	has    reach
}

// findBase gives an attempt its base, and returns its checkpoint, or the newest of several.
func (m *merging) findBase(s *mergeStates) (newest *entry, err error) {
	bases := []*entry{m.base}
	if m.base == nil {
		m.a.e.mu.RLock()
		bases, err = m.a.e.catalog.mergeBases(m.source, m.disk)
		m.a.e.mu.RUnlock()
	}
	if err != nil {
		return nil, err
	}
	base, err := (&baseFinder{merging: m, states: *s}).combine(bases)
	s.base = base.pinnedState
	return bases[0], err
}

func (f *baseFinder) combine(bases []*entry) (all combined, err error) {
	for i, base := range bases {
		next, err := f.states.pin(base)
		if err != nil {
			return all, err
		}
		if i == 0 {
			all = combined{next, base.totals, reachOf(next.info)}
			continue
		}
		f.merges++
		if f.merges > maxBaseMerges || all.Link != 0 || next.Link != 0 || base.isBlock() {
			return all, f.refusal(bases, "cannot be combined")
		}
		all, err = f.add(all, next, bases)
		if err != nil {
			return all, err
		}
	}
	return all, nil
}

// add merges one of several bases into those before it.
func (f *baseFinder) add(all combined, next pinnedState, bases []*entry) (_ combined, err error) {
	s, has := f.states, reachOf(next.info)
	s.e.mu.RLock()
	older, found := s.e.catalog.newestCommon(all.has, has)
	s.e.mu.RUnlock()
	if !found || len(older) == 0 {
		return all, f.refusal(bases, "have no base of their own")
	}
	below, err := f.combine(older)
	if err != nil {
		return all, err
	}
	plan, err := s.Plan(compare.Merge{
		Base: below.State, Ours: all.State, Theirs: next.State, Prefer: Ours, IsOpen: never,
	})
	if err != nil {
		return all, err
	}
	// What the base has at a conflict matters only if the two sides differ there.
	conflict, err := s.FirstUnlike(s.ours.State, s.theirs.State, plan.Conflicts)
	if err != nil {
		return all, err
	}
	if conflict != nil {
		return all, f.refusal(bases, "conflict at "+strconv.Quote(conflict.Path.String()))
	}
	var scratch tree.Tree
	var edits compare.Edits
	err = s.e.warming(func(bool) (err error) {
		scratch = s.e.trees.Open(all.Root)
		edits, err = plan.ApplyTo(&scratch, filesys.Txn{Totals: all.totals, Now: s.e.opts.now(), InUse: never})
		return err
	})
	all.has.add(has)
	return combined{pinnedState{s.inMemory(scratch.Freeze()), all.info}, edits.Totals, all.has}, err
}

func never(Ino) bool { return false }

func (f *baseFinder) refusal(bases []*entry, why string) error {
	f.a.e.mu.RLock()
	defer f.a.e.mu.RUnlock()
	var names []string
	for _, base := range bases {
		if ref := f.a.refOf(base.id()); ref != (Ref{}) {
			names = append(names, ref.String())
		}
	}
	return errs.New(ErrNoBase, "%s and %s have grown from %d checkpoints (%s), which %s",
		f.from, f.into, len(bases), strings.Join(names, ", "), why)
}
