package filesys

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// Every regular file is an object whose key is its path. What only objects have is kept in facets: items
// under the file's inode, which POSIX operations neither see nor keep up.
const (
	facetLabel   = 1 + iota // record.Label
	facetHeaders            // record.Pairs
	facetTags               // record.Pairs
	facetParts              // record.Parts
	facetImplied            // nothing; marks a directory that was made only to hold an object

	facetCount
)

// MaxExtents bounds what one step copies, and so the record that it makes.
const MaxExtents = 1 << 18

// bulkyExtents is the most that it copies unless its View is Bulky. Beyond that it fails with ErrBulky.
const bulkyExtents = 1 << 12

// ErrBulky asks for an operation to be run again in a Bulky view.
var ErrBulky = errors.New("the object has many extents")

// Object describes one version of an object.
type Object struct {
	Key string
	// Version is NullVersion for one from before the disk kept versions.
	Version              string
	Latest, DeleteMarker bool
	Size                 int64
	Modified             time.Time
	Sums
	// PartCount and Upload are set if it was uploaded in parts.
	PartCount int
	Upload    string
	Lock      ObjectLock

	ino        Ino
	hasHeaders bool
}

// Sums identify content. They come from whoever stores it, and are not checked.
type Sums struct {
	ETag string
	// Algorithm names the Checksum, if there is one. Composite says that it is one of the parts' checksums.
	Algorithm, Checksum string
	Composite           bool
}

// Pair is a header or a tag.
type Pair struct{ Name, Value string }

// Details are what an object has besides its bytes. Headers describe those, so only Tags outlast a write to its file.
type Details struct{ Headers, Tags []Pair }

// Inode is where an object's bytes are.
func Inode(o Object) Ino { return o.ino }

// MadeUpETag stands for content that nobody has hashed. It has the shape of a multipart upload's, so that
// no client takes it for an MD5.
func MadeUpETag(identity ...any) string {
	sum := sha256.Sum256(fmt.Appendln(nil, identity...))
	return hex.EncodeToString(sum[:16]) + "-1"
}

func facetKey(ino Ino, facet byte) []byte { return append(key(ino, kindFacet), facet) }

func (s Sums) encode() *record.Sums {
	return &record.Sums{Etag: s.ETag, Algorithm: s.Algorithm, Checksum: s.Checksum, Composite: s.Composite}
}

func decodeSums(m *record.Sums) Sums {
	return Sums{m.GetEtag(), m.GetAlgorithm(), m.GetChecksum(), m.GetComposite()}
}

// encode is for messages of this package's making, which always can be.
func encode(m proto.Message) []byte {
	b, _ := proto.Marshal(m)
	return b
}

// labelled is an inode with a label that applies to it.
type labelled struct {
	inode
	label *record.Label
	// stored is set if it has ever been stored as an object.
	stored bool
}

func (v View) loadLabelled(ino Ino) (l labelled, err error) {
	if err := v.load(ino, &l.inode); err != nil {
		return l, err
	}
	item, stored, err := v.Tree.Get(facetKey(ino, facetLabel))
	if l.label, l.stored = &(record.Label{}), stored; stored {
		err = record.Decode(item.Value, l.label)
	}
	if l.IsDir() {
		l.Size = 0
	}
	if !stored || l.label.GetWritten() != l.written {
		l.label = &record.Label{Sums: &record.Sums{Etag: l.madeUpETag()}}
	}
	return l, err
}

func (n *inode) madeUpETag() string {
	const emptyMD5 = "d41d8cd98f00b204e9800998ecf8427e"
	if n.Size == 0 {
		return emptyMD5
	}
	return MadeUpETag(n.Ino, n.written)
}

func (t *Txn) putLabel(n *inode, label *record.Label) {
	label.Version, label.Written = record.Version, n.written
	t.batch.Put(tree.Item{Key: facetKey(n.Ino, facetLabel), Value: encode(label)})
}

// Facets are an object's headers, tags and parts, not yet read.
type Facets [facetCount]Blob

// Facets returns those of an object.
func (v View) Facets(o Object) (f Facets, err error) {
	if o.ino == 0 {
		return f, nil
	}
	err = v.Tree.Scan(facetKey(o.ino, facetHeaders), facetKey(o.ino, facetParts+1), func(item tree.Item) bool {
		f[item.Key[prefixLen]] = Blob{slices.Clone(item.Value), item.Data}
		return true
	})
	if o.PartCount == 0 { // its file may have been written since
		f[facetParts] = Blob{}
	}
	if !o.hasHeaders {
		f[facetHeaders] = Blob{}
	}
	return f, err
}

// Details reads the headers and tags. It does not use the tree.
func (f Facets) Details(data Reader) (d Details, err error) {
	if d.Headers, err = readPairs(f[facetHeaders], data); err == nil {
		d.Tags, err = readPairs(f[facetTags], data)
	}
	return d, err
}

// Parts reads the parts. It does not use the tree.
func (f Facets) Parts(data Reader) (parts []Part, err error) {
	m := &record.Parts{}
	err = f[facetParts].decode(data, m)
	for _, p := range m.GetParts() {
		parts = append(parts, decodePart(p))
	}
	return parts, err
}

func (b Blob) decode(data Reader, m record.Versioned) error {
	value, err := b.Read(data)
	if err != nil || len(value) == 0 {
		return err
	}
	return record.Decode(value, m)
}

func readPairs(b Blob, data Reader) (pairs []Pair, err error) {
	m := &record.Pairs{}
	err = b.decode(data, m)
	for _, p := range m.GetPairs() {
		pairs = append(pairs, Pair{string(p.GetName()), string(p.GetValue())})
	}
	return pairs, err
}

func (t *Txn) pairsBlob(pairs []Pair) (Blob, error) {
	if len(pairs) == 0 {
		return Blob{}, nil
	}
	encoded := encodePairs(pairs)
	if len(encoded) > MaxXattr {
		return Blob{}, errs.New(errs.ErrTooLarge, "an object's headers, and its tags, take at most 64 KiB")
	}
	return t.newBlob(encoded)
}

func encodePairs(pairs []Pair) []byte {
	m := &record.Pairs{Version: record.Version}
	for _, p := range pairs {
		m.Pairs = append(m.Pairs, &record.Pairs_Pair{Name: []byte(p.Name), Value: []byte(p.Value)})
	}
	return encode(m)
}

func (t *Txn) newFacets(d Details, parts []Part) (f Facets, err error) {
	if f[facetHeaders], err = t.pairsBlob(d.Headers); err == nil {
		f[facetTags], err = t.pairsBlob(d.Tags)
	}
	if err == nil {
		f[facetParts], err = t.partsBlob(parts)
	}
	return f, err
}

func (b Blob) empty() bool { return len(b.inline) == 0 && b.stored.Len == 0 }

func (t *Txn) putFacet(ino Ino, facet byte, b Blob) {
	if !b.empty() {
		t.batch.Put(tree.Item{Key: facetKey(ino, facet), Value: b.inline, Data: b.stored})
	}
}

// Payload is bytes that are in the journal, and that something keeps alive until a tree has them.
type Payload struct {
	Size    int64
	Extents []Extent
}

// Gather adds n bytes of an inode to the end of a payload.
func (v View) Gather(p *Payload, ino Ino, from, n int64) error {
	if n == 0 {
		return nil
	}
	shift, most := p.Size-from, bulkyExtents
	if v.Bulky {
		most = MaxExtents
	}
	var remote error
	err := v.Extents(ino, from, from+n, func(e Extent) bool {
		if e = e.Clip(from, from+n); e.Remote {
			remote = e.unvisited(ino)
		} else if e.Data.Len > 0 {
			p.Extents = append(p.Extents, e.shifted(shift))
		}
		return len(p.Extents) <= most && remote == nil
	})
	if p.Size += n; err != nil || len(p.Extents) <= most {
		return cmp.Or(err, remote)
	} else if !v.Bulky {
		return ErrBulky
	}
	return errs.New(errs.ErrTooLarge,
		"an object that is copied, joined or kept as a version is in at most %d pieces; rewrite or remove it through a mount", MaxExtents)
}

// likeness is all that a file and the version that it matches have in common.
type likeness struct {
	Payload
	facets   Facets
	label    *record.Label
	modified time.Time
	// access is nil for new content, and for a directory.
	access *Spec
}

func (v View) likenessOf(ino Ino) (like likeness, err error) {
	l, err := v.loadLabelled(ino)
	if err != nil {
		return like, err
	}
	like.label, like.modified = l.label, l.Modified
	if like.label.Lock, like.label.Kept = nil, 0; !l.IsDir() {
		like.access = new(accessOf(l.Attr))
	}
	o := Object{ino: ino}
	o.setLabel(l.label, v.Disk)
	if like.facets, err = v.Facets(o); err == nil {
		err = v.Gather(&like.Payload, ino, 0, l.Size)
	}
	return like, err
}

// fill gives an inode that has neither extents nor facets those of a likeness, and its label.
func (t *Txn) fill(n *inode, like likeness, kept Ino, lock *record.Lock) error {
	label := proto.CloneOf(like.label)
	label.Kept, label.Lock, label.Headers = uint64(kept), lock, !like.facets[facetHeaders].empty()
	t.putLabel(n, label)
	for facet, blob := range like.facets {
		t.putFacet(n.Ino, byte(facet), blob)
	}
	if n.Modified = like.modified; n.Type() != syscall.S_IFDIR {
		n.Size = like.Size
	}
	if len(like.Extents) == 0 {
		return nil
	}
	return t.splice(n, 0, like.Size, like.Extents)
}

// accessOf is the owner and permissions that a file hands on to its versions, and to what replaces it.
func accessOf(a Attr) Spec { return Spec{Mode: a.Mode & 0o777, UID: a.UID, GID: a.GID} }

func (n *inode) setAccess(s Spec) { n.Mode, n.UID, n.GID = n.Type()|s.Mode, s.UID, s.GID }

// hold makes an inode that has no name and no type, for a version or an upload. No POSIX operation can change it.
func (t *Txn) hold() *inode {
	n := t.allocate(Spec{})
	n.Links = 1
	return n
}

func (n *inode) held() bool { return n.Type() == 0 }
