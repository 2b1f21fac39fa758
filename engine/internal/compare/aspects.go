package compare

import (
	"bytes"
	"errors"
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// Aspects is a set of ways in which two inodes differ. A directory's entries and time are none of them, and
// nor are counts of links, or access and change times.
type Aspects uint8

// The aspects. Content includes a link's target and a device's number, and Metadata is an object's headers and tags.
const (
	Type Aspects = 1 << iota
	Content
	Mode
	Owner
	Xattrs
	Metadata
	Time
)

// Names returns the name of each aspect in the set.
func (a Aspects) Names() (names []string) {
	for i, name := range []string{"type", "content", "mode", "owner", "xattrs", "metadata", "mtime"} {
		if a&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return names
}

func when(differs bool, aspect Aspects) Aspects {
	if differs {
		return aspect
	}
	return 0
}

// aspects compares two nodes that exist.
func (p *pair) aspects(a, b node) (Aspects, error) {
	if p.identical(a, b) {
		return 0, nil
	}
	xattrs, err := p.sameXattrs(a, b)
	if err != nil {
		return 0, err
	}
	imported, err := p.sameImport(a, b)
	if imported || err != nil {
		return when(!xattrs, Xattrs), err
	}
	a, err = p.a.withRealAttrs(a)
	if err != nil {
		return 0, err
	}
	b, err = p.b.withRealAttrs(b)
	if err != nil {
		return 0, err
	}
	sameTime, err := p.sameTime(a, b)
	const permissions = 0o7777
	differs := when(a.Mode&permissions != b.Mode&permissions, Mode) | when(a.UID != b.UID || a.GID != b.GID, Owner) |
		when(!xattrs, Xattrs) | when(!sameTime, Time)
	if err != nil || a.Type() != b.Type() {
		return differs | Type | Content, err
	}
	same := a.Device == b.Device
	switch a.Type() {
	case syscall.S_IFREG:
		var sameDetails bool
		sameDetails, err = p.sameDetails(a, b)
		if err != nil {
			return 0, err
		}
		differs |= when(!sameDetails, Metadata)
		same, err = p.sameContent(a, b)
	case syscall.S_IFLNK:
		same, err = p.sameValue(a, b, filesys.View.Readlink)
	}
	return differs | when(!same, Content), err
}

// sameImport reports whether two nodes are unchanged imports of one object. It makes no request to the bucket.
func (p *pair) sameImport(a, b node) (bool, error) {
	if !p.sameView() {
		return false, nil
	}
	x, err := p.a.provenanceOf(a)
	if err != nil {
		return false, err
	}
	y, err := p.b.provenanceOf(b)
	return x.unchanged() && y.unchanged() && sameObject(x.known, y.known), err
}

// sameDetails compares two files' headers and tags. With a linked bucket they count as equal, since the bucket keeps
// them and a tree knows them only in part.
func (p *pair) sameDetails(a, b node) (bool, error) {
	if p.a.Link != 0 || p.b.Link != 0 {
		return true, nil
	}
	x, err := p.a.details(a.Ino)
	if err != nil {
		return false, err
	}
	y, err := p.b.details(b.Ino)
	return slices.Equal(x.Headers, y.Headers) && slices.Equal(x.Tags, y.Tags), err
}

func (s *State) details(of ino) (objectfs.Details, error) {
	facets, err := get(s, func(v filesys.View) (objectfs.Metadata, error) { return objectfs.FileMetadata(v, of) })
	if err != nil {
		return objectfs.Details{}, err
	}
	return facets.Details(s.Data)
}

func (p *pair) sameXattrs(a, b node) (bool, error) {
	names, err := get(p.a, func(v filesys.View) ([]string, error) { return v.Xattrs(a.Ino) })
	if err != nil {
		return false, err
	}
	others, err := get(p.b, func(v filesys.View) ([]string, error) { return v.Xattrs(b.Ino) })
	same := slices.Equal(names, others)
	for i := 0; i < len(names) && same && err == nil; i++ {
		same, err = p.sameValue(a, b, func(v filesys.View, of ino) (filesys.Blob, error) {
			return v.Xattr(of, names[i])
		})
	}
	return same, err
}

func (s *State) value(of ino, find func(filesys.View, ino) (filesys.Blob, error)) ([]byte, error) {
	blob, err := get(s, func(v filesys.View) (filesys.Blob, error) { return find(v, of) })
	if err != nil {
		return nil, err
	}
	return blob.Read(s.Data)
}

func (p *pair) sameValue(a, b node, find func(filesys.View, ino) (filesys.Blob, error)) (bool, error) {
	x, err := p.a.value(a.Ino, find)
	if err != nil {
		return false, err
	}
	y, err := p.b.value(b.Ino, find)
	return bytes.Equal(x, y), err
}

var errDiffer = errors.New("they differ")

// alike reports whether two nodes, and all that is under them, differ at most in their times.
func (p *pair) alike(a, b node) (bool, error) {
	err := p.requireAlike(a, b)
	if errors.Is(err, errDiffer) {
		return false, nil
	}
	return true, err
}

func (p *pair) requireAlike(a, b node) error {
	if a.exists() != b.exists() || a.IsDir() != b.IsDir() {
		return errDiffer
	}
	if !a.exists() {
		return nil
	}
	differs, err := p.aspects(a, b)
	if err != nil {
		return err
	}
	if differs&^Time != 0 {
		return errDiffer
	}
	return p.eachName(a, b, func(name string) error {
		x, y, err := p.children(a, b, name)
		if err != nil {
			return err
		}
		return p.requireAlike(x, y)
	})
}

// FirstUnlike returns the first conflict at or under whose path two states differ in more than times, or nil.
func (h Host) FirstUnlike(a, b *State, conflicts []Conflict) (*Conflict, error) {
	p := &pair{Host: h, a: a, b: b}
	inA, inB := map[*Path]node{}, map[*Path]node{}
	for _, conflict := range conflicts {
		x, err := a.resolve(conflict.Path, inA)
		if err != nil {
			return nil, err
		}
		y, err := b.resolve(conflict.Path, inB)
		if err != nil {
			return nil, err
		}
		alike, err := p.alike(x, y)
		if err != nil {
			return nil, err
		}
		if !alike {
			return &conflict, nil
		}
	}
	return nil, nil
}
