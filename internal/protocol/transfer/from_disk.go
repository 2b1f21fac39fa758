package transfer

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/vfs"
)

// pageSize is how many directory entries, or spans, are fetched at once.
const pageSize = 4096

// FromDisk returns a Source that reads a session's disk, which must not change meanwhile.
func FromDisk(files *engine.Files) Source {
	return func(put Sink) error {
		return send(put, func(s *sender) error {
			r := diskReader{sender: s, files: files, linked: map[engine.Ino]*location{}}
			if files.Kind() != engine.KindBlock {
				if _, err := r.visit(".", nil, engine.Root); err != nil {
					return err
				}
			}
			return r.walk()
		})
	}
}

type diskReader struct {
	*sender
	files  *engine.Files
	linked map[engine.Ino]*location // the first path of each file that has several
}

// location is a path that shares all but its last name with its parent, so that many deep ones take little memory. The
// root's is nil.
type location struct {
	parent *location
	name   string
}

func (l *location) path() string {
	var names []string
	for ; l != nil; l = l.parent {
		names = append(names, l.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

// listing is a directory that is being read.
type listing struct {
	dir        engine.Ino
	at         *location
	pathLength int // the length of its path, with the slash after it
	after      engine.Cookie
	unvisited  []engine.DirEntry
}

// walk sends everything below the root, depth first. All levels share one buffer for their paths, so
// its memory is linear in the depth.
func (r diskReader) walk() error {
	var path []byte
	for stack := []*listing{{dir: engine.Root}}; len(stack) > 0; {
		top := stack[len(stack)-1]
		child, err := r.next(top)
		if err != nil {
			return err
		}
		if child.Ino == 0 {
			stack = stack[:len(stack)-1]
			continue
		}
		path = append(path[:top.pathLength], child.Name...)
		at := &location{parent: top.at, name: child.Name}
		isDir, err := r.visit(string(path), at, child.Ino)
		if err != nil {
			return err
		}
		if isDir {
			path = append(path, '/')
			stack = append(stack, &listing{dir: child.Ino, at: at, pathLength: len(path)})
		}
	}
	return nil
}

// next returns a directory's next entry, which is zero at the end.
func (r diskReader) next(l *listing) (engine.DirEntry, error) {
	if len(l.unvisited) == 0 {
		entries, err := r.files.ReadDir(l.dir, l.after, pageSize)
		if len(entries) == 0 {
			return engine.DirEntry{}, err
		}
		l.after, l.unvisited = entries[len(entries)-1].Cookie, entries
		slices.SortFunc(entries, func(a, b engine.DirEntry) int { return strings.Compare(a.Name, b.Name) })
	}
	entry := l.unvisited[0]
	l.unvisited = l.unvisited[1:]
	return entry, nil
}

// visit sends one entry, with its data.
func (r diskReader) visit(name string, at *location, ino engine.Ino) (isDir bool, err error) {
	e, err := r.describe(name, at, ino)
	if err == nil {
		err = r.entry(e)
	}
	if err == nil && hasData(e) {
		err = r.content(ino, e.GetSize())
	}
	if err != nil {
		return false, fmt.Errorf("%.500q: %w", name, err)
	}
	return fileType(e) == syscall.S_IFDIR, nil
}

func (r diskReader) describe(name string, at *location, ino engine.Ino) (*coppicev1.Entry, error) {
	attr, err := r.files.Stat(ino)
	if err != nil {
		return nil, err
	}
	e := &coppicev1.Entry{
		Path: []byte(name), Mode: attr.Mode, Uid: attr.UID, Gid: attr.GID, Device: attr.Device,
		Modified: timestamppb.New(attr.Modified),
	}
	if first, ok := r.linked[ino]; ok {
		e.LinkTo = []byte(first.path())
		return e, nil
	}
	if attr.Links > 1 && !attr.IsDir() {
		r.linked[ino] = at
	}
	switch attr.Type() {
	case syscall.S_IFREG:
		e.Size = attr.Size
	case syscall.S_IFLNK:
		target, err := r.files.Readlink(ino)
		if err != nil {
			return nil, err
		}
		e.Target = []byte(target)
	}
	names, err := r.files.Xattrs(ino)
	names = slices.DeleteFunc(names, func(name string) bool { return name == vfs.FlagsXattr })
	for i := 0; i < len(names) && err == nil; i++ {
		xattr := &coppicev1.Xattr{Name: []byte(names[i])}
		xattr.Value, err = r.files.Xattr(ino, names[i])
		e.Xattrs = append(e.Xattrs, xattr)
	}
	return e, err
}

func (r diskReader) content(ino engine.Ino, size int64) error {
	f, err := r.files.Open(ino, false)
	if err != nil {
		return err
	}
	defer f.Close()
	for offset := int64(0); ; {
		spans, err := f.Spans(offset, size-offset, pageSize)
		if len(spans) == 0 {
			return err
		}
		for _, span := range spans {
			offset = span.Offset + span.Length
			if span.Zero {
				continue
			}
			if err := r.data(io.NewSectionReader(f, span.Offset, span.Length), span.Offset, span.Length); err != nil {
				return err
			}
		}
	}
}
