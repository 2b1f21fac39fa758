package linkfs

import (
	"encoding/binary"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/vfs"
)

// UncertainDelete is a delete that the bucket has not answered. Until a time, the bucket may still carry it out.
type UncertainDelete struct {
	Key   string
	Until time.Time
}

func uncertainKey(objectKey string) []byte { return fskey.Named(0, fskey.Uncertain, objectKey) }

func decodeUncertain(item tree.Item) UncertainDelete {
	until, _ := binary.Varint(item.Value)
	return UncertainDelete{string(fskey.Suffix(item.Key)), time.UnixMilli(until)}
}

// SetUncertainUntil records until when a key may still be deleted. The zero time removes the record.
func SetUncertainUntil(t *filesys.Txn, objectKey string, until time.Time) {
	if until.IsZero() {
		t.Batch.Delete(uncertainKey(objectKey))
		return
	}
	t.Batch.Put(tree.Item{Key: uncertainKey(objectKey), Value: binary.AppendVarint(nil, until.UnixMilli())})
}

// UncertainUntil returns until when a key may still be deleted, or the zero time.
func UncertainUntil(v filesys.View, objectKey string) (time.Time, error) {
	item, found, err := v.Tree.Get(uncertainKey(objectKey))
	if !found {
		return time.Time{}, err
	}
	return decodeUncertain(item).Until, nil
}

// UncertainDeletes returns up to limit of the uncertain deletes whose keys follow a given one.
func UncertainDeletes(v filesys.View, after string, limit int) (deletes []UncertainDelete, err error) {
	err = v.Tree.Scan(uncertainKey(after+fskey.PastKey), fskey.End(0, fskey.Uncertain), func(item tree.Item) bool {
		deletes = append(deletes, decodeUncertain(item))
		return len(deletes) < limit
	})
	return deletes, err
}

// AtRisk reports whether an uncertain delete could remove an object that the tree is able to write again. If such
// an object goes missing, that is not taken for someone else's delete.
func AtRisk(v filesys.View, known *record.Known) (bool, error) {
	object := known.GetObject()
	until, err := UncertainUntil(v, object.GetKey())
	if until.IsZero() || object.GetTag() == "" {
		return false, err
	}
	source, err := Source(v, vfs.Ino(known.GetInode()))
	return source == nil || IsFolder(object.GetKey()), err
}

// FirstAtRisk returns the first uncertain delete that puts an object at risk. Its Key is empty if there is none.
func FirstAtRisk(v filesys.View) (UncertainDelete, error) {
	for after := ""; ; {
		deletes, err := UncertainDeletes(v, after, 1)
		if err != nil || len(deletes) == 0 {
			return UncertainDelete{}, err
		}
		known, err := Known(v, deletes[0].Key)
		if err != nil {
			return UncertainDelete{}, err
		}
		atRisk, err := AtRisk(v, known)
		if err != nil || atRisk {
			return deletes[0], err
		}
		after = deletes[0].Key
	}
}
