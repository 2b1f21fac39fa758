package advice

import (
	"errors"
	"io"
	"math"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/vfs"
)

// Source reads one state of a files disk.
type Source interface {
	// Lookup fails with vfs.ErrNotFound if the directory lacks the name. With onlyKnown set, it asks no linked bucket
	// about a name that the state has never seen.
	Lookup(dir vfs.Ino, name string, onlyKnown bool) (vfs.Attr, error)
	// Names returns at most limit of a directory's names, in any order.
	Names(dir vfs.Ino, limit int) ([]string, error)
	Readlink(link vfs.Ino) (string, error)
	// ReadFile fills p.
	ReadFile(file vfs.Ino, p []byte, offset int64) error
}

// Tree reads a Source, and keeps its first error. From then on every path looks missing, so the caller must check Err
// before it relies on what it has read. A Tree is for one goroutine.
type Tree struct {
	source Source
	err    error
}

// NewTree returns a Tree that has read nothing.
func NewTree(source Source) *Tree { return &Tree{source: source} }

// Err returns the first error of any read.
func (t *Tree) Err() error { return t.err }

// Root returns the top directory.
func (t *Tree) Root() Node { return t.Node(vfs.Attr{Ino: vfs.Root, Mode: syscall.S_IFDIR}) }

// Node returns the node of an inode. Zero attributes stand for a path that does not exist.
func (t *Tree) Node(attr vfs.Attr) Node { return Node{attr, t} }

// Node is what a state has at a path, which may be nothing. No method follows a symbolic link.
type Node struct {
	vfs.Attr
	tree *Tree
}

// Exists reports whether the state has anything at the path.
func (n Node) Exists() bool { return n.Ino != 0 }

// IsDir reports whether the node is a directory.
func (n Node) IsDir() bool { return n.Type() == syscall.S_IFDIR }

// IsFile reports whether the node is a regular file.
func (n Node) IsFile() bool { return n.Type() == syscall.S_IFREG }

// Find returns the node at a path that starts at this one.
func (n Node) Find(path string) Node {
	for name := range strings.SplitSeq(path, "/") {
		if name != "." {
			n = n.child(name, false)
		}
	}
	return n
}

// Has reports whether a directory is known to have a name. It never waits for a linked bucket.
func (n Node) Has(name string) bool { return n.child(name, true).Exists() }

func (n Node) child(name string, onlyKnown bool) Node {
	missing := Node{tree: n.tree}
	if !n.IsDir() || n.tree.err != nil || name == "" || len(name) > vfs.MaxFileName {
		return missing
	}
	attr, err := n.tree.source.Lookup(n.Ino, name, onlyKnown)
	if err == nil {
		return n.tree.Node(attr)
	}
	if !errors.Is(err, vfs.ErrNotFound) {
		n.tree.err = err
	}
	return missing
}

// Names returns a directory's names, in order. Anything else has none.
func (n Node) Names() []string { return n.FirstNames(math.MaxInt) }

// FirstNames is Names, but leaves out some if there are more than limit.
func (n Node) FirstNames(limit int) (names []string) {
	if n.IsDir() && n.tree.err == nil && limit > 0 {
		names, n.tree.err = n.tree.source.Names(n.Ino, limit)
	}
	slices.Sort(names)
	return names
}

// Text returns the whole content. It is empty if that is over limit bytes.
func (n Node) Text(limit int64) string {
	if n.Size > limit {
		return ""
	}
	content, _ := io.ReadAll(n.Open()) // The tree keeps the error.
	return string(content)
}

// Open returns a file's bytes or a symbolic link's target. Anything else is empty.
func (n Node) Open() io.Reader {
	if n.Type() == syscall.S_IFLNK && n.tree.err == nil {
		var target string
		target, n.tree.err = n.tree.source.Readlink(n.Ino)
		return strings.NewReader(target)
	}
	if !n.IsFile() {
		return strings.NewReader("")
	}
	return io.NewSectionReader(fileReader(n), 0, n.Size)
}

type fileReader Node

func (f fileReader) ReadAt(p []byte, offset int64) (int, error) {
	if f.tree.err != nil {
		return 0, f.tree.err
	}
	err := f.tree.source.ReadFile(f.Ino, p, offset)
	if err == nil {
		return len(p), nil
	}
	if !errors.Is(err, vfs.ErrStale) { // A linked bucket no longer has the object, which need not stop a merge.
		f.tree.err = err
	}
	return 0, err
}
