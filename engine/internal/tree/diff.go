package tree

import "bytes"

// Diff visits, in order, each key whose item differs between two frozen trees, until visit fails. It skips the
// subtrees that they share, so it costs what changed.
func (s *Store) Diff(a, b Ref, visit func(key []byte) error) (err error) {
	left, right := frontierOf(a), frontierOf(b)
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

// diffItems takes the lesser of two frontiers' next items, or both if they have one key.
func diffItems(left, right *frontier, visit func(key []byte) error) error {
	l, r := left.item(), right.item()
	order := bytes.Compare(l.Key, r.Key)
	switch {
	case len(*right) == 0 || len(*left) > 0 && order < 0:
		left.skip()
		return visit(l.Key)
	case len(*left) == 0 || order > 0:
		right.skip()
		return visit(r.Key)
	}
	left.skip()
	right.skip()
	if l.Data != r.Data || !bytes.Equal(l.Value, r.Value) {
		return visit(l.Key)
	}
	return nil
}

// frontier is the unvisited part of a tree: the nodes on the way to its least key, each with its next slot.
type frontier []unvisited

type unvisited struct {
	*node
	next int
}

func frontierOf(root Ref) frontier {
	return frontier{{node: &node{level: maxLevel + 2, slots: make([]slot, 1), kids: []Ref{root}}}}
}

func (f frontier) top() *unvisited { return &f[len(f)-1] }

// level is that of the next subtree. It is negative if an item comes next, or nothing.
func (f frontier) level() int {
	if len(f) == 0 {
		return -1
	}
	return f.top().level - 1
}

func (f frontier) subtree() *Ref { return &f.top().kids[f.top().next] }

func (f frontier) item() Item {
	if len(f) == 0 {
		return Item{}
	}
	return f.top().item(f.top().next)
}

func (f *frontier) skip() {
	f.top().next++
	if f.top().next == len(f.top().slots) {
		*f = (*f)[:len(*f)-1]
	}
}

func (f *frontier) enter(s *Store) error {
	n, err := s.load(*f.subtree(), true)
	f.skip()
	if err == nil && len(n.slots) > 0 {
		*f = append(*f, unvisited{node: n})
	}
	return err
}
