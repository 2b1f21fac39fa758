package tree

import "bytes"

// Diff visits, in order, each key whose item differs between two frozen trees, until visit fails. It skips the
// subtrees that they share, so it costs what changed.
func (s *Store) Diff(a, b Ref, visit func(key []byte) error) error {
	left, right := frontier{{ref: a, level: maxLevel + 1}}, frontier{{ref: b, level: maxLevel + 1}}
	for len(left)+len(right) > 0 {
		var err error
		switch l, r := left.peek(), right.peek(); {
		case l.level >= 0 && r.level >= 0 && l.ref.Same(r.ref):
			left.pop()
			right.pop()
		case l.level >= 0 && l.level >= r.level:
			err = left.expand(s)
		case r.level >= 0:
			err = right.expand(s)
		case len(right) == 0 || len(left) > 0 && bytes.Compare(l.item.Key, r.item.Key) < 0:
			err = visit(left.pop().item.Key)
		case len(left) == 0 || bytes.Compare(l.item.Key, r.item.Key) > 0:
			err = visit(right.pop().item.Key)
		default:
			left.pop()
			right.pop()
			if l.item.Data != r.item.Data || !bytes.Equal(l.item.Value, r.item.Value) {
				err = visit(l.item.Key)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// frontier is the unvisited part of a tree, with the least keys last.
type frontier []unvisited

// unvisited is a subtree, or an item if its level is negative.
type unvisited struct {
	level int
	ref   Ref
	item  Item
}

func (f *frontier) peek() unvisited {
	if len(*f) == 0 {
		return unvisited{level: -1}
	}
	return (*f)[len(*f)-1]
}

func (f *frontier) pop() unvisited {
	next := f.peek()
	*f = (*f)[:len(*f)-1]
	return next
}

func (f *frontier) expand(s *Store) error {
	n, err := s.load(f.pop().ref, true)
	if err != nil {
		return err
	}
	for i := len(n.slots) - 1; i >= 0; i-- {
		next := unvisited{level: n.level - 1, item: n.item(i)}
		if !n.leaf() {
			next.ref = n.kids[i]
		}
		*f = append(*f, next)
	}
	return nil
}
