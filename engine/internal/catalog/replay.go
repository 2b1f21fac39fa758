package catalog

import (
	"errors"
	"fmt"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// replay applies the ops after the last commit. If damage keeps any from applying, it refuses to start. With
// Config.Salvage it drops those ops instead, and whatever builds on them.
func (c *Catalog) replay(found *store.Recovered) (salvaged bool, err error) {
	r := replayer{catalog: c, end: c.Store.Position().Byte, halted: map[uint64]bool{}}
	next := found.Committed.Ops
	for _, stored := range found.Ops {
		if stored.Number != next {
			break
		}
		err := r.replayOp(stored.Payload)
		if errors.Is(err, errs.ErrDamaged) {
			break
		}
		if err != nil {
			return false, err
		}
		next++
	}
	// An op that cannot be read might have changed any disk, so none after it can be applied.
	if total := c.Store.Position().Ops; next < total {
		r.losses = append(r.losses, fmt.Sprintf(
			"the last %d changes to the store, since the first of them does not verify in %s",
			total-next, found.JournalDir))
	}
	if len(r.losses) == 0 {
		return false, nil
	}
	losses := strings.Join(r.losses, "; and ")
	if !c.Salvage {
		return false, errs.New(errs.ErrDamaged, "synced changes cannot be replayed. Restore what is missing; "+
			"or copy the data directory, then start with --salvage to drop %s", losses)
	}
	c.Log.Warn("salvage dropped " + losses)
	return true, nil
}

// replayer is one replay. Nothing else uses the catalog meanwhile.
type replayer struct {
	catalog *Catalog
	end     int64           // the end of the journal
	halted  map[uint64]bool // entries whose tree lacks an edit, so that later edits would be wrong
	losses  []string
}

func (r *replayer) replayOp(payload []byte) error {
	c, op := r.catalog, &record.Op{}
	if err := record.Decode(payload, op); err != nil {
		return err
	}
	if applies, err := r.prepare(op.GetEdit()); err != nil || !applies {
		return err
	}
	for _, put := range op.GetPuts() {
		if put.GetCopyOf() != 0 {
			r.halted[put.GetEntry().GetId()] = r.halted[put.GetCopyOf()]
		}
	}
	c.Lock()
	defer c.Unlock()
	err := c.apply(op)
	r.noteWrite(op.GetEdit().GetDisk())
	for _, put := range op.GetPuts() {
		r.noteWrite(put.GetEntry().GetId())
	}
	return err
}

// prepare loads the nodes that an op's edit needs, and reports whether the op can be applied. The edit may be nil.
func (r *replayer) prepare(edit *record.Edit) (applies bool, err error) {
	e := r.catalog.entries[edit.GetDisk()]
	if e == nil {
		return true, nil
	}
	if r.halted[e.ID()] {
		return false, nil
	}
	err = r.catalog.Volumes.RetryCold(func(bool) error { return e.PrepareEdit(edit) })
	if errors.Is(err, errs.ErrDamaged) {
		r.halted[e.ID()] = true
		r.losses = append(r.losses,
			fmt.Sprintf("the last changes to disk %q, and to what was made from it since (%v)", e.Name(), err))
		return false, nil
	}
	return err == nil, err
}

// noteWrite is for an entry that the bucket may not have as it now is.
func (r *replayer) noteWrite(id uint64) {
	if e := r.catalog.entries[id]; e != nil {
		e.NoteWrite(r.end)
	}
}
