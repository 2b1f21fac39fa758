package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

const (
	maxDamage       = 1000
	maxDamagedSpans = 1 << 20
)

// CheckOptions adjust Check.
type CheckOptions struct {
	// Progress, if set, is told how many of the live bytes have been read.
	Progress func(done, total int64)
}

// Report is what Check found.
type Report struct {
	Disks, Checkpoints int
	// Bytes is the live data that was read and verified.
	Bytes int64
	// Damage holds the first thousand faults, and is empty for a sound store.
	Damage []Damage
}

// Damage is one fault.
type Damage struct {
	// Ref is the disk or checkpoint that it affects, or zero for the store's own records.
	Ref Ref
	// Path is the file that it affects, if that is known.
	Path string
	// Offset and Length are the bytes of the file or block disk that cannot be read.
	Offset, Length int64
	Problem        string
}

// Check reads and verifies every live byte, recounts every reference, and audits each disk's file
// system. Writers go on meanwhile. Damage is reported, not returned as an error.
func (e *Engine) Check(ctx context.Context, opts CheckOptions) (Report, error) {
	e.checks.RLock()
	defer e.checks.RUnlock()
	if err := e.usable(ctx); err != nil {
		return Report{}, err
	}
	c := &check{e: e, progress: opts.Progress, stop: func() error {
		e.activity.Add(1) // so that the caches it fills are let go of afterwards
		return e.usable(ctx)
	}}
	snapshot, err := c.snapshot()
	if err != nil {
		return Report{}, err
	}
	err = c.run(snapshot)
	if errors.Is(err, index.ErrCorrupt) {
		c.add(Damage{Problem: fmt.Sprintf("%v. Stop the server and move %s aside, and the next start rebuilds it",
			err, e.dir.path(indexDir))})
		err = nil
	}
	return c.report, errors.Join(err, snapshot.Close())
}

type check struct {
	e        *Engine
	stop     func() error
	progress func(done, total int64)
	report   Report
	damaged  []journal.Range // in order
}

func (c *check) add(d Damage) {
	if len(c.report.Damage) < maxDamage {
		c.report.Damage = append(c.report.Damage, d)
	}
}

// snapshot commits, finishes the pending deletes, and returns the index as it then stands.
func (c *check) snapshot() (*index.Snapshot, error) {
	if err := c.e.maintain(); err != nil {
		c.add(Damage{Problem: fmt.Sprintf("recent changes were not checked: %v", err)})
	}
	c.e.commitMu.Lock()
	defer c.e.commitMu.Unlock()
	return c.e.index.Snapshot()
}

func (c *check) run(snapshot *index.Snapshot) error {
	if err := c.readLive(snapshot); err != nil {
		return err
	}
	names := map[uint64]string{}
	audited := map[journal.Range]bool{}
	err := snapshot.States(func(state *record.State) error {
		info, root := state.GetEntry(), state.GetRoot().Journal()
		ref := Ref{Disk: info.GetName()}
		switch {
		case info.GetName() == "":
			return nil
		case info.GetDisk() == 0:
			names[info.GetId()] = info.GetName()
			c.report.Disks++
		default:
			ref = Ref{names[info.GetDisk()], info.GetName()}
			c.report.Checkpoints++
		}
		// Walking every checkpoint costs their number times their size, so it is kept for naming damage.
		if len(c.damaged) > 0 && len(c.report.Damage) < maxDamage || ref.Checkpoint == "" && !audited[root] {
			audited[root] = true
			c.walk(ref, state)
		}
		return c.stop()
	})
	if err != nil {
		return err
	}
	if len(c.damaged) > 0 && len(c.report.Damage) == 0 {
		c.add(Damage{Problem: fmt.Sprintf("the data at %v does not verify; only an import, an export or a pending delete holds it",
			c.damaged[0].Addr)})
	}
	if err = snapshot.Recount(c.e.trees, c.stop); errors.Is(err, index.ErrCorrupt) && len(c.damaged) > 0 {
		return nil // an unreadable node explains it
	}
	return err
}

// readLive reads every counted byte once, in the journal's order.
func (c *check) readLive(snapshot *index.Snapshot) error {
	var buf []byte
	return snapshot.Live(func(r journal.Range, _ int64) error {
		buf = slices.Grow(buf[:0], int(r.Len))[:r.Len]
		if c.e.journal.ReadAt(buf, r.Addr) != nil {
			c.narrow(r, buf)
		}
		c.report.Bytes += r.Len
		if c.progress != nil {
			c.progress(c.report.Bytes, snapshot.LiveBytes)
		}
		return c.stop()
	})
}

// narrow finds which parts of a range cannot be read.
func (c *check) narrow(r journal.Range, buf []byte) {
	for _, part := range r.Blocks() {
		if c.e.journal.ReadAt(buf[:part.Len], part.Addr) == nil {
			continue
		}
		if last := len(c.damaged) - 1; last >= 0 && c.damaged[last].Epoch == part.Epoch && c.damaged[last].End() == part.Offset {
			c.damaged[last].Len += part.Len
		} else if len(c.damaged) < maxDamagedSpans {
			c.damaged = append(c.damaged, part)
		}
	}
}

// hit returns the first damaged part of a range.
func (c *check) hit(r journal.Range) (journal.Range, bool) {
	i, _ := slices.BinarySearchFunc(c.damaged, r, func(d, r journal.Range) int {
		return cmp.Or(cmp.Compare(d.Epoch, r.Epoch), cmp.Compare(d.End()-1, r.Offset))
	})
	if r.Len == 0 || i == len(c.damaged) || !c.damaged[i].Overlaps(r) {
		return journal.Range{}, false
	}
	from := max(r.Offset, c.damaged[i].Offset)
	return r.Slice(from-r.Offset, min(r.End(), c.damaged[i].End())-from), true
}

// walk audits one tree, and names what the damaged bytes belong to.
func (c *check) walk(ref Ref, state *record.State) {
	t := c.e.trees.Open(storedRoot(state))
	audit := filesys.Audit{Fixed: kindOf(state.GetEntry()) == KindBlock}
	blame := func(key []byte, d Damage) {
		if d.Ref = ref; !audit.Fixed {
			d.Path, _ = c.e.view(&t).Path(max(Root, filesys.Owner(key))) // the path may be what is damaged
		}
		c.add(d)
	}
	whole := true
	unreadable := func(least []byte, err error) {
		whole = false
		blame(least, Damage{Problem: fmt.Sprintf("part of the disk's map cannot be read, from here on: %v", err)})
	}
	c.e.trees.Walk(storedRoot(state), tree.Walker{
		Unreadable: unreadable,
		Enter: func(node journal.Range, least []byte) bool {
			if _, ok := c.hit(node); ok { // the cache may hold it still
				unreadable(least, c.e.journal.ReadAt(make([]byte, node.Len), node.Addr))
				return false
			}
			return c.stop() == nil
		},
		Item: func(item tree.Item) {
			audit.Item(item)
			bad, ok := c.hit(item.Data)
			if !ok {
				return
			}
			d := Damage{Problem: fmt.Sprint(c.e.journal.ReadAt(make([]byte, bad.Len), bad.Addr))}
			if end, isExtent := filesys.ExtentEnd(item.Key); isExtent {
				d.Offset, d.Length = end-(item.Data.End()-bad.Offset), bad.Len
			}
			blame(item.Key, d)
		},
	})
	if err := audit.Finish(decodeTotals(state.GetTotals())); err != nil && whole && c.stop() == nil {
		c.add(Damage{Ref: ref, Problem: err.Error()})
	}
}
