package objectfs

import (
	"errors"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/acl"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// MaxExtents is the most extents that one operation copies. It bounds the size of the operation's record.
	MaxExtents = 1 << 18
	// fewExtents is the most extents that an operation copies unless its View has AllowManyExtents set.
	fewExtents = 1 << 12
)

// ErrManyExtents tells the caller to run the operation again with AllowManyExtents set.
var ErrManyExtents = errors.New("the object has many extents")

// Payload is content that is already in the journal. Its owner must keep it alive until a tree points to it.
type Payload struct {
	Size    int64
	Extents []filesys.Extent
}

// Gather appends n bytes of an inode to a payload, which then shares them.
func (v View) Gather(p *Payload, ino vfs.Ino, from, n int64) error {
	if n == 0 {
		return nil
	}
	limit := fewExtents
	if v.AllowManyExtents {
		limit = MaxExtents
	}
	shift := p.Size - from
	var notImported error
	err := v.Extents(ino, from, from+n, func(e filesys.Extent) bool {
		e = e.Clip(from, from+n)
		if e.Remote {
			notImported = e.NotImported(ino)
			return false
		}
		if e.Data.Len > 0 {
			p.Extents = append(p.Extents, e.Shifted(shift))
		}
		return len(p.Extents) <= limit
	})
	p.Size += n
	switch {
	case err != nil:
		return err
	case len(p.Extents) <= limit:
		return notImported
	case !v.AllowManyExtents:
		return ErrManyExtents
	}
	return errs.New(errs.ErrTooLarge,
		"an object in more than %d pieces cannot be copied, joined or kept as a version; "+
			"rewrite or remove it through a mount", MaxExtents)
}

// content is all that a file has in common with the kept version that it matches.
type content struct {
	Payload
	metadata Metadata
	label    *record.Label
	modified time.Time
	// access is nil for new content, and for a directory.
	access    *access
	keepLinks bool // as in NewObject
}

// contentOf returns the content of a file or a kept version, without its lock.
func (v View) contentOf(ino vfs.Ino) (content, error) {
	l, err := v.loadLabelled(ino)
	if err != nil {
		return content{}, err
	}
	c := content{label: l.label, modified: l.Modified}
	c.label.Lock, c.label.Kept = nil, 0
	if !l.IsDir() {
		a, err := v.accessOf(&l.Inode)
		if err != nil {
			return content{}, err
		}
		c.access = &a
	}
	c.metadata, err = v.metadataOf(l)
	if err != nil {
		return content{}, err
	}
	err = v.Gather(&c.Payload, ino, 0, l.Size)
	return c, err
}

// putMetadata stores the content's label and metadata under an inode that has none. Kept is the inode of the kept
// version that this one matches, or zero.
func (c content) putMetadata(t *filesys.Txn, n *filesys.Inode, kept vfs.Ino, lock *record.Lock) {
	label := proto.CloneOf(c.label)
	label.Kept, label.Lock, label.Headers = uint64(kept), lock, !c.metadata[fieldHeaders].IsEmpty()
	putLabel(t, n, label)
	for field, value := range c.metadata {
		putField(t, n.Ino, byte(field), value)
	}
}

// fill gives content to an inode that has neither extents nor metadata.
func (t *Txn) fill(n *filesys.Inode, c content, kept vfs.Ino, lock *record.Lock) error {
	c.putMetadata(t.fs, n, kept, lock)
	n.Modified = c.modified
	if n.IsDir() {
		return nil
	}
	n.Size = c.Size
	if len(c.Extents) == 0 {
		return nil
	}
	return t.fs.Splice(n, 0, c.Size, c.Extents)
}

// overwrite gives content to a file, in place of all that it has.
func (t *Txn) overwrite(ino vfs.Ino, c content, kept vfs.Ino) error {
	n, err := t.fs.Overwrite(ino, c.Size, c.Extents)
	if err != nil {
		return err
	}
	dropFields(t.fs, ino)
	c.putMetadata(t.fs, n, kept, nil)
	return nil
}

// access is the owner, permissions and ACL that a file passes on to its versions, and to what replaces it.
type access struct {
	vfs.Spec
	acl acl.ACL
}

func (v View) accessOf(n *filesys.Inode) (access, error) {
	list, err := v.AccessACL(n)
	return access{vfs.Spec{Mode: n.Mode & 0o777, UID: n.UID, GID: n.GID}, list}, err
}

func (t *Txn) setAccess(n *filesys.Inode, a access) error {
	n.Mode, n.UID, n.GID = n.Type()|a.Mode, a.UID, a.GID
	return t.fs.PutAccessACL(n, a.acl)
}

// Template is a file's ETag, headers, tags and parts, which a merge copies to a file of another tree.
type Template struct{ content content }

// TemplateOf returns the Template of a file. It is nil for a directory, and for a file that was never stored as
// an object.
func TemplateOf(fs filesys.View, ino vfs.Ino) (*Template, error) {
	v := View{View: fs}
	l, err := v.loadLabelled(ino)
	if err != nil || !l.stored || l.IsDir() {
		return nil, err
	}
	metadata, err := v.metadataOf(l)
	return &Template{content{label: l.label, metadata: metadata}}, err
}

// ApplyTemplate replaces a file's ETag, headers, tags and parts. A nil template leaves it with none. The call must
// follow the transaction's changes to the file's bytes, since those would outdate the ETag.
func ApplyTemplate(t *filesys.Txn, ino vfs.Ino, template *Template) error {
	n, err := t.Edit(ino)
	if err != nil {
		return err
	}
	t.Batch.DeleteRange(fieldKey(ino, fieldLabel), fieldKey(ino, fieldParts+1))
	if template != nil {
		template.content.putMetadata(t, n, 0, nil)
	}
	return nil
}
