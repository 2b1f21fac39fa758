package index

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/wire"
)

// A reference is always to a whole node, so each node has a key of its own while it has references. The value is three
// varints: the node's length, its count of references, and its account. The nodes of all homes are in one order, since
// the counting of a restored store depends on that.

func nodeKey(a journal.Addr) []byte { return newKey(nodePrefix, uint64(a.Epoch), uint64(a.Offset)) }

func nodesBetween(from, to journal.Addr) span { return span{from: nodeKey(from), to: nodeKey(to)} }

func encodeNode(node journal.Range, references int64) []byte {
	return binary.AppendUvarint(wire.AppendSize(wire.AppendSize(nil, node.Len), references), uint64(node.Account))
}

func decodeNode(addr journal.Addr, b []byte) (node journal.Range, references int64, err error) {
	in := wire.NewReader(b)
	node.Addr = addr
	node.Len, references, node.Account = in.Size(math.MaxInt32), in.Size(math.MaxInt32), journal.Account(in.Uint())
	in.Require(node.Len > 0 && references > 0)
	if err := in.Finish("a node's count"); err != nil {
		return node, 0, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return node, references, nil
}

// CheckNode reports whether b is a well-formed count of a node.
func CheckNode(b []byte) error {
	_, _, err := decodeNode(journal.Addr{}, b)
	return err
}

func readNode(db pebble.Reader, addr journal.Addr) (references int64, err error) {
	err = get(db, nodeKey(addr), func(b []byte) (err error) {
		_, references, err = decodeNode(addr, b)
		return err
	})
	return references, err
}

func eachNode(db pebble.Reader, keys span, visit func(node journal.Range, references int64) error) error {
	return each(db, keys, func(key, value []byte) error {
		node, references, err := decodeNode(addrAt(key, 0), value)
		if err != nil {
			return err
		}
		return visit(node, references)
	})
}
