// Package compare finds what differs between file systems, and plans three-way merges of them. Both go by
// path, and cost what changed: the trees say which inodes differ, and a walk from the root visits only the
// names that lead to those.
//
// What must hold:
//   - An inode's number or birth only saves work, or turns a removal and an addition into a rename. Two
//     branches may give one number to different files.
//   - A plan changes nothing until it is applied, and is then good only if nothing has overtaken it.
//
// The package takes no locks.
package compare

import (
	"errors"
	"path"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

type ino = filesys.Ino

// State is a file system, as the engine lends it.
type State struct {
	// Root is its tree at the start. A linked one then learns more of its bucket.
	Root tree.Ref
	// Read gives the tree whatever it lacks of a linked bucket, and so may run its function more than once.
	Read func(func(filesys.View) error) error
	// ReadFile fills p from a file's bytes, and Data reads long values.
	ReadFile func(file filesys.Ino, p []byte, offset int64) error
	Data     filesys.Reader
	// Link and AsOf are those of its entry. With a link, Past reads that one's tree.
	Link, AsOf uint64
	Past       func(func(filesys.View) error) error

	routes map[ino]*route // by directory
}

// Host is the engine.
type Host struct {
	Trees *tree.Store
	// Spend is told of about how many more bytes of memory the work takes, or fewer. It may refuse.
	Spend func(bytes int64) error
}

// What a name or an inode costs while it is remembered, and what each step of a merge does.
const markBytes, nodeBytes, stepBytes, extentBytes = 128, 256, 1024, 128

// For each directory that it is in, a diff holds levelBytes, and a recursive walk has stackBytes of stack.
const levelBytes, stackBytes = 1 << 10, 3 << 10

// pathCopies is how often a path in a merge's outcome is held at once, on its way to the caller.
const pathCopies = 3

// usualPath is the length of path that the cost of a step allows for.
const usualPath = 64

func (h Host) frozenView(root tree.Ref) filesys.View {
	t := h.Trees.Open(root)
	return filesys.View{Tree: t.Waiting()}
}

// Frozen returns the state of a tree that never changes. Its files must have no bytes in a linked bucket.
func (h Host) Frozen(root tree.Ref, data filesys.Reader) *State {
	v := h.frozenView(root)
	return &State{
		Root: root, Data: data,
		Read:     func(read func(filesys.View) error) error { return read(v) },
		ReadFile: func(file ino, p []byte, offset int64) error { return v.ReadLocal(data, file, p, offset) },
	}
}

func get[T any](s *State, read func(filesys.View) (T, error)) (result T, err error) {
	err = s.Read(func(v filesys.View) (err error) {
		v.AllowProvisional = true // most are never compared
		result, err = read(v)
		return err
	})
	return result, err
}

// node is what a state has at a path. Its Attr is zero if that is nothing.
type node struct {
	filesys.Attr
	filesys.Dentry
	path *route
}

func (n node) exists() bool { return n.Ino != 0 }

func (s *State) root() (node, error) {
	attr, err := get(s, func(v filesys.View) (filesys.Attr, error) { return v.Stat(filesys.Root) })
	return node{Attr: attr}, err
}

func (s *State) child(dir node, name string) (node, error) {
	return s.childAt(dir, dir.path.join(name))
}

// childAt is child for a caller that has its route already.
func (s *State) childAt(dir node, at *route) (n node, err error) {
	n.path = at
	if !dir.IsDir() {
		return n, nil
	}
	n.Dentry = filesys.Dentry{Dir: dir.Ino, Name: at.name}
	n.Attr, err = get(s, func(v filesys.View) (filesys.Attr, error) { return v.Lookup(dir.Ino, at.name) })
	if errors.Is(err, errs.ErrNotFound) {
		return n, nil
	}
	return n, err
}

func (s *State) resolve(at string) (node, error) {
	n, err := s.root()
	for name := range strings.SplitSeq(at, "/") {
		if err == nil && name != "." {
			n, err = s.child(n, name)
		}
	}
	return n, err
}

// at returns the node that has a place.
func (s *State) at(p filesys.Dentry) (node, error) {
	dir, err := get(s, func(v filesys.View) (filesys.Attr, error) { return v.Stat(p.Dir) })
	if err != nil {
		return node{}, err
	}
	way, err := s.routeTo(p.Dir)
	if err != nil {
		return node{}, err
	}
	return s.child(node{Attr: dir, path: way}, p.Name)
}

// whole gives a node the type, mode and times that only its object's metadata may tell.
func (s *State) whole(n node) (node, error) {
	if s.Link == 0 || !n.exists() {
		return n, nil
	}
	err := s.Read(func(v filesys.View) (err error) {
		n.Attr, err = v.Stat(n.Ino)
		return err
	})
	return n, err
}

func (s *State) dentries(of ino) ([]filesys.Dentry, error) {
	return get(s, func(v filesys.View) ([]filesys.Dentry, error) { return v.Dentries(of) })
}

const page = 1024

// list visits a directory's names. Unless it is to have them all, those in a linked bucket are not fetched.
func (s *State) list(dir node, all bool, visit func(name string) error) error {
	for after := filesys.Cookie(0); dir.IsDir(); {
		entries, err := get(s, func(v filesys.View) ([]filesys.DirEntry, error) {
			if !all {
				v.Guard = nil
			}
			return v.ReadDir(dir.Ino, after, page)
		})
		for i := 0; i < len(entries) && err == nil; i++ {
			after, err = entries[i].Cookie, visit(entries[i].Name)
		}
		if err != nil || len(entries) < page {
			return err
		}
	}
	return nil
}

// listMet visits the names that a linked state has ever met in a folder of its bucket.
func (s *State) listMet(folder string, visit func(name string) error) error {
	for after := ""; ; {
		keys, err := get(s, func(v filesys.View) ([]string, error) { return linkfs.KnownIn(v, folder, after, page) })
		for i := 0; i < len(keys) && err == nil; i++ {
			after, err = keys[i], visit(strings.TrimSuffix(keys[i][len(folder):], "/"))
		}
		if err != nil || len(keys) < page {
			return err
		}
	}
}

// origin is how an inode relates to a linked bucket. It is zero for one that has nothing to do with any.
type origin struct {
	linkfs.InodeState
	known *record.Known // of the key that it was made from, or has been written to
}

func (s *State) originOf(n node) (origin, error) {
	if s.Link == 0 || !n.exists() {
		return origin{}, nil
	}
	return get(s, func(v filesys.View) (o origin, err error) {
		o.InodeState, err = linkfs.StateOf(v, n.Ino)
		for i := 0; i < len(o.Keys) && err == nil && o.known == nil; i++ {
			if o.known, err = linkfs.Known(v, o.Keys[i]); !o.Owns(o.known) {
				o.known = nil
			}
		}
		return o, err
	})
}

// folder is the key of that from which a directory takes its names.
func (o origin) folder() (string, bool) {
	return o.Source.GetObject().GetKey(), o.Source != nil && o.IsDir()
}

func (o origin) untouched() bool { return o.Matches(o.known) }

// unentered is true of a directory from whose folder nothing has been taken.
func (o origin) unentered() bool { return o.Changes == 0 && !o.Source.GetListed() }

// sameObject takes two folders for one if they have one key.
func sameObject(a, b *record.Known) bool {
	x, y := a.GetObject(), b.GetObject()
	return a != nil && b != nil && x.GetKey() == y.GetKey() && (linkfs.IsFolder(x.GetKey()) || x.GetTag() == y.GetTag())
}

func (s *State) known(key string) (*record.Known, error) {
	return get(s, func(v filesys.View) (*record.Known, error) { return linkfs.Known(v, key) })
}

// meet is known, but has the state look in the bucket for a key that it has yet to meet.
func (s *State) meet(key string) (*record.Known, error) {
	known, err := s.known(key)
	if known != nil || err != nil {
		return known, err
	}
	dir := filesys.Root
	folder, name := path.Split(strings.TrimSuffix(key, "/"))
	if folder != "" {
		above, err := s.meet(folder)
		if dir = ino(above.GetInode()); dir == 0 {
			return nil, err
		}
	}
	attr, err := s.stat(dir)
	if err == nil {
		_, err = s.child(node{Attr: attr}, name)
	}
	if err != nil {
		return nil, err
	}
	return s.known(key)
}

// stat is zero for an inode that is gone.
func (s *State) stat(of ino) (filesys.Attr, error) {
	return get(s, func(v filesys.View) (filesys.Attr, error) {
		attr, err := v.Stat(of)
		if errors.Is(err, errs.ErrStale) {
			return filesys.Attr{}, nil
		}
		return attr, err
	})
}
