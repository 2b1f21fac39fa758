package index

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// changesPerPass is how many references to data a Release gathers before it looks their counts up.
const changesPerPass = 1 << 16

// Release works out what dropping some trees would free, and changes nothing. It reads only the nodes that would be
// freed, and remembers only the counts that it has lowered without reaching zero.
type Release struct {
	// Freed counts the bytes so far, of nodes and of data.
	Freed int64

	snapshot *Snapshot
	nodes    Nodes
	earlier  *Release // one whose trees count as gone already, or nil
	nodeLeft map[journal.Addr]int64
	dataLeft map[window]runs
	pending  []dataChange
}

// NewRelease returns a Release that has dropped nothing.
func (s *Snapshot) NewRelease(nodes Nodes) *Release {
	return &Release{snapshot: s, nodes: nodes, nodeLeft: map[journal.Addr]int64{}, dataLeft: map[window]runs{}}
}

// Then returns a Release that starts where this one has got to, and leaves this one as it is.
func (r *Release) Then() *Release {
	next := r.snapshot.NewRelease(r.nodes)
	next.earlier = r
	return next
}

// Drop releases the trees of some catalog entries. After a failure, Freed is a lower bound.
func (r *Release) Drop(ctx context.Context, ids ...uint64) error {
	for _, id := range ids {
		root, err := r.snapshot.Root(id)
		if err == nil && root.Len > 0 {
			err = r.dropNode(ctx, root)
		}
		if err != nil {
			return errors.Join(err, r.dropPending())
		}
	}
	return r.dropPending()
}

func (r *Release) dropNode(ctx context.Context, node journal.Range) error {
	references, err := r.referencesTo(node.Addr)
	if err != nil {
		return err
	}
	if references > 1 {
		r.nodeLeft[node.Addr] = references - 1
		return nil
	}
	delete(r.nodeLeft, node.Addr)
	r.Freed += node.Len
	if err := ctx.Err(); err != nil {
		return err
	}
	var children []journal.Range
	err = r.nodes.Refs(node, true,
		func(child journal.Range) { children = append(children, child) },
		func(data journal.Range) { r.pending = append(r.pending, dataChange{data, -1}) })
	if err == nil && len(r.pending) >= changesPerPass {
		err = r.dropPending()
	}
	for i := 0; i < len(children) && err == nil; i++ {
		err = r.dropNode(ctx, children[i])
	}
	return err
}

func (r *Release) referencesTo(node journal.Addr) (int64, error) {
	for at := r; at != nil; at = at.earlier {
		if left, lowered := at.nodeLeft[node]; lowered {
			return left, nil
		}
	}
	return readNode(r.snapshot.db, node)
}

func (r *Release) dropPending() (err error) {
	stored := cursor{db: r.snapshot.db}
	defer func() { err = errors.Join(err, stored.close()) }()
	pending := r.pending
	r.pending = nil
	for w, changes := range byWindow(pending) {
		before, err := r.countsIn(&stored, w)
		if err != nil {
			return err
		}
		dropped := changes.bytes()
		after, ok := sum(append(changes, before...))
		if !ok {
			return belowZero(w.start)
		}
		freed := before.bytes() - after.bytes()
		r.Freed += freed
		if freed < dropped { // Otherwise none of those bytes can come up again.
			r.dataLeft[w] = after
		}
	}
	return nil
}

func (r *Release) countsIn(stored *cursor, w window) (counts runs, err error) {
	for at := r; at != nil; at = at.earlier {
		if left, lowered := at.dataLeft[w]; lowered {
			return left, nil
		}
	}
	err = stored.get(w.key(), func(b []byte) (err error) {
		counts, err = decodeRuns(b)
		return err
	})
	return counts, err
}

func (rs runs) bytes() (total int64) {
	for _, r := range rs {
		total += r.to - r.from
	}
	return total
}
