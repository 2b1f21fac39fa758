package linkfs

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// This file handles a file's remote bytes: those that are only in its source object.

// NextRemote returns a file's source, and its first remote extent from an offset on. The extent is zero if there
// is none.
func NextRemote(v filesys.View, ino vfs.Ino, from int64) (source *record.Source, next filesys.Extent, err error) {
	source, err = Source(v, ino)
	if source == nil {
		return nil, next, err
	}
	err = v.Extents(ino, from, filesys.MaxFileSize, func(e filesys.Extent) bool {
		if e.Remote {
			next = e.Clip(from, filesys.MaxFileSize)
		}
		return !e.Remote
	})
	return source, next, err
}

// RequireLocal fails with filesys.NotImported while any part of a span is remote.
func RequireLocal(v filesys.View, ino vfs.Ino, from, to int64) error {
	_, next, err := NextRemote(v, ino, from)
	if next.Remote && next.From < to {
		return next.Clip(from, to).NotImported(ino)
	}
	return err
}

// CopyIn stores bytes that were read from a file's source, wherever the file's bytes are still remote. No reader can
// tell the difference, and the disk's size does not limit it.
func CopyIn(t *filesys.Txn, ino vfs.Ino, offset int64, p []byte) error {
	end := offset + int64(len(p))
	var extents []filesys.Extent
	err := t.Extents(ino, offset, end, func(e filesys.Extent) bool {
		extents = append(extents, e.Clip(offset, end))
		return true
	})
	if err != nil || !slices.ContainsFunc(extents, func(e filesys.Extent) bool { return e.Remote }) {
		return err
	}
	stored, err := t.PutData(p)
	if err != nil {
		return err
	}
	for i, e := range extents {
		if e.Remote {
			extents[i] = filesys.Extent{From: e.From, To: e.To, Data: stored.Slice(e.From-offset, e.To-e.From)}
		}
	}
	t.Limit = 0
	return t.Remap(ino, offset, end, extents)
}

// MakeRemote drops a file's local bytes in favour of an object that has the same bytes.
func MakeRemote(t *filesys.Txn, s InodeState, object *record.Plain) {
	t.DropExtents(s.Ino)
	t.PutExtent(s.Ino, filesys.Extent{To: s.Size, Remote: true})
	SetSource(t, s.Ino, &record.Source{Object: object, Changes: s.Changes})
}
