package engine

import (
	"errors"
	"slices"
	"sort"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

const maxDamagedSpans = 1 << 20

// damagedSpan is live bytes that cannot be read.
type damagedSpan struct {
	journal.Range
	cause error
}

// verifyBytes finds the live bytes that cannot be read: in the bucket as far as it goes, then in the journal.
func (c *check) verifyBytes(snapshot *index.Snapshot, held packs.Contents) error {
	c.total = snapshot.Applied.GetLiveBytes()
	usage, err := snapshot.Usage()
	homes := map[journal.Home]bool{0: true}
	for account := range usage {
		homes[account.Home()] = true
	}
	var duties []packs.Duty
	for id := range homes {
		if h := c.e.homeOf(id); h == nil {
			duties = append(duties, packs.Duty{Home: id, To: held.Mark})
		} else if err == nil && !h.settings().GetLeaving() {
			err = c.auditHome(snapshot, h, held.Mark)
		}
		if err == nil {
			err = c.verifyLocal(snapshot, id, held.Mark)
		}
	}
	if err == nil {
		err = c.e.packs.Audit(c.ctx, snapshot, duties, c.opts.Deep || c.e.inFolder(), c)
	}
	slices.SortFunc(c.damaged, func(a, b damagedSpan) int { return a.Compare(b.Addr) })
	return err
}

func (c *check) verifyLocal(snapshot *index.Snapshot, home journal.Home, held packs.Mark) (err error) {
	var buf []byte
	for i := 0; i < len(record.Lanes) && err == nil; i++ {
		shelf := record.Shelf{Home: home, Lane: record.Lanes[i]}
		err = snapshot.Live(shelf, held.Limit(shelf.Lane), journal.Last, func(r journal.Range) error {
			if buf = slices.Grow(buf[:0], int(r.Len))[:r.Len]; c.e.journal.ReadAt(buf, r.Addr) == nil {
				c.Sound(r.Len)
			} else {
				c.Unreadable(r, nil)
			}
			return c.stop()
		})
	}
	return err
}

// auditHome verifies a tenant's own bucket, and what waits for it in the server's.
func (c *check) auditHome(snapshot *index.Snapshot, h *home, held packs.Mark) error {
	id := h.id.Home()
	reach := c.e.flushed().Reach(id)
	if reach.Position.Byte >= held.Position.Byte {
		reach = held
	} else if err := c.e.packs.Audit(c.ctx, snapshot, []packs.Duty{{Home: id, From: reach, To: held}}, c.opts.Deep, waitingAudit{c, id, reach}); err != nil {
		return err
	}
	own, err := h.connect(c.ctx, false)
	if err != nil {
		return h.note(err)
	}
	return own.Audit(c.ctx, snapshot, []packs.Duty{{Home: id, To: reach}}, c.opts.Deep, c)
}

// waitingAudit does not miss bytes that have gone to their tenant's bucket during the check.
type waitingAudit struct {
	*check
	home  journal.Home
	reach packs.Mark
}

func (w waitingAudit) Unreadable(r journal.Range, cause error) {
	if w.e.flushed().Reach(w.home) == w.reach {
		w.check.Unreadable(r, cause)
	}
}

// Sound is part of packs.Auditor.
func (c *check) Sound(bytes int64) {
	if c.report.Bytes += bytes; c.opts.Progress != nil {
		c.opts.Progress(c.report.Bytes, c.total)
	}
}

// Unreadable is part of packs.Auditor. The journal may still have some of the bytes.
func (c *check) Unreadable(r journal.Range, inBucket error) {
	for _, part := range r.Blocks() {
		cause := c.e.journal.ReadAt(make([]byte, part.Len), part.Addr)
		if cause == nil {
			c.Flawed(inBucket)
			continue
		} else if errors.Is(cause, journal.ErrTrimmed) && inBucket != nil {
			cause = inBucket
		}
		if last := len(c.damaged) - 1; last >= 0 && c.damaged[last].Next() == part.Addr {
			c.damaged[last].Len += part.Len
		} else if len(c.damaged) < maxDamagedSpans {
			c.damaged = append(c.damaged, damagedSpan{part, cause})
		}
	}
}

// Flawed is part of packs.Auditor.
func (c *check) Flawed(cause error) {
	if cause != nil && !c.flaws[cause.Error()] && len(c.flaws) < maxDamage {
		c.flaws[cause.Error()] = true
		c.add(Damage{Problem: cause.Error() + "; nothing is lost yet, and gc repairs it"})
	}
}

// hit returns the first damaged part of a range.
func (c *check) hit(r journal.Range) (damagedSpan, bool) {
	i := sort.Search(len(c.damaged), func(i int) bool { return c.damaged[i].Next().Compare(r.Addr) > 0 })
	if r.Len == 0 || i == len(c.damaged) || !c.damaged[i].Overlaps(r) {
		return damagedSpan{}, false
	}
	return damagedSpan{c.damaged[i].Clip(r.Addr, r.Next()), c.damaged[i].cause}, true
}
