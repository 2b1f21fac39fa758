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

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

type ino = filesys.Ino

// State is one side of a comparison: a file system, and the means to read it.
type State struct {
	// Root is the tree when the comparison began. A tree that shows a linked bucket goes on importing from it.
	Root tree.Ref
	// Read reads the present tree. It imports whatever its function lacks, and so may run that more than once.
	Read func(func(filesys.View) error) error
	// ReadFile fills p from a file's bytes.
	ReadFile func(file filesys.Ino, p []byte, offset int64) error
	// Data reads the values that are too long to be in the tree.
	Data filesys.Reader

	// Link is the id of the link whose bucket the state shows, or zero.
	Link uint64
	// AsOf is the tick of the link's history at which the state sees the bucket. It is zero for the linked disk.
	AsOf uint64
	// History reads the link's history. It is nil if there is no link.
	History func(func(filesys.View) error) error

	paths map[ino]*Path // by directory
	dirs  map[*Path]node
	tree  *advice.Tree
}

// Host is what a comparison needs of the engine, besides its states.
type Host struct {
	Trees *tree.Store
	// Spend accounts for memory that the comparison takes, or with a negative number gives back. An error from it
	// ends the comparison.
	Spend func(bytes int64) error
	// Advisor knows what files mean. Without one, all paths are merged in the same way.
	Advisor advice.Advisor
}

// These estimate the memory of a remembered name, a remembered inode, a step of a merge, and an extent.
const markBytes, nodeBytes, stepBytes, extentBytes = 128, 256, 1024, 128

// For each directory that it is in, a diff holds levelBytes, and a recursive walk has stackBytes of stack.
const levelBytes, stackBytes = 1 << 10, 3 << 10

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
		v.AllowProvisional = true // Most inodes are never compared, so their metadata need not be fetched.
		result, err = read(v)
		return err
	})
	return result, err
}

// node is what a state has at a path. Its Attr is zero if the path does not exist there.
type node struct {
	filesys.Attr
	filesys.Dentry
	path *Path
}

func (n node) exists() bool { return n.Ino != 0 }

func (s *State) root() (node, error) {
	attr, err := get(s, func(v filesys.View) (filesys.Attr, error) { return v.Stat(filesys.Root) })
	return node{Attr: attr}, err
}

func (s *State) child(dir node, name string) (node, error) {
	return s.childAt(dir, dir.path.join(name))
}

// childAt is child for a caller that has built the child's path already.
func (s *State) childAt(dir node, at *Path) (n node, err error) {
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

// resolve returns the node at a path. It keeps the nodes on the way in known, so that each is looked up once.
func (s *State) resolve(at *Path, known map[*Path]node) (node, error) {
	if n, found := known[at]; found {
		return n, nil
	}
	if at == nil {
		return s.root()
	}
	dir, err := s.resolve(at.parent, known)
	if err != nil {
		return node{}, err
	}
	known[at.parent] = dir
	return s.childAt(dir, at)
}

// nodeAt is resolve with the state's own memory of directories, so that many deep paths cost no more than their tree.
func (s *State) nodeAt(at *Path) (node, error) {
	if s.dirs == nil {
		s.dirs = map[*Path]node{}
	}
	return s.resolve(at, s.dirs)
}

// at returns the node with a name in a directory.
func (s *State) at(p filesys.Dentry) (node, error) {
	dir, err := get(s, func(v filesys.View) (filesys.Attr, error) { return v.Stat(p.Dir) })
	if err != nil {
		return node{}, err
	}
	way, err := s.pathTo(p.Dir)
	if err != nil {
		return node{}, err
	}
	return s.child(node{Attr: dir, path: way}, p.Name)
}

// withRealAttrs replaces a node's provisional attributes, which may take a request to the linked bucket.
func (s *State) withRealAttrs(n node) (node, error) {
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

const pageSize = 1024

// list visits a directory's names. Unless all is set, it leaves out those that a linked bucket has but that have not
// been imported.
func (s *State) list(dir node, all bool, visit func(name string) error) error {
	for after := filesys.Cookie(0); dir.IsDir(); {
		entries, err := get(s, func(v filesys.View) ([]filesys.DirEntry, error) {
			if !all {
				v.Guard = nil
			}
			return v.ReadDir(dir.Ino, after, pageSize)
		})
		for i := 0; i < len(entries) && err == nil; i++ {
			after, err = entries[i].Cookie, visit(entries[i].Name)
		}
		if err != nil || len(entries) < pageSize {
			return err
		}
	}
	return nil
}

// listKnown visits the names that a state has ever imported from, or written to, a folder of its linked bucket.
func (s *State) listKnown(folder string, visit func(name string) error) error {
	for after := ""; ; {
		keys, err := get(s, func(v filesys.View) ([]string, error) {
			return linkfs.KnownIn(v, folder, after, pageSize)
		})
		for i := 0; i < len(keys) && err == nil; i++ {
			after, err = keys[i], visit(strings.TrimSuffix(keys[i][len(folder):], "/"))
		}
		if err != nil || len(keys) < pageSize {
			return err
		}
	}
}

// provenance is how an inode relates to a linked bucket. It is zero for an inode that has nothing to do with any.
type provenance struct {
	linkfs.InodeState
	known *record.Known // the key that the inode was imported from, or was written back to
}

func (s *State) provenanceOf(n node) (provenance, error) {
	if s.Link == 0 || !n.exists() {
		return provenance{}, nil
	}
	return get(s, func(v filesys.View) (o provenance, err error) {
		o.InodeState, err = linkfs.StateOf(v, n.Ino)
		for i := 0; i < len(o.Keys) && err == nil && o.known == nil; i++ {
			o.known, err = linkfs.Known(v, o.Keys[i])
			if !o.Owns(o.known) {
				o.known = nil
			}
		}
		return o, err
	})
}

// folder returns the key of the folder from which a directory imports its names, if there is one.
func (o provenance) folder() (string, bool) {
	return o.Source.GetObject().GetKey(), o.Source != nil && o.IsDir()
}

func (o provenance) unchanged() bool { return o.Matches(o.known) }

// nothingImported reports whether a directory has imported no name from its folder yet.
func (o provenance) nothingImported() bool { return o.Changes == 0 && !o.Source.GetListed() }

// sameObject reports whether two records are of one version of one object. Folders have no versions.
func sameObject(a, b *record.Known) bool {
	x, y := a.GetObject(), b.GetObject()
	return a != nil && b != nil && x.GetKey() == y.GetKey() && (linkfs.IsFolder(x.GetKey()) || x.GetTag() == y.GetTag())
}

func (s *State) known(key string) (*record.Known, error) {
	return get(s, func(v filesys.View) (*record.Known, error) { return linkfs.Known(v, key) })
}

// importKey is like known, but asks the bucket about a key that the state has not seen yet.
func (s *State) importKey(key string) (*record.Known, error) {
	known, err := s.known(key)
	if known != nil || err != nil {
		return known, err
	}
	dir := filesys.Root
	folder, name := path.Split(strings.TrimSuffix(key, "/"))
	if folder != "" {
		above, err := s.importKey(folder)
		dir = ino(above.GetInode())
		if dir == 0 {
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

// stat returns zero attributes for an inode that is gone.
func (s *State) stat(of ino) (filesys.Attr, error) {
	return get(s, func(v filesys.View) (filesys.Attr, error) {
		attr, err := v.Stat(of)
		if errors.Is(err, errs.ErrStale) {
			return filesys.Attr{}, nil
		}
		return attr, err
	})
}
