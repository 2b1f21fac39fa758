package tree

import (
	"bytes"

	"github.com/coppicefs/coppice/internal/disk/address"
)

// Walker receives everything in a stored tree, in key order.
type Walker struct {
	// From is the least key to visit.
	From []byte
	// Background keeps the walk from adding nodes to the cache, and makes those that are only in a bucket unreadable.
	Background bool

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
	n, err := s.loadForWalk(ref, w.Background)
	if err != nil {
		w.Unreadable(minKey, err)
		return
	}
	for i := range n.slots {
		switch {
		case n.leaf():
			if bytes.Compare(n.key(i), w.From) >= 0 {
				w.Item(n.item(i))
			}
		case i+1 < len(n.slots) && bytes.Compare(n.key(i+1), w.From) <= 0:
		case i == 0:
			s.walk(n.children[0], minKey, w)
		default:
			s.walk(n.children[i], n.key(i), w)
		}
	}
}

func (s *Store) loadForWalk(ref Ref, background bool) (*node, error) {
	if !background {
		return s.load(ref, true)
	}
	if n, ok := s.cache.Peek(ref.Stored().Addr); ok {
		return n, nil
	}
	return s.read(ref.Stored(), false)
}

// Expand visits what the top node of a frozen subtree holds: an interior node's children, or a leaf's items. It may
// wait for the bucket.
func (s *Store) Expand(ref Ref, child func(Ref), item func(Item)) error {
	n, err := s.load(ref, true)
	if err != nil {
		return err
	}
	for i := range n.slots {
		if n.leaf() {
			item(n.item(i))
		} else {
			child(n.children[i])
		}
	}
	return nil
}
