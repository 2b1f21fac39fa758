package objectfs

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A multipart upload is a hidden inode: one sparse file, with a slot for each part. So completing an upload only
// moves extents, and aborting one is a single delete.
const (
	// MaxParts is the highest number of a part.
	MaxParts = 10_000
	// MaxPartSize is the size in bytes of the largest part.
	MaxPartSize = 5 << 30

	partSlot = 8 << 30
)

// Part is one part of an upload, or of the object that an upload made.
type Part struct {
	Number   int
	Size     int64
	Modified time.Time
	Sums
}

func (p Part) record() *record.Part {
	return &record.Part{
		Version: record.Version, Number: int32(p.Number), Size: p.Size, Sums: p.encode(),
		ModifiedUnixNano: p.Modified.UnixNano(),
	}
}

func decodePart(m *record.Part) (Part, error) {
	if m.GetSize() < 0 {
		return Part{}, errs.New(errs.ErrDamaged, "the stored part %d has a negative size", m.GetNumber())
	}
	return Part{int(m.GetNumber()), m.GetSize(), time.Unix(0, m.GetModifiedUnixNano()), decodeSums(m.GetSums())}, nil
}

// storeParts stores the list of an object's parts. Of their sums, only the checksums are still needed.
func (t *Txn) storeParts(parts []Part) (filesys.Blob, error) {
	if len(parts) == 0 {
		return filesys.Blob{}, nil
	}
	if len(parts) > MaxParts {
		return filesys.Blob{}, errs.New(errs.ErrTooLarge, "an object cannot have more than %d parts", MaxParts)
	}
	m := &record.Parts{Version: record.Version}
	for _, p := range parts {
		sums := &record.Sums{Checksum: p.Checksum}
		m.Parts = append(m.Parts, &record.Part{Number: int32(p.Number), Size: p.Size, Sums: sums})
	}
	return t.fs.NewBlob(record.Encode(m))
}

func uploadKey(objectKey string, id uint64) []byte { return fskey.Series(fskey.Upload, objectKey, id) }

// StartUpload begins an object that will arrive in parts. The object's Sums say what checksum the parts will have.
func (t *Txn) StartUpload(o NewObject) (id string, err error) {
	if _, err := t.historyToPut(o.Key, nil); err != nil {
		return "", err
	}
	if _, err := t.initialLock(o.Lock); err != nil {
		return "", err
	}
	c := content{label: &record.Label{Sums: o.encode()}, modified: t.fs.Now}
	c.Size = (MaxParts + 1) * partSlot
	c.metadata, err = t.storeMetadata(o.Details, nil)
	if err != nil {
		return "", err
	}
	n := t.fs.NewHidden()
	// The id is mostly the time, which a later disk of the same name does not repeat as it would an inode number.
	number := uint64(t.fs.Now.UnixNano())>>20<<20 | uint64(n.Ino)%(1<<20)
	t.fs.Batch.Put(tree.Item{Key: uploadKey(o.Key, number), Value: binary.AppendUvarint(nil, uint64(n.Ino))})
	return formatID(number), t.fill(n, c, 0, o.Lock.encode(t.disk))
}

func uploadInode(item tree.Item) vfs.Ino {
	ino, _ := binary.Uvarint(item.Value)
	return vfs.Ino(ino)
}

// Upload describes an upload, as the object that it will be.
func (v View) Upload(objectKey, id string) (Object, error) {
	item, found, err := v.Tree.Get(uploadKey(objectKey, parseID(id)))
	if err != nil {
		return Object{}, err
	}
	if !found {
		return Object{}, errs.New(errs.ErrNotFound, "there is no such upload")
	}
	l, err := v.loadLabelled(uploadInode(item))
	if err != nil {
		return Object{}, err
	}
	o := Object{Key: objectKey, Modified: l.Modified, ino: l.Ino, stored: l.Written}
	o.setLabel(l.label, v.disk)
	o.Upload = id
	return o, nil
}

// Parts returns, in order, up to limit of an upload's parts whose numbers are greater than after.
func (v View) Parts(upload Object, after, limit int) (parts []Part, err error) {
	from, to := fskey.New(upload.ino, fskey.Part, uint64(after)+1), fskey.End(upload.ino, fskey.Part)
	err = v.Scan(from, to, func(item tree.Item) (bool, error) {
		m := &record.Part{}
		if err := record.Decode(item.Value, m); err != nil {
			return false, err
		}
		if m.GetNumber() < 1 || m.GetNumber() > MaxParts {
			return false, errs.New(errs.ErrDamaged, "a stored part has the impossible number %d", m.GetNumber())
		}
		part, err := decodePart(m)
		parts = append(parts, part)
		return len(parts) < limit, err
	})
	return parts, err
}

// PutPart adds a part, or replaces the one with its number. Staged is as for PutObject.
func (t *Txn) PutPart(objectKey, id string, number int, sums Sums, p Payload, staged int64) (Part, error) {
	upload, err := t.Upload(objectKey, id)
	if err != nil {
		return Part{}, err
	}
	if number < 1 || number > MaxParts || p.Size > MaxPartSize {
		return Part{}, errs.New(errs.ErrInvalid, "a part must have a number from 1 to %d, and a size of at most 5 GiB",
			MaxParts)
	}
	n, err := t.fs.EditAny(upload.ino)
	if err != nil {
		return Part{}, err
	}
	slot := int64(number) * partSlot
	extents := make([]filesys.Extent, len(p.Extents))
	for i, e := range p.Extents {
		extents[i] = e.Shifted(slot)
	}
	part := Part{number, p.Size, t.fs.Now, sums}
	t.fs.Batch.Put(tree.Item{Key: fskey.New(n.Ino, fskey.Part, uint64(number)), Value: record.Encode(part.record())})
	t.raiseLimit(staged)
	return part, t.fs.Splice(n, slot, slot+partSlot, extents)
}

// Completion says how to make an object of an upload.
type Completion struct {
	Key, Upload string
	// Choose is given the upload and all its parts. It returns the parts to join, and the object's sums.
	Choose func(upload Object, parts []Part) ([]Part, Sums, error)
	// If, when it is set, is called with the key's latest version, and may refuse the change.
	If Condition
}

// CompleteUpload ends an upload, and stores its object. Asking again changes nothing, and succeeds for as long as
// that object is the latest.
func (t *Txn) CompleteUpload(c Completion) (Object, error) {
	upload, err := t.Upload(c.Key, c.Upload)
	if errors.Is(err, errs.ErrNotFound) {
		return t.completedBefore(c, err)
	}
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
	if err != nil {
		return Object{}, err
	}
	joined, err := t.joinParts(upload, parts, sums)
	if err != nil {
		return Object{}, err
	}
	t.endUpload(upload)
	t.raiseLimit(joined.Size)
	if !upload.Lock.Until.After(t.fs.Now) { // The retention has run out during the upload.
		upload.Lock = ObjectLock{Hold: upload.Lock.Hold}
	}
	return t.putLatest(h, joined, upload.Lock)
}

// completedBefore returns the key's latest version if the upload made it, and otherwise fails with notFound.
func (v View) completedBefore(c Completion, notFound error) (Object, error) {
	latest, err := v.Object(c.Key, "")
	if err != nil && !errors.Is(err, errs.ErrNotFound) {
		return Object{}, err
	}
	if c.Upload == "" || latest.Upload != c.Upload {
		return Object{}, notFound
	}
	return latest, nil
}

func (t *Txn) joinParts(upload Object, parts []Part, sums Sums) (c content, err error) {
	c.label = &record.Label{Sums: sums.encode(), Parts: int32(len(parts)), Upload: parseID(upload.Upload)}
	for _, part := range parts {
		if err := t.Gather(&c.Payload, upload.ino, int64(part.Number)*partSlot, min(part.Size, partSlot)); err != nil {
			return c, err
		}
	}
	c.metadata, err = t.Metadata(upload)
	if err != nil {
		return c, err
	}
	c.metadata[fieldParts], err = t.storeParts(parts)
	return c, err
}

// AbortUpload ends an upload, and drops its parts.
func (t *Txn) AbortUpload(objectKey, id string) error {
	upload, err := t.Upload(objectKey, id)
	if err != nil {
		return err
	}
	t.endUpload(upload)
	return nil
}

func (t *Txn) endUpload(upload Object) {
	t.fs.Batch.Delete(uploadKey(upload.Key, parseID(upload.Upload)))
	t.fs.Destroy(upload.ino)
}
