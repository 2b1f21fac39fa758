package engine

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// maxDataRecord bounds how long one write keeps others out of the journal.
	maxDataRecord = 1 << 20
)

// WriteAt is io.WriterAt's. A block disk does not grow: past its end, it returns ErrNoSpace.
func (f *File) WriteAt(p []byte, offset int64) (n int, err error) {
	for part := range slices.Chunk(p, MaxWrite) {
		if err := f.Write(part, offset+int64(n), WriteOptions{}); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// Write writes up to MaxWrite bytes, all or none.
func (f *File) Write(p []byte, offset int64, opts WriteOptions) error {
	if len(p) > MaxWrite {
		return errs.New(ErrTooLarge, "one write is at most %d MiB", MaxWrite>>20)
	}
	if err := f.checkWritable(offset, int64(len(p))); err != nil {
		return err
	}
	if err := f.s.admit(f.ended, journal.UserData, int64(len(p))); err != nil || len(p) == 0 {
		return err
	}
	if err := f.checkFits(offset, int64(len(p)), opts); err != nil {
		return err
	}
	if err := f.copyUp(); err != nil {
		return err
	}
	// The data goes first, with no lock held. It means nothing until an op points to it.
	data := make([]journal.Range, 0, 1)
	owner, first, appendData := f.s.d.account, true, (*account).Put
	if opts.Bulk {
		appendData = (*account).PutBulk
	}
	put := func() error {
		data = data[:0]
		for part := range slices.Chunk(p, maxDataRecord) {
			if first && len(data) > 0 { // a second try holds commits off
				owner.GiveWay()
			}
			stored, err := appendData(owner, part)
			if err != nil {
				return err
			}
			data = append(data, stored)
		}
		first = false
		return nil
	}
	if err := put(); err != nil {
		return err
	}
	var cacheIsStale bool // the session's cache cannot know what this write did
	err := f.s.changeAdmitted(f.ended, journal.UserData, put, func(t *filesys.Txn) error {
		c, err := f.content(t, opts.DropSetID)
		if err != nil {
			return err
		}
		cacheIsStale = cacheIsStale || c.DroppedSetID
		if opts.Append && offset != c.Size() {
			offset, cacheIsStale = c.Size(), true
		}
		return c.Write(offset, data)
	})
	if cacheIsStale && f.s.cache != nil {
		f.s.cache.add(Notice{Ino: f.ino})
	}
	if end, ok := filesys.FinishedChunk(offset, int64(len(p))); ok && err == nil {
		f.coalesce(end)
	}
	return err
}

// copyUp is for a file's first write, if its bytes may be in a linked bucket.
func (f *File) copyUp() error {
	v := f.s.d.loader.Load()
	if v == nil || f.written.Load() || f.s.current.replays() {
		return nil
	}
	err := v.BeforeWrite(f.ended, f.ino)
	f.written.Store(err == nil)
	return err
}

// checkFits rehearses a write that the disk's size may refuse, so that a refusal takes no space.
func (f *File) checkFits(offset, n int64, opts WriteOptions) error {
	d := f.s.d
	if size := d.info.Load().GetSize(); size == 0 || d.isBlock() && offset+n <= size && !opts.Append {
		return nil
	}
	return f.s.confirmFailure(f.s.e.warming(func(wait bool) error {
		d.mu.RLock()
		defer d.mu.RUnlock()
		c, err := f.content(f.s.e.newTxn(d, wait), false)
		if err != nil {
			return err
		} else if opts.Append {
			offset = c.Size()
		}
		return c.Write(offset, []journal.Range{{Len: n}})
	}))
}

// coalesce rewrites the chunk that ends at end as one extent, if it is in many pieces and has no holes.
// That only makes later reads faster, so a failure is ignored.
func (f *File) coalesce(end int64) {
	d := f.s.d
	d.mu.Lock()
	defer d.mu.Unlock()
	_ = f.s.e.editTree(f.s.e.newTxn(d, false), d, nil, journal.UserData, func(t *filesys.Txn) error { return t.Coalesce(f.ino, end) })
}

func (f *File) checkWritable(offset, n int64) error {
	if !f.writable {
		return ErrReadOnly
	}
	return filesys.CheckSpan(offset, n)
}

// admit is for a change to a span that adds no data.
func (f *File) admit(priority journal.Priority, offset, n int64) error {
	if err := f.checkWritable(offset, n); err != nil {
		return err
	}
	return f.s.admit(f.ended, priority, 0)
}

// edit runs an admitted change to the file's bytes.
func (f *File) edit(priority journal.Priority, change func(filesys.Content) error) error {
	return f.s.changeAdmitted(f.ended, priority, nil, func(t *filesys.Txn) error {
		c, err := f.content(t, false)
		if err != nil {
			return err
		}
		return change(c)
	})
}

func (f *File) content(t *filesys.Txn, dropSetID bool) (filesys.Content, error) {
	if d := f.s.d; d.isBlock() {
		t.Totals.Written = true
		return t.EditImage(f.ino, d.info.Load().GetSize()), nil
	}
	return t.EditFile(f.ino, dropSetID)
}

// SetAttr is the session's SetAttr, but fails if a rollback has changed this file.
func (f *File) SetAttr(c AttrChange) (attr Attr, err error) {
	err = f.s.change(f.ended, f.s.attrPriority(f.ino, c), f.s.setAttr(f.ino, c, &attr))
	return attr, err
}

// Punch turns n bytes at offset into a hole. The file's size stays.
func (f *File) Punch(offset, n int64) error {
	if err := f.admit(journal.Metadata, offset, n); err != nil || n == 0 {
		return err
	}
	return f.edit(journal.Metadata, func(c filesys.Content) error { return c.Punch(offset, offset+n) })
}

// Allocate turns the holes in n bytes at offset into zeros that count as allocated. It sets no
// host space aside, since every write goes to a new place.
func (f *File) Allocate(offset, n int64, opts AllocateOptions) error {
	for end := offset + n; ; {
		if err := f.admit(journal.UserData, offset, end-offset); err != nil || offset == end {
			return err
		}
		from := offset
		err := f.edit(journal.UserData, func(c filesys.Content) (err error) {
			if !opts.KeepSize {
				err = c.Extend(end)
			}
			if err == nil {
				offset, err = c.Allocate(from, end, opts.Zero)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
}

// CopyFrom makes up to n bytes at offset share the data of another file in the same session, and
// returns how many it did. Without an error, that is fewer only at the end of the source.
func (f *File) CopyFrom(source *File, from, offset, n int64) (copied int64, err error) {
	if source.s != f.s || source.virtual != nil {
		return 0, errs.New(ErrInvalid, "the files belong to different sessions")
	}
	attr, err := source.Stat()
	if n = min(n, max(0, attr.Size-from)); err == nil {
		err = filesys.CheckSpan(from, n)
	}
	if err == nil {
		err = f.admit(journal.UserData, offset, n)
	}
	if err != nil || n == 0 {
		return 0, err
	} else if source.ino == f.ino && from < offset+n && offset < from+n {
		return 0, errs.New(ErrInvalid, "the spans overlap")
	}
	for copied < n {
		var step int64
		err = f.s.admit(f.ended, journal.UserData, 0)
		if err == nil {
			err = f.edit(journal.UserData, func(c filesys.Content) (err error) {
				step, err = c.Copy(offset+copied, source.ino, from+copied, n-copied)
				return err
			})
		}
		if err != nil {
			return copied, err
		}
		copied += step
	}
	return copied, nil
}
