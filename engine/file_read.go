package engine

import (
	"io"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// ReadAt is io.ReaderAt's. Holes read as zeros.
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	if f.virtual != nil {
		return f.readVirtual(p, offset)
	}
	return f.readAt(p, offset, f.s.e.store.Reader(store.WaitForBucket))
}

// TryReadAt is ReadAt, but fails with ErrCold rather than wait for the bucket, or for a small read of the journal. Nor does it ask a cluster
// whether this node still leads: one Confirm does that for all the requests that came before it.
func (f *File) TryReadAt(p []byte, offset int64) (int, error) {
	return f.readAt(p, offset, f.s.e.store.Reader(store.WaitForNothing))
}

// Confirm is the session's Confirm.
func (f *File) Confirm() error { return f.s.Confirm() }

// streamed is a file that is read once.
type streamed struct{ f *File }

func (s streamed) ReadAt(p []byte, offset int64) (int, error) {
	if len(p) < maxDataRecord/4 { // small reads need the host's read-ahead
		return s.f.ReadAt(p, offset)
	}
	return s.f.readAt(p, offset, s.f.s.e.store.Reader(store.Streaming))
}

func (f *File) readAt(p []byte, offset int64, data *store.Reader) (int, error) {
	if offset < 0 {
		return 0, filesys.CheckSpan(offset, 0)
	}
	var n int64
	var source *record.Source
	var loader *loader
	locate := func(v filesys.View) (extents []filesys.Extent, err error) {
		size, err := f.size(v)
		if n, source = max(0, min(int64(len(p)), size-offset)), nil; err != nil || n == 0 {
			return nil, err
		}
		err = v.Extents(f.ino, offset, offset+n, func(e filesys.Extent) bool {
			extents = append(extents, e)
			return true
		})
		if err == nil && slices.ContainsFunc(extents, func(e filesys.Extent) bool { return e.Remote }) {
			loader = f.s.d.loader.Load()
			source, err = linkfs.Source(v, f.ino)
		}
		return extents, err
	}
	f.noteRead(offset, int64(len(p)))
	err := rereading(func() (err error) {
		var extents []filesys.Extent
		impatient := data.Mode == store.WaitForNothing
		if impatient {
			extents, err = readOnce(f.ended, f.s, false, nil, locate)
		} else {
			extents, err = read(f.ended, f.s, locate)
		}
		if err != nil {
			return err
		}
		// Addresses never change, so this needs no lock.
		if err := filesys.ReadExtents(data, p[:n], offset, extents); err != nil || source == nil {
			return err
		} else if impatient {
			return ErrCold
		} else if loader == nil {
			return errs.New(ErrStale, "the file was in a linked bucket, and is gone")
		}
		return loader.ReadRemote(f.ended, &f.stream, f.ino, source.GetObject(), p[:n], offset, extents)
	})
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
			next := Span{e.From, e.To - e.From, !e.IsData()}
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
	if f.virtual != nil && f.virtual.status != nil {
		return 0, errs.New(ErrInvalid, "the status file has no size to seek in")
	}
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
