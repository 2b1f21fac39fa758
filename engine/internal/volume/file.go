package volume

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

var errFileClosed = errs.New(errs.ErrClosed, "the file is closed")

// File is an open regular file, or an open block disk. engine.File documents the methods that users call.
type File struct {
	session     *Session
	ino         vfs.Ino
	born        time.Time
	writable    bool
	ownsSession bool   // Closing the file closes its session.
	handle      uint64 // a remote client's number for the file
	writerRank  uint64 // see rankWriter
	ahead       readAhead
	virtual     *virtualFile // set for a file under DotDir

	// These are for a file whose bytes are in a linked bucket.
	stream   linked.Stream
	copiedUp atomic.Bool

	ended context.Context // cancelled, with the reason, when the file can no longer be used
	end   context.CancelCauseFunc
}

// Open opens a regular file.
func (s *Session) Open(ino vfs.Ino, writable bool) (f *File, err error) {
	if writable && s.readOnly {
		return nil, errs.ErrReadOnly
	}
	if vfs.IsVirtual(ino) {
		return s.openVirtual(ino, writable)
	}
	v := s.volume
	if link := v.Link(); link != nil {
		if err := link.BeforeOpen(s.ended, ino); err != nil {
			return nil, err
		}
	}
	err = s.retryMissing(s.ended, false, func(wait bool, guard filesys.ImportGuard) error {
		v.Lock()
		defer v.Unlock()
		if err := s.Err(); err != nil {
			return err
		}
		view := v.View(wait)
		view.Guard = guard
		attr, err := view.Stat(ino)
		if err != nil {
			return err
		}
		if err := filesys.RequireFile(attr); err != nil {
			return err
		}
		f = s.openFile(attr, writable)
		return nil
	})
	err = cmp.Or(s.Confirm(), err)
	if err != nil && f != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, err
}

// OpenImage opens a block disk's one file. Closing the file closes the session.
func (s *Session) OpenImage() (*File, error) {
	f, err := s.Open(ImageIno, !s.readOnly)
	if err != nil {
		return nil, err
	}
	f.ownsSession = true
	return f, nil
}

// Create makes a regular file and opens it for writing. The name may be empty.
func (s *Session) Create(dir vfs.Ino, name string, spec vfs.Spec) (f *File, attr vfs.Attr, err error) {
	err = s.changeNames(journal.UserData, func(t *filesys.Txn) (err error) {
		if f != nil { // An earlier run of this operation opened an inode that was then not made.
			f.unregister()
			s.noteOpenFile(f.ino)
			f = nil
		}
		attr, err = t.Create(dir, name, spec)
		if err != nil {
			return err
		}
		f = s.openFile(attr, true) // It is opened under the same lock, so that nobody can remove it first.
		return nil
	})
	if err != nil && f != nil {
		_ = f.Close() // The inode was never made.
		f = nil
	}
	return f, attr, err
}

// openFile needs the volume locked for writing.
func (s *Session) openFile(attr vfs.Attr, writable bool) *File {
	v := s.volume
	f := &File{session: s, ino: attr.Ino, born: attr.Born, writable: writable}
	f.ended, f.end = context.WithCancelCause(s.ended)
	if v.open == nil {
		v.open = map[vfs.Ino][]*File{}
	}
	v.open[f.ino] = append(v.open[f.ino], f)
	if writable {
		f.rankWriter()
		s.noteOpenFile(f.ino)
	}
	return f
}

// unregister ends the file, and drops the locks that a local client took through it. It needs the volume locked for
// writing.
func (f *File) unregister() {
	v := f.session.volume
	f.end(errFileClosed)
	v.locks.Release(uint64(f.ino), f)
	rest := slices.DeleteFunc(v.open[f.ino], func(other *File) bool { return other == f })
	if len(rest) > 0 {
		v.open[f.ino] = rest
	} else {
		delete(v.open, f.ino)
	}
}

// ImageWriter returns a session that has a block disk's image open for writing, or that may have once it has
// reconnected. It returns nil if there is none, or if the volume is not a block disk. It needs the volume's lock.
func (v *Volume) ImageWriter() *Session {
	if !v.IsBlock() {
		return nil
	}
	for _, f := range v.open[ImageIno] {
		if f.writable && f.ended.Err() == nil {
			return f.session
		}
	}
	for s := range v.reconnecting {
		if !s.readOnly {
			return s
		}
	}
	return nil
}

// Close closes the file, and drops the locks that were taken through it.
func (f *File) Close() error { return f.CloseAs(record.How_HOW_CLEAN) }

// CloseAs is Close. If the file's session closes with it, the resume report gives how as the session's ending.
func (f *File) CloseAs(how record.How) error {
	s, v := f.session, f.session.volume
	if f.ownsSession {
		if errors.Is(f.err(), ErrRolledBack) {
			how = record.How_HOW_FENCED
		}
		s.closeAs(how)
		return nil
	}
	if f.virtual != nil {
		f.end(errFileClosed)
		return nil
	}
	if v.locks.Holds(uint64(f.ino)) { // Whoever takes a lock next must see what was written under this one.
		v.AwaitCaches(s)
	}
	v.Lock()
	defer v.Unlock()
	f.unregister()
	if f.writable {
		s.noteOpenFile(f.ino)
	}
	s.reap(f.ino)
	if s.remote != nil && s.Err() == nil {
		return s.ReleaseLocks(f.ino, f.handle)
	}
	return nil
}

func (f *File) err() error { return lifetime.Cause(f.ended) }

// Born returns when the file's inode was made.
func (f *File) Born() time.Time { return f.born }

// Writable reports whether the file was opened for writing.
func (f *File) Writable() bool { return f.writable }

// Sync is the session's Sync, but fails if a rollback has taken this file's writes away.
func (f *File) Sync() error {
	if err := f.err(); err != nil {
		return err
	}
	return f.session.Sync()
}

// SyncAhead does nothing in a cluster, where a Sync with nothing to send must still ask a majority.
func (f *File) SyncAhead() {
	if !f.session.volume.group.Store.InCluster() {
		_ = f.Sync() // Whatever fails this one fails the next too.
	}
}

// Confirm is the session's Confirm.
func (f *File) Confirm() error { return f.session.Confirm() }

// Stat returns the file's attributes.
func (f *File) Stat() (vfs.Attr, error) {
	if f.virtual != nil {
		return f.virtual.attr, f.err()
	}
	return read(f.ended, f.session, func(view filesys.View) (vfs.Attr, error) {
		attr, err := f.session.volume.withImageSize(view.Stat(f.ino))
		attr.OtherWriter = f.hasOtherWriter()
		return attr, err
	})
}

// size needs the volume's lock.
func (f *File) size(view filesys.View) (int64, error) {
	if v := f.session.volume; v.IsBlock() {
		return v.Info().GetSize(), nil
	}
	attr, err := view.Stat(f.ino)
	return attr.Size, err
}
