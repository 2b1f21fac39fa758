package linkfs

import (
	"crypto/sha256"
	"fmt"
	"math"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Each link has a tree of its own, its history. It lets checkpoints and branches see the bucket without the changes
// that the linked disk has made to it since. It holds two kinds of record:
//
//   - A Before says what a key held before such a change. It serves trees that have not imported the key yet.
//   - A record.Fate says where the bytes of a replaced object are now: in a successor object, or kept in a hidden
//     inode of the history. It serves trees that have imported the object already.
//
// The changes are ordered by a logical clock, which is stored as the history's next inode number.

// Clock returns the tick that a link's history has reached, given that tree's totals.
func Clock(totals filesys.Totals) uint64 { return uint64(max(totals.NextIno, vfs.Root)) }

// Tick returns the clock, and advances it.
func Tick(t *filesys.Txn) uint64 {
	now := Clock(t.Totals)
	t.Totals.NextIno = vfs.Ino(now + 1)
	return now
}

// Never is the Since of a record.Fate whose bytes no tree needs.
const Never = math.MaxUint64

// Before is what a key held until a tick. Its Object is nil if the key held nothing.
type Before struct {
	Key    string
	Tick   uint64
	Object *record.Plain
}

func beforeKey(objectKey string, tick uint64) []byte {
	return fskey.Series(fskey.Before, objectKey, tick)
}

func scanBefores(v filesys.View, from, to []byte, visit func(Before) bool) error {
	return v.Scan(from, to, func(item tree.Item) (bool, error) {
		stored := &record.Before{}
		if err := record.Decode(item.Value, stored); err != nil {
			return false, err
		}
		var b Before
		b.Key, b.Tick = fskey.CutSeries(item.Key)
		if stored.GetObject() != nil {
			b.Object = withKey(stored.GetObject(), b.Key)
		}
		return visit(b), nil
	})
}

// Befores visits a key's Before records from a tick on, until visit returns false.
func Befores(v filesys.View, objectKey string, from uint64, visit func(Before) bool) error {
	return scanBefores(v, beforeKey(objectKey, from), fskey.EndOfSeries(fskey.Before, objectKey), visit)
}

// BeforesAfter returns up to limit of the Before records, of any key, that follow a given one.
func BeforesAfter(v filesys.View, after Before, limit int) (all []Before, err error) {
	err = scanBefores(v, beforeKey(after.Key, after.Tick+1), fskey.End(0, fskey.Before), func(b Before) bool {
		all = append(all, b)
		return len(all) < limit
	})
	return all, err
}

// ChangedIn is like KnownIn, but lists the keys that have a Before record.
func ChangedIn(v filesys.View, folder, after string, limit int) ([]string, error) {
	return keysIn(v, fskey.Before, folder, after, limit, func(k []byte) string {
		objectKey, _ := fskey.CutSeries(k)
		return objectKey
	})
}

// SetBefore adds or replaces a Before record.
func SetBefore(t *filesys.Txn, b Before) {
	putWithoutKey(t, beforeKey(b.Key, b.Tick), &record.Before{Version: record.Version, Object: b.Object}, b.Object)
}

// DropBefore removes a Before record.
func DropBefore(t *filesys.Txn, b Before) { t.Batch.Delete(beforeKey(b.Key, b.Tick)) }

// ObjectID identifies one version of one key.
type ObjectID [16]byte

// IDOf returns an object's id.
func IDOf(o *record.Plain) ObjectID {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s\x00%s\x00%d", o.GetKey(), o.GetTag(), o.GetSize()))
	return ObjectID(sum[:])
}

func fateKey(id ObjectID, successor string) []byte {
	return append(append(fskey.New(0, fskey.Fate), id[:]...), successor...)
}

// NextFate returns the first Fate record from an id on, or with skip set after that id. It is nil if there is none.
func NextFate(v filesys.View, from ObjectID, skip bool) (id ObjectID, fate *record.Fate, err error) {
	start := fateKey(from, "")
	if skip {
		start = fateKey(from, fskey.PastPrefix)
	}
	err = v.Scan(start, fskey.End(0, fskey.Fate), func(item tree.Item) (bool, error) {
		suffix := fskey.Suffix(item.Key)
		idLen := copy(id[:], suffix)
		fate = &record.Fate{}
		err := record.Decode(item.Value, fate)
		if fate.GetSuccessor() != nil {
			fate.Successor.Key = string(suffix[idLen:])
		}
		return false, err
	})
	return id, fate, err
}

// Fate returns the record of where an object's bytes are now, or nil if it has none.
func Fate(v filesys.View, id ObjectID) (*record.Fate, error) {
	found, fate, err := NextFate(v, id, false)
	if err != nil || found != id {
		return nil, err
	}
	return fate, nil
}

// SetFate records where the bytes of an object are, now that the linked disk has replaced or deleted it.
func SetFate(t *filesys.Txn, id ObjectID, fate *record.Fate) {
	fate.Version = record.Version
	t.Batch.DeleteRange(fateKey(id, ""), fateKey(id, fskey.PastPrefix))
	putWithoutKey(t, fateKey(id, fate.GetSuccessor().GetKey()), fate, fate.GetSuccessor())
}

// DropFate removes an object's Fate record, with any bytes that were kept for it.
func DropFate(t *filesys.Txn, id ObjectID, fate *record.Fate) {
	t.Batch.DeleteRange(fateKey(id, ""), fateKey(id, fskey.PastPrefix))
	if fate.GetKept() != 0 {
		t.Destroy(vfs.Ino(fate.GetKept()))
	}
}

// NewKept makes a hidden inode in which to keep an object's bytes.
func NewKept(t *filesys.Txn) vfs.Ino {
	t.Totals.NextIno = vfs.Ino(Clock(t.Totals))
	return t.NewHidden().Ino
}

// Keep appends bytes to an inode from NewKept. Offset must be the inode's size.
func Keep(t *filesys.Txn, kept vfs.Ino, offset int64, p []byte) error {
	n, err := t.EditAny(kept)
	if err != nil {
		return err
	}
	if n.Size != offset {
		return errs.New(errs.ErrBusy, "another request is already saving a copy of the object")
	}
	stored, err := t.PutData(p)
	if err != nil {
		return err
	}
	n.Size += stored.Len
	n.Allocated = n.Size
	t.PutExtent(kept, filesys.Extent{From: offset, To: n.Size, Data: stored})
	return nil
}
