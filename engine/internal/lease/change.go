package lease

import (
	"cmp"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A change that a crash lost can be made again, with the same outcome, only on the very state that it first met. Three
// rules see to that:
//
//   - A volume has one writer at a time, who first syncs the previous writer's changes (see Volume.LockWriter).
//   - After a start, a volume's other writers wait for its clients to replay (see replayWindow).
//   - A change knows how many edits others had made before it. If they have made more, its replay is refused.

var errOvertakenReplay = errs.New(errs.ErrStale,
	"others have changed the disk before the server had this session's last writes")

// Change is one of the numbered changes of a session with a lease.
type Change struct {
	// Sequence rises with each change.
	Sequence uint64
	// Awaited is the sequence of the first change for which the client has had no reply.
	Awaited uint64
	// Piecemeal is set for Allocate and CopyFrom, which may take many edits, and are harmless to repeat.
	Piecemeal bool
	// Replay is set if the change was made before, and lost.
	Replay bool
	// Delegated is set if the client has answered the change already.
	Delegated bool
	// Only is the inode that the change is about, if it changes no other and no name.
	Only vfs.Ino

	// Time is when the change was first made, and Others is how many edits other writers had made by then. Making the
	// change sets them, but a replay or a delegated change must bring them.
	Time   time.Time
	Others uint64
	// Edits is how many edits the change took. With none, there is nothing to replay.
	Edits int
	// Orphaned is an inode that the change left with no name, and that stays until Forget.
	Orphaned vfs.Ino
	// Skipped is set if a replay had nothing to do, because its inode had no name and has been destroyed.
	Skipped bool
}

// Apply runs one change to the session's files. Run returns what Results should give for a piecemeal change.
func (c *Conn) Apply(change *Change, run func() (uint64, error)) (err error) {
	v := c.Session.Volume()
	v.RLock()
	last := c.lease.stored.GetSequence()
	v.RUnlock()
	if change.Sequence <= last {
		return errs.New(errs.ErrInvalid, "change %d comes after change %d", change.Sequence, last)
	}
	var result uint64
	c.Session.Serve(&request{change, c.lease}, func() { result, err = run() })
	if change.Replay && errors.Is(err, errs.ErrStale) && c.wasSwept(change) {
		change.Skipped, err = true, nil
	}
	// A client keeps whatever it has answered until the lease's sequence has passed it, even if it changes nothing.
	isKept := change.Delegated || change.Replay
	if isKept && err == nil && (change.Piecemeal || change.Edits == 0) {
		_, err = c.recordWhole(change, result)
	}
	if isKept || !change.Piecemeal || change.Edits == 0 {
		return err
	}
	var replayable bool
	if err == nil {
		replayable, err = c.recordWhole(change, result)
	}
	if err != nil || !replayable { // What cannot be replayed must not be lost.
		return cmp.Or(c.lease.Sync(), err)
	}
	return nil
}

// wasSwept reports whether a change's only inode is gone although nobody else has changed the volume. It then had no
// name, and was destroyed when the lease lapsed. Whoever has it open finds it stale, and nobody else can miss it.
func (c *Conn) wasSwept(change *Change) bool {
	v := c.Session.Volume()
	if change.Only == 0 || v.Link() != nil || c.Session.Err() != nil {
		return false
	}
	if _, err := c.Session.Stat(change.Only); !errors.Is(err, errs.ErrStale) {
		return false
	}
	v.RLock()
	defer v.RUnlock()
	return c.lease.othersEdits() == change.Others
}

// recordWhole records that a change is whole. It can be replayed if it was one edit, which nobody else's has
// followed.
func (c *Conn) recordWhole(change *Change, result uint64) (replayable bool, err error) {
	l, v := c.lease, c.Session.Volume()
	if err := v.LockWriter(l); err != nil {
		return false, err
	}
	defer v.UnlockWriter()
	v.Lock()
	defer v.Unlock()
	if err := c.Session.Err(); err != nil {
		return false, err
	}
	step := &record.Step{Lease: l.id, Sequence: change.Sequence, Awaited: change.Awaited, Result: result}
	err = l.record(&record.LeaseChange{Step: step})
	v.NoteWrite(l.lastWrite.Load())
	return change.Edits == 1 && change.Others == l.othersEdits(), err
}

// othersEdits counts the volume's edits that are not this lease's. It needs the volume's lock.
func (l *lease) othersEdits() uint64 { return l.table.edits - l.stored.GetEdits() }

// request is a Change as a volume.Request.
type request struct {
	*Change
	lease *lease
}

func (r *request) IsReplay() bool { return r.Replay }

func (r *request) BeginEdit(t *filesys.Txn) error {
	others := r.lease.othersEdits()
	if !r.Replay && !r.Delegated {
		r.Time, r.Others = t.Now, others
		return nil
	}
	if others != r.Others {
		return errOvertakenReplay
	}
	t.Now = r.Time
	return nil
}

func (r *request) Step(t *filesys.Txn) *record.Step {
	step := &record.Step{Lease: r.lease.id}
	if !r.Piecemeal {
		step.Sequence, step.Awaited = r.Sequence, r.Awaited
	}
	if next := r.lease.table.volume.Totals().NextIno; t.Totals.NextIno > next { // The edit makes that inode.
		step.Result = uint64(next)
	}
	return step
}

func (r *request) EndEdit(t *filesys.Txn) {
	r.Edits++
	r.Orphaned = t.Orphaned
}
