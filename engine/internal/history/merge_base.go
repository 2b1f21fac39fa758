package history

import (
	"strconv"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Two states may have several checkpoints in common, none of which contains another, as when both have merged a third
// disk. With any one of those as the base, the undoing of another's change would look like no change. So the base is
// then the merge of those checkpoints, made in memory.

// maxBaseMerges bounds how many such merges one merge may take, since they may have several bases too.
const maxBaseMerges = 32

// baseFinder finds the base for one attempt at a merge.
type baseFinder struct {
	*merger
	states mergeStates
	merges int
}

// combinedBase is a base, with what it takes to merge another base into it.
type combinedBase struct {
	pinnedState
	totals   filesys.Totals
	contains frontier
}

// findBase gives an attempt its base, and returns the base's checkpoint, or the newest of several.
func (m *merger) findBase(s *mergeStates) (newest *catalog.Entry, err error) {
	bases := []*catalog.Entry{m.base}
	if m.base == nil {
		m.Catalog.RLock()
		bases, err = m.mergeBases(m.source, m.disk)
		m.Catalog.RUnlock()
		if err != nil {
			return nil, err
		}
	}
	base, err := (&baseFinder{merger: m, states: *s}).combine(bases)
	s.base = base.pinnedState
	return bases[0], err
}

func (f *baseFinder) combine(bases []*catalog.Entry) (all combinedBase, err error) {
	for i, base := range bases {
		next, err := f.states.pin(base)
		if err != nil {
			return all, err
		}
		if i == 0 {
			base.RLock()
			all = combinedBase{next, base.Totals(), frontierOf(next.info)}
			base.RUnlock()
			continue
		}
		f.merges++
		if f.merges > maxBaseMerges || all.Link != 0 || next.Link != 0 || base.IsBlock() {
			return all, f.refusal(bases, "cannot be combined")
		}
		all, err = f.add(all, next, bases)
		if err != nil {
			return all, err
		}
	}
	return all, nil
}

// add merges the next of several bases into those before it.
func (f *baseFinder) add(all combinedBase, next pinnedState, bases []*catalog.Entry) (_ combinedBase, err error) {
	s, nextContains := f.states, frontierOf(next.info)
	f.Catalog.RLock()
	older, found := f.newestCommon(all.contains, nextContains)
	f.Catalog.RUnlock()
	if !found || len(older) == 0 {
		return all, f.refusal(bases, "have no base of their own")
	}
	below, err := f.combine(older)
	if err != nil {
		return all, err
	}
	plain := s.Host
	plain.Advisor = nil // A base is in memory alone, so it can have no new data.
	plan, err := plain.Plan(compare.Merge{
		Base: below.State, Ours: all.State, Theirs: next.State, WholeFiles: true, PathsOnly: true, IsOpen: never,
		Choices: compare.Choices{Prefer: compare.Ours},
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
	err = f.Catalog.Volumes.RetryCold(func(bool) (err error) {
		scratch = f.Store.Trees().Open(all.Root)
		edits, err = plan.ApplyTo(&scratch, filesys.Txn{Totals: all.totals, Now: f.Now(), InUse: never})
		return err
	})
	all.contains.add(nextContains)
	return combinedBase{pinnedState{s.inMemory(scratch.Freeze()), all.info}, edits.Totals, all.contains}, err
}

func never(vfs.Ino) bool { return false }

// refusal explains why several bases will not do. The problem completes a sentence about them.
func (f *baseFinder) refusal(bases []*catalog.Entry, problem string) error {
	f.Catalog.RLock()
	defer f.Catalog.RUnlock()
	var names []string
	for _, base := range bases {
		if ref := f.Catalog.RefFor(f.caller, base.ID()); ref != (vfs.Ref{}) {
			names = append(names, ref.String())
		}
	}
	return errs.New(errs.ErrNoBase, "%s and %s have grown from %d checkpoints (%s), which %s",
		f.from, f.into, len(bases), strings.Join(names, ", "), problem)
}
