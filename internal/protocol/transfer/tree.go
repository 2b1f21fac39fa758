package transfer

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// maxNameBytes is the length of the longest name in a directory, on a disk as in ext4.
const maxNameBytes = 255

// Tree holds files for a destination that must see all of them before it starts. Their names and attributes are in
// memory, and their data is in a temporary file. No path in a source is ever used on the host, so a Tree needs no
// privilege to hold any owner, mode or device.
type Tree struct {
	Root *Node
	// Report lists the ACLs that were dropped, since a Tree keeps only those that a disk can store.
	Report Report

	spool   *os.File
	spooled int64
	layers  int // how many layers have been added
}

// Node is an inode of a Tree. A file with several names is one Node.
type Node struct {
	// Attrs has no path.
	Attrs    *coppicev1.Entry
	children map[string]child
	runs     []dataRun
}

// child is a name in a directory.
type child struct {
	node  *Node
	layer int // the last layer that had this path, or a path below it
}

// dataRun is a run of a file's bytes, and its place in the spool.
type dataRun struct{ offset, length, spoolOffset int64 }

// TempFile makes a file that has no name, so that it is gone however the process ends.
func TempFile() (*os.File, error) {
	f, err := os.CreateTemp("", "coppice-import-")
	if err != nil {
		return nil, fmt.Errorf("cannot make a temporary file; set TMPDIR to a folder with room: %w", err)
	}
	return f, os.Remove(f.Name())
}

// NewTree returns an empty tree, which the caller must close.
func NewTree() (*Tree, error) {
	spool, err := TempFile()
	if err != nil {
		return nil, err
	}
	return &Tree{Root: newDirectory(), spool: spool}, nil
}

// Close frees the tree's data.
func (t *Tree) Close() { _ = t.spool.Close() }

func newDirectory() *Node {
	attrs := &coppicev1.Entry{Mode: syscall.S_IFDIR | 0o755, Modified: timestamppb.Now()}
	return &Node{Attrs: attrs, children: map[string]child{}}
}

// Type returns the bits of the node's mode that say what kind of file it is.
func (n *Node) Type() uint32 { return fileType(n.Attrs) }

// Names returns the names in a directory, in order.
func (n *Node) Names() []string { return slices.Sorted(maps.Keys(n.children)) }

// Child returns what has a name in a directory, or nil.
func (n *Node) Child(name string) *Node { return n.children[name].node }

// DataSize returns how many of a file's bytes are not in holes.
func (n *Node) DataSize() (size int64) {
	for _, run := range n.runs {
		size += run.length
	}
	return size
}

// Add adds a source's files, by the rules of ToDisk.
func (t *Tree) Add(source Source) error { return t.add(source, false) }

func (t *Tree) add(source Source, isLayer bool) error {
	w := &treeWriter{Tree: t, isLayer: isLayer, buffer: bufio.NewWriterSize(t.spool, pieceSize)}
	if err := receive(source, w); err != nil {
		return err
	}
	return explainSpool(w.buffer.Flush())
}

func explainSpool(err error) error {
	if errors.Is(err, syscall.ENOSPC) {
		return fmt.Errorf("%s has no room for a temporary copy of the files; set TMPDIR to a folder that has",
			os.TempDir())
	}
	return err
}

// Walk visits every name, with each directory before what is in it. First is the path at which the node was first
// visited, which differs from name only for a hard link.
func (t *Tree) Walk(visit func(name, first string, n *Node) error) error {
	firstNames := map[*Node]string{}
	var walk func(name string, n *Node) error
	walk = func(name string, n *Node) error {
		if firstNames[n] == "" {
			firstNames[n] = name
		}
		if err := visit(name, firstNames[n], n); err != nil {
			return err
		}
		for _, base := range n.Names() {
			if err := walk(path.Join(name, base), n.Child(base)); err != nil {
				return err
			}
		}
		return nil
	}
	return walk(".", t.Root)
}

// DataSize returns how many bytes the tree's files hold, without their holes.
func (t *Tree) DataSize() (size int64) {
	_ = t.Walk(func(name, first string, n *Node) error {
		if name == first {
			size += n.DataSize()
		}
		return nil
	})
	return size
}

// ReadData passes each run of a file's data to use, in order of offset.
func (t *Tree) ReadData(n *Node, use func(data io.Reader, offset, length int64) error) error {
	for _, run := range n.runs {
		if err := use(io.NewSectionReader(t.spool, run.spoolOffset, run.length), run.offset, run.length); err != nil {
			return err
		}
	}
	return nil
}

// Source returns a Source of the tree's files, in which no path comes twice.
func (t *Tree) Source() Source {
	return func(put Sink) error {
		return send(put, func(s *sender) error {
			return t.Walk(func(name, first string, n *Node) error {
				if name != first {
					return s.entry(&coppicev1.Entry{Path: []byte(name), Mode: n.Attrs.GetMode(), LinkTo: []byte(first)})
				}
				e := proto.CloneOf(n.Attrs)
				e.Path = []byte(name)
				if err := s.entry(e); err != nil {
					return err
				}
				return t.ReadData(n, s.data)
			})
		})
	}
}

// treeWriter adds one source to a tree.
type treeWriter struct {
	*Tree
	isLayer bool
	buffer  *bufio.Writer // of the spool
	file    *Node         // the last entry's, or nil if its data is to be discarded
}

func (w *treeWriter) start(name string, e *coppicev1.Entry) (err error) {
	w.file = nil
	if w.isLayer && isWhiteout(name) {
		return w.whiteOut(name)
	}
	var node *Node
	if e.GetLinkTo() != nil {
		if node, err = w.linkTarget(e.GetLinkTo()); err != nil {
			return err
		}
	} else {
		node = &Node{Attrs: proto.CloneOf(e)}
		node.Attrs.Path = nil
		w.Report.add(name, keepStorableXattrs(node.Attrs))
		w.file = node
	}
	if name == "." {
		if node.Type() != syscall.S_IFDIR {
			return fmt.Errorf("the root is %w", engine.ErrNotDir)
		}
		w.Root.Attrs = node.Attrs
		return nil
	}
	dir, err := w.directory(path.Dir(name), true)
	if err != nil {
		return err
	}
	if old := dir.Child(path.Base(name)); old != nil && old.Type() == syscall.S_IFDIR {
		if node.Type() == syscall.S_IFDIR {
			node.children = old.children
		} else if len(old.children) > 0 && !w.isLayer {
			return engine.ErrNotEmpty
		}
	}
	return w.setChild(dir, path.Base(name), node)
}

func (w *treeWriter) setChild(dir *Node, name string, node *Node) error {
	if len(name) > maxNameBytes {
		return engine.ErrNameTooLong
	}
	if dir.children == nil {
		dir.children = map[string]child{}
	}
	dir.children[strings.Clone(name)] = child{node, w.layers}
	return nil
}

func (w *treeWriter) linkTarget(raw []byte) (*Node, error) {
	target, err := cleanPath(raw)
	if err != nil {
		return nil, err
	}
	dir, err := w.directory(path.Dir(target), false)
	if err == nil {
		if node := dir.Child(path.Base(target)); node != nil && node.Type() != syscall.S_IFDIR {
			return node, nil
		}
	}
	return nil, fmt.Errorf("%w: it is a hard link to %q, which is not a file that comes before it",
		engine.ErrInvalid, target)
}

// directory returns the directory at a clean path. If it is for a new entry, it makes those that are missing. Only a
// layer's paths may go through symbolic links, which then lead where they would with the tree as the root.
func (w *treeWriter) directory(name string, forNewEntry bool) (*Node, error) {
	const maxSymlinks = 40
	dirs, remaining, symlinks := []*Node{w.Root}, strings.Split(name, "/"), 0
	for len(remaining) > 0 {
		dir, base := dirs[len(dirs)-1], remaining[0]
		remaining = remaining[1:]
		node := dir.Child(base)
		switch {
		case base == "" || base == ".":
			continue
		case base == "..":
			dirs = dirs[:max(1, len(dirs)-1)]
			continue
		case len(dirs) > engine.MaxDepth:
			return nil, engine.ErrNameTooLong
		case node == nil && !forNewEntry:
			return nil, engine.ErrNotFound
		case node == nil:
			node = newDirectory()
		case node.Type() == syscall.S_IFLNK && !w.isLayer:
			return nil, errThroughSymlink(base)
		case node.Type() == syscall.S_IFLNK && symlinks == maxSymlinks:
			return nil, fmt.Errorf("%w: its path goes through a loop of symbolic links", engine.ErrInvalid)
		case node.Type() == syscall.S_IFLNK:
			target := string(node.Attrs.GetTarget())
			if path.IsAbs(target) {
				dirs = dirs[:1]
			}
			remaining = append(strings.Split(target, "/"), remaining...)
			symlinks++
			continue
		case node.Type() != syscall.S_IFDIR:
			return nil, fmt.Errorf("%q is %w", base, engine.ErrNotDir)
		}
		if forNewEntry {
			if err := w.setChild(dir, base, node); err != nil {
				return nil, err
			}
		}
		dirs = append(dirs, node)
	}
	return dirs[len(dirs)-1], nil
}

func (w *treeWriter) write(offset int64, data []byte) error {
	if w.file == nil {
		return nil
	}
	if _, err := w.buffer.Write(data); err != nil {
		return explainSpool(err)
	}
	runs, length := w.file.runs, int64(len(data))
	if last := len(runs) - 1; last >= 0 && runs[last].offset+runs[last].length == offset {
		runs[last].length += length
	} else {
		w.file.runs = append(runs, dataRun{offset, length, w.spooled})
	}
	w.spooled += length
	return nil
}

func (*treeWriter) finish(string, *coppicev1.Entry) error { return nil }
