package volume

import (
	"slices"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A kernel writes the pages of a shared mapping back whole, at a time of its own choice, and FUSE does not say when a
// file is mapped. This file keeps such pages from undoing what others have written:
//
//   - The sessions that have a file open for writing are ranked, and only the first may map it.
//   - Until a session's kernel has dropped its pages, they leave alone the bytes that others have changed.

// rankWriter ranks a file that has just been opened for writing. A session keeps its rank for as long as it has the
// inode open for writing at all. The order of opens is lost with a connection, so a file that is opened again has rank
// zero, and ties with any other such file. It needs the volume locked for writing.
func (f *File) rankWriter() {
	v := f.session.volume
	if _, reopened := v.reconnecting[f.session]; reopened {
		return
	}
	var last uint64
	for _, other := range v.open[f.ino] {
		if other != f && other.writable && other.session == f.session {
			f.writerRank = other.writerRank
			return
		}
		last = max(last, other.writerRank)
	}
	f.writerRank = last + 1
}

// hasOtherWriter returns vfs.Attr.OtherWriter. It needs the volume's lock.
func (f *File) hasOtherWriter() bool {
	v := f.session.volume
	if !f.writable {
		return false
	}
	for away := range v.reconnecting { // A crash may have lost the record of which files it has open.
		if away != f.session && !away.readOnly {
			return true
		}
	}
	return slices.ContainsFunc(v.open[f.ino], func(other *File) bool {
		return other.writable && other.session != f.session && other.writerRank <= f.writerRank
	})
}

// CollectMappedWrites has kernels hand over what was written through mmap, which they do before they drop a file's
// pages. Those writes would otherwise arrive after a rollback, and outlast it. It reports whether any kernel was asked.
//
// The caller holds no lock. It has drained any delegation, since the volume may not know of a file that is open.
func (v *Volume) CollectMappedWrites() (asked bool) {
	if v.IsBlock() {
		return false
	}
	v.RLock()
	for ino, files := range v.open {
		for _, f := range files {
			if f.writable && f.session.cache != nil {
				f.session.cache.add(vfs.Notice{Ino: ino})
				asked = true
			}
		}
	}
	v.RUnlock()
	v.AwaitCaches(nil)
	return asked
}

// noteUnseen tells whichever other sessions may have mapped a file that some of its bytes have been replaced. It needs
// the volume locked for writing.
func (v *Volume) noteUnseen(replaced filesys.FileSpan, writer *Session) {
	if replaced.Ino == 0 || v.IsBlock() {
		return
	}
	for _, f := range v.open[replaced.Ino] {
		if f.writable && f.session != writer && f.session.cache != nil {
			f.session.cache.addUnseen(replaced)
		}
	}
	for away := range v.reconnecting {
		if away != writer && !away.readOnly {
			away.cache.addUnseen(replaced)
		}
	}
}

// unseenSpan is a span that has been replaced, and of which a kernel may still have the old bytes.
type unseenSpan struct {
	filesys.FileSpan
	batch chan struct{} // the batch of notices that makes the kernel drop them
}

func (f *CacheFeed) addUnseen(replaced filesys.FileSpan) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.queue(vfs.Notice{Ino: replaced.Ino})
	next := unseenSpan{replaced, f.queuedBatch}
	switch n := len(f.unseen); {
	case n > 0 && f.unseen[n-1] == next:
	case n < maxNotices:
		f.unseen = append(f.unseen, next)
	default:
		f.end(errCacheBehind)
	}
}

var errCacheBehind = errs.New(errs.ErrStale, "the session's cache fell too far behind the disk")

// unseenIn returns the unseen spans that overlap the given one. The feed may be nil.
func (f *CacheFeed) unseenIn(pages filesys.FileSpan) (found []filesys.FileSpan) {
	if f == nil {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, s := range f.unseen {
		if s.Ino == pages.Ino && s.From < pages.To && pages.From < s.To {
			found = append(found, s.FileSpan)
		}
	}
	return found
}

func (f *CacheFeed) hasUnseen() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.unseen) > 0
}
