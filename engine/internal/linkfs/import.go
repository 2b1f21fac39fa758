package linkfs

import (
	"cmp"
	"errors"
	"strings"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Found is an object or a folder that was found in a linked bucket. It always has Traits.
type Found struct {
	*record.Plain
	// Provisional is set if the Traits are only the defaults, because the object's metadata has not been read.
	Provisional bool
	// Unreadable is set if the object is forbidden or archived.
	Unreadable bool
	Headers    []objectfs.Pair
	// Target is set for a symbolic link.
	Target string
}

// Importer changes one directory to match its folder in the bucket. Each name may be given to it at most once.
type Importer struct {
	t      *filesys.Txn
	source *record.Source
	before filesys.Inode  // the directory before the import
	dir    *filesys.Inode // nil until the directory changes
}

// NewImporter returns an Importer for a directory. It returns nil if the directory has gone, or no longer takes its
// names from that folder.
func NewImporter(t *filesys.Txn, dir vfs.Ino, folder string) (*Importer, error) {
	source, err := Source(t.View, dir)
	if source == nil || source.GetObject().GetKey() != folder {
		return nil, err
	}
	var before filesys.Inode
	if err := t.Load(dir, &before); err != nil || before.Links == 0 {
		return nil, err
	}
	known, err := Known(t.View, folder)
	if err != nil || source.GetListed() && dir != vfs.Root && vfs.Ino(known.GetInode()) != dir {
		return nil, err
	}
	return &Importer{t: t, source: source, before: before}, nil
}

func (im *Importer) nameOf(objectKey string) string {
	return strings.TrimSuffix(objectKey[len(im.source.GetObject().GetKey()):], "/")
}

func (im *Importer) editDir() (_ *filesys.Inode, err error) {
	if im.dir == nil {
		im.dir, err = im.t.EditDir(im.before.Ino)
	}
	return im.dir, err
}

// Finish ends the import. Listed says that the directory now has every name of its folder.
func (im *Importer) Finish(listed bool) {
	if im.source.GetListed() {
		return
	}
	if im.dir != nil { // Seeing a name for the first time is no change to the directory.
		im.dir.Modified, im.dir.Changed = im.before.Modified, im.before.Changed
	}
	if listed {
		im.source.Listed, im.source.ListedThrough = true, uint64(cmp.Or(im.dir, &im.before).LastCookie())
		putSource(im.t, im.before.Ino, im.source)
	}
}

// unchanged returns what is known of a key, with its directory entry, if that entry still stands for the key and has
// no local change. Otherwise the result is nil.
func (im *Importer) unchanged(objectKey string) (*record.Known, vfs.DirEntry, error) {
	v := im.t.View
	known, err := Known(v, objectKey)
	if err != nil || known == nil || known.GetNonce() != "" { // A nonce means that a write-back is under way.
		return nil, vfs.DirEntry{}, err
	}
	e, err := v.Entry(im.before.Ino, im.nameOf(objectKey))
	if err != nil || e.Ino != vfs.Ino(known.GetInode()) || im.t.BeingWritten(e.Ino) {
		return nil, e, err
	}
	if queued, err := IsQueued(v, e.Ino); err != nil || queued {
		return nil, e, err
	}
	if atRisk, err := AtRisk(v, known); err != nil || atRisk {
		return nil, e, err
	}
	var n filesys.Inode
	err = v.Load(e.Ino, &n)
	if err != nil || !stateOf(&n).Matches(known) {
		return nil, e, err
	}
	return known, e, nil
}

// Unchanged returns the inode that still stands for a key and has no local change, or zero.
func (im *Importer) Unchanged(objectKey string) (vfs.Ino, error) {
	known, _, err := im.unchanged(objectKey)
	return vfs.Ino(known.GetInode()), err
}

// Add gives the directory an entry, unless it has or once had one with that name. A folder replaces an unchanged
// file, and with replace set so does another version of that file's object.
//
// A bucket can hold both an object and a folder with one name, and then the folder hides the object. Add returns the
// key of such an object.
func (im *Importer) Add(f Found, replace bool) (hidden string, err error) {
	path, isFolder := strings.CutSuffix(f.GetKey(), "/")
	e, err := im.t.Entry(im.before.Ino, im.nameOf(path))
	switch {
	case err != nil:
		return "", err
	case e.Ino == 0:
		removed, err := isKnownPath(im.t.View, path)
		if err != nil || removed {
			return "", err
		}
		return "", im.add(f, 0)
	case e.IsDir() && !isFolder:
		return path, nil
	case e.IsDir() || !replace && !isFolder:
		return "", nil
	}

	seen, err := Known(im.t.View, f.GetKey())
	if err != nil || seen != nil && (isFolder || seen.GetObject().GetTag() == f.GetTag()) {
		return "", err
	}
	replaced, _, err := im.unchanged(path)
	if replaced == nil {
		return "", err
	}
	if err := im.remove(replaced, e); err != nil {
		return "", err
	}
	if isFolder {
		hidden = path
	}
	return hidden, im.add(f, e.Cookie)
}

// add makes an inode for an object. With a cookie, its entry takes that position in the directory's listing.
func (im *Importer) add(f Found, cookie vfs.Cookie) error {
	t := im.t
	dir, err := im.editDir()
	if err != nil {
		return err
	}
	spec := vfs.Spec{Mode: syscall.S_IFREG}
	if IsFolder(f.GetKey()) {
		spec.Mode = syscall.S_IFDIR
	}
	n, err := t.AddInode(dir, vfs.DirEntry{Name: im.nameOf(f.GetKey()), Cookie: cookie}, spec)
	if err != nil {
		return err
	}
	if !n.IsDir() && f.GetSize() > 0 {
		n.Size, n.Allocated = f.GetSize(), f.GetSize()
		t.PutExtent(n.Ino, filesys.Extent{To: n.Size, Remote: true})
	}
	n.Written = f.GetModifiedUnixNano()
	n.Changed, n.Modified = time.Unix(0, n.Written), time.Unix(0, n.Written)
	setTraits(t, n, f)
	object := withoutTraits(f.Plain)
	putSource(t, n.Ino, &record.Source{Object: object, Unreadable: f.Unreadable})
	SetKnown(t, &record.Known{Object: object, Inode: uint64(n.Ino), Look: HashTraits(TraitsOf(n.Attr))})
	return nil
}

func withoutTraits(o *record.Plain) *record.Plain {
	return &record.Plain{
		Key: o.GetKey(), Tag: o.GetTag(), VersionId: o.GetVersionId(), Size: o.GetSize(),
		ModifiedUnixNano: o.GetModifiedUnixNano(),
	}
}

func setTraits(t *filesys.Txn, n *filesys.Inode, f Found) {
	traits := f.GetTraits()
	n.SetPermissions(traits.GetMode())
	n.UID, n.GID, n.Provisional = traits.GetUid(), traits.GetGid(), f.Provisional
	if !n.IsDir() {
		n.Modified = time.Unix(traits.GetModifiedSeconds(), traits.GetModifiedNanos())
	}
	n.Accessed = n.Modified
	if n.Type() == syscall.S_IFREG {
		objectfs.SetImportedHeaders(t, n, f.Headers)
	}
}

// Remove takes away the entry of a key that the folder no longer has. It leaves a file that has local changes, and a
// directory that is not empty.
func (im *Importer) Remove(objectKey string) error {
	known, e, err := im.unchanged(objectKey)
	if known == nil {
		return err
	}
	if e.IsDir() {
		attr, err := im.t.Stat(e.Ino)
		if err != nil || attr.Size > 0 {
			return err
		}
		below, err := KnownIn(im.t.View, objectKey, "", 1)
		if err != nil || len(below) > 0 {
			return err
		}
	}
	return im.remove(known, e)
}

func (im *Importer) remove(known *record.Known, e vfs.DirEntry) error {
	dir, err := im.editDir()
	if err != nil {
		return err
	}
	DropKnown(im.t, known)
	return im.t.UnlinkEntry(dir, e, e.IsDir())
}

// ProvisionalObject returns the object of an inode whose attributes are still provisional, or nil.
func ProvisionalObject(v filesys.View, ino vfs.Ino) (*record.Plain, error) {
	v.AllowProvisional = true
	var n filesys.Inode
	err := v.Load(ino, &n)
	if errors.Is(err, errs.ErrStale) {
		return nil, nil
	}
	if err != nil || !n.Provisional {
		return nil, err
	}
	source, err := Source(v, ino)
	return source.GetObject(), err
}

// CompleteAttrs replaces an inode's provisional attributes with those in its object's metadata. No client has seen
// such an inode yet, so a file can still turn out to be a symbolic link.
func CompleteAttrs(t *filesys.Txn, ino vfs.Ino, f Found) error {
	object, err := ProvisionalObject(t.View, ino)
	if object == nil {
		return err
	}
	return setAttrs(t, ino, f)
}

// MarkReadable is for a file whose object can now be read. Unless the file has been changed, it gets the attributes in
// the object's metadata, which may have been unknown until now.
func MarkReadable(t *filesys.Txn, ino vfs.Ino, f Found) error {
	s, err := StateOf(t.View, ino)
	if err != nil || !s.Source.GetUnreadable() {
		return err
	}
	known, err := Known(t.View, f.GetKey())
	if err != nil {
		return err
	}
	if s.Matches(known) && s.Links == 1 {
		return setAttrs(t, ino, f)
	}
	s.Source.Unreadable = false
	putSource(t, ino, s.Source)
	return nil
}

func setAttrs(t *filesys.Txn, ino vfs.Ino, f Found) error {
	n, err := t.EditQuietly(ino)
	if err != nil {
		return err
	}
	if err := completeSource(t, n, f); err != nil {
		return err
	}
	setTraits(t, n, f)
	if n.IsDir() && f.GetTag() == "" { // The folder has no object of its own.
		objectfs.MarkImplied(t, ino)
	}
	known, err := Known(t.View, f.GetKey())
	if err != nil || vfs.Ino(known.GetInode()) != ino {
		return err
	}
	known.Object, known.Look = withoutTraits(f.Plain), HashTraits(TraitsOf(n.Attr))
	SetKnown(t, known)
	return nil
}

// completeSource adds the version id to an inode's source. A symbolic link gets its target instead, and then needs
// no source.
func completeSource(t *filesys.Txn, n *filesys.Inode, f Found) error {
	if f.Target != "" {
		SetSource(t, n.Ino, nil)
		return t.ConvertToSymlink(n, f.Target)
	}
	source, err := Source(t.View, n.Ino)
	if err != nil {
		return err
	}
	source.Object.VersionId, source.Unreadable = f.GetVersionId(), f.Unreadable
	putSource(t, n.Ino, source)
	return nil
}
