package tree

import "github.com/coppicefs/coppice/engine/internal/address"

// Walker receives everything in a stored tree, in key order.
type Walker struct {
	// Enter is called before each node is read, and returns false to skip it. No key in the node is below minKey.
	Enter func(stored address.Range, minKey []byte) bool
	// Item is called for each item.
	Item func(Item)
	// Unreadable is called for a node that cannot be loaded. The walk continues after it.
	Unreadable func(minKey []byte, err error)
}

// Walk passes a stored tree's nodes and items to w.
func (s *Store) Walk(root Ref, w Walker) { s.walk(root, nil, w) }

func (s *Store) walk(ref Ref, minKey []byte, w Walker) {
	if ref.empty() || !w.Enter(ref.Stored(), minKey) {
		return
	}
	n, err := s.load(ref, true)
	if err != nil {
		w.Unreadable(minKey, err)
		return
	}
	for i := range n.slots {
		switch {
		case n.leaf():
			w.Item(n.item(i))
		case i == 0:
			s.walk(n.children[0], minKey, w)
		default:
			s.walk(n.children[i], n.key(i), w)
		}
	}
}
