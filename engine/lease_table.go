package engine

import (
	"cmp"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// keptRollbacks is how many a client may miss, and still keep the open files that they did not change.
const keptRollbacks = 8

// leaseTable is one entry's leases. It travels with the entry's tree, through ops, commits and flushes,
// so the two always agree on which changes a disk has. It is guarded as the tree is.
type leaseTable struct {
	byID      map[uint64]*lease
	edits     uint64 // since it has had any
	rollbacks []*record.Rollback

	away map[*lease]struct{} // those whose open files are not known; only in memory
}

// loadClients takes from a commit what an entry remembers of its clients.
func (c *catalog) loadClients(state *record.State) error {
	d, stored := c.byID[state.GetEntry().GetId()], state.GetLeases()
	if d == nil {
		return missingEntry(state.GetEntry().GetId())
	}
	d.leases = leaseTable{edits: stored.GetEdits(), rollbacks: stored.GetRollbacks()}
	for _, l := range stored.GetLeases() {
		d.addLease(l)
	}
	d.receipts, d.resume = state.GetReceipts(), state.GetResume()
	d.edited.Store(state.GetEdited())
	return nil
}

func (d *entry) addLease(stored *record.Lease) {
	if d.leases.byID == nil {
		d.leases.byID, d.leases.away = map[uint64]*lease{}, map[*lease]struct{}{}
	}
	d.leases.byID[stored.GetId()] = &lease{d: d, id: stored.GetId(), stored: stored}
}

func (t *leaseTable) encode() *record.Leases {
	if len(t.byID) == 0 {
		return nil
	}
	stored := &record.Leases{Edits: t.edits, Rollbacks: slices.Clone(t.rollbacks)}
	for _, id := range slices.Sorted(maps.Keys(t.byID)) {
		stored.Leases = append(stored.Leases, proto.CloneOf(t.byID[id].stored))
	}
	return stored
}

func (t *leaseTable) noteEdit(edit *record.Edit) {
	if len(t.byID) == 0 || edit.GetUpkeep() {
		return
	}
	t.edits++
	if l := t.byID[edit.GetStep().GetLease()]; l != nil {
		l.stored.Edits++
		t.noteStep(edit.GetStep())
	}
}

func (t *leaseTable) noteStep(step *record.Step) {
	l := t.byID[step.GetLease()]
	if l == nil || step.GetSequence() == 0 {
		return
	}
	recent := slices.DeleteFunc(l.stored.GetRecent(), func(s *record.Step) bool { return s.GetSequence() < step.GetAwaited() })
	recent = append(recent, &record.Step{Sequence: step.GetSequence(), Result: step.GetResult()})
	l.stored.Sequence, l.stored.Recent = step.GetSequence(), recent[max(0, len(recent)-MaxAwaited):]
}

// applyToLeases is part of apply.
func (c *catalog) applyToLeases(op *record.Op) error {
	if d := c.byID[op.GetRollback().GetDisk()]; d != nil && len(d.leases.byID) > 0 {
		kept := append(d.leases.rollbacks, op.GetRollback())
		d.leases.edits, d.leases.rollbacks = d.leases.edits+1, kept[max(0, len(kept)-keptRollbacks):]
	}
	change := op.GetLeases()
	if change == nil {
		return nil
	}
	d := c.byID[change.GetDisk()]
	if d == nil {
		return missingEntry(change.GetDisk())
	}
	d.applyLeaseChange(change)
	c.markChanged(d.id())
	return nil
}

func (d *entry) applyLeaseChange(change *record.LeaseChange) {
	t := &d.leases
	for _, put := range change.GetPuts() {
		if l := t.byID[put.GetId()]; l == nil {
			d.addLease(put)
		} else if l.stored.Terms = put.GetTerms(); !l.held() {
			l.stored.Locks = nil
		}
	}
	for _, id := range change.GetRemoves() {
		delete(t.byID, id)
	}
	if len(t.byID) == 0 {
		t.edits, t.rollbacks = 0, nil
	}
	t.noteStep(change.GetStep())
	if file := change.GetLocks(); t.byID[file.GetLease()] != nil {
		stored := t.byID[file.GetLease()].stored
		stored.Locks = slices.DeleteFunc(stored.GetLocks(), func(l *record.HeldLock) bool { return l.GetInode() == file.GetInode() })
		stored.Locks = append(stored.Locks, file.GetLocks()...)
	}
}

// changeLeases journals and applies a change, and returns the place up to which a sync makes it
// durable. It needs entry.mu and Engine.mu. A read-only engine keeps its leases in memory alone.
func (e *Engine) changeLeases(d *entry, change *record.LeaseChange) (int64, error) {
	if err := causeOf(e.life); err != nil {
		return 0, err
	} else if d.removed {
		return 0, errRemoved
	} else if e.opts.ReadOnly {
		d.applyLeaseChange(change)
		return 0, nil
	}
	change.Disk = d.id()
	op := &record.Op{Leases: change}
	end, err := e.store.AppendOp(op, journal.Freeing) // it may take a mount, and a lock, to delete from a full store
	if err != nil {
		return 0, err
	}
	return end.Byte, e.catalog.applyToLeases(op)
}

// lapsedSince reports whether a client that may yet come back has fallen silent since a time.
func (t *leaseTable) lapsedSince(unixNano int64) bool {
	for _, l := range t.byID {
		if terms := l.stored.GetTerms(); terms.GetStanding() == record.Standing_STANDING_LAPSED && terms.GetEndedUnixNano() > unixNano {
			return true
		}
	}
	return false
}

// makeRoom returns the ended leases to forget, so that there is room for a new one.
func (t *leaseTable) makeRoom(now int64) (forgotten []uint64, err error) {
	endOf := func(l *lease) int64 { return l.stored.GetTerms().GetEndedUnixNano() }
	ended := slices.DeleteFunc(slices.Collect(maps.Values(t.byID)), (*lease).held)
	slices.SortFunc(ended, func(a, b *lease) int { return cmp.Compare(endOf(a), endOf(b)) })
	for _, l := range ended {
		if len(t.byID)-len(forgotten) >= maxLeases || now-endOf(l) > int64(leaseMemory) {
			forgotten = append(forgotten, l.id)
		}
	}
	if len(t.byID)-len(forgotten) >= maxLeases {
		return nil, errs.New(ErrTooLarge, "a disk or a checkpoint has at most %d remote mounts; mount a branch of it", maxLeases)
	}
	return forgotten, nil
}
