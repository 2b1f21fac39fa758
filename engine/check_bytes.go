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
	err := c.e.packs.Audit(c.ctx, snapshot, held, c.opts.Deep || c.e.inFolder(), c)
	var buf []byte
	for _, lane := range record.Lanes {
		if err != nil {
			return err
		}
		err = snapshot.Live(lane, held.Limit(lane), journal.Last, func(r journal.Range) error {
			if buf = slices.Grow(buf[:0], int(r.Len))[:r.Len]; c.e.journal.ReadAt(buf, r.Addr) == nil {
				c.Sound(r.Len)
			} else {
				c.Unreadable(r, nil)
			}
			return c.stop()
		})
	}
	slices.SortFunc(c.damaged, func(a, b damagedSpan) int { return a.Compare(b.Addr) })
	return err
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
