package lease

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// maxLeases is how many one volume has, with those that have ended.
	maxLeases = 1024
	// keepEnded is how long an ended lease is kept, so that it can tell its client what survived.
	keepEnded = 7 * 24 * time.Hour
	// keptRollbacks is how many rollbacks a client may miss, and still keep the open files that they did not change.
	keptRollbacks = 8
)

// Table is one volume's leases. Unless a method says otherwise, it needs the same locks as the volume's tree.
type Table struct {
	manager *Manager
	volume  *volume.Volume

	byID      map[uint64]*lease
	edits     uint64 // counts users' edits and rollbacks, since the table was last empty
	rollbacks []*record.Rollback

	window  atomic.Pointer[replayWindow] // set after a start, while clients may still replay
	recalls recalls
}

// NewTable returns a volume's table, with no leases.
func (m *Manager) NewTable(v *volume.Volume) *Table { return &Table{manager: m, volume: v} }

// Empty reports whether the table has no lease, not even one that has ended.
func (t *Table) Empty() bool { return len(t.byID) == 0 }

// Holds reports whether a client still holds the lease with an id.
func (t *Table) Holds(id uint64) bool { return t.byID[id] != nil && t.byID[id].held() }

// LapsedSince reports whether a client that may yet come back has fallen silent since a time.
func (t *Table) LapsedSince(unixNano int64) bool {
	for _, l := range t.byID {
		if l.standing() == record.Standing_STANDING_LAPSED && l.endedAt() > unixNano {
			return true
		}
	}
	return false
}

// Save returns the table for a commit, or nil if it is empty.
func (t *Table) Save() *record.Leases {
	if t.Empty() {
		return nil
	}
	stored := &record.Leases{Edits: t.edits, Rollbacks: slices.Clone(t.rollbacks)}
	for _, id := range slices.Sorted(maps.Keys(t.byID)) {
		stored.Leases = append(stored.Leases, proto.CloneOf(t.byID[id].stored))
	}
	return stored
}

// Load replaces the table with one that a commit saved.
func (t *Table) Load(stored *record.Leases) {
	t.byID, t.edits, t.rollbacks = nil, stored.GetEdits(), stored.GetRollbacks()
	for _, l := range stored.GetLeases() {
		t.add(l)
	}
}

func (t *Table) add(stored *record.Lease) {
	if t.byID == nil {
		t.byID = map[uint64]*lease{}
	}
	t.byID[stored.GetId()] = &lease{table: t, id: stored.GetId(), stored: stored}
}

// NoteEdit is part of volume.Leases.
func (t *Table) NoteEdit(edit *record.Edit) {
	if t.Empty() || edit.GetUpkeep() {
		return
	}
	t.edits++
	if l := t.byID[edit.GetStep().GetLease()]; l != nil {
		l.stored.Edits++
		t.noteStep(edit.GetStep())
	}
}

// noteStep remembers the result of a client's change, until the client says that it has had the reply.
func (t *Table) noteStep(step *record.Step) {
	l := t.byID[step.GetLease()]
	if l == nil || step.GetSequence() == 0 {
		return
	}
	answered := func(s *record.Step) bool { return s.GetSequence() < step.GetAwaited() }
	recent := slices.DeleteFunc(l.stored.GetRecent(), answered)
	recent = append(recent, &record.Step{Sequence: step.GetSequence(), Result: step.GetResult()})
	l.stored.Sequence, l.stored.Recent = step.GetSequence(), recent[max(0, len(recent)-vfs.MaxAwaited):]
}

// NoteRollback applies the part of an op that says that the volume was rolled back.
func (t *Table) NoteRollback(rollback *record.Rollback) {
	if t.Empty() {
		return
	}
	t.edits++
	t.rollbacks = append(t.rollbacks, rollback)
	t.rollbacks = t.rollbacks[max(0, len(t.rollbacks)-keptRollbacks):]
}

// Apply applies the part of an op that changes the table.
func (t *Table) Apply(change *record.LeaseChange) {
	for _, put := range change.GetPuts() {
		l := t.byID[put.GetId()]
		if l == nil {
			t.add(put)
			continue
		}
		l.stored.Terms = put.GetTerms()
		if !l.held() {
			l.stored.Locks = nil
		}
	}
	for _, id := range change.GetRemoves() {
		delete(t.byID, id)
	}
	if t.Empty() {
		t.edits, t.rollbacks = 0, nil
	}
	t.noteStep(change.GetStep())
	file := change.GetLocks()
	if l := t.byID[file.GetLease()]; l != nil {
		onFile := func(lock *record.HeldLock) bool { return lock.GetInode() == file.GetInode() }
		l.stored.Locks = append(slices.DeleteFunc(l.stored.GetLocks(), onFile), file.GetLocks()...)
	}
	t.manager.Volumes.MarkChanged(t.volume.ID())
}

// change journals and applies a change, and returns the place up to which a sync makes it durable.
func (t *Table) change(change *record.LeaseChange) (place int64, err error) {
	m := t.manager
	if err := lifetime.Cause(m.Store.Lifetime()); err != nil {
		return 0, err
	}
	if t.volume.Removed() {
		return 0, volume.ErrRemoved
	}
	if !m.ReadOnly {
		change.Disk = t.volume.ID()
		// It has the priority of a delete, since deleting from a full store may take a mount, and a lock.
		end, err := m.Store.AppendOp(&record.Op{Leases: change}, journal.Freeing)
		if err != nil {
			return 0, err
		}
		place = end.Byte
	}
	t.Apply(change)
	return place, nil
}

// makeRoom returns the ended leases to forget, so that the table has room for a new one.
func (t *Table) makeRoom() (forgotten []uint64, err error) {
	now := t.manager.Now().UnixNano()
	ended := slices.DeleteFunc(slices.Collect(maps.Values(t.byID)), (*lease).held)
	slices.SortFunc(ended, func(a, b *lease) int { return cmp.Compare(a.endedAt(), b.endedAt()) })
	for _, l := range ended {
		if len(t.byID)-len(forgotten) >= maxLeases || now-l.endedAt() > int64(keepEnded) {
			forgotten = append(forgotten, l.id)
		}
	}
	if len(t.byID)-len(forgotten) >= maxLeases {
		return nil, errs.New(errs.ErrTooLarge,
			"a disk or a checkpoint has at most %d remote mounts; mount a branch of it", maxLeases)
	}
	return forgotten, nil
}
