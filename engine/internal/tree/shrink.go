package tree

// shrink removes and merges the nodes that a batch's deletes left empty or small. It affects only
// the tree's shape, so a sibling that cannot be loaded is left alone.
func (t *Tree) shrink(b Batch) {
	for e := range b.Edits() {
		if e.Until != nil {
			t.shrinkPath(t.root, e.Key)
			t.shrinkPath(t.root, e.Until)
			t.shrinkRoot()
		}
	}
}

func (t *Tree) shrinkRoot() {
	n := t.owned(t.root)
	for n != nil && len(n.kids) == 1 {
		t.root = n.kids[0]
		n = t.owned(t.root)
	}
	if n != nil && len(n.slots) == 0 {
		t.root = Ref{}
	}
}

func (t *Tree) shrinkPath(ref Ref, key []byte) {
	n := t.owned(ref)
	if n == nil || len(n.kids) == 0 {
		return
	}
	i := n.route(key)
	t.shrinkPath(n.kids[i], key)
	switch kid := t.owned(n.kids[i]); {
	case kid == nil || !kid.underfull():
	case len(kid.slots) == 0:
		n.remove(i, i+1)
	case i > 0 && t.merge(n, i-1):
	case i+1 < len(n.kids):
		t.merge(n, i)
	}
}

// merge joins children i and i+1 of n, if they fit in one node.
func (t *Tree) merge(n *node, i int) bool {
	left, err := t.load(n.kids[i])
	if err != nil {
		return false
	}
	right, err := t.load(n.kids[i+1])
	if err != nil || !left.fitsWith(right) {
		return false
	}
	left, err = t.own(&n.kids[i])
	if err != nil {
		return false
	}
	left.absorb(right, n.key(i+1))
	n.kids[i].mapped += n.kids[i+1].mapped
	n.remove(i+1, i+2)
	return true
}
