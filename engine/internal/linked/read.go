package linked

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// ErrGone is the error for an object that the bucket no longer has, and whose bytes were not kept.
var ErrGone = errs.New(errs.ErrStale, "somebody else has replaced or deleted the object in the linked bucket")

// ReadAt fills p from one version of an object.
func (l *Link) ReadAt(ctx context.Context, object *record.Plain, p []byte, offset int64) error {
	if offset+int64(len(p)) > object.GetSize() {
		return errs.New(errs.ErrDamaged, "a file has bytes past the end of its object %q", object.GetKey())
	}
	return l.fetcher.Read(ctx, l.chunked(object), p, offset, true)
}

// file reads an inode of a tree that does not change, or whose inode does not.
type file struct {
	ctx    context.Context
	link   *Link
	tree   Tree
	ino    filesys.Ino
	source *record.Plain
	stream *Stream
}

func (f file) ReadAt(p []byte, offset int64) (int, error) {
	extents, err := get(f.tree, func(v filesys.View) (extents []filesys.Extent, err error) {
		err = v.Extents(f.ino, offset, offset+int64(len(p)), func(e filesys.Extent) bool {
			extents = append(extents, e)
			return true
		})
		return extents, err
	})
	if err == nil {
		err = filesys.ReadExtents(f.link.host, p, offset, extents)
	}
	if err == nil {
		err = f.link.readRemote(f.ctx, f.stream, f.source, p, offset, extents)
	}
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

func (l *Link) readRemote(
	ctx context.Context, s *Stream, object *record.Plain, p []byte, offset int64, extents []filesys.Extent,
) error {
	for _, e := range extents {
		e = e.Clip(offset, offset+int64(len(p)))
		if e.Remote {
			if err := l.readInOrder(ctx, s, object, p[e.From-offset:e.To-offset], e.From); err != nil {
				return err
			}
		}
	}
	return nil
}
