package filesys

import (
	"slices"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// MaxInline is the longest value that a Blob stores in the tree itself. A longer one is stored as data.
const MaxInline = 512

// Blob locates a value of any length, such as a symbolic link's target or an extended attribute's value.
type Blob struct {
	inline []byte
	stored address.Range
}

// NewBlob prepares a value to be put in the tree. It stores a long one as data.
func (t *Txn) NewBlob(value []byte) (Blob, error) {
	if len(value) <= MaxInline {
		return Blob{inline: value}, nil
	}
	stored, err := t.PutData(value)
	return Blob{stored: stored}, err
}

// BlobOf returns the blob that an item holds. It stays valid when the tree changes.
func BlobOf(item tree.Item) Blob { return Blob{inline: slices.Clone(item.Value), stored: item.Data} }

// Item returns the item that stores the blob under a key.
func (b Blob) Item(key []byte) tree.Item { return tree.Item{Key: key, Value: b.inline, Data: b.stored} }

// IsEmpty reports whether the value has no bytes.
func (b Blob) IsEmpty() bool { return len(b.inline) == 0 && b.stored.Len == 0 }

// Read returns the value. It does not use the tree, so it needs no lock.
func (b Blob) Read(data Reader) ([]byte, error) {
	if b.stored.Len == 0 {
		return b.inline, nil
	}
	value := make([]byte, b.stored.Len)
	return value, data.ReadAt(value, b.stored.Addr)
}

func (t *Txn) putBlob(key, value []byte) error {
	b, err := t.NewBlob(value)
	if err != nil {
		return err
	}
	t.Batch.Put(b.Item(key))
	return nil
}

func (v View) getBlob(key []byte) (Blob, bool, error) {
	item, found, err := v.Tree.Get(key)
	return BlobOf(item), found, err
}
