package objectfs

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// An object's metadata is stored under its inode, in one item for each of these fields.
const (
	fieldLabel   = 1 + iota // record.Label: the sums, the lock, and which content they were stored for
	fieldHeaders            // record.Pairs
	fieldTags               // record.Pairs
	fieldParts              // record.Parts
	fieldImplied            // no value; marks a directory that was made only to hold an object

	fieldCount
)

func fieldKey(ino vfs.Ino, field byte) []byte { return append(fskey.New(ino, fskey.Metadata), field) }

func (v View) hasField(ino vfs.Ino, field byte) (bool, error) {
	_, found, err := v.Tree.Get(fieldKey(ino, field))
	return found, err
}

func putField(t *filesys.Txn, ino vfs.Ino, field byte, value filesys.Blob) {
	if !value.IsEmpty() {
		t.Batch.Put(value.Item(fieldKey(ino, field)))
	}
}

func dropFields(t *filesys.Txn, ino vfs.Ino) {
	t.Batch.DeleteRange(fskey.New(ino, fskey.Metadata), fskey.End(ino, fskey.Metadata))
}

// MarkImplied records that a directory exists only to hold objects, so that it goes with the last of them.
func MarkImplied(t *filesys.Txn, dir vfs.Ino) {
	t.Batch.Put(tree.Item{Key: fieldKey(dir, fieldImplied)})
}

// SyntheticETag returns an ETag for content that nobody has hashed. It has the shape of a multipart upload's, so that
// no client takes it for an MD5.
func SyntheticETag(identity ...any) string {
	sum := sha256.Sum256(fmt.Appendln(nil, identity...))
	return hex.EncodeToString(sum[:16]) + "-1"
}

// defaultLabel is the label of a file whose present content was not stored as an object.
func defaultLabel(n *filesys.Inode) *record.Label {
	const emptyMD5 = "d41d8cd98f00b204e9800998ecf8427e"
	if n.Size == 0 {
		return &record.Label{Sums: &record.Sums{Etag: emptyMD5}}
	}
	return &record.Label{Sums: &record.Sums{Etag: SyntheticETag(n.Ino, n.Written)}}
}

func (s Sums) encode() *record.Sums {
	return &record.Sums{Etag: s.ETag, Algorithm: s.Algorithm, Checksum: s.Checksum, Composite: s.Composite}
}

func decodeSums(m *record.Sums) Sums {
	return Sums{m.GetEtag(), m.GetAlgorithm(), m.GetChecksum(), m.GetComposite()}
}

// labelled is an inode with the label that applies to its present content. A directory's Size is zero here.
type labelled struct {
	filesys.Inode
	label *record.Label
	// stored is set if the inode has ever been stored as an object, even if it has been written since.
	stored bool
}

func (v View) loadLabelled(ino vfs.Ino) (labelled, error) {
	var l labelled
	if err := v.Load(ino, &l.Inode); err != nil {
		return labelled{}, err
	}
	if l.IsDir() {
		l.Size = 0
	}
	item, stored, err := v.Tree.Get(fieldKey(ino, fieldLabel))
	if err != nil {
		return labelled{}, err
	}
	if stored {
		l.label, l.stored = &record.Label{}, true
		if err := record.Decode(item.Value, l.label); err != nil {
			return labelled{}, err
		}
	}
	if !stored || !l.IsDir() && l.label.GetWritten() != l.Written { // A directory has no content to change.
		l.label = defaultLabel(&l.Inode)
	}
	return l, nil
}

// putLabel stores a label, which applies until the inode's content next changes.
func putLabel(t *filesys.Txn, n *filesys.Inode, label *record.Label) {
	label.Version, label.Written = record.Version, n.Written
	t.Batch.Put(tree.Item{Key: fieldKey(n.Ino, fieldLabel), Value: record.Encode(label)})
}

// setLabel fills in what a label says. A lock counts only on the disk that set it.
func (o *Object) setLabel(label *record.Label, disk uint64) {
	o.Sums = decodeSums(label.GetSums())
	o.PartCount = int(label.GetParts())
	o.Lock = decodeLock(label.GetLock(), disk)
	o.hasHeaders = label.GetHeaders()
	if label.GetUpload() != 0 {
		o.Upload = formatID(label.GetUpload())
	}
}

// Metadata locates an object's headers, tags and parts. Reading them does not use the tree, so it needs no lock.
type Metadata [fieldCount]filesys.Blob

// Metadata locates the metadata of an object.
func (v View) Metadata(o Object) (Metadata, error) {
	var m Metadata
	if o.ino == 0 {
		return m, nil
	}
	err := v.Tree.Scan(fieldKey(o.ino, fieldHeaders), fieldKey(o.ino, fieldParts+1), func(item tree.Item) bool {
		m[fskey.Suffix(item.Key)[0]] = filesys.BlobOf(item)
		return true
	})
	// Parts and headers stay in the tree when the file is written, but no longer describe it.
	if o.PartCount == 0 {
		m[fieldParts] = filesys.Blob{}
	}
	if !o.hasHeaders {
		m[fieldHeaders] = filesys.Blob{}
	}
	return m, err
}

func (v View) metadataOf(l labelled) (Metadata, error) {
	return v.Metadata(Object{ino: l.Ino, PartCount: int(l.label.GetParts()), hasHeaders: l.label.GetHeaders()})
}

// FileMetadata locates the metadata that a file was stored with over S3, as far as that still applies.
func FileMetadata(fs filesys.View, ino vfs.Ino) (Metadata, error) {
	v := View{View: fs}
	l, err := v.loadLabelled(ino)
	if err != nil {
		return Metadata{}, err
	}
	return v.metadataOf(l)
}

// Details reads the headers and tags.
func (m Metadata) Details(data filesys.Reader) (Details, error) {
	headers, err := readPairs(m[fieldHeaders], data)
	if err != nil {
		return Details{}, err
	}
	tags, err := readPairs(m[fieldTags], data)
	return Details{Headers: headers, Tags: tags}, err
}

// Parts reads the list of parts.
func (m Metadata) Parts(data filesys.Reader) (parts []Part, err error) {
	stored := &record.Parts{}
	if err := readMessage(m[fieldParts], data, stored); err != nil {
		return nil, err
	}
	for _, p := range stored.GetParts() {
		part, err := decodePart(p)
		if err != nil {
			return nil, err
		}
		parts = append(parts, part)
	}
	return parts, nil
}

func readMessage(b filesys.Blob, data filesys.Reader, into record.Versioned) error {
	value, err := b.Read(data)
	if err != nil || len(value) == 0 {
		return err
	}
	return record.Decode(value, into)
}

func readPairs(b filesys.Blob, data filesys.Reader) (pairs []Pair, err error) {
	stored := &record.Pairs{}
	if err := readMessage(b, data, stored); err != nil {
		return nil, err
	}
	for _, p := range stored.GetPairs() {
		pairs = append(pairs, Pair{string(p.GetName()), string(p.GetValue())})
	}
	return pairs, nil
}

func encodePairs(pairs []Pair) []byte {
	m := &record.Pairs{Version: record.Version}
	for _, p := range pairs {
		m.Pairs = append(m.Pairs, &record.Pairs_Pair{Name: []byte(p.Name), Value: []byte(p.Value)})
	}
	return record.Encode(m)
}

func (t *Txn) storePairs(pairs []Pair) (filesys.Blob, error) {
	if len(pairs) == 0 {
		return filesys.Blob{}, nil
	}
	encoded := encodePairs(pairs)
	if len(encoded) > filesys.MaxXattr {
		return filesys.Blob{}, errs.New(errs.ErrTooLarge,
			"neither an object's headers nor its tags can be larger than 64 KiB")
	}
	return t.fs.NewBlob(encoded)
}

func (t *Txn) storeMetadata(d Details, parts []Part) (m Metadata, err error) {
	m[fieldHeaders], err = t.storePairs(d.Headers)
	if err != nil {
		return m, err
	}
	m[fieldTags], err = t.storePairs(d.Tags)
	if err != nil {
		return m, err
	}
	m[fieldParts], err = t.storeParts(parts)
	return m, err
}

// SetImportedHeaders gives a file the headers of its object in a linked bucket. Headers that do not fit in the tree
// itself are left out, since a read-only server can store nothing else.
func SetImportedHeaders(t *filesys.Txn, n *filesys.Inode, headers []Pair) {
	encoded := encodePairs(headers)
	if len(headers) == 0 || len(encoded) > filesys.MaxInline {
		return
	}
	label := defaultLabel(n)
	label.Headers = true
	putLabel(t, n, label)
	t.Batch.Put(tree.Item{Key: fieldKey(n.Ino, fieldHeaders), Value: encoded})
}
