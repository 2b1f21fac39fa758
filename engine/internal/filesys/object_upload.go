package filesys

import (
	"cmp"
	"encoding/binary"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// An upload is an inode with no name. It is one sparse file with a slot for each part, so completing it
// moves extents, and ending it is one delete. Its id is about the time, which a later disk of the same name
// does not repeat as it would an inode's number.
const (
	// MaxParts is the highest number of a part.
	MaxParts = 10_000
	// MaxPartSize is the most bytes in a part.
	MaxPartSize = 5 << 30

	partSlot = 8 << 30
)

// Part is one part of an upload, or of the object that it made.
type Part struct {
	Number   int
	Size     int64
	Modified time.Time
	Sums
}

func (p Part) record() *record.Part {
	return &record.Part{Version: record.Version, Number: int32(p.Number), Size: p.Size, Sums: p.encode(), ModifiedUnixNano: p.Modified.UnixNano()}
}

func decodePart(m *record.Part) Part {
	return Part{int(m.GetNumber()), m.GetSize(), time.Unix(0, m.GetModifiedUnixNano()), decodeSums(m.GetSums())}
}

func (t *Txn) partsBlob(parts []Part) (Blob, error) {
	if len(parts) == 0 {
		return Blob{}, nil
	} else if len(parts) > MaxParts {
		return Blob{}, errs.New(errs.ErrTooLarge, "an object has at most %d parts", MaxParts)
	}
	m := &record.Parts{Version: record.Version}
	for _, p := range parts {
		m.Parts = append(m.Parts, &record.Part{Number: int32(p.Number), Size: p.Size, Sums: &record.Sums{Checksum: p.Checksum}})
	}
	return t.newBlob(encode(m))
}

// StartUpload begins an object that will arrive in parts. Its Sums say what checksum they will have.
func (t *Txn) StartUpload(o NewObject) (id string, err error) {
	if _, err := t.historyToPut(o.Key, nil); err != nil {
		return "", err
	} else if _, err := t.initialLock(o.Lock); err != nil {
		return "", err
	}
	like := likeness{Payload: Payload{Size: (MaxParts + 1) * partSlot}, label: &record.Label{Sums: o.encode()}, modified: t.Now}
	if like.facets, err = t.newFacets(o.Details, nil); err != nil {
		return "", err
	}
	n := t.hold()
	number := uint64(t.Now.UnixNano())>>20<<20 | uint64(n.Ino)%(1<<20)
	t.batch.Put(tree.Item{Key: keyed(kindUpload, o.Key, number), Value: binary.AppendUvarint(nil, uint64(n.Ino))})
	return formatID(number), t.fill(n, like, 0, o.Lock.encode(t.Disk))
}

func uploadInode(item tree.Item) Ino {
	ino, _ := binary.Uvarint(item.Value)
	return Ino(ino)
}

// Upload describes an upload, as the object that it will be.
func (v View) Upload(objectKey, id string) (Object, error) {
	item, found, err := v.Tree.Get(keyed(kindUpload, objectKey, parseID(id)))
	if !found {
		return Object{}, cmp.Or(err, errs.New(errs.ErrNotFound, "there is no such upload"))
	}
	l, err := v.loadLabelled(uploadInode(item))
	o := Object{Key: objectKey, Modified: l.Modified, ino: l.Ino}
	o.setLabel(l.label, v.Disk)
	o.Upload = id
	return o, err
}

// Parts returns up to limit of an upload's parts, in order, that follow the one with a number.
func (v View) Parts(upload Object, after, limit int) (parts []Part, err error) {
	var broken error
	err = v.Tree.Scan(key(upload.ino, kindPart, uint64(after)+1), key(upload.ino, kindPart+1), func(item tree.Item) bool {
		m := &record.Part{}
		broken = record.Decode(item.Value, m)
		parts = append(parts, decodePart(m))
		return broken == nil && len(parts) < limit
	})
	return parts, cmp.Or(err, broken)
}

// PutPart adds a part, or replaces the one with its number. Staged is as for PutObject.
func (t *Txn) PutPart(objectKey, id string, number int, sums Sums, p Payload, staged int64) (Part, error) {
	part := Part{number, p.Size, t.Now, sums}
	upload, err := t.Upload(objectKey, id)
	if err != nil {
		return part, err
	} else if number < 1 || number > MaxParts || p.Size > MaxPartSize {
		return part, errs.New(errs.ErrInvalid, "a part has a number from 1 to %d, and at most 5 GiB", MaxParts)
	}
	n, err := t.editAny(upload.ino)
	if err != nil {
		return part, err
	}
	at, extents := int64(number)*partSlot, slices.Clone(p.Extents)
	for i := range extents {
		extents[i].From, extents[i].To = extents[i].From+at, extents[i].To+at
	}
	t.batch.Put(tree.Item{Key: key(n.Ino, kindPart, uint64(number)), Value: encode(part.record())})
	t.excuse(staged)
	return part, t.splice(n, at, at+partSlot, extents)
}

// Completion says how to make an object of an upload.
type Completion struct {
	Key, Upload string
	// Choose is given the upload and all its parts. It returns those to join, and the object's sums.
	Choose func(upload Object, parts []Part) ([]Part, Sums, error)
	// If is asked about the key's latest version.
	If Condition
}

// CompleteUpload ends an upload, and stores its object.
func (t *Txn) CompleteUpload(c Completion) (Object, error) {
	upload, err := t.Upload(c.Key, c.Upload)
	if err != nil {
		return Object{}, err
	}
	parts, err := t.Parts(upload, 0, MaxParts)
	if err != nil {
		return Object{}, err
	}
	parts, sums, err := c.Choose(upload, parts)
	if err != nil {
		return Object{}, err
	}
	h, err := t.historyToPut(c.Key, c.If)
	like := likeness{label: &record.Label{Sums: sums.encode(), Parts: int32(len(parts)), Upload: parseID(c.Upload)}}
	for i := 0; i < len(parts) && err == nil; i++ {
		err = t.Gather(&like.Payload, upload.ino, int64(parts[i].Number)*partSlot, min(parts[i].Size, partSlot))
	}
	if err == nil {
		like.facets, err = t.Facets(upload)
	}
	if err == nil {
		like.facets[facetParts], err = t.partsBlob(parts)
	}
	if err != nil {
		return Object{}, err
	}
	t.endUpload(upload)
	t.excuse(like.Size)
	if !upload.Lock.Until.After(t.Now) { // it has run out during the upload
		upload.Lock = ObjectLock{Hold: upload.Lock.Hold}
	}
	return t.putLatest(h, like, upload.Lock)
}

// AbortUpload ends an upload, and drops its parts.
func (t *Txn) AbortUpload(objectKey, id string) error {
	upload, err := t.Upload(objectKey, id)
	if err == nil {
		t.endUpload(upload)
	}
	return err
}

func (t *Txn) endUpload(upload Object) {
	t.batch.Delete(keyed(kindUpload, upload.Key, parseID(upload.Upload)))
	t.destroy(&inode{Attr: Attr{Ino: upload.ino}})
}
