package filesys

import (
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

// SetDoubt adds or replaces one.
func (t *Txn) SetDoubt(d Doubt) {
	t.batch.Put(tree.Item{Key: namedKey(0, kindDoubt, d.Key), Value: binary.AppendVarint(nil, d.Until.UnixMilli())})
}

// DropDoubt removes that of a key.
func (t *Txn) DropDoubt(objectKey string) { t.batch.Delete(namedKey(0, kindDoubt, objectKey)) }

// Doubted reports whether a key has one.
func (v View) Doubted(objectKey string) (bool, error) {
	_, doubted, err := v.Tree.Get(namedKey(0, kindDoubt, objectKey))
	return doubted, err
}

// Doubts returns up to limit of those that follow a given key.
func (v View) Doubts(after string, limit int) (doubts []Doubt, err error) {
	err = v.Tree.Scan(namedKey(0, kindDoubt, after+pastKey), key(0, kindDoubt+1), func(item tree.Item) bool {
		until, _ := binary.Varint(item.Value)
		doubts = append(doubts, Doubt{string(item.Key[prefixLen:]), time.UnixMilli(until)})
		return len(doubts) < limit
	})
	return doubts, err
}

// AtRisk reports whether a doubted key has an object that the tree could write again. If that goes missing, it is not
// taken for an outsider's doing.
func (v View) AtRisk(known *record.Known) (bool, error) {
	object := known.GetObject()
	if doubted, err := v.Doubted(object.GetKey()); !doubted || object.GetTag() == "" {
		return false, err
	}
	source, err := v.Source(Ino(known.GetInode()))
	return source == nil || IsFolder(object.GetKey()), err
}
