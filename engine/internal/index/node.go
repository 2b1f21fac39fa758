package index

import (
	"fmt"
	"math"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/wire"
)

// A node is only ever referred to whole, so each has a key of its own while it has references. Its
// value is two varints: its length, and how many.

func encodeNode(node journal.Range, references int64) []byte {
	return wire.AppendSize(wire.AppendSize(nil, node.Len), references)
}

func decodeNode(b []byte) (length, references int64, err error) {
	in := wire.NewReader(b)
	length, references = in.Size(math.MaxInt32), in.Size(math.MaxInt32)
	in.Require(length > 0 && references > 0)
	if err := in.Finish("a node's count"); err != nil {
		return 0, 0, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return length, references, nil
}

// CheckNode reports whether b is a well-formed count of a node.
func CheckNode(b []byte) error {
	_, _, err := decodeNode(b)
	return err
}

func readNode(db pebble.Reader, addr journal.Addr) (references int64, err error) {
	err = get(db, addrKey(nodePrefix, addr), func(b []byte) (err error) {
		_, references, err = decodeNode(b)
		return err
	})
	return references, err
}

func eachNode(db pebble.Reader, keys span, visit func(node journal.Range, references int64) error) error {
	return each(db, keys, func(key, value []byte) error {
		length, references, err := decodeNode(value)
		if err != nil {
			return err
		}
		return visit(journal.Range{Addr: keyAddr(key), Len: length}, references)
	})
}
