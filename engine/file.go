package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// File is an open regular file, or an open block disk.
type File struct {
	s           *Files
	ino         Ino
	born        time.Time
	writable    bool
	ownsSession bool
	ahead       readAhead
	handle      uint64 // under a lease, the client's number for it
	virtual     *virtualFile

	// These are for bytes that are in a linked bucket.
	stream  linked.Stream
	written atomic.Bool

	ended context.Context // cancelled, with the reason, when the file can no longer be used
	end   context.CancelCauseFunc
}

// Open opens a regular file.
func (s *Files) Open(ino Ino, writable bool) (f *File, err error) {
	if writable && s.readOnly {
		return nil, ErrReadOnly
	} else if IsVirtual(ino) {
		return s.openVirtual(ino, writable)
	}
	err = s.visiting(s.ended, false, func(wait bool, guard filesys.ImportGuard) error {
		s.d.mu.Lock()
		defer s.d.mu.Unlock()
		if err := s.err(); err != nil {
			return err
		}
		v := s.e.view(&s.d.tree, wait)
		v.Guard = guard
		attr, err := v.Stat(ino)
		if err != nil {
			return err
		} else if err := filesys.RequireFile(attr); err != nil {
			return err
		}
		f = s.openFile(attr, writable)
		return nil
	})
	if err = cmp.Or(s.Confirm(), err); err != nil && f != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, err
}

// Create makes a regular file and opens it for writing. With an empty name the file has none, and
// goes when it is closed unless it was linked first.
func (s *Files) Create(dir Ino, name string, spec Spec) (f *File, attr Attr, err error) {
	err = s.changeNames(journal.UserData, func(t *filesys.Txn) error {
		if f != nil { // an earlier try got this far
			s.d.closeFile(f.ino, f)
			s.noteOpen(f.ino)
			f = nil
		}
		if name == "" {
			attr, err = t.MakeUnnamed(dir, spec)
		} else {
			attr, err = t.Make(dir, name, spec)
		}
		if err == nil {
			err = filesys.RequireFile(attr)
		}
		if err == nil {
			f = s.openFile(attr, true) // under the same lock, so that nobody removes it first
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
func (s *Files) openFile(attr Attr, writable bool) *File {
	f := &File{s: s, ino: attr.Ino, born: attr.Born, writable: writable}
	f.ended, f.end = context.WithCancelCause(s.ended)
	if s.d.open == nil {
		s.d.open = map[Ino][]*File{}
	}
	if s.d.open[f.ino] = append(s.d.open[f.ino], f); writable {
		s.noteOpen(f.ino)
	}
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
	for l := range d.leases.away {
		if !l.files.readOnly {
			return l.files
		}
	}
	return nil
}

// CloseAs is Close for a file from OpenBlock, whose session ends with it. The resume report then gives that ending,
// which is EndedClean, EndedInterrupted or EndedCrash, unless the session had been fenced.
func (f *File) CloseAs(ending Ending) error {
	switch {
	case !f.ownsSession:
		return f.Close()
	case errors.Is(causeOf(f.ended), errRolledBack):
		return f.s.closeAs(record.How_HOW_FENCED)
	case ending == EndedClean:
		return f.s.closeAs(record.How_HOW_CLEAN)
	case ending == EndedInterrupted:
		return f.s.closeAs(record.How_HOW_INTERRUPTED)
	}
	return f.s.closeAs(record.How_HOW_CRASH)
}

// Close closes the file and drops the locks that were taken through it. It does not sync.
func (f *File) Close() error {
	s := f.s
	if f.ownsSession {
		return f.CloseAs(EndedClean)
	} else if f.virtual != nil {
		f.end(errFileClosed)
		return nil
	}
	if s.d.locks.Holds(uint64(f.ino)) {
		s.e.awaitCaches(s.d, s)
	}
	s.d.mu.Lock()
	defer s.d.mu.Unlock()
	if s.d.closeFile(f.ino, f); f.writable {
		s.noteOpen(f.ino)
	}
	s.reap(f.ino)
	if s.lease != nil && s.err() == nil {
		return s.lease.releaseLocks(f.ino, f.handle)
	}
	return nil
}

// Born is the Born of the file's Attr.
func (f *File) Born() time.Time { return f.born }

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
	if f.virtual != nil {
		return f.virtual.attr, causeOf(f.ended)
	}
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
