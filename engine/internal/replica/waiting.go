package replica

import (
	"cmp"
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

// The bucket holds everything before a log's base, except for the spans in which tenants' data waits for their own
// buckets. Each node keeps those. This file is how one that lacks any gets them, and how a leader knows who has them.
//
// The spans of a later flush lie within those of an earlier one, or after it. So a node that holds the spans of one
// flush, and whose log reaches back to that flush, goes on holding all that waits until a snapshot moves its base.

// maxPiece is how much of a span is verified or copied at a time. Its blocks fit in one fetch.
const maxPiece = maxFetch / 2

// ErrNoSoundCopy is the error for waiting data that every member has been asked for in vain.
var ErrNoSoundCopy = errs.New(errs.ErrDamaged, "no replica has a sound copy of a tenant's waiting data")

// waiting is what a node knows of the waiting data. Group.mu guards it.
type waiting struct {
	flushedTo int64
	spans     []journal.Range
	bytes     int64
	// lacking is how many bytes have yet to be verified or copied. It is nil while that is not known.
	lacking *int64
	// snapshots counts those that the node has received.
	snapshots int
}

func (w *waiting) isHeld() bool { return w.lacking != nil && *w.lacking == 0 }

// SetWaiting is given the place of a flush, and the spans that it left waiting. It reports whether the node is known
// to hold all that waits.
func (g *Group) SetWaiting(flushedTo int64, spans []journal.Range) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	w := &g.waiting
	if flushedTo >= w.flushedTo {
		w.flushedTo, w.spans, w.bytes = flushedTo, spans, lengthOf(spans)
	}
	if w.lacking == nil && g.reaches(w.flushedTo) {
		w.lacking = new(lengthOf(g.waitingBeforeBase()))
	}
	return w.isHeld()
}

func lengthOf(spans []journal.Range) (total int64) {
	for _, span := range spans {
		total += span.Len
	}
	return total
}

// waitingBeforeBase returns, in pieces, the waiting data that is not in the log. The caller holds mu.
func (g *Group) waitingBeforeBase() (pieces []journal.Range) {
	base := journal.Position{Byte: g.log.base.GetPoint().GetPlace()}.Addr().Offset
	for _, span := range g.waiting.spans {
		length := min(span.Len, base-span.Offset)
		for done := int64(0); done < length; done += maxPiece {
			pieces = append(pieces, span.Slice(done, min(maxPiece, length-done)))
		}
	}
	return pieces
}

// OnLoss says what CopyWaiting does about data of which no member has a sound copy.
type OnLoss int

const (
	// RequireAll fails with ErrNoSoundCopy.
	RequireAll OnLoss = iota
	// SkipLost goes on without it.
	SkipLost
)

// CopyWaiting verifies the waiting data before the log's base, and copies from other members whatever the files lack.
func (g *Group) CopyWaiting(ctx context.Context, onLoss OnLoss) error {
	g.mu.Lock()
	pieces, snapshots, reaches := g.waitingBeforeBase(), g.waiting.snapshots, g.reaches(g.waiting.flushedTo)
	g.mu.Unlock()
	if !reaches {
		return ErrCompacted
	}
	setLacking := func(bytes int64) {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.waiting.snapshots == snapshots {
			g.waiting.lacking = &bytes
		}
	}
	c, left := g.newCopier(), lengthOf(pieces)
	for _, piece := range pieces {
		err := cmp.Or(ctx.Err(), c.copy(ctx, piece))
		if err != nil && (onLoss != SkipLost || !errors.Is(err, ErrNoSoundCopy)) {
			g.node.warn("this node cannot lead until it has copied tenants' waiting data", "error", err)
			return err
		}
		left -= piece.Len
		setLacking(left)
	}
	setLacking(0)
	return nil
}

// repairWaiting mends the block at an offset, if it holds waiting data.
func (g *Group) repairWaiting(offset int64) error {
	block := journal.Range{Addr: journal.Addr{Offset: offset / address.BlockSize * address.BlockCapacity}}
	block.Len = address.BlockCapacity
	var parts []journal.Range
	g.mu.Lock()
	for _, span := range g.waiting.spans {
		block.Epoch = span.Epoch
		if span.Overlaps(block) {
			parts = append(parts, span.Clip(block.Addr, block.Next()))
		}
	}
	g.mu.Unlock()
	if len(parts) == 0 {
		return ErrCompacted
	}
	c := g.newCopier()
	for _, part := range parts {
		if err := c.copy(g.life, part); err != nil {
			return err
		}
	}
	return nil
}

// copier fills the files from other members.
type copier struct {
	g *Group
	// sources are the other members. The last that was of use comes first.
	sources memberList
	// isMember is set if the member list has this node, and so is recent enough to have every node with a copy.
	isMember bool
}

func (g *Group) newCopier() *copier {
	members := g.latestMembers()
	others := members.where(func(m *Member) bool { return m.GetId() != g.id })
	return &copier{g: g, sources: others, isMember: members.withID(g.id) != nil}
}

// copy makes the files hold a piece of a span.
func (c *copier) copy(ctx context.Context, piece journal.Range) error {
	lacking, err := c.g.files.Adopt(piece)
	if err != nil || len(lacking) == 0 {
		return err
	}
	var failure error
	for i, source := range c.sources {
		lacking, err = c.copyFrom(ctx, source, lacking)
		if err == nil && len(lacking) == 0 {
			c.sources[0], c.sources[i] = source, c.sources[0]
			return nil
		}
		failure = cmp.Or(failure, err)
	}
	if !c.isMember {
		failure = cmp.Or(failure, errs.New(errs.ErrBusy, "none of the members that it knows has a copy"))
	}
	return cmp.Or(failure, ErrNoSoundCopy)
}

// copyFrom returns the parts that the files still lack, whether or not it fails.
func (c *copier) copyFrom(ctx context.Context, source *Member, parts []journal.Range) (rest []journal.Range, _ error) {
	runs, _ := c.g.Lineage()
	for i, part := range parts {
		from, to := journal.BlocksOf(part)
		blocks := make([]byte, to-from)
		var lacking []journal.Range
		err := c.g.node.fetch(ctx, source.GetAddress(), blocks, from, runs.OfEpoch(part.Epoch.Number()))
		if err == nil {
			lacking, err = c.g.files.Fill(part, blocks)
		}
		if err != nil {
			rest = append(rest, parts[i:]...)
			return rest, errs.New(errs.ErrBusy, "copy from node %s: %w", source.GetName(), err)
		}
		rest = append(rest, lacking...)
	}
	return rest, nil
}
