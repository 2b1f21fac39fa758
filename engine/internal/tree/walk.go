package tree

import "github.com/coppicefs/coppice/engine/internal/address"

// Walker is told of everything in a stored tree, in key order.
type Walker struct {
	// Enter is asked before each node is read, and may skip it. The node holds keys from least on.
	Enter func(stored address.Range, least []byte) bool
	// Item is given each item.
	Item func(Item)
	// Unreadable is told of a node that cannot be loaded. The walk goes on after it.
	Unreadable func(least []byte, err error)
}

// Walk shows a stored tree to w.
func (s *Store) Walk(root Ref, w Walker) { s.walk(root, nil, w) }

func (s *Store) walk(ref Ref, least []byte, w Walker) {
	if ref.empty() || !w.Enter(ref.Stored(), least) {
		return
	}
	n, err := s.load(ref, true)
	if err != nil {
		w.Unreadable(least, err)
		return
	}
	for i := range n.slots {
		switch {
		case n.leaf():
			w.Item(n.item(i))
		case i == 0:
			s.walk(n.kids[0], least, w)
		default:
			s.walk(n.kids[i], n.key(i), w)
		}
	}
}
