package push

import (
	"bytes"
	"container/heap"

	"github.com/RaduBerinde/btreemap"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// heldData finds, for a range of the sender's addresses, the items at the receiver that have the same bytes.
//
// It would cost too much to read all the trees that the receiver has. But a node is always written after what it refers
// to, so only a node that is newer than a range can lead to it. Subtrees therefore wait unread, newest first, until a
// range is looked up that is older than they are. New data, which is the usual case, causes no reading at all.
type heldData struct {
	trees *tree.Store
	// items is by the address of each item's data. None lies within another, so their ends are in order too.
	items    *btreemap.BTreeMap[address.Addr, heldItem]
	maxItems int
	unread   subtrees
	seen     map[tree.Ref]bool
}

type heldItem struct {
	length int64
	tree   *catalog.Identity
	key    []byte
}

const (
	// bytesPerHeldItem is about the memory that one takes.
	bytesPerHeldItem = 128
	// largeItem is the least data of an item that is noted even when memory is short.
	largeItem = 256 << 10
)

func newHeldData(trees *tree.Store, memory int64) *heldData {
	const degree = 16
	return &heldData{
		trees: trees, items: btreemap.New[address.Addr, heldItem](degree, address.Addr.Compare),
		maxItems: int(memory / bytesPerHeldItem), seen: map[tree.Ref]bool{},
	}
}

// addTree notes that the receiver has a whole tree, or a subtree of one.
func (h *heldData) addTree(identity *catalog.Identity, root tree.Ref) {
	written := address.Last // A node that has not been written yet is newer than any data.
	if stored := root.Stored(); stored.Len > 0 {
		written, root = stored.Addr, tree.StoredRef(stored, root.Mapped())
	}
	if root.Mapped() > 0 && !h.seen[root] {
		h.seen[root] = true
		heap.Push(&h.unread, subtree{written, root, identity})
	}
}

// addItem notes that the receiver has an item.
func (h *heldData) addItem(identity *catalog.Identity, item tree.Item) {
	r := item.Data
	if r.Len == 0 || h.isFull() && r.Len < largeItem || h.covers(r) {
		return
	}
	for {
		start, next, found := h.items.SeekGE(r.Addr)
		if !found || start.Epoch != r.Epoch || start.Offset+next.length > r.End() {
			break
		}
		h.items.Delete(start)
	}
	h.items.ReplaceOrInsert(r.Addr, heldItem{r.Len, identity, bytes.Clone(item.Key)})
}

func (h *heldData) isFull() bool { return h.items.Len() >= h.maxItems }

// covers reports whether one item has all of a range.
func (h *heldData) covers(r address.Range) bool {
	first := h.firstPiece(r)
	return first.GetTree() != nil && first.GetLength() == r.Len
}

// pieces cuts a range into what the receiver has and what it lacks.
func (h *heldData) pieces(r address.Range) (pieces []*Piece) {
	for len(h.unread) > 0 && h.unread[0].written.Compare(r.Addr) > 0 && !h.isFull() && !h.covers(r) {
		h.read(heap.Pop(&h.unread).(subtree))
	}
	for r.Len > 0 {
		piece := h.firstPiece(r)
		pieces, r = append(pieces, piece), r.Slice(piece.GetLength(), r.Len-piece.GetLength())
	}
	return pieces
}

// read ignores a failure. The tree may have been removed, and the only cost is that some bytes are sent again.
func (h *heldData) read(s subtree) {
	_ = h.trees.Expand(s.root,
		func(child tree.Ref) { h.addTree(s.tree, child) },
		func(item tree.Item) { h.addItem(s.tree, item) })
}

func (h *heldData) firstPiece(r address.Range) *Piece {
	start, item, found := h.items.SeekLE(r.Addr)
	if skip := r.Offset - start.Offset; found && start.Epoch == r.Epoch && skip < item.length {
		return &Piece{Length: min(r.Len, item.length-skip), Tree: item.tree[:], Key: item.key, Skip: skip}
	}
	start, _, found = h.items.SeekGT(r.Addr)
	if found && start.Epoch == r.Epoch {
		return &Piece{Length: min(r.Len, start.Offset-r.Offset)}
	}
	return &Piece{Length: r.Len}
}

type subtree struct {
	written address.Addr
	root    tree.Ref
	tree    *catalog.Identity
}

// subtrees is a heap, with the newest on top.
type subtrees []subtree

func (s *subtrees) Len() int           { return len(*s) }
func (s *subtrees) Less(i, j int) bool { return (*s)[i].written.Compare((*s)[j].written) > 0 }
func (s *subtrees) Swap(i, j int)      { (*s)[i], (*s)[j] = (*s)[j], (*s)[i] }
func (s *subtrees) Push(x any)         { *s = append(*s, x.(subtree)) }

func (s *subtrees) Pop() any {
	last := (*s)[len(*s)-1]
	*s = (*s)[:len(*s)-1]
	return last
}
