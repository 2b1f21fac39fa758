package filesys

import (
	"bytes"
	"slices"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// This file is for a client that runs this package on a partial copy of a server's tree.

// RulesVersion must rise whenever an operation of a released version would give other edits or another error. A disk is
// delegated only to a client that has the server's version.
const RulesVersion = 1

// KeysOf returns the range that holds all of an inode's keys.
func KeysOf(ino Ino) tree.KeyRange {
	return tree.KeyRange{From: fskey.New(ino, 0), To: fskey.New(ino+1, 0)}
}

// ItemsWithin returns a batch that puts those of some sorted items that belong in a range.
//
// The server may merge or split extents between two fetches. So a range of extents' keys stands for a span of the file,
// and extents are cut at the ends of that span. Whatever was fetched for the spans beside it then fits.
func ItemsWithin(items []tree.Item, r tree.KeyRange) (tree.Batch, error) {
	first, _ := slices.BinarySearchFunc(items, r.From, func(item tree.Item, key []byte) int {
		return bytes.Compare(item.Key, key)
	})
	var t Txn
	for _, item := range items[first:] {
		inside := bytes.Compare(item.Key, r.To) < 0
		if fskey.KindOf(item.Key) == fskey.Extent {
			if err := t.putExtentWithin(item, r); err != nil {
				return nil, err
			}
		} else if inside {
			t.Batch.Put(item)
		}
		if !inside { // Only the first extent whose key is past the range can begin inside it.
			break
		}
	}
	return t.Batch, nil
}

func (t *Txn) putExtentWithin(item tree.Item, r tree.KeyRange) error {
	e, err := decodeExtent(item)
	if err != nil {
		return err
	}
	ino := Owner(item.Key)
	from, to := offsetBefore(ino, r.From), offsetBefore(ino, r.To)
	if max(from, e.From) < min(to, e.To) {
		t.PutExtent(ino, e.Clip(from, to))
	}
	return nil
}

// offsetBefore returns the greatest offset at which one of a file's extents can end and still sort before a key.
func offsetBefore(ino Ino, key []byte) int64 {
	if bytes.Compare(key, extentKey(ino, 0)) <= 0 {
		return 0
	}
	if bytes.Compare(key, extentKey(ino, MaxFileSize)) > 0 {
		return MaxFileSize
	}
	end, _ := ExtentEnd(key)
	if bytes.Equal(key, extentKey(ino, end)) {
		return end - 1
	}
	return end
}
