package engine

import (
	"errors"
	"fmt"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// replay brings the catalog from the last commit to the end of the journal, with the leases of that moment.
func (e *Engine) replay(found *store.Recovered) error {
	for _, state := range found.States {
		if err := e.catalog.loadClients(state); err != nil {
			return err
		}
	}
	salvaged, err := e.replayOps(found)
	if err != nil {
		return err
	}
	e.endSessionsOfLastRun(found, salvaged)
	e.awaitClients()
	if salvaged {
		return e.store.Commit() // moves the start of replay past the damage
	}
	return nil
}

// replayOps applies the ops after the last commit. If damage keeps any from applying, it refuses, or
// under Options.Salvage drops them and whatever builds on them.
func (e *Engine) replayOps(found *store.Recovered) (salvaged bool, err error) {
	r := replayer{catalog: &e.catalog, warming: e.warming, next: found.Committed.Ops, end: e.store.Position().Byte, halted: map[uint64]bool{}}
	for _, stored := range found.Ops {
		if stored.Number != r.next {
			break
		}
		if err := r.apply(stored.Payload); errors.Is(err, ErrDamaged) {
			break
		} else if err != nil {
			return false, err
		}
		r.next++
	}
	// An op that cannot be read might have changed any disk.
	if total := e.store.Position().Ops; r.next < total {
		r.losses = append(r.losses, fmt.Sprintf("the last %d changes to the store, since the first of them does not verify in %s",
			total-r.next, found.JournalDir))
	}
	if len(r.losses) == 0 {
		return false, nil
	}
	losses := strings.Join(r.losses, "; and ")
	if !e.opts.Salvage {
		return false, errs.New(ErrDamaged, "synced changes cannot be replayed. Restore what is missing; or copy the data directory, then "+
			"start with --salvage to drop %s", losses)
	}
	e.opts.Log.Warn("salvage dropped " + losses)
	return true, nil
}

type replayer struct {
	*catalog
	warming func(func(bool) error) error
	next    uint64
	end     int64           // of the journal
	halted  map[uint64]bool // entries whose tree lacks an edit, so that later ones would be wrong
	losses  []string
}

func (r *replayer) apply(payload []byte) error {
	op := &record.Op{}
	if err := record.Decode(payload, op); err != nil {
		return err
	}
	if d := r.byID[op.GetEdit().GetDisk()]; d != nil {
		if r.halted[d.id()] {
			return nil
		}
		prepare := func(bool) error {
			if err := d.prepare(op.GetEdit()); !d.mayDefer(err) {
				return err
			}
			return nil
		}
		if err := r.warming(prepare); errors.Is(err, ErrDamaged) {
			r.halted[d.id()] = true
			r.losses = append(r.losses, fmt.Sprintf("the last changes to disk %q, and to what was made from it since (%v)",
				d.info.Load().GetName(), err))
			return nil
		} else if err != nil {
			return err
		}
	}
	for _, put := range op.GetPuts() {
		if put.GetCopyOf() != 0 {
			r.halted[put.GetEntry().GetId()] = r.halted[put.GetCopyOf()]
		}
	}
	err := r.catalog.apply(op)
	r.noteWrite(op.GetEdit().GetDisk())
	for _, put := range op.GetPuts() {
		r.noteWrite(put.GetEntry().GetId())
	}
	return err
}

// noteWrite is for an entry that the bucket may not have as it now is.
func (r *replayer) noteWrite(id uint64) {
	if d := r.byID[id]; d != nil {
		d.lastWrite.Store(r.end)
	}
}
