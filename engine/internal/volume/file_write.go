package volume

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// maxDataRecord bounds how long one write keeps others out of the journal.
const maxDataRecord = 1 << 20

// WriteAt is io.WriterAt's.
func (f *File) WriteAt(p []byte, offset int64) (n int, err error) {
	for part := range slices.Chunk(p, vfs.MaxWrite) {
		if err := f.Write(part, offset+int64(n), vfs.WriteOptions{}); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// Write writes up to vfs.MaxWrite bytes, all or none. The write is durable after the next Sync.
func (f *File) Write(p []byte, offset int64, opts vfs.WriteOptions) error {
	n := int64(len(p))
	if n > vfs.MaxWrite {
		return errs.New(errs.ErrTooLarge, "one write is at most %d MiB", vfs.MaxWrite>>20)
	}
	if err := f.checkWritable(offset, n); err != nil {
		return err
	}
	if err := f.session.admit(f.ended, journal.UserData, n); err != nil || n == 0 {
		return err
	}
	if err := f.checkFits(offset, n, opts); err != nil {
		return err
	}
	if err := f.copyUp(); err != nil {
		return err
	}

	// The data goes to the journal first, with no lock held. It means nothing until an op points to it.
	data, err := f.appendData(make([]journal.Range, 0, 1), p, opts, true)
	if err != nil {
		return err
	}
	appendAgain := func() (err error) {
		data, err = f.appendData(data[:0], p, opts, false) // Commits are being held off, so it must not pause.
		return err
	}
	var cacheIsStale bool // set if the session's cache cannot know what this write did
	var unseen []filesys.FileSpan
	err = f.session.changeAdmitted(f.ended, journal.UserData, appendAgain, func(t *filesys.Txn) error {
		c, err := f.content(t, opts.DropSetID)
		if err != nil {
			return err
		}
		cacheIsStale = cacheIsStale || c.DroppedSetID
		if opts.Append && offset != c.Size() {
			offset, cacheIsStale = c.Size(), true
		}
		if opts.Mapped {
			unseen = f.session.cache.unseenIn(filesys.FileSpan{Ino: f.ino, From: offset, To: offset + n})
		}
		if len(unseen) > 0 {
			return c.WriteAround(offset, data, unseen)
		}
		return c.Write(offset, data)
	})
	if cacheIsStale && f.session.cache != nil {
		f.session.cache.add(vfs.Notice{Ino: f.ino})
	}
	if err != nil {
		return err
	}
	if v := f.session.volume; len(unseen) > 0 { // After a crash, a replay would write the pages whole.
		return v.group.Store.Sync(v.LastWrite())
	}
	if end, ok := filesys.FinishedChunk(offset, n); ok {
		f.coalesce(end)
	}
	return nil
}

// appendData appends p to the journal, and its addresses to ranges. If it may pause, it lets other tenants sync between
// its records.
func (f *File) appendData(
	ranges []journal.Range, p []byte, opts vfs.WriteOptions, mayPause bool,
) ([]journal.Range, error) {
	tenant := f.session.volume.tenant
	put := tenant.Put
	if opts.Bulk {
		put = tenant.PutBulk
	}
	for part := range slices.Chunk(p, maxDataRecord) {
		if mayPause && len(ranges) > 0 {
			tenant.GiveWay()
		}
		stored, err := put(part)
		if err != nil {
			return nil, err
		}
		ranges = append(ranges, stored)
	}
	return ranges, nil
}

// copyUp comes before a file's first write. It copies the file's bytes from a linked bucket, if they are there and few.
func (f *File) copyUp() error {
	link := f.session.volume.Link()
	if link == nil || f.copiedUp.Load() || f.session.request.IsReplay() {
		return nil
	}
	err := link.BeforeWrite(f.ended, f.ino)
	f.copiedUp.Store(err == nil)
	return err
}

// checkFits rehearses a write that the disk's size may refuse, so that a refusal takes no space in the journal.
func (f *File) checkFits(offset, n int64, opts vfs.WriteOptions) error {
	v := f.session.volume
	size := v.Info().GetSize()
	if size == 0 || v.IsBlock() && offset+n <= size && !opts.Append {
		return nil
	}
	err := v.group.RetryCold(func(wait bool) error {
		v.RLock()
		defer v.RUnlock()
		c, err := f.content(v.NewTxn(wait), false)
		if err != nil {
			return err
		}
		if opts.Append {
			offset = c.Size()
		}
		return c.Write(offset, []journal.Range{{Len: n}})
	})
	return f.session.confirmFailure(err)
}

// coalesce rewrites the chunk that ends at end as one extent, if it is in many pieces and has no holes. That only makes
// later reads faster, so a failure is ignored.
func (f *File) coalesce(end int64) {
	v := f.session.volume
	v.Lock()
	defer v.Unlock()
	_ = v.Maintain(journal.UserData, false, func(t *filesys.Txn) error { return t.Coalesce(f.ino, end) })
}

func (f *File) checkWritable(offset, n int64) error {
	if !f.writable {
		return errs.ErrReadOnly
	}
	return filesys.CheckSpan(offset, n)
}

// admit is the session's admit, for a change to n bytes at offset that adds no data.
func (f *File) admit(priority journal.Priority, offset, n int64) error {
	if err := f.checkWritable(offset, n); err != nil {
		return err
	}
	return f.session.admit(f.ended, priority, 0)
}

// edit runs an admitted change to the file's bytes.
func (f *File) edit(priority journal.Priority, change func(filesys.Content) error) error {
	return f.session.changeAdmitted(f.ended, priority, nil, func(t *filesys.Txn) error {
		c, err := f.content(t, false)
		if err != nil {
			return err
		}
		return change(c)
	})
}

func (f *File) content(t *filesys.Txn, dropSetID bool) (filesys.Content, error) {
	if v := f.session.volume; v.IsBlock() {
		t.Totals.Written = true
		return t.EditImage(f.ino, v.Info().GetSize()), nil
	}
	return t.EditFile(f.ino, dropSetID)
}

// SetAttr is the session's SetAttr, but fails if a rollback has changed this file.
func (f *File) SetAttr(c vfs.AttrChange) (attr vfs.Attr, err error) {
	s := f.session
	err = s.change(f.ended, s.attrPriority(f.ino, c), s.setAttr(f.ino, c, &attr))
	return attr, err
}

// Punch turns n bytes at offset into a hole.
func (f *File) Punch(offset, n int64) error {
	if err := f.admit(journal.Metadata, offset, n); err != nil || n == 0 {
		return err
	}
	return f.edit(journal.Metadata, func(c filesys.Content) error { return c.Punch(offset, offset+n) })
}

// Allocate turns the holes in n bytes at offset into zeros that count as allocated. It may take several edits.
func (f *File) Allocate(offset, n int64, opts vfs.AllocateOptions) error {
	end := offset + n
	for {
		if err := f.admit(journal.UserData, offset, end-offset); err != nil || offset == end {
			return err
		}
		from := offset
		err := f.edit(journal.UserData, func(c filesys.Content) (err error) {
			if !opts.KeepSize {
				if err := c.Extend(end); err != nil {
					return err
				}
			}
			offset, err = c.Allocate(from, end, opts.Zero)
			return err
		})
		if err != nil {
			return err
		}
	}
}

// CopyFrom makes up to n bytes at offset share the data of another file in the same session, and returns how many it
// did.
func (f *File) CopyFrom(source *File, from, offset, n int64) (copied int64, err error) {
	if source.session != f.session || source.virtual != nil {
		return 0, errs.New(errs.ErrInvalid, "the files belong to different sessions")
	}
	attr, err := source.Stat()
	if err != nil {
		return 0, err
	}
	n = min(n, max(0, attr.Size-from))
	if err := filesys.CheckSpan(from, n); err != nil {
		return 0, err
	}
	if err := f.admit(journal.UserData, offset, n); err != nil || n == 0 {
		return 0, err
	}
	if source.ino == f.ino && from < offset+n && offset < from+n {
		return 0, errs.New(errs.ErrInvalid, "the spans overlap")
	}
	for copied < n {
		if err := f.session.admit(f.ended, journal.UserData, 0); err != nil {
			return copied, err
		}
		var step int64
		err := f.edit(journal.UserData, func(c filesys.Content) (err error) {
			step, err = c.Copy(offset+copied, source.ino, from+copied, n-copied)
			return err
		})
		if err != nil {
			return copied, err
		}
		copied += step
	}
	return copied, nil
}
