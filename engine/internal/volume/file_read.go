package volume

import (
	"io"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// ReadAt is io.ReaderAt's.
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	if f.virtual != nil {
		return f.readVirtual(p, offset)
	}
	return f.readAt(p, offset, store.WaitForBucket)
}

// TryReadAt is ReadAt, but fails with ErrCold rather than wait. The caller must confirm the read.
func (f *File) TryReadAt(p []byte, offset int64) (int, error) {
	return f.readAt(p, offset, store.WaitForNothing)
}

// ReadFileAt reads a file without opening it. It is for a tree that nobody else changes.
func (s *Session) ReadFileAt(ino vfs.Ino, p []byte, offset int64) error {
	_, err := (&File{session: s, ino: ino, ended: s.ended}).ReadAt(p, offset)
	return err
}

// readOnceFile is a file that is read once, and so should not fill the host's page cache.
type readOnceFile struct{ f *File }

func (r readOnceFile) ReadAt(p []byte, offset int64) (int, error) {
	if len(p) < maxDataRecord/4 { // Small reads need the host's read-ahead.
		return r.f.ReadAt(p, offset)
	}
	return r.f.readAt(p, offset, store.Streaming)
}

// location is where the bytes of one read are.
type location struct {
	length  int64 // It is less than was asked for at the end of the file.
	extents []filesys.Extent
	// These are set if any extent is in a linked bucket.
	source *record.Source
	link   Link
}

func (f *File) readAt(p []byte, offset int64, mode store.ReadMode) (int, error) {
	if offset < 0 {
		return 0, filesys.CheckSpan(offset, 0)
	}
	locate := func(view filesys.View) (location, error) { return f.locate(view, offset, int64(len(p))) }
	f.noteRead(offset, int64(len(p)))
	var at location
	err := retryIfMoved(func() (err error) {
		if mode == store.WaitForNothing {
			at, err = readOnce(f.ended, f.session, false, nil, locate)
		} else {
			at, err = read(f.ended, f.session, locate)
		}
		if err != nil {
			return err
		}
		return f.readLocated(p[:at.length], offset, at, mode)
	})
	switch {
	case err != nil:
		return 0, err
	case at.length < int64(len(p)):
		return int(at.length), io.EOF
	}
	return int(at.length), nil
}

// locate needs the volume's lock.
func (f *File) locate(view filesys.View, offset, n int64) (at location, err error) {
	size, err := f.size(view)
	at.length = max(0, min(n, size-offset))
	if err != nil || at.length == 0 {
		return at, err
	}
	err = view.Extents(f.ino, offset, offset+at.length, func(e filesys.Extent) bool {
		at.extents = append(at.extents, e)
		return true
	})
	if err == nil && slices.ContainsFunc(at.extents, func(e filesys.Extent) bool { return e.Remote }) {
		at.link = f.session.volume.Link()
		at.source, err = linkfs.Source(view, f.ino)
	}
	return at, err
}

// readLocated needs no lock, since the bytes at an address never change.
func (f *File) readLocated(p []byte, offset int64, at location, mode store.ReadMode) error {
	err := filesys.ReadExtents(f.session.volume.group.Store.Reader(mode), p, offset, at.extents)
	switch {
	case err != nil || at.source == nil:
		return err
	case mode == store.WaitForNothing:
		return errs.ErrCold
	case at.link == nil:
		return errs.New(errs.ErrStale, "the file was in a linked bucket, and is gone")
	}
	return at.link.ReadRemote(f.ended, &f.stream, f.ino, at.source.GetObject(), p, offset, at.extents)
}

// Span is an allocated part of a file.
type Span struct {
	Offset, Length int64
	// Zero is set where space was allocated but holds no data.
	Zero bool
}

// Spans returns, in order, up to limit allocated parts of n bytes at offset.
func (f *File) Spans(offset, n int64, limit int) ([]Span, error) {
	if err := filesys.CheckSpan(offset, n); err != nil || n == 0 {
		return nil, err
	}
	return read(f.ended, f.session, func(view filesys.View) (spans []Span, err error) {
		err = view.Extents(f.ino, offset, offset+n, func(e filesys.Extent) bool {
			e = e.Clip(offset, offset+n)
			spans = appendSpan(spans, Span{Offset: e.From, Length: e.To - e.From, Zero: !e.IsData()})
			return len(spans) < limit
		})
		return spans, err
	})
}

// appendSpan adds a span, or lengthens the last one if the two touch and are alike.
func appendSpan(spans []Span, next Span) []Span {
	if len(spans) > 0 {
		last := &spans[len(spans)-1]
		if last.Offset+last.Length == next.Offset && last.Zero == next.Zero {
			last.Length += next.Length
			return spans
		}
	}
	return append(spans, next)
}

// SeekData returns the first offset from the given one on that holds data, or ErrNoData.
func (f *File) SeekData(offset int64) (int64, error) { return f.seek(offset, false) }

// SeekHole returns the first offset from the given one on that holds none.
func (f *File) SeekHole(offset int64) (int64, error) { return f.seek(offset, true) }

func (f *File) seek(offset int64, hole bool) (int64, error) {
	if f.virtual != nil && f.virtual.status != nil {
		return 0, errs.New(errs.ErrInvalid, "the status file has no size to seek in")
	}
	return read(f.ended, f.session, func(view filesys.View) (int64, error) {
		size, err := f.size(view)
		if err != nil {
			return 0, err
		}
		return view.Seek(f.ino, offset, size, hole)
	})
}
