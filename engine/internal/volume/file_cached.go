package volume

import (
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file opens and reads files that nobody has asked for yet, and which are therefore worth no request to a bucket.

// OpenCached opens a regular file for reading, and returns its content, which it reads into p. It fails with
// ErrTooLarge if that does not fit, and with ErrCold if a bucket would have to be asked. The caller must confirm it.
func (s *Session) OpenCached(ino vfs.Ino, p []byte) (_ *File, content []byte, _ error) {
	f, at, err := s.openAndLocate(ino, int64(len(p)))
	if err != nil {
		return nil, nil, err
	}
	content = p[:at.length]
	if err := f.readCached(content, at); err != nil {
		_ = f.Close() // It has no locks to drop.
		return nil, nil, err
	}
	return f, content, nil
}

// openAndLocate opens a file of at most limit bytes, and finds all of them.
func (s *Session) openAndLocate(ino vfs.Ino, limit int64) (*File, location, error) {
	v := s.volume
	v.group.Store.NoteActivity()
	v.Lock()
	defer v.Unlock()
	if err := s.Err(); err != nil {
		return nil, location{}, err
	}
	view := v.View(false)
	attr, err := v.withImageSize(v.statImported(view, ino))
	if err != nil {
		return nil, location{}, err
	}
	if err := filesys.RequireFile(attr); err != nil {
		return nil, location{}, err
	}
	if attr.Size > limit {
		return nil, location{}, errs.ErrTooLarge
	}
	at, err := (&File{session: s, ino: ino}).locate(view, 0, limit)
	if err != nil {
		return nil, location{}, err
	}
	return s.openFile(attr, false), at, nil
}

// statImported is Stat, but fails with ErrCold for an inode about which Open would first ask a linked bucket.
func (v *Volume) statImported(view filesys.View, ino vfs.Ino) (vfs.Attr, error) {
	var n filesys.Inode
	if err := view.Load(ino, &n); err != nil || v.Link() == nil {
		return n.Attr, err
	}
	source, err := linkfs.Source(view, ino)
	if err == nil && (n.Provisional || source.GetUnreadable()) {
		err = errs.ErrCold
	}
	return n.Attr, err
}

// readCached reads a whole file from what the host has.
func (f *File) readCached(p []byte, at location) error {
	if at.source == nil {
		return f.readLocated(p, 0, at, store.WaitForHost)
	}
	object := at.source.GetObject()
	isWholeObject := len(at.extents) == 1 && at.extents[0].From == 0 && at.extents[0].To >= at.length &&
		object.GetSize() == at.length
	if !isWholeObject || at.link == nil || !at.link.ReadCached(object, p) {
		return errs.ErrCold
	}
	return nil
}
