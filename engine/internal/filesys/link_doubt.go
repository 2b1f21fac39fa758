package filesys

import (
	"cmp"
	"encoding/binary"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// Doubt is a key whose delete has had no answer. Until a time, the store may yet carry that out.
type Doubt struct {
	Key   string
	Until time.Time
}

func decodeDoubt(item tree.Item) Doubt {
	until, _ := binary.Varint(item.Value)
	return Doubt{string(item.Key[prefixLen:]), time.UnixMilli(until)}
}

// SetDoubt replaces that of a key, which with the zero time has none.
func (t *Txn) SetDoubt(objectKey string, until time.Time) {
	if k := namedKey(0, kindDoubt, objectKey); until.IsZero() {
		t.batch.Delete(k)
	} else {
		t.batch.Put(tree.Item{Key: k, Value: binary.AppendVarint(nil, until.UnixMilli())})
	}
}

// Doubt returns the end of a key's, or the zero time.
func (v View) Doubt(objectKey string) (until time.Time, err error) {
	item, doubted, err := v.Tree.Get(namedKey(0, kindDoubt, objectKey))
	if doubted {
		until = decodeDoubt(item).Until
	}
	return until, err
}

// Doubts returns up to limit of those that follow a given key.
func (v View) Doubts(after string, limit int) (doubts []Doubt, err error) {
	err = v.Tree.Scan(namedKey(0, kindDoubt, after+pastKey), key(0, kindDoubt+1), func(item tree.Item) bool {
		doubts = append(doubts, decodeDoubt(item))
		return len(doubts) < limit
	})
	return doubts, err
}

// AtRisk reports whether a doubted key has an object that the tree could write again. If that goes missing, it is not
// taken for an outsider's doing.
func (v View) AtRisk(known *record.Known) (bool, error) {
	object := known.GetObject()
	if until, err := v.Doubt(object.GetKey()); until.IsZero() || object.GetTag() == "" {
		return false, err
	}
	source, err := v.Source(Ino(known.GetInode()))
	return source == nil || IsFolder(object.GetKey()), err
}

// FirstAtRisk returns the doubt of the first such object. Its Key is empty if there is none.
func (v View) FirstAtRisk() (Doubt, error) {
	for after := ""; ; {
		doubts, err := v.Doubts(after, 1)
		if err != nil || len(doubts) == 0 {
			return Doubt{}, err
		}
		after = doubts[0].Key
		known, errKnown := v.Known(after)
		if atRisk, err := v.AtRisk(known); atRisk || errKnown != nil || err != nil {
			return doubts[0], cmp.Or(errKnown, err)
		}
	}
}
