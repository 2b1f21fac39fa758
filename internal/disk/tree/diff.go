package tree

import "bytes"

// Diff visits, in order, each key whose item differs between two frozen trees, until visit fails. It skips the subtrees
// that they share, so its cost is proportional to the changes.
func (s *Store) Diff(a, b Ref, visit func(key []byte) error) error {
	return s.DiffItems(a, b, func(inA, inB Item) error {
		if inA.Key == nil {
			return visit(inB.Key)
		}
		return visit(inA.Key)
	})
}

// DiffItems is Diff, but visits each tree's item. That of a tree which lacks the key is zero.
func (s *Store) DiffItems(a, b Ref, visit func(inA, inB Item) error) (err error) {
	left, right := newCursor(a), newCursor(b)
	for len(left)+len(right) > 0 && err == nil {
		switch l, r := left.level(), right.level(); {
		case l >= 0 && r >= 0 && left.subtree().Same(*right.subtree()):
			left.skip()
			right.skip()
		case l >= 0 && l >= r:
			err = left.enter(s)
		case r >= 0:
			err = right.enter(s)
		default:
			err = diffItems(&left, &right, visit)
		}
	}
	return err
}

// diffItems consumes the lesser of two cursors' next items, or both if their keys are equal, and visits the key if the
// trees differ there.
func diffItems(left, right *cursor, visit func(l, r Item) error) error {
	l, r := left.item(), right.item()
	order := bytes.Compare(l.Key, r.Key)
	switch {
	case len(*right) == 0 || len(*left) > 0 && order < 0:
		left.skip()
		return visit(l, Item{})
	case len(*left) == 0 || order > 0:
		right.skip()
		return visit(Item{}, r)
	}
	left.skip()
	right.skip()
	if l.Data != r.Data || !bytes.Equal(l.Value, r.Value) {
		return visit(l, r)
	}
	return nil
}

// cursor is a position in a tree: the nodes on the path to the least unvisited key, each with its next slot.
type cursor []cursorLevel

type cursorLevel struct {
	*node
	next int
}

func newCursor(root Ref) cursor {
	return cursor{{node: &node{level: maxLevel + 2, slots: make([]slot, 1), children: []Ref{root}}}}
}

func (f cursor) top() *cursorLevel { return &f[len(f)-1] }

// level returns the level of the next subtree. It is negative if an item comes next, or if the tree has ended.
func (f cursor) level() int {
	if len(f) == 0 {
		return -1
	}
	return f.top().level - 1
}

func (f cursor) subtree() *Ref { return &f.top().children[f.top().next] }

func (f cursor) item() Item {
	if len(f) == 0 {
		return Item{}
	}
	return f.top().item(f.top().next)
}

func (f *cursor) skip() {
	f.top().next++
	if f.top().next == len(f.top().slots) {
		*f = (*f)[:len(*f)-1]
	}
}

func (f *cursor) enter(s *Store) error {
	n, err := s.load(*f.subtree(), true)
	f.skip()
	if err == nil && len(n.slots) > 0 {
		*f = append(*f, cursorLevel{node: n})
	}
	return err
}
