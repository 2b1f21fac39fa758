package index

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// ledger adds up changes to reference counts in memory, where most of them cancel out, before they go into a batch.
type ledger struct {
	db    *pebble.DB
	nodes Nodes
	log   *slog.Logger

	uncounted journal.Addr              // The references from nodes before this have not been counted.
	unseen    journal.Addr              // No address from this one on has a stored count.
	grown     map[journal.Account]int64 // bytes that gained a count, less those that lost theirs

	data dataChanges
	leaf []journal.Range // a buffer for the ranges of one leaf
	// kept holds new references to old nodes. Most are cancelled by the release of the node's previous parent, and then
	// the node's count need not be read.
	kept     map[journal.Range]int64
	counts   map[journal.Range]*nodeCount
	newNodes int             // nodes whose count rose from zero
	pending  []journal.Range // references still to release
	cold     []journal.Range // nodes that could not be read without the bucket
	moved    bool
}

type nodeCount struct{ stored, now int64 }

func (l *ledger) count(node journal.Range) (c *nodeCount, err error) {
	c = l.counts[node]
	if c != nil {
		return c, nil
	}
	c = &nodeCount{}
	if node.Compare(l.unseen) < 0 {
		c.stored, err = readNode(l.db, node.Addr)
	}
	c.now, l.counts[node] = c.stored, c
	return c, err
}

// refs adds by to the counts of the data that a node refers to, and returns the node's children.
func (l *ledger) refs(node journal.Range, by int64) (children []journal.Range, err error) {
	l.leaf = l.leaf[:0]
	err = l.nodes.Refs(node, false,
		func(child journal.Range) { children = append(children, child) },
		func(data journal.Range) { l.leaf = append(l.leaf, data) })
	l.data.addLeaf(l.leaf, by)
	return children, err
}

// deferredData visits what a state's deferred edits point to.
func deferredData(state *record.State, visit func(journal.Range)) {
	for _, batch := range state.GetDeferred() {
		for edit := range tree.Batch(batch).Edits() {
			if edit.Data.Len > 0 {
				visit(edit.Data)
			}
		}
	}
}

// countedRefs is like refs, for a commit or a release. It skips an uncounted node. It logs and skips a damaged one,
// which would otherwise make every later commit fail.
func (l *ledger) countedRefs(node journal.Range, by int64) ([]journal.Range, error) {
	if node.Compare(l.uncounted) < 0 {
		return nil, nil
	}
	children, err := l.refs(node, by)
	if errors.Is(err, errs.ErrDamaged) {
		l.log.Error("references held by a damaged tree node are not counted", "error", err)
		return nil, nil
	}
	return children, err
}

// retain adds a reference to a node. One to an old node takes effect only at retainKept.
func (l *ledger) retain(node journal.Range) error {
	if l.kept != nil && node.Compare(l.unseen) < 0 {
		l.kept[node]++
		return nil
	}
	return l.addReferences(node, 1)
}

// retainKept follows release, and adds the references that it has not cancelled.
func (l *ledger) retainKept() error {
	kept := l.kept
	l.kept = nil
	maps.DeleteFunc(kept, func(_ journal.Range, references int64) bool { return references == 0 })
	nodes := slices.SortedFunc(maps.Keys(kept), func(a, b journal.Range) int { return a.Compare(b.Addr) })
	if err := l.readCounts(nodes); err != nil {
		return err
	}
	for _, node := range nodes {
		if err := l.addReferences(node, kept[node]); err != nil {
			return err
		}
	}
	return nil
}

// readCounts does for many old nodes, which are in order, what count does for one.
func (l *ledger) readCounts(nodes []journal.Range) (err error) {
	stored := cursor{db: l.db}
	defer func() { err = errors.Join(err, stored.close()) }()
	for _, node := range nodes {
		if l.counts[node] != nil {
			continue
		}
		c := &nodeCount{}
		err := stored.get(nodeKey(node.Addr), func(b []byte) (err error) {
			_, c.stored, err = decodeNode(node.Addr, b)
			return err
		})
		if err != nil {
			return err
		}
		c.now, l.counts[node] = c.stored, c
	}
	return nil
}

// addReferences raises a node's count. Its first reference counts its children too.
func (l *ledger) addReferences(node journal.Range, references int64) error {
	c, err := l.count(node)
	c.now += references
	if err != nil || c.now > references {
		return err
	}
	l.newNodes++
	children, err := l.countedRefs(node, 1)
	for i := 0; i < len(children) && err == nil; i++ {
		err = l.retain(children[i])
	}
	return err
}

// release drops pending references until it has freed budget nodes. It goes depth first, so that few references are
// left pending.
func (l *ledger) release(budget int) error {
	for len(l.pending) > 0 && budget > 0 {
		node := l.pending[len(l.pending)-1]
		l.pending = l.pending[:len(l.pending)-1]
		if l.kept[node] > 0 {
			l.kept[node]--
			continue
		}
		c, err := l.count(node)
		if err != nil {
			return err
		}
		if c.now == 1 {
			budget--
			children, err := l.countedRefs(node, -1)
			if errors.Is(err, errs.ErrCold) {
				l.cold = append(l.cold, node)
				continue
			}
			if err != nil {
				return err
			}
			l.nodes.Forget(node.Addr)
			l.pending = append(l.pending, children...)
		}
		c.now, l.moved = c.now-1, true
	}
	return nil
}

// countDown counts the references from up to budget of the uncounted nodes, newest first. A node is written after its
// children. So by the time that the pass reaches a node, everything that refers to it has been counted, and it has a
// count if it is live. Commits that run meanwhile need only skip the uncounted nodes.
func (l *ledger) countDown(downTo journal.Addr, budget int) error {
	var due []journal.Range // This holds every live, uncounted node from least up, in order.
	least := downTo
	err := eachNode(l.db, nodesBetween(downTo, l.uncounted).reversed(), func(node journal.Range, _ int64) error {
		due = append(due, node)
		if len(due) == budget {
			least = node.Addr
			return errStop
		}
		return nil
	})
	slices.Reverse(due)

	for ; err == nil && len(due) > 0 && budget > 0; budget-- {
		node := due[len(due)-1]
		children, err := l.refs(node, 1)
		if errors.Is(err, errs.ErrCold) {
			l.cold = append(l.cold, node)
			return nil
		}
		if err != nil {
			return err
		}
		due, l.uncounted, l.moved = due[:len(due)-1], node.Addr, true
		for _, child := range children {
			c, err := l.count(child)
			c.now++
			if err != nil {
				return err
			}
			if c.now == 1 && child.Compare(least) >= 0 {
				at, _ := slices.BinarySearchFunc(due, child.Addr, journal.Range.Compare)
				due = slices.Insert(due, at, child)
			}
		}
	}
	if err == nil && len(due) == 0 {
		l.uncounted, l.moved = least, true
	}
	return err
}

// writeCounts puts the net changes into the batch.
func (l *ledger) writeCounts(batch *pebble.Batch) error {
	for node, c := range l.counts {
		var err error
		switch key := nodeKey(node.Addr); {
		case c.now < 0:
			err = belowZero(node.Addr)
		case c.now == c.stored:
		case c.now == 0:
			l.grown[node.Account] -= node.Len
			err = batch.Delete(key, nil)
		case c.stored == 0:
			l.grown[node.Account] += node.Len
			fallthrough
		default:
			err = batch.Set(key, encodeNode(node, c.now), nil)
		}
		if err != nil {
			return err
		}
	}
	return l.writeWindows(batch)
}

func (l *ledger) writeWindows(batch *pebble.Batch) (err error) {
	stored := cursor{db: l.db}
	defer func() { err = errors.Join(err, stored.close()) }()
	for w, changes := range byWindow(l.data.take()) {
		if err := l.writeWindow(batch, &stored, w, changes); err != nil {
			return err
		}
	}
	return nil
}

func (l *ledger) writeWindow(batch *pebble.Batch, stored *cursor, w window, changes runs) error {
	key := w.key()
	var before runs
	if w.start.Compare(l.unseen) < 0 {
		err := stored.get(key, func(b []byte) (err error) {
			before, err = decodeRuns(b)
			return err
		})
		if err != nil {
			return err
		}
	}
	after, ok := sum(append(changes, before...))
	if !ok {
		return belowZero(w.start)
	}
	for _, r := range before {
		l.grown[r.account] -= r.to - r.from
	}
	for _, r := range after {
		l.grown[r.account] += r.to - r.from
	}
	if len(after) == 0 {
		return batch.Delete(key, nil)
	}
	return batch.Set(key, after.encode(), nil)
}

func belowZero(near journal.Addr) error {
	return fmt.Errorf("%w: a count near %v fell below zero", ErrCorrupt, near)
}
