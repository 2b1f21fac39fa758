package tree

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

// A stored node is all varints and counted strings:
//
//	node  = version level count slot*
//	slot  = shared suffix ( value range | mapped range )     leaf | interior
//	range = 0 | (length<<1 | differs) [epoch account] offsetDelta
//
// A key is the first shared bytes of the key before it, then the suffix. A range's epoch, account
// and offset are relative to the range before it in the node.
const (
	nodeVersion = 1
	maxLevel    = 32
	maxRange    = 1 << 30
	maxOffset   = 1 << 62
)

// rangeCoder remembers the end of the previous range.
type rangeCoder address.Addr

func (c *rangeCoder) append(buf []byte, r address.Range) []byte {
	switch {
	case r.Len == 0:
		return append(buf, 0)
	case r.Epoch == c.Epoch && r.Account == c.Account:
		buf = wire.AppendSize(buf, r.Len<<1)
	default:
		buf = binary.AppendUvarint(wire.AppendSize(buf, r.Len<<1|1), uint64(r.Epoch))
		buf = binary.AppendUvarint(buf, uint64(r.Account))
	}
	buf = binary.AppendVarint(buf, r.Offset-c.Offset)
	*c = rangeCoder(r.Next())
	return buf
}

func (c *rangeCoder) read(in *wire.Reader) address.Range {
	head := in.Size(maxRange << 1)
	if head == 0 {
		return address.Range{}
	}
	if head&1 != 0 {
		c.Epoch, c.Account = address.Epoch(in.Uint()), address.Account(in.Uint())
	}
	c.Offset += in.Int()
	r := address.Range{Addr: address.Addr(*c), Len: head >> 1}
	in.Require(r.Len > 0 && 0 <= r.Offset && r.Offset < maxOffset)
	c.Offset = r.End()
	return r
}

// encode appends a node whose children have all been written.
func (n *node) encode(buf []byte) []byte {
	buf = append(buf, nodeVersion, byte(n.level))
	buf = wire.AppendSize(buf, len(n.slots))
	var ranges rangeCoder
	var previous []byte
	for i := range n.slots {
		item := n.item(i)
		shared := 0
		if i > n.firstKeyed() {
			shared = n.prefixLen + sharedLen(previous[n.prefixLen:], item.Key[n.prefixLen:])
		}
		buf = wire.AppendBytes(wire.AppendSize(buf, shared), item.Key[shared:])
		if n.leaf() {
			buf = ranges.append(wire.AppendBytes(buf, item.Value), item.Data)
		} else {
			buf = ranges.append(wire.AppendSize(buf, n.children[i].mapped), n.children[i].Stored())
		}
		previous = item.Key
	}
	return buf
}

// CheckNode reports whether b is a well-formed node.
func CheckNode(b []byte) error {
	_, err := decodeNode(b)
	return err
}

func decodeNode(b []byte) (*node, error) {
	in := wire.NewReader(b)
	if err := errs.Version("a tree node", in.Uint(), nodeVersion); err != nil {
		return nil, err
	}
	n := &node{level: int(in.Size(maxLevel))}
	n.slots = make([]slot, in.Size(2*maxSlots))
	if !n.leaf() {
		n.children = make([]Ref, len(n.slots))
		in.Require(len(n.children) > 0)
	}

	// heap stays on the stack, and is copied at its exact size below.
	heap := make([]byte, 0, 2*maxBytes)
	var ranges rangeCoder
	var previous []byte
	for i := range n.slots {
		s, at := &n.slots[i], len(heap)
		shared := in.Size(int64(len(previous)))
		heap = append(append(heap, previous[:shared]...), in.Bytes(MaxKey-shared)...)
		key := heap[at:]
		s.heapOffset, s.keyLen = uint32(at), uint16(len(key))
		in.Require(i == 0 && (n.leaf() || len(key) == 0) || i > 0 && bytes.Compare(previous, key) < 0)
		if n.leaf() {
			value := in.Bytes(MaxValue)
			heap, s.valueLen, s.data = append(heap, value...), uint16(len(value)), ranges.read(&in)
		} else {
			n.children[i] = Ref{mapped: in.Size(math.MaxInt64), stored: ranges.read(&in)}
			in.Require(n.children[i].stored.Len > 0)
		}
		previous = key
	}
	n.heap, n.used = make([]byte, len(heap)), len(heap)
	copy(n.heap, heap)
	if err := in.Finish("a tree node"); err != nil {
		return nil, err
	}
	n.buildHints()
	return n, nil
}
