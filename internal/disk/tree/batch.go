package tree

import (
	"bytes"
	"iter"

	"github.com/coppicefs/coppice/internal/disk/wire"
)

// Batch is a list of edits that happen together, in the form that the journal keeps:
//
//	batch = ( 1 key value range | 2 from to )*
type Batch []byte

const (
	editPut    = 1
	editDelete = 2
)

// Edit puts an item, or, if Until is set, deletes the keys from Key up to it.
type Edit struct {
	Item
	Until []byte
}

// Put adds an item, or replaces the one with its key.
func (b *Batch) Put(item Item) {
	buf := wire.AppendBytes(append(*b, editPut), item.Key)
	*b = new(rangeCoder).append(wire.AppendBytes(buf, item.Value), item.Data)
}

// Delete removes one key.
func (b *Batch) Delete(key []byte) {
	buf := wire.AppendBytes(append(*b, editDelete), key)
	*b = append(append(wire.AppendSize(buf, len(key)+1), key...), 0)
}

// DeleteRange removes every key that is at least from and less than to. It costs two paths through
// the tree, however many keys there are.
func (b *Batch) DeleteRange(from, to []byte) {
	*b = wire.AppendBytes(wire.AppendBytes(append(*b, editDelete), from), to)
}

// Check reports whether the batch is well formed.
func (b Batch) Check() error {
	in := wire.NewReader(b)
	for in.More() {
		readEdit(&in)
	}
	return in.Finish("a list of edits")
}

// Edits yields the edits of a well-formed batch in order.
func (b Batch) Edits() iter.Seq[Edit] {
	return func(yield func(Edit) bool) {
		for in := wire.NewReader(b); in.More() && yield(readEdit(&in)); {
		}
	}
}

func readEdit(in *wire.Reader) (e Edit) {
	kind := in.Uint()
	e.Key = in.Bytes(MaxKey)
	if kind == editPut {
		e.Value = in.Bytes(MaxValue)
		e.Data = new(rangeCoder).read(in)
	} else {
		e.Until = in.Bytes(MaxKey + 1)
		in.Require(kind == editDelete && bytes.Compare(e.Key, e.Until) < 0)
	}
	return e
}
