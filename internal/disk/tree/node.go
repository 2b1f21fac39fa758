package tree

import (
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/coppicefs/coppice/internal/disk/address"
)

// Nodes are small because a random write dirties a whole leaf: a full leaf of extents is stored in
// under 2 KiB, less than half of the 4 KiB write that changed it.
const (
	maxSlots = 128
	maxBytes = 8 << 10 // the total size of a node's keys and values
	// heapSlack is the room that a copy of a node has for new keys and values.
	heapSlack = 64
	// slotGrowth is how many slots a node gains when it has no more.
	slotGrowth = 16

	// MaxKey is the longest key.
	MaxKey = 1056
	// MaxValue is the longest value. Anything longer belongs in the journal, as an item's Data.
	MaxValue = 1024
)

// Item is one entry of a tree.
type Item struct {
	Key   []byte
	Value []byte
	Data  address.Range // bytes that the item keeps alive, if any
}

// Ref points to a subtree. The zero Ref is an empty tree.
type Ref struct {
	stored address.Range
	draft  *draft
	mapped int64
}

// draft is a node that may not be in the journal yet. Writing it sets stored and then clears node,
// so every tree that shares the draft releases the memory without being visited or locked.
type draft struct {
	node   atomic.Pointer[node]
	stored address.Range
}

// StoredRef points to a subtree in the journal.
func StoredRef(stored address.Range, mapped int64) Ref { return Ref{stored: stored, mapped: mapped} }

// Mapped is the total length of the Data of the subtree's items.
func (r Ref) Mapped() int64 { return r.mapped }

// Stored returns the address of a subtree that has been written.
func (r Ref) Stored() address.Range {
	_, stored := r.resolve()
	return stored
}

// Same reports whether two frozen Refs point to one subtree.
func (r Ref) Same(o Ref) bool {
	n, stored := r.resolve()
	m, other := o.resolve()
	return r.draft != nil && r.draft == o.draft || n == nil && m == nil && stored == other
}

func (r Ref) empty() bool { return r.draft == nil && r.stored.Len == 0 }

// resolve returns the node if it is unwritten, and otherwise its address.
func (r Ref) resolve() (*node, address.Range) {
	if r.draft == nil {
		return nil, r.stored
	}
	if n := r.draft.node.Load(); n != nil {
		return n, address.Range{}
	}
	return nil, r.draft.stored
}

func draftRef(n *node) Ref {
	r := Ref{draft: &draft{}, mapped: n.mapped()}
	r.draft.node.Store(n)
	return r
}

// node is a leaf of items or an interior node of children. A leaf holds no pointers but its
// slices, so a large cache costs the garbage collector little.
//
// In an interior node, slot i's key is the least that child i may hold, and slot 0's key is empty.
type node struct {
	level    int    // 0 for a leaf
	owner    uint64 // the one Tree.owner that may change the node in place
	slots    []slot
	children []Ref
	heap     []byte // keys and values, with gaps where they were replaced
	used     int    // bytes of heap that slots refer to

	prefixLen int      // how many bytes all keys are known to share
	hints     []uint32 // one for each slot; see search.go
}

type slot struct {
	heapOffset       uint32
	keyLen, valueLen uint16
	data             address.Range
}

func (s slot) size() int { return int(s.keyLen) + int(s.valueLen) }

func (n *node) leaf() bool { return n.level == 0 }

func (n *node) key(i int) []byte {
	s := &n.slots[i]
	return n.heap[s.heapOffset : s.heapOffset+uint32(s.keyLen)]
}

func (n *node) item(i int) Item {
	s := n.slots[i]
	b := n.heap[s.heapOffset:][:s.size():s.size()]
	return Item{Key: b[:s.keyLen:s.keyLen], Value: b[s.keyLen:], Data: s.data}
}

func (n *node) mapped() (total int64) {
	for i := range n.slots {
		total += n.slots[i].data.Len
	}
	for i := range n.children {
		total += n.children[i].mapped
	}
	return total
}

func (n *node) memory() int64 {
	const overhead = 256 // the node's struct, and its entry in the cache
	return int64(overhead + cap(n.heap) + 4*cap(n.hints) +
		cap(n.slots)*int(unsafe.Sizeof(slot{})) + cap(n.children)*int(unsafe.Sizeof(Ref{})))
}

func (n *node) overfull() bool  { return len(n.slots) > maxSlots || n.used > maxBytes }
func (n *node) underfull() bool { return len(n.slots) < maxSlots/4 && n.used < maxBytes/4 }

// fitsWith reports whether two nodes can be merged. It leaves slack, so that the result does not split again at once.
func (n *node) fitsWith(o *node) bool {
	return len(n.slots)+len(o.slots) <= maxSlots*3/4 && n.used+o.used <= maxBytes*3/4
}

func (n *node) insert(i int, item Item) {
	if len(n.heap) > 2*n.used+MaxValue {
		n.compact()
	}
	s := slot{uint32(len(n.heap)), uint16(len(item.Key)), uint16(len(item.Value)), item.Data}
	n.heap = append(append(n.heap, item.Key...), item.Value...)
	if len(n.slots) == cap(n.slots) { // Doubling would waste nearly half of a large node's memory.
		n.slots = append(make([]slot, 0, len(n.slots)+slotGrowth), n.slots...)
	}
	n.slots = slices.Insert(n.slots, i, s)
	n.used += s.size()
	n.insertHint(i)
}

func (n *node) replace(i int, item Item) {
	if old := n.item(i); len(old.Value) == len(item.Value) {
		copy(old.Value, item.Value)
		n.slots[i].data = item.Data
		return
	}
	n.remove(i, i+1)
	n.insert(i, item)
}

func (n *node) insertChild(i int, minKey []byte, childRef Ref) {
	n.insert(i, Item{Key: minKey})
	n.children = slices.Insert(n.children, i, childRef)
}

func (n *node) remove(from, to int) {
	for _, s := range n.slots[from:to] {
		n.used -= s.size()
	}
	n.slots, n.hints = slices.Delete(n.slots, from, to), slices.Delete(n.hints, from, to)
	if !n.leaf() {
		n.children = slices.Delete(n.children, from, to)
		n.clearFirstKey()
	}
}

func (n *node) clearFirstKey() {
	if len(n.slots) > 0 {
		n.used -= n.slots[0].size()
		n.slots[0] = slot{}
	}
}

func (n *node) compact() {
	heap := make([]byte, 0, n.used+n.used/8+heapSlack)
	for i := range n.slots {
		s := &n.slots[i]
		at := len(heap)
		heap = append(heap, n.heap[s.heapOffset:][:s.size()]...)
		s.heapOffset = uint32(at)
	}
	n.heap = heap
}

// copyFrom returns a node for owner that holds the slots from the given one on.
func (n *node) copyFrom(from int, owner uint64) *node {
	c := &node{level: n.level, owner: owner, heap: n.heap}
	c.slots = append(make([]slot, 0, len(n.slots)-from+2), n.slots[from:]...)
	if !n.leaf() {
		c.children = slices.Clone(n.children[from:])
	}
	if from == 0 && len(n.heap) == n.used { // This is the usual case, and needs no pass over the slots.
		c.heap, c.used = append(make([]byte, 0, n.used+heapSlack), n.heap...), n.used
		c.hints, c.prefixLen = append(make([]uint32, 0, cap(c.slots)), n.hints...), n.prefixLen
		return c
	}
	for _, s := range c.slots {
		c.used += s.size()
	}
	if !n.leaf() {
		c.clearFirstKey()
	}
	c.compact()
	c.buildHints()
	return c
}

// splitPoint returns the slot at which to split the node. That is the middle, unless slot i was just added at the end:
// keys that arrive in order would otherwise leave every node half empty.
func (n *node) splitPoint(i int) int {
	if i == len(n.slots)-1 {
		return i
	}
	if len(n.slots) > maxSlots {
		return len(n.slots) / 2
	}
	at := 0
	for left := 0; left < n.used/2; at++ {
		left += n.slots[at].size()
	}
	return at
}

// appendSibling appends the slots of next, the following sibling, whose least key is given.
func (n *node) appendSibling(next *node, minKey []byte) {
	for i := range next.slots {
		switch {
		case n.leaf():
			n.insert(len(n.slots), next.item(i))
		case i == 0:
			n.insertChild(len(n.slots), minKey, next.children[0])
		default:
			n.insertChild(len(n.slots), next.key(i), next.children[i])
		}
	}
}
