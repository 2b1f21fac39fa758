package tree

import (
	"bytes"
	"encoding/binary"
	"slices"
)

// A search through the keys themselves misses the CPU's cache twice at each step, once for the slot and once for the
// key. So a node also keeps a dense array of hints. A key's hint is its first four bytes after the prefix that all the
// node's keys share. Hints sort as their keys do, but may tie. They are not stored.

func hintOf(key []byte, prefixLen int) uint32 {
	if len(key) >= prefixLen+4 {
		return binary.BigEndian.Uint32(key[prefixLen:])
	}
	var padded [4]byte
	copy(padded[:], key[min(prefixLen, len(key)):])
	return binary.BigEndian.Uint32(padded[:])
}

// firstKeyed returns the first slot that has a key of its own. The ones before it have no part in the prefix.
func (n *node) firstKeyed() int { return min(n.level, 1) }

func sharedLen(a, b []byte) (shared int) {
	for shared < len(a) && shared < len(b) && a[shared] == b[shared] {
		shared++
	}
	return shared
}

// buildHints finds the longest prefix, and every hint.
func (n *node) buildHints() {
	n.prefixLen, n.hints = 0, slices.Grow(n.hints[:0], cap(n.slots))
	if first := n.firstKeyed(); first < len(n.slots) {
		n.prefixLen = sharedLen(n.key(first), n.key(len(n.slots)-1))
	}
	for i := range n.slots {
		n.hints = append(n.hints, hintOf(n.key(i), n.prefixLen))
	}
}

// insertHint follows the insertion of slot i. Only a key at either end can shorten the prefix.
func (n *node) insertHint(i int) {
	first, last := n.firstKeyed(), len(n.slots)-1
	atAnEnd := i <= first || i == last
	if atAnEnd && (last <= first || sharedLen(n.key(first), n.key(last)) < n.prefixLen) {
		n.buildHints()
		return
	}
	n.hints = slices.Insert(n.hints, i, hintOf(n.key(i), n.prefixLen))
}

// search returns the first slot whose key is not less than key, and whether it is equal.
func (n *node) search(key []byte) (int, bool) {
	first, end := n.firstKeyed(), len(n.slots)
	if first > 0 && len(key) == 0 {
		return 0, true
	}
	if first >= end {
		return end, false
	}
	hint := hintOf(key, n.prefixLen)
	low := first + countBelow(n.hints[first:], hint)

	// The hints mean nothing unless the key has the prefix. Any slot can tell, and this one is about to be read anyway.
	prefix := n.key(min(low, end-1))[:n.prefixLen]
	if !bytes.HasPrefix(key, prefix) {
		if bytes.Compare(key, prefix) < 0 {
			return first, false
		}
		return end, false
	}
	high := low
	for high < end && n.hints[high] == hint {
		high++
	}
	for low < high {
		middle := (low + high) / 2
		switch order := bytes.Compare(n.key(middle), key); {
		case order == 0:
			return middle, true
		case order < 0:
			low = middle + 1
		default:
			high = middle
		}
	}
	return low, false
}

// countBelow returns how many of the sorted hints are less than one. It steps through them in order, since the CPU then
// fetches them ahead and predicts the branches, neither of which it can do for a binary search.
func countBelow(hints []uint32, hint uint32) (n int) {
	const stride = 8
	for n+stride <= len(hints) && hints[n+stride-1] < hint {
		n += stride
	}
	for n < len(hints) && hints[n] < hint {
		n++
	}
	return n
}

// childIndex returns the child that holds key.
func (n *node) childIndex(key []byte) int {
	i, exact := n.search(key)
	if exact {
		return i
	}
	return i - 1
}
