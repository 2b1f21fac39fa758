package tree

// shrink removes and merges the nodes that a batch's deletes left empty or small. It affects only
// the tree's shape, so a sibling that cannot be loaded is left alone. So is one that the tree does not
// own, unless it may be copied.
func (t *Tree) shrink(b Batch, mayCopy bool) {
	for e := range b.Edits() {
		if e.Until != nil {
			t.shrinkPath(t.root, e.Key, mayCopy)
			t.shrinkPath(t.root, e.Until, mayCopy)
			t.shrinkRoot()
		}
	}
}

func (t *Tree) shrinkRoot() {
	n := t.writableNode(t.root)
	for n != nil && len(n.children) == 1 {
		t.root = n.children[0]
		n = t.writableNode(t.root)
	}
	if n != nil && len(n.slots) == 0 {
		t.root = Ref{}
	}
}

func (t *Tree) shrinkPath(ref Ref, key []byte, mayCopy bool) {
	n := t.writableNode(ref)
	if n == nil || len(n.children) == 0 {
		return
	}
	i := n.childIndex(key)
	t.shrinkPath(n.children[i], key, mayCopy)
	switch childRef := t.writableNode(n.children[i]); {
	case childRef == nil || !childRef.underfull():
	case len(childRef.slots) == 0:
		n.remove(i, i+1)
	case i > 0 && t.merge(n, i-1, mayCopy):
	case i+1 < len(n.children):
		t.merge(n, i, mayCopy)
	}
}

// merge joins children i and i+1 of n, if they fit in one node.
func (t *Tree) merge(n *node, i int, mayCopy bool) bool {
	if !mayCopy && (t.writableNode(n.children[i]) == nil || t.writableNode(n.children[i+1]) == nil) {
		return false
	}
	left, err := t.load(n.children[i])
	if err != nil {
		return false
	}
	right, err := t.load(n.children[i+1])
	if err != nil || !left.fitsWith(right) {
		return false
	}
	left, err = t.makeWritable(&n.children[i])
	if err != nil {
		return false
	}
	left.appendSibling(right, n.key(i+1))
	n.children[i].mapped += n.children[i+1].mapped
	n.remove(i+1, i+2)
	return true
}
