package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

const maxDamage = 1000

// CheckOptions adjust Check.
type CheckOptions struct {
	// Deep reads every pack from the bucket, and not only its footer and the trees. The folder in the
	// data directory is always read.
	Deep bool
	// Progress, if set, is told how many of the live bytes have been read.
	Progress func(done, total int64)
}

// Report is what Check found.
type Report struct {
	Disks, Checkpoints int
	// Bytes is the live data that was found sound, or without Deep found in a pack.
	Bytes int64
	// Damage holds the first thousand faults, and is empty for a sound store.
	Damage []Damage
}

// Damage is one fault.
type Damage struct {
	// Ref is the disk or checkpoint that it affects, or zero for the store's own records.
	Ref    Ref
	Tenant string
	// Path is the file that it affects, if that is known.
	Path string
	// Offset and Length are the bytes of the file or block disk that cannot be read.
	Offset, Length int64
	Problem        string
}

// Check flushes, verifies that every live byte is stored, recounts every reference, and audits each
// disk's file system. Writers go on meanwhile. Damage is reported, not returned as an error.
func (a *Access) Check(ctx context.Context, opts CheckOptions) (_ Report, err error) {
	defer a.auditRead(&err, "check", "")
	if err := a.require(ctx, mayAdminister); err != nil {
		return Report{}, err
	}
	e := a.e
	ctx, done, err := e.life.BeginCall(ctx)
	if err != nil {
		return Report{}, err
	}
	defer done()
	c := &check{e: e}
	audit := store.AuditOptions{Deep: opts.Deep, Progress: opts.Progress, Problem: func(problem string) {
		c.add(Damage{Problem: problem})
	}}
	err = e.store.Audit(ctx, audit, c.run)
	if err == nil && len(c.report.Damage) > 0 {
		err = e.refuseOldView(ctx)
	}
	return c.report, cmp.Or(e.life.Check(ctx), err)
}

// refuseOldView keeps what another server has cleaned away from being called damage.
func (e *Engine) refuseOldView(ctx context.Context) error {
	moved, err := e.store.BucketMovedOn(ctx)
	if err == nil && moved {
		return errs.New(ErrStale, "the store's owner has changed it since this server started; restart this one, or check there")
	}
	return err
}

// check walks the trees of an audited commit, and says which disks and files the damage is in.
type check struct {
	e       *Engine
	audit   *store.Audit
	report  Report
	failure error // of the bucket, which says nothing about damage
}

func (c *check) stop() error { return cmp.Or(c.audit.Interrupted(), c.failure) }

func (c *check) add(d Damage) {
	if n := len(c.report.Damage); n > 0 && d.Length > 0 {
		if last := &c.report.Damage[n-1]; last.leadsTo(d) {
			last.Length += d.Length
			return
		}
	}
	if len(c.report.Damage) < maxDamage {
		c.report.Damage = append(c.report.Damage, d)
	}
}

func (d Damage) leadsTo(next Damage) bool {
	return d.Tenant == next.Tenant && d.Ref == next.Ref && d.Path == next.Path && d.Length > 0 && d.Offset+d.Length == next.Offset
}

func (c *check) run(audit *store.Audit) error {
	c.audit, c.report.Bytes = audit, audit.SoundBytes
	snapshot := audit.Commit
	unnamed := len(c.report.Damage)
	suspect := len(c.audit.Damaged) > 0 || snapshot.Applied.GetUncounted().Journal() != journal.Addr{}
	names := map[uint64]string{defaultTenantID: DefaultTenant}
	deletedAs := map[uint64]uint64{} // For each hidden entry, the id of the entry whose deletion hid it.
	audited := map[journal.Range]bool{}
	err := snapshot.States(func(state *record.State) error {
		info, root := state.GetEntry(), state.GetRoot().Journal()
		ref := Ref{Disk: info.GetName()}
		if info.GetName() == "" || !holdsFiles(info) {
			names[info.GetId()] = info.GetName()
			return nil
		}
		count := &c.report.Disks
		if info.GetDisk() == 0 {
			names[info.GetId()] = info.GetName()
		} else {
			ref, count = Ref{Disk: names[info.GetDisk()], Checkpoint: info.GetName()}, &c.report.Checkpoints
		}
		deleted := deletedAs[info.GetDisk()]
		if deleted == 0 && isDeleted(info) {
			deleted, deletedAs[info.GetId()] = info.GetId(), info.GetId()
		}
		if deleted == 0 {
			*count++
		}
		// Walking every checkpoint costs their number times their size, so it is kept for naming damage.
		if suspect && len(c.report.Damage) < maxDamage || ref.Checkpoint == "" && !audited[root] {
			audited[root] = deleted == 0
			found := len(c.report.Damage)
			c.walk(Damage{Ref: ref, Tenant: names[info.GetTenant()]}, state)
			for i := found; i < len(c.report.Damage) && deleted != 0; i++ { // Its name may be another's by now.
				c.report.Damage[i].Problem += fmt.Sprintf("; it was deleted under the id %d, and can be purged", deleted)
			}
		}
		return c.stop()
	})
	if err != nil {
		return err
	}
	if len(c.audit.Damaged) > 0 && len(c.report.Damage) == unnamed {
		c.add(Damage{Problem: fmt.Sprintf("%v; only an import, an export or a pending delete holds that data", c.audit.Damaged[0].Cause)})
	}
	if err = snapshot.Recount(c.e.trees, c.stop); errors.Is(err, index.ErrCorrupt) && len(c.audit.Damaged) > 0 {
		return nil // an unreadable node explains it
	}
	return err
}

// walk audits one tree, and names what the damaged bytes belong to.
func (c *check) walk(in Damage, state *record.State) {
	t := c.e.trees.Open(storedRoot(state))
	audit := objectfs.NewAudit(kindOf(state.GetEntry()) == KindBlock)
	blame := func(key []byte, d Damage) {
		if d.Ref, d.Tenant = in.Ref, in.Tenant; !audit.Fixed {
			d.Path, _ = c.e.view(&t, true).Path(max(Root, filesys.Owner(key))) // the path may be what is damaged
		}
		c.add(d)
	}
	whole := true
	unreadable := func(least []byte, err error) {
		if whole = false; errors.Is(err, ErrBucket) {
			c.failure = err
			return
		}
		blame(least, Damage{Problem: fmt.Sprintf("part of the disk's map cannot be read, from here on: %v", err)})
	}
	c.e.trees.Walk(storedRoot(state), tree.Walker{
		Unreadable: unreadable,
		Enter: func(node journal.Range, least []byte) bool {
			if bad, ok := c.audit.DamageIn(node); ok { // the cache may hold it still
				unreadable(least, bad.Cause)
				return false
			}
			return c.stop() == nil
		},
		Item: func(item tree.Item) {
			audit.Item(item)
			bad, ok := c.audit.DamageIn(item.Data)
			if !ok {
				return
			}
			d := Damage{Problem: bad.Cause.Error()}
			if end, isExtent := filesys.ExtentEnd(item.Key); isExtent {
				d.Offset, d.Length = end-(item.Data.End()-bad.Offset), bad.Len
			}
			blame(item.Key, d)
		},
	})
	if err := audit.Finish(decodeTotals(state.GetTotals())); err != nil && whole && len(state.GetDeferred()) == 0 && c.stop() == nil {
		c.add(Damage{Ref: in.Ref, Tenant: in.Tenant, Problem: err.Error()})
	}
}
