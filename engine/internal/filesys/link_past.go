package filesys

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"math"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// A link has a tree of its own, its past, which lets checkpoints and branches see the bucket without what the
// linked disk has done to it since. A Before undoes a change to a key, for those that have yet to list it. A Fate
// finds an object's bytes, for those that have. The tree's next inode number is the link's clock.

// Clock is the tick that a link's past has reached.
func (t Totals) Clock() uint64 { return uint64(max(t.NextIno, Root)) }

// Tick returns the clock, and moves it on.
func (t *Txn) Tick() uint64 {
	now := t.Totals.Clock()
	t.Totals.NextIno = Ino(now + 1)
	return now
}

// Before is what a key held until a tick. Its Object is nil if it held nothing.
type Before struct {
	Key    string
	Tick   uint64
	Object *record.Plain
}

func (v View) scanBefore(from, to []byte, visit func(Before) bool) error {
	var broken error
	err := v.Tree.Scan(from, to, func(item tree.Item) bool {
		var b Before
		stored := &record.Before{}
		b.Key, b.Tick = cutKeyed(item.Key)
		if broken = record.Decode(item.Value, stored); stored.GetObject() != nil {
			b.Object = withKey(stored.GetObject(), b.Key)
		}
		return broken == nil && visit(b)
	})
	return cmp.Or(err, broken)
}

// Befores visits those of a key from a tick on, until visit returns false.
func (v View) Befores(objectKey string, from uint64, visit func(Before) bool) error {
	return v.scanBefore(keyed(kindBefore, objectKey, from), endOfKeyed(kindBefore, objectKey), visit)
}

// BeforesAfter returns up to limit of those that follow a given one.
func (v View) BeforesAfter(after Before, limit int) (all []Before, err error) {
	err = v.scanBefore(keyed(kindBefore, after.Key, after.Tick+1), key(0, kindBefore+1), func(b Before) bool {
		all = append(all, b)
		return len(all) < limit
	})
	return all, err
}

// ChangedIn is KnownIn for the keys that have a Before.
func (v View) ChangedIn(folder, after string, limit int) ([]string, error) {
	return v.keysIn(kindBefore, folder, after, limit, func(k []byte) string {
		objectKey, _ := cutKeyed(k)
		return objectKey
	})
}

// SetBefore adds or replaces one.
func (t *Txn) SetBefore(b Before) {
	t.putKeyed(keyed(kindBefore, b.Key, b.Tick), &record.Before{Version: record.Version, Object: b.Object}, b.Object)
}

// DropBefore removes one.
func (t *Txn) DropBefore(b Before) { t.batch.Delete(keyed(kindBefore, b.Key, b.Tick)) }

// ObjectID stands for one version of one key.
type ObjectID [16]byte

// IDOf returns an object's.
func IDOf(o *record.Plain) ObjectID {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s\x00%s\x00%d", o.GetKey(), o.GetTag(), o.GetSize()))
	return ObjectID(sum[:])
}

func fateKey(id ObjectID, successor string) []byte {
	return append(append(key(0, kindFate), id[:]...), successor...)
}

// NextFate returns the first from an id on, or with skip after it. It is nil if there is none.
func (v View) NextFate(from ObjectID, skip bool) (id ObjectID, fate *record.Fate, err error) {
	start := fateKey(from, "")
	if skip {
		start = fateKey(from, pastPrefix)
	}
	var broken error
	err = v.Tree.Scan(start, key(0, kindFate+1), func(item tree.Item) bool {
		fate = &record.Fate{}
		successor := item.Key[prefixLen+copy(id[:], item.Key[prefixLen:]):]
		if broken = record.Decode(item.Value, fate); fate.GetSuccessor() != nil {
			fate.Successor.Key = string(successor)
		}
		return false
	})
	return id, fate, cmp.Or(err, broken)
}

// Fate returns that of an object, or nil.
func (v View) Fate(id ObjectID) (*record.Fate, error) {
	found, fate, err := v.NextFate(id, false)
	if found != id || err != nil {
		return nil, err
	}
	return fate, nil
}

// SetFate adds or replaces one.
func (t *Txn) SetFate(id ObjectID, fate *record.Fate) {
	fate.Version = record.Version
	t.batch.DeleteRange(fateKey(id, ""), fateKey(id, pastPrefix))
	t.putKeyed(fateKey(id, fate.GetSuccessor().GetKey()), fate, fate.GetSuccessor())
}

// DropFate removes one, with any bytes that it has kept.
func (t *Txn) DropFate(id ObjectID, fate *record.Fate) {
	t.batch.DeleteRange(fateKey(id, ""), fateKey(id, pastPrefix))
	if fate.GetKept() != 0 {
		t.destroy(&inode{Attr: Attr{Ino: Ino(fate.GetKept())}})
	}
}

// NewKept makes an inode for an object's bytes.
func (t *Txn) NewKept() Ino {
	t.Totals.NextIno = Ino(t.Totals.Clock())
	return t.hold().Ino
}

// Keep adds bytes to the end of that inode, which must be at the offset.
func (t *Txn) Keep(kept Ino, offset int64, p []byte) error {
	n, err := t.editAny(kept)
	if err != nil {
		return err
	} else if n.Size != offset {
		return errs.New(errs.ErrBusy, "the object is being kept twice at once")
	}
	stored, err := t.putData(p)
	n.Size, n.Allocated = n.Size+stored.Len, n.Size+stored.Len
	t.putExtent(kept, Extent{From: offset, To: n.Size, Data: stored})
	return err
}

// Never is the Since of an object whose bytes nobody needs.
const Never = math.MaxUint64
