// Package tree is the copy-on-write B+tree that holds a disk. Keys and values are bytes, and an
// item may also point to data in the journal.
//
// What must hold:
//   - A node changes in place only while one Tree owns it. Freeze ends that ownership for all of a
//     tree's nodes at once, which is why a checkpoint costs the same for any tree.
//   - Prepare may fail but changes nothing that a reader can see. Apply cannot fail. So a change
//     is journalled between the two, and never half happens.
//
// A Tree's caller must not let a change run concurrently with a read or with Freeze. A Store, and any frozen Ref, are
// safe for concurrent use.
package tree

import (
	"bytes"
	"slices"
)

// Tree is a writable B+tree, which may share nodes with other trees.
type Tree struct {
	store *Store
	root  Ref
	owner uint64
	waits bool
	known *keyRanges // set if the tree is partial
}

// Waiting returns a read-only copy of the tree, whose reads wait for the bucket instead of failing with Cold.
func (t *Tree) Waiting() *Tree { return &Tree{store: t.store, root: t.root, waits: true} }

func (t *Tree) load(ref Ref) (*node, error) { return t.store.load(ref, t.waits) }

// Open returns a tree that starts as the frozen root.
func (s *Store) Open(root Ref) Tree { return Tree{store: s, root: root, owner: s.owners.Add(1)} }

// Freeze returns the present state, which later changes leave alone. Reads may run concurrently with it.
func (t *Tree) Freeze() Ref {
	t.owner = t.store.owners.Add(1)
	return t.root
}

// Mapped is the total length of the Data of the tree's items.
func (t *Tree) Mapped() int64 { return t.root.mapped }

// Get returns the item with the given key. Its bytes are valid until the tree next changes.
func (t *Tree) Get(key []byte) (Item, bool, error) {
	if t.known != nil && t.known.end(key) == nil {
		return Item{}, false, Unknown{slices.Clone(key)}
	}
	n, err := t.load(t.root)
	for err == nil && !n.leaf() {
		n, err = t.load(n.children[n.childIndex(key)])
	}
	if err != nil {
		return Item{}, false, err
	}
	if i, ok := n.search(key); ok {
		return n.item(i), true, nil
	}
	return Item{}, false, nil
}

// Scan visits, in order, the items whose key is at least from and less than to, until visit
// returns false.
func (t *Tree) Scan(from, to []byte, visit func(Item) bool) error {
	if t.known != nil {
		return t.scanKnown(from, to, visit)
	}
	_, err := t.scan(t.root, from, to, visit)
	return err
}

func (t *Tree) scan(ref Ref, from, to []byte, visit func(Item) bool) (more bool, err error) {
	n, err := t.load(ref)
	if err != nil {
		return false, err
	}
	if n.leaf() {
		for i, _ := n.search(from); i < len(n.slots); i++ {
			if item := n.item(i); bytes.Compare(item.Key, to) >= 0 || !visit(item) {
				return false, nil
			}
		}
		return true, nil
	}
	for i := n.childIndex(from); i < len(n.children); i++ {
		if bytes.Compare(n.key(i), to) >= 0 {
			return false, nil
		}
		if more, err := t.scan(n.children[i], from, to, visit); !more {
			return false, err
		}
	}
	return true, nil
}

// Prepare takes ownership of every node that the batch will touch.
func (t *Tree) Prepare(b Batch) error {
	for e := range b.Edits() {
		if err := t.makePathWritable(e.Key); err != nil {
			return err
		}
		if e.Until != nil {
			if err := t.makePathWritable(e.Until); err != nil {
				return err
			}
		}
	}
	return nil
}

// Apply makes the edits of a batch that was just prepared. Nodes are removed and merged only at
// the end, so until then every key leads down a prepared path.
func (t *Tree) Apply(b Batch) { t.apply(b, true) }

// ApplyWithoutCopying is Apply, but merges a small node only with a sibling that the tree already owns. So the tree
// keeps sharing every node that Prepare did not copy.
func (t *Tree) ApplyWithoutCopying(b Batch) { t.apply(b, false) }

func (t *Tree) apply(b Batch, mayCopy bool) {
	deleted := false
	for e := range b.Edits() {
		if e.Until != nil {
			t.deleteRange(&t.root, e.Key, e.Until)
			deleted = true
		} else if minKey, right := t.put(&t.root, e.Item); !right.empty() {
			root := &node{level: t.writableNode(t.root).level + 1, owner: t.owner}
			root.insertChild(0, nil, t.root)
			root.insertChild(1, minKey, right)
			t.root = draftRef(root)
		}
	}
	t.store.dirty.Add(2 * int64(len(b)))
	if deleted {
		t.shrink(b, mayCopy)
	}
}

// writableNode returns the node if this tree may change it in place.
func (t *Tree) writableNode(ref Ref) *node {
	if n, _ := ref.resolve(); n != nil && n.owner == t.owner {
		return n
	}
	return nil
}

func (t *Tree) makeWritable(ref *Ref) (*node, error) {
	if n := t.writableNode(*ref); n != nil {
		return n, nil
	}
	shared, err := t.load(*ref)
	if err != nil {
		return nil, err
	}
	n := shared.copyFrom(0, t.owner)
	*ref = draftRef(n)
	t.store.dirty.Add(n.memory())
	return n, nil
}

func (t *Tree) makePathWritable(key []byte) error {
	n, err := t.makeWritable(&t.root)
	for err == nil && !n.leaf() {
		n, err = t.makeWritable(&n.children[n.childIndex(key)])
	}
	return err
}

// put adds an item below ref. If that splits the node, it returns the new right sibling.
func (t *Tree) put(ref *Ref, item Item) (minKey []byte, right Ref) {
	n := t.writableNode(*ref)
	i, exact := n.search(item.Key)
	switch {
	case !n.leaf():
		if !exact {
			i--
		}
		before := n.children[i].mapped
		minKey, right = t.put(&n.children[i], item)
		ref.mapped += n.children[i].mapped + right.mapped - before
		i++
		if !right.empty() {
			n.insertChild(i, minKey, right)
		}
	case exact:
		ref.mapped += item.Data.Len - n.slots[i].data.Len
		n.replace(i, item)
	default:
		ref.mapped += item.Data.Len
		n.insert(i, item)
	}
	if !n.overfull() {
		return nil, Ref{}
	}

	at := n.splitPoint(i)
	sibling := n.copyFrom(at, t.owner)
	minKey, right = slices.Clone(n.key(at)), draftRef(sibling)
	n.remove(at, len(n.slots))
	n.buildHints() // The keys that stay may share more.
	ref.mapped -= right.mapped
	t.store.dirty.Add(sibling.memory())
	return minKey, right
}

// deleteRange drops whole subtrees without loading them; the next commit releases what they hold.
// A nil bound lies outside the subtree.
func (t *Tree) deleteRange(ref *Ref, from, to []byte) {
	n := t.writableNode(*ref)
	first, end := 0, len(n.slots) // the slots to drop whole
	switch {
	case n.leaf():
		first, _ = n.search(from)
		if to != nil {
			end, _ = n.search(to)
		}
	case from != nil && to != nil && n.childIndex(from) == n.childIndex(to):
		t.deleteRange(&n.children[n.childIndex(from)], from, to)
		end = 0
	default:
		if from != nil {
			first = n.childIndex(from) + 1
			t.deleteRange(&n.children[first-1], from, nil)
		}
		if to != nil {
			end = n.childIndex(to)
			t.deleteRange(&n.children[end], nil, to)
		}
	}
	n.remove(first, end)
	ref.mapped = n.mapped()
}
