package transfer

import (
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// pageSize is how many directory entries, or spans, are fetched at once.
const pageSize = 4096

// FromDisk reads a session, which must not change meanwhile.
func FromDisk(files *engine.Files) Source {
	return func(put Sink) error {
		return send(put, func(s *sender) error {
			r := diskReader{sender: s, files: files, linked: map[engine.Ino]string{}}
			if files.Kind() == engine.KindBlock {
				return r.children(".", engine.Root)
			}
			return r.visit(".", engine.Root)
		})
	}
}

type diskReader struct {
	*sender
	files  *engine.Files
	linked map[engine.Ino]string // the first path of each file that has several
}

func (r diskReader) visit(name string, ino engine.Ino) error {
	e, err := r.describe(name, ino)
	if err == nil {
		err = r.entry(e)
	}
	if err == nil && hasData(e) {
		err = r.content(ino, e.GetSize())
	}
	if err != nil {
		return fmt.Errorf("%q: %w", name, err)
	} else if fileType(e) == syscall.S_IFDIR {
		return r.children(name, ino)
	}
	return nil
}

func (r diskReader) children(name string, dir engine.Ino) error {
	for after := engine.Cookie(0); ; {
		entries, err := r.files.ReadDir(dir, after, pageSize)
		if len(entries) == 0 {
			return err
		}
		after = entries[len(entries)-1].Cookie
		slices.SortFunc(entries, func(a, b engine.DirEntry) int { return strings.Compare(a.Name, b.Name) })
		for _, child := range entries {
			if err := r.visit(path.Join(name, child.Name), child.Ino); err != nil {
				return err
			}
		}
	}
}

func (r diskReader) describe(name string, ino engine.Ino) (*coppicev1.Entry, error) {
	attr, err := r.files.Stat(ino)
	if err != nil {
		return nil, err
	}
	e := &coppicev1.Entry{
		Path: []byte(name), Mode: attr.Mode, Uid: attr.UID, Gid: attr.GID, Device: attr.Device,
		Modified: timestamppb.New(attr.Modified),
	}
	if first, ok := r.linked[ino]; ok {
		e.LinkTo = []byte(first)
		return e, nil
	} else if attr.Links > 1 && !attr.IsDir() {
		r.linked[ino] = name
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
			if offset = span.Offset + span.Length; span.Zero {
				continue
			}
			if err := r.data(io.NewSectionReader(f, span.Offset, span.Length), span.Offset, span.Length); err != nil {
				return err
			}
		}
	}
}
