package engine

import (
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
)

// File is an open regular file, or an open block disk.
type File struct{ file *volume.File }

// Span is an allocated part of a file: Length bytes at an Offset, which are Zero if they hold no data.
type Span = volume.Span

func newFile(file *volume.File, err error) (*File, error) {
	if err != nil {
		return nil, err
	}
	return &File{file}, nil
}

// OpenBlock starts a session on a block disk or one of its checkpoints. Closing the File ends the session.
func (a *Access) OpenBlock(ctx context.Context, ref Ref, opts OpenOptions) (*File, error) {
	s, err := a.OpenFiles(ctx, ref, opts)
	if err != nil {
		return nil, err
	}
	if s.Kind() != KindBlock {
		s.session.Close()
		return nil, errs.New(ErrInvalid, "%s is a files disk, not a block disk", ref)
	}
	f, err := newFile(s.session.OpenImage())
	if err != nil {
		s.session.Close()
	}
	return f, err
}

// Close closes the file and drops the locks that were taken through it. It does not sync.
func (f *File) Close() error { return f.file.Close() }

// CloseAs is Close for a file from OpenBlock, whose session ends with it. The resume report then gives that ending,
// which is EndedClean, EndedInterrupted or EndedCrash, unless the session had been fenced.
func (f *File) CloseAs(ending Ending) error {
	switch ending {
	case EndedClean:
		return f.file.CloseAs(record.How_HOW_CLEAN)
	case EndedInterrupted:
		return f.file.CloseAs(record.How_HOW_INTERRUPTED)
	}
	return f.file.CloseAs(record.How_HOW_CRASH)
}

// Born is the Born of the file's Attr.
func (f *File) Born() time.Time { return f.file.Born() }

// Writable reports whether the file was opened for writing.
func (f *File) Writable() bool { return f.file.Writable() }

// Stat returns the file's attributes.
func (f *File) Stat() (Attr, error) { return f.file.Stat() }

// SetAttr is the session's SetAttr, but fails if a rollback has changed this file.
func (f *File) SetAttr(c AttrChange) (Attr, error) { return f.file.SetAttr(c) }

// Sync is the session's Sync, but fails if a rollback has taken this file's writes away.
func (f *File) Sync() error { return f.file.Sync() }

// SyncAhead does the work of a Sync that the caller expects to be asked for, if that will make the Sync quicker. It
// promises nothing, and leaves any failure for the Sync to report.
func (f *File) SyncAhead() { f.file.SyncAhead() }

// ReadAt is io.ReaderAt's. Holes read as zeros.
func (f *File) ReadAt(p []byte, offset int64) (int, error) { return f.file.ReadAt(p, offset) }

// TryReadAt is ReadAt, but fails with ErrCold rather than wait for the bucket, or for a small read of the host's disk.
// Nor does it ask a cluster whether this node still leads: one Confirm does that for all the reads that came before it.
func (f *File) TryReadAt(p []byte, offset int64) (int, error) { return f.file.TryReadAt(p, offset) }

// Confirm is the session's Confirm.
func (f *File) Confirm() error { return f.file.Confirm() }

// Spans returns, in order, up to limit allocated parts of n bytes at offset. What lies between them is holes, and so is
// what follows if there are fewer than limit.
func (f *File) Spans(offset, n int64, limit int) ([]Span, error) {
	return f.file.Spans(offset, n, limit)
}

// SeekData returns the first offset from the given one on that holds data, or ErrNoData.
func (f *File) SeekData(offset int64) (int64, error) { return f.file.SeekData(offset) }

// SeekHole returns the first offset from the given one on that holds none. The file's end counts.
func (f *File) SeekHole(offset int64) (int64, error) { return f.file.SeekHole(offset) }

// WriteAt is io.WriterAt's. A block disk does not grow: past its end, it returns ErrNoSpace.
func (f *File) WriteAt(p []byte, offset int64) (int, error) { return f.file.WriteAt(p, offset) }

// Write writes up to MaxWrite bytes, all or none.
func (f *File) Write(p []byte, offset int64, opts WriteOptions) error {
	return f.file.Write(p, offset, opts)
}

// BatchedWrite is some Data to write at an Offset.
type BatchedWrite = volume.BatchedWrite

// WriteBatch makes writes in order until one fails, and returns how many it has made. For pages of a block disk, that
// is faster than a Write for each.
func (f *File) WriteBatch(writes []BatchedWrite) (int, error) { return f.file.WriteBatch(writes) }

// Punch turns n bytes at offset into a hole. The file's size stays.
func (f *File) Punch(offset, n int64) error { return f.file.Punch(offset, n) }

// Allocate turns the holes in n bytes at offset into zeros that count as allocated. It sets no host space aside, since
// every write goes to a new address.
func (f *File) Allocate(offset, n int64, opts AllocateOptions) error {
	return f.file.Allocate(offset, n, opts)
}

// CopyFrom makes up to n bytes at offset share the data of another file in the same session, and returns how many it
// did. Without an error, that is fewer only at the end of the source.
func (f *File) CopyFrom(source *File, from, offset, n int64) (int64, error) {
	return f.file.CopyFrom(source.file, from, offset, n)
}

// ShareFrom makes n bytes at offset share the data that a file of another disk has at the same offset. The source must
// be of the same tenant, and in a Frozen session that stays open until the call returns. Neither disk may be linked.
func (f *File) ShareFrom(source *File, offset, n int64) error {
	return f.file.ShareFrom(source.file, offset, n)
}

// TestLock returns a lock that stands in the way of the given one, if there is any.
func (f *File) TestLock(l Lock) (Lock, bool, error) { return f.file.TestLock(l) }

// TryLock takes, changes or drops a lock at once, or returns ErrLocked.
func (f *File) TryLock(l Lock) error { return f.file.TryLock(l) }

// Lock is TryLock, but waits until it can. It returns ErrDeadlock if it never could.
func (f *File) Lock(ctx context.Context, l Lock) error { return f.file.Lock(ctx, l) }
