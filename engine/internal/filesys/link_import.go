package filesys

import (
	"cmp"
	"strings"
	"syscall"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// This file is how a tree takes in what a linked bucket holds.

// Found is an object or a folder in a linked bucket. It always has Traits.
type Found struct {
	*record.Plain
	// Sketch is set if those are only the defaults, since its metadata has not been read.
	Sketch  bool
	Headers []Pair
	// Target is set for a symbolic link.
	Target string
}

// Import changes one directory to match its folder. Each name is given to it at most once.
type Import struct {
	t      *Txn
	ino    Ino
	source *record.Source
	dir    *inode // once it has changed
	was    Attr
}

// Import returns nil if the directory has gone, or no longer takes its names from that folder.
func (t *Txn) Import(dir Ino, folder string) (*Import, error) {
	source, err := t.Source(dir)
	if source == nil || source.GetObject().GetKey() != folder {
		return nil, err
	}
	was, err := t.Stat(dir)
	if err != nil || was.Links == 0 {
		return nil, err
	}
	if known, err := t.Known(folder); source.GetListed() && dir != Root && Ino(known.GetInode()) != dir {
		return nil, err
	}
	return &Import{t: t, ino: dir, source: source, was: was}, nil
}

func (im *Import) nameOf(objectKey string) string {
	return strings.TrimSuffix(objectKey[len(im.source.GetObject().GetKey()):], "/")
}

func (im *Import) editDir() (_ *inode, err error) {
	if im.dir == nil {
		im.dir, err = im.t.editDir(im.ino)
	}
	return im.dir, err
}

// Finish notes whether the directory now has every name. Meeting a name for the first time is no change to it.
func (im *Import) Finish(listed bool) {
	if im.dir != nil && !im.source.GetListed() {
		im.dir.Modified, im.dir.Changed = im.was.Modified, im.was.Changed
	}
	if listed && !im.source.GetListed() {
		im.source.Listed = true
		im.t.addSource(im.ino, im.source)
	}
}

// untouched returns a key's Known and its entry, if that stands for it still and has not changed since.
func (im *Import) untouched(objectKey string) (*record.Known, DirEntry, error) {
	t := im.t
	known, err := t.Known(objectKey)
	if known == nil || known.GetNonce() != "" {
		return nil, DirEntry{}, err
	}
	e, err := t.entry(im.ino, im.nameOf(objectKey))
	if err != nil || e.Ino != Ino(known.GetInode()) || t.BeingWritten(e.Ino) {
		return nil, e, err
	}
	var n inode
	if queued, err := t.IsQueued(e.Ino); queued || err != nil {
		return nil, e, err
	} else if atRisk, err := t.AtRisk(known); atRisk || err != nil {
		return nil, e, err
	} else if err := t.load(e.Ino, &n); err != nil || !n.standing().Matches(known) {
		return nil, e, err
	}
	return known, e, nil
}

// Add gives the directory an entry, unless it has or had one with that name. A folder takes the place of an
// untouched file, and with replace so does another version. It returns the key that a folder hides, if any.
func (im *Import) Add(f Found, replace bool) (hidden string, err error) {
	path := strings.TrimSuffix(f.GetKey(), "/")
	e, err := im.t.entry(im.ino, im.nameOf(path))
	if err != nil {
		return "", err
	} else if e.Ino == 0 {
		if known, err := im.t.knowsName(path); known || err != nil {
			return "", err
		}
		return "", im.add(f, 0)
	} else if e.IsDir() && !IsFolder(f.GetKey()) {
		return path, nil
	} else if e.IsDir() || !replace && !IsFolder(f.GetKey()) {
		return "", nil
	}

	met, err := im.t.Known(f.GetKey())
	if err != nil || met != nil && (IsFolder(f.GetKey()) || met.GetObject().GetTag() == f.GetTag()) {
		return "", err
	}
	known, _, err := im.untouched(path)
	if known == nil {
		return "", err
	} else if err := im.remove(known, e); err != nil {
		return "", err
	} else if IsFolder(f.GetKey()) {
		hidden = path
	}
	return hidden, im.add(f, e.Cookie)
}

func (im *Import) add(f Found, place Cookie) error {
	t := im.t
	dir, err := im.editDir()
	if err != nil {
		return err
	}
	spec := Spec{Mode: syscall.S_IFREG}
	if IsFolder(f.GetKey()) {
		spec.Mode = syscall.S_IFDIR
	}
	n, err := t.add(dir, DirEntry{Name: im.nameOf(f.GetKey()), Cookie: place}, spec)
	if err != nil {
		return err
	}
	if !n.IsDir() && f.GetSize() > 0 {
		n.Size, n.Allocated = f.GetSize(), f.GetSize()
		t.putExtent(n.Ino, Extent{To: n.Size, Remote: true})
	}
	n.Changed, n.Modified = time.Unix(0, f.GetModifiedUnixNano()), time.Unix(0, f.GetModifiedUnixNano())
	n.written = f.GetModifiedUnixNano()
	t.setTraits(n, f)
	t.addSource(n.Ino, &record.Source{Object: withoutTraits(f.Plain)})
	t.SetKnown(&record.Known{Object: withoutTraits(f.Plain), Inode: uint64(n.Ino), Look: Look(TraitsOf(n.Attr))})
	return nil
}

func withoutTraits(o *record.Plain) *record.Plain {
	o = proto.CloneOf(o)
	o.Traits = nil
	return o
}

func (t *Txn) setTraits(n *inode, f Found) {
	traits := f.GetTraits()
	n.Mode, n.UID, n.GID, n.sketch = n.Type()|traits.GetMode()&permissionBits, traits.GetUid(), traits.GetGid(), f.Sketch
	if !n.IsDir() {
		n.Modified = time.Unix(traits.GetModifiedSeconds(), traits.GetModifiedNanos())
	}
	if n.Accessed = n.Modified; n.Type() != syscall.S_IFREG {
		return
	}
	// Only what fits in the tree is shown over S3, since a read-only server can store nothing else.
	if headers := encodePairs(f.Headers); len(f.Headers) > 0 && len(headers) <= maxInline {
		t.putLabel(n, &record.Label{Sums: &record.Sums{Etag: n.madeUpETag()}, Headers: true})
		t.putFacet(n.Ino, facetHeaders, Blob{inline: headers})
	}
}

// Untouched returns the inode that stands for a key still and has not changed since, or zero.
func (im *Import) Untouched(objectKey string) (Ino, error) {
	known, _, err := im.untouched(objectKey)
	return Ino(known.GetInode()), err
}

// Remove takes away the entry of a key that the folder no longer has, if it is untouched, and for a directory empty.
func (im *Import) Remove(objectKey string) error {
	known, e, err := im.untouched(objectKey)
	if known == nil {
		return err
	} else if attr, err := im.t.Stat(e.Ino); err != nil || attr.IsDir() && attr.Size > 0 {
		return err
	} else if below, err := im.t.KnownIn(objectKey, "", 1); err != nil || attr.IsDir() && len(below) > 0 {
		return err
	}
	return im.remove(known, e)
}

func (im *Import) remove(known *record.Known, e DirEntry) error {
	dir, err := im.editDir()
	if err != nil {
		return err
	}
	im.t.DropKnown(known)
	return im.t.unlink(dir, e, e.IsDir())
}

// Sketch returns the object of an inode that has yet to be given its traits, or nil.
func (v View) Sketch(ino Ino) (*record.Plain, error) {
	var n inode
	item, ok, err := v.Tree.Get(key(ino, kindInode))
	if !ok {
		return nil, err
	} else if err := n.decode(ino, item.Value); err != nil || !n.sketch {
		return nil, err
	}
	source, err := v.Source(ino)
	return source.GetObject(), err
}

// Flesh gives an inode its traits, if it lacks them. Nobody has seen it yet, so a file can still become a symbolic link.
func (t *Txn) Flesh(ino Ino, f Found) error {
	n := &inode{}
	if object, err := t.Sketch(ino); object == nil {
		return err
	} else if err := t.load(ino, n); err != nil {
		return err
	}
	t.edited = append(t.edited, n)
	source, err := t.Source(ino)
	if err != nil {
		return err
	}
	if source.Object.VersionId = f.GetVersionId(); f.Target != "" {
		err = t.makeSymlink(n, f.Target)
	} else {
		t.addSource(ino, source)
	}
	if t.setTraits(n, f); n.IsDir() && f.GetTag() == "" {
		t.batch.Put(tree.Item{Key: facetKey(ino, facetImplied)})
	}
	known, failure := t.Known(f.GetKey())
	if Ino(known.GetInode()) == ino {
		known.Object, known.Look = withoutTraits(f.Plain), Look(TraitsOf(n.Attr))
		t.SetKnown(known)
	}
	return cmp.Or(err, failure)
}

func (t *Txn) makeSymlink(n *inode, target string) error {
	dir, cookie, err := t.parent(n.Ino)
	if err == nil && dir != 0 {
		var e DirEntry
		e, err = t.entryAt(dir, cookie)
		e.Type = syscall.S_IFLNK
		t.putEntry(&inode{Attr: Attr{Ino: dir}}, e)
	}
	n.Mode, n.Allocated = syscall.S_IFLNK, 0
	t.batch.DeleteRange(key(n.Ino, kindExtent), key(n.Ino, kindExtent+1))
	t.SetSource(n.Ino, nil)
	return cmp.Or(err, t.setTarget(n, target))
}

// NextRemote returns a file's Source, and its first remote bytes from an offset on. With none, the extent is zero.
func (v View) NextRemote(ino Ino, from int64) (source *record.Source, next Extent, err error) {
	if source, err = v.Source(ino); source == nil {
		return nil, next, err
	}
	err = v.Extents(ino, from, MaxFileSize, func(e Extent) bool {
		if e.Remote {
			next = e.Clip(from, MaxFileSize)
		}
		return !e.Remote
	})
	return source, next, err
}

// TakeIn stores bytes of a file's object in the place of those that are still remote. No reader can tell.
func (t *Txn) TakeIn(ino Ino, offset int64, p []byte) error {
	end := offset + int64(len(p))
	var extents []Extent
	var wanted bool
	err := t.Extents(ino, offset, end, func(e Extent) bool {
		extents, wanted = append(extents, e.Clip(offset, end)), wanted || e.Remote
		return true
	})
	if err != nil || !wanted {
		return err
	}
	stored, err := t.putData(p)
	if err != nil {
		return err
	}
	for i, e := range extents {
		if e.Remote {
			extents[i] = Extent{From: e.From, To: e.To, Data: stored.Slice(e.From-offset, e.To-e.From)}
		}
	}
	t.Limit = 0
	return t.splice(&inode{Attr: Attr{Ino: ino}}, offset, end, extents)
}

// Release makes all of a file remote, in an object that has the same bytes.
func (t *Txn) Release(s Standing, object *record.Plain) {
	t.batch.DeleteRange(key(s.Ino, kindExtent), key(s.Ino, kindExtent+1))
	t.putExtent(s.Ino, Extent{To: s.Size, Remote: true})
	t.SetSource(s.Ino, &record.Source{Object: object, Changes: s.Changes})
}

// Inodes returns up to limit inode numbers that follow a given one.
func (v View) Inodes(after Ino, limit int) (inodes []Ino, err error) {
	for found := true; found && err == nil && len(inodes) < limit; {
		found = false
		err = v.Tree.Scan(key(after+1, 0), key(^Ino(0), 0), func(item tree.Item) bool {
			after, found = Owner(item.Key), true
			inodes = append(inodes, after)
			return false
		})
	}
	return inodes, err
}
