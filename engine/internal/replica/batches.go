package replica

import (
	"context"
	"errors"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file reads the log back, and lets go of it.

// ErrCompacted is for a part of the log that only the bucket has now.
var ErrCompacted = errs.New(errs.ErrStale, "the log no longer reaches back that far")

// Reader returns the journal as a follower has it.
func (g *Group) Reader() *journal.Journal { return g.files.Reader(g) }

// Files returns the journal's files, to read without repairing them.
func (g *Group) Files() *journal.Copy { return g.files }

// Fail is part of journal.Replicas.
func (g *Group) Fail(err error) { g.fail(err) }

// Reaches reports whether the log holds every change after an offset.
func (g *Group) Reaches(offset int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.reaches(offset)
}

func (g *Group) reaches(offset int64) bool {
	return max(offset, g.cluster.GetGenesis()) >= g.log.base.GetPoint().GetPlace()
}

// HasCommitAfter reports whether the log has a commit record after an offset, whether or not a majority has it too.
func (g *Group) HasCommitAfter(offset int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	commits := g.commitsBetween(g.log.baseIndex(), g.log.last.Index)
	return len(commits) > 0 && g.log.at(commits[len(commits)-1]).Start >= offset
}

func (g *Group) commitsBetween(after, upTo uint64) []uint64 {
	from, _ := slices.BinarySearch(g.log.commits, after+1)
	to, _ := slices.BinarySearch(g.log.commits, upTo+1)
	return g.log.commits[from:max(from, to)]
}

// span is whole batches.
type span struct{ start, end int64 }

// ReplayCommits passes on the committed commit records after an offset, and perhaps some ops.
func (g *Group) ReplayCommits(after int64, replay journal.Replayer) error {
	return g.replay(after, replay, func(before uint64) (spans []span) {
		for _, index := range g.commitsBetween(before, g.applied) {
			b := g.log.at(index)
			spans = append(spans, span{b.Start, b.End})
		}
		return spans
	})
}

// Replay passes on every committed op and commit record after an offset.
func (g *Group) Replay(after int64, replay journal.Replayer) error {
	return g.replay(after, replay, func(before uint64) (spans []span) {
		for before < g.applied {
			start := g.log.at(before).End
			before = min(max(g.log.endingBy(start+maxMessage), before+1), g.applied)
			spans = append(spans, span{start, g.log.at(before).End})
		}
		return spans
	})
}

// replay passes on the records in the spans that choose returns. It calls choose under mu, with the index of the last
// batch that ends by the given offset.
func (g *Group) replay(after int64, replay journal.Replayer, choose func(before uint64) []span) error {
	g.mu.Lock()
	spans, reaches := choose(g.log.endingBy(after)), g.reaches(after)
	g.mu.Unlock()
	if !reaches {
		return ErrCompacted
	}
	var buf []byte
	for _, s := range spans {
		buf = slices.Grow(buf[:0], int(s.end-s.start))[:s.end-s.start]
		_, err := g.read(buf, s.start)
		if err != nil && !g.Reaches(after) {
			return ErrCompacted
		}
		if err != nil {
			return err
		}
		if err := g.files.Replay(buf, s.start, after, replay); err != nil {
			return err
		}
	}
	return nil
}

// read fills p with whole batches, verified, and repaired if need be.
func (g *Group) read(p []byte, start int64) ([]journal.Batch, error) {
	for repaired := int64(-1); ; {
		if err := g.files.Read(p, start); err != nil {
			return nil, err
		}
		batches, err := g.files.Verify(p, start)
		if !errors.Is(err, errs.ErrDamaged) {
			return batches, err
		}
		damaged := start
		if len(batches) > 0 {
			damaged = batches[len(batches)-1].End
		}
		if damaged == repaired || g.Repair(damaged) != nil {
			return nil, err
		}
		repaired = damaged
	}
}

// compaction asks the writer to store a new base.
type compaction struct {
	base *Base
	done chan struct{}
}

// Release says that the bucket and the index hold everything before logFrom, so the log may drop it. The files may
// also drop what lies before filesFrom, except for the segments whose starts are in keep.
func (g *Group) Release(logFrom, filesFrom int64, keep map[int64]bool) error {
	g.mu.Lock()
	before := g.log.baseIndex()
	b := g.log.at(max(before, min(g.log.endingBy(logFrom), g.applied)))
	members, err := g.log.membersAt(b.Index)
	base := &Base{Members: members.GetMembers(), Settings: members.GetSettings(), Lineage: g.log.lineage.Before(b.End)}
	g.mu.Unlock()
	if err == nil && b.Index > before {
		err = g.compact(b, base)
	}
	if err != nil {
		return err
	}
	return g.files.Trim(min(filesFrom, g.node.storedBase().GetPoint().GetPlace()), keep)
}

// compact makes a batch the log's base. It is given all of that base but its point.
func (g *Group) compact(b journal.Batch, base *Base) error {
	batches, err := g.read(make([]byte, b.End-b.Start), b.Start) // for its Ops
	if errors.Is(err, errs.ErrDamaged) {
		return nil // a later batch will do
	}
	if err != nil {
		return err
	}
	base.Point = pointOf(batches[0])
	c := compaction{base, make(chan struct{})}
	g.mu.Lock()
	held := g.log.holds(b.Index, b.Term)
	if held {
		g.log.compact(c.base)
	}
	g.mu.Unlock()
	if !held {
		return nil
	}
	select {
	case g.writer.lock <- struct{}{}:
		g.writer.runAndUnlock(func() error { return g.writer.compact(c) })
	case g.writer.compactions <- c:
		<-c.done
	case <-g.life.Done():
	}
	return context.Cause(g.life)
}
