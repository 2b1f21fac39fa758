package engine

import (
	"context"
	"io"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
)

// File is an open regular file, or an open block disk.
type File struct {
	s           *Files
	ino         Ino
	writable    bool
	ownsSession bool

	ended context.Context // cancelled, with the reason, when the file can no longer be used
	end   context.CancelCauseFunc
}

// Open opens a regular file.
func (s *Files) Open(ino Ino, writable bool) (*File, error) {
	if writable && s.readOnly {
		return nil, ErrReadOnly
	}
	s.d.mu.Lock()
	defer s.d.mu.Unlock()
	if err := s.err(); err != nil {
		return nil, err
	}
	if attr, err := s.e.view(&s.d.tree).Stat(ino); err != nil {
		return nil, err
	} else if err := filesys.RequireFile(attr); err != nil {
		return nil, err
	}
	return s.openFile(ino, writable), nil
}

// Create makes a regular file and opens it for writing. With an empty name the file has none, and
// goes when it is closed unless it was linked first.
func (s *Files) Create(dir Ino, name string, spec Spec) (f *File, attr Attr, err error) {
	err = s.changeNames(journal.Ordinary, func(t *filesys.Txn) error {
		if name == "" {
			attr, err = t.MakeUnnamed(dir, spec)
		} else {
			attr, err = t.Make(dir, name, spec)
		}
		if err == nil {
			err = filesys.RequireFile(attr)
		}
		if err == nil {
			f = s.openFile(attr.Ino, true) // under the same lock, so that nobody removes it first
		}
		return err
	})
	if err != nil && f != nil {
		_ = f.Close() // it never existed
		f = nil
	}
	return f, attr, err
}

// openFile and closeFile need entry.mu held for writing.
func (s *Files) openFile(ino Ino, writable bool) *File {
	f := &File{s: s, ino: ino, writable: writable}
	f.ended, f.end = context.WithCancelCause(s.ended)
	if s.d.open == nil {
		s.d.open = map[Ino][]*File{}
	}
	s.d.open[ino] = append(s.d.open[ino], f)
	return f
}

var errFileClosed = errs.New(ErrClosed, "the file is closed")

func (d *entry) closeFile(ino Ino, f *File) {
	f.end(errFileClosed)
	d.locks.Release(uint64(ino), f)
	if rest := slices.DeleteFunc(d.open[ino], func(o *File) bool { return o == f }); len(rest) > 0 {
		d.open[ino] = rest
	} else {
		delete(d.open, ino)
	}
}

// writer returns a session that has a block disk's image open for writing. It needs entry.mu.
func (d *entry) writer() *Files {
	for _, f := range d.open[imageIno] {
		if f.writable && f.ended.Err() == nil {
			return f.s
		}
	}
	return nil
}

// Close closes the file and drops the locks that were taken through it. It does not sync.
func (f *File) Close() error {
	s := f.s
	if f.ownsSession {
		return s.Close()
	}
	if s.d.locks.Holds(uint64(f.ino)) {
		s.e.awaitCaches(s.d, s)
	}
	s.d.mu.Lock()
	defer s.d.mu.Unlock()
	s.d.closeFile(f.ino, f)
	s.reap(f.ino)
	return nil
}

// Writable reports whether the file was opened for writing.
func (f *File) Writable() bool { return f.writable }

// Sync is the session's Sync, but fails if a rollback has taken this file's writes away.
func (f *File) Sync() error {
	if err := causeOf(f.ended); err != nil {
		return err
	}
	return f.s.Sync()
}

// Stat returns the file's attributes.
func (f *File) Stat() (Attr, error) {
	return read(f.ended, f.s, func(v filesys.View) (Attr, error) { return f.s.complete(v.Stat(f.ino)) })
}

// size needs entry.mu.
func (f *File) size(v filesys.View) (int64, error) {
	if f.s.d.isBlock() {
		return f.s.d.info.Load().GetSize(), nil
	}
	attr, err := v.Stat(f.ino)
	return attr.Size, err
}

// ReadAt is io.ReaderAt's. Holes read as zeros.
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, filesys.CheckSpan(offset, 0)
	}
	var n int64
	extents, err := read(f.ended, f.s, func(v filesys.View) (extents []filesys.Extent, err error) {
		size, err := f.size(v)
		if n = max(0, min(int64(len(p)), size-offset)); err != nil || n == 0 {
			return nil, err
		}
		err = v.Extents(f.ino, offset, offset+n, func(e filesys.Extent) bool {
			extents = append(extents, e)
			return true
		})
		return extents, err
	})
	if err == nil { // addresses never change, so the bytes are read with no lock held
		err = filesys.ReadExtents((*dataLog)(f.s.e), p[:n], offset, extents)
	}
	switch {
	case err != nil:
		return 0, err
	case n < int64(len(p)):
		return int(n), io.EOF
	}
	return int(n), nil
}

// Span is an allocated part of a file.
type Span struct {
	Offset, Length int64
	// Zero is set where space was allocated but holds no data.
	Zero bool
}

// Spans returns, in order, up to limit allocated parts of n bytes at offset. What lies between
// them is holes, and so is what follows if there are fewer than limit.
func (f *File) Spans(offset, n int64, limit int) ([]Span, error) {
	if err := filesys.CheckSpan(offset, n); err != nil || n == 0 {
		return nil, err
	}
	return read(f.ended, f.s, func(v filesys.View) (spans []Span, err error) {
		err = v.Extents(f.ino, offset, offset+n, func(e filesys.Extent) bool {
			e = e.Clip(offset, offset+n)
			next := Span{e.From, e.To - e.From, e.Data.Len == 0}
			if i := len(spans) - 1; i >= 0 && spans[i].Offset+spans[i].Length == next.Offset && spans[i].Zero == next.Zero {
				spans[i].Length += next.Length
			} else {
				spans = append(spans, next)
			}
			return len(spans) < limit
		})
		return spans, err
	})
}

// SeekData returns the first offset from the given one on that holds data, or ErrNoData.
func (f *File) SeekData(offset int64) (int64, error) { return f.seek(offset, filesys.View.SeekData) }

// SeekHole returns the first offset from the given one on that holds none. The file's end counts.
func (f *File) SeekHole(offset int64) (int64, error) { return f.seek(offset, filesys.View.SeekHole) }

func (f *File) seek(offset int64, find func(v filesys.View, ino Ino, offset, size int64) (int64, error)) (int64, error) {
	return read(f.ended, f.s, func(v filesys.View) (int64, error) {
		size, err := f.size(v)
		if err != nil {
			return 0, err
		} else if offset < 0 || offset >= size {
			return 0, ErrNoData
		}
		return find(v, f.ino, offset, size)
	})
}
