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
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// OpenOptions describe a session.
type OpenOptions struct {
	// ReadOnly refuses writes. A checkpoint is always read-only, as is any session of a read-only token.
	ReadOnly bool
	// Frozen reads the disk as it is now, whatever happens to it later. It implies ReadOnly.
	Frozen bool
	// Exclusive makes this the only session that can write the disk.
	Exclusive bool
	// Force takes exclusive use from every other writer, whose handles fail with ErrStale from then on.
	Force bool
	// Holder says who has the session, in messages such as "a is in use by the mount at /work".
	Holder string
	// Machine says where its users are, so that a try can tell its own mount from others. If it is empty,
	// a running try admits only the token and the host that began the try.
	Machine string
	// Cache is told what other sessions change. With one, an inode whose last name this session
	// removes stays until Forget, since the cache may still hand it out.
	Cache Cache

	tryKeys tryKeys // those of the request that opens the session
	resumes bool    // the session's client has had it before
}

// Files is a session on a disk or a checkpoint, seen as a POSIX file system. It does not check
// permissions. A block disk shows as one file, ImageName, which cannot be renamed or removed.
type Files struct {
	e         *Engine
	d         *entry
	access    *Access
	holder    string
	machine   string
	writer    uint64 // its number in the disk's resume record, if it may write
	readOnly  bool
	exclusive bool
	frozen    bool
	kind      sessionKind
	shared    atomic.Bool
	cache     *cacheFeed
	lease     *lease  // set if its client is another process
	current   *Change // the one that such a client is making

	ended context.Context // cancelled, with the reason, when the session can no longer be used
	end   context.CancelCauseFunc
}

// OpenFiles starts a session on a disk or a checkpoint of either kind. It ends with the caller's token.
func (a *Access) OpenFiles(ctx context.Context, ref Ref, opts OpenOptions) (s *Files, err error) {
	defer func() {
		if s != nil && !s.readOnly && a.token != nil {
			a.audit(&err, "open for writing", ref)
		} else {
			a.auditRead(&err, "open", ref)
		}
	}()
	opts.tryKeys = tryKeysOf(ctx)
	if err := a.awaitTryBeforeWriting(ctx, ref, opts); err != nil {
		return nil, err
	}
	if opts.Frozen {
		resume, err := a.gatherWrites(ctx, ref, mayRead)
		if err != nil {
			return nil, err
		}
		defer resume()
	} else if opts.Force {
		if err := a.awaitGrace(ctx, ref); err != nil {
			return nil, err
		}
	}
	if err := a.e.warming(func(bool) (err error) {
		s, err = a.openFiles(ctx, ref, opts)
		return err
	}); err != nil {
		return nil, err
	}
	if opts.Force {
		err = a.e.store.SyncAll() // so that no restart gives the disk back
	} else {
		s.syncNotes()
		err = a.e.confirm()
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (a *Access) openFiles(ctx context.Context, ref Ref, opts OpenOptions) (*Files, error) {
	d, unlock, err := a.lockToOpen(ctx, ref)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := a.admitSession(d, ref, &opts); err != nil {
		return nil, err
	} else if opts.Frozen {
		if d, err = a.e.pin(d, true); err != nil {
			return nil, err
		}
	}
	s := a.newSession(d, opts)
	s.noteBeginning()
	return s, nil
}

// syncNotes makes the session's beginning or its end durable. If it cannot, no write is either.
func (s *Files) syncNotes() {
	if s.writer != 0 || s.d.info.Load().GetDisk() != 0 {
		_ = s.e.store.Sync(s.d.lastNote.Load())
	}
}

// pin copies an entry to one with no name, which commits count like any other. Unless it keeps the entry's link,
// write-back spares nothing for it.
func (e *Engine) pin(d *entry, keepLink bool) (*entry, error) {
	source := d.info.Load()
	info := &record.Entry{Id: e.catalog.lastID + 1, Tenant: source.GetTenant(), Kind: source.GetKind(), Size: source.GetSize()}
	if keepLink {
		e.catalog.inheritLink(info, source)
	}
	if err := e.catalog.put(&record.Put{Entry: info, CopyOf: source.GetId()}); err != nil {
		return nil, err
	}
	pinned := e.catalog.byID[info.GetId()]
	pinned.written.Store(d.written.Load())
	return pinned, nil
}

// OpenBlock starts a session on a block disk or one of its checkpoints. Closing the File ends it.
func (a *Access) OpenBlock(ctx context.Context, ref Ref, opts OpenOptions) (*File, error) {
	s, err := a.OpenFiles(ctx, ref, opts)
	if err != nil {
		return nil, err
	}
	if !s.d.isBlock() {
		return nil, errors.Join(errs.New(ErrInvalid, "%s is a files disk, not a block disk", ref), s.Close())
	}
	f, err := s.Open(imageIno, !s.readOnly)
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	f.ownsSession = true
	return f, nil
}

// newSession needs Engine.mu held for writing.
func (a *Access) newSession(d *entry, opts OpenOptions) *Files {
	s := &Files{
		e: a.e, d: d, kind: registered{}, access: a,
		holder: cmp.Or(opts.Holder, "a program"), machine: opts.Machine,
		readOnly: opts.ReadOnly, exclusive: opts.Exclusive, frozen: opts.Frozen,
	}
	s.ended, s.end = context.WithCancelCause(a.ended)
	if opts.Cache != nil {
		s.cache = startCacheFeed(s.ended, s.end, opts.Cache)
	}
	for _, other := range d.sessions {
		other.shared.CompareAndSwap(false, !s.readOnly)
		s.shared.CompareAndSwap(false, !other.readOnly)
	}
	d.sessions = append(slices.Clone(d.sessions), s)
	return s
}

// Kind is the kind of the session's disk.
func (s *Files) Kind() Kind { return kindOf(s.d.info.Load()) }

// ReadOnly reports whether the session refuses writes.
func (s *Files) ReadOnly() bool { return s.readOnly }

// CacheTime is how long a Cache may keep an answer, or a listing not at all, since a linked disk learns of changes
// in its bucket only by being asked. For any other it is zero, and there is no limit.
func (s *Files) CacheTime() time.Duration {
	if !s.d.isLinkedDisk() {
		return 0
	}
	return s.d.loader.Load().origin.CacheTime()
}

// Shared reports whether another session has been able to write the disk since this one began.
func (s *Files) Shared() bool { return s.shared.Load() }

// Sync returns once every write to the disk so far is durable, and shows in every other session.
func (s *Files) Sync() error {
	if err := s.err(); err != nil || s.readOnly {
		return err
	}
	if err := s.d.account.sync(max(s.d.lastWrite.Load(), s.d.lastNote.Load())); err != nil {
		return err
	}
	s.e.awaitCaches(s.d, s)
	return nil
}

// Close ends the session and closes its files. It syncs, but only Sync says whether that worked.
func (s *Files) Close() error { return s.closeAs(record.How_HOW_CLEAN) }

func (s *Files) closeAs(how record.How) error {
	e, d := s.e, s.d
	if cause := s.err(); cause != nil {
		how = howEnded(cause)
	}
	s.end(errs.New(ErrClosed, "the session is closed"))
	d.mu.Lock()
	s.closeFiles()
	e.mu.RLock()
	if e.life.Err() == nil { // otherwise the engine says how it ended
		s.endWriting(how)
	}
	e.mu.RUnlock()
	d.mu.Unlock()
	if s.syncNotes(); !s.readOnly {
		e.awaitCaches(d, s)
	}

	e.mu.Lock()
	s.leave()
	e.mu.Unlock()
	if s.frozen {
		e.dropNameless(d)
	}
	return nil
}

// closeFiles lets go of every inode that the session holds. It needs entry.mu.
func (s *Files) closeFiles() {
	d := s.d
	for ino, files := range d.open {
		for _, f := range slices.Clone(files) {
			if f.s == s {
				d.closeFile(ino, f)
			}
		}
	}
	for ino, holder := range d.unlinked {
		if holder == s {
			delete(d.unlinked, ino)
		}
	}
	s.e.catalog.markUnswept(d)
}

// leave needs Engine.mu held for writing.
func (s *Files) leave() {
	s.d.sessions = slices.DeleteFunc(slices.Clone(s.d.sessions), func(o *Files) bool { return o == s })
}

// Forget says that the session's Cache no longer knows an inode.
func (s *Files) Forget(ino Ino) {
	s.d.mu.Lock()
	defer s.d.mu.Unlock()
	if s.d.unlinked[ino] == s {
		delete(s.d.unlinked, ino)
		s.reap(ino)
	}
}

// reap destroys an inode that has lost its last name and its last user. It needs entry.mu.
func (s *Files) reap(ino Ino) {
	d := s.d
	if d.totals.Orphans == 0 || s.frozen || s.e.opts.ReadOnly || d.info.Load().GetDisk() != 0 {
		return
	}
	if s.e.editTree(s.e.newTxn(d, false), d, nil, journal.Freeing, func(t *filesys.Txn) error { return t.Reap(ino) }) != nil {
		s.e.catalog.markUnswept(d)
	}
}

// inUse takes every inode to be, while a client has yet to say which files it has open.
func (d *entry) inUse(ino Ino) bool {
	return len(d.open[ino]) > 0 || d.unlinked[ino] != nil || len(d.leases.away) > 0
}

// edited follows each of the session's changes, under entry.mu and Engine.mu.
func (s *Files) edited(batch tree.Batch, orphaned Ino) {
	if orphaned != 0 && s.cache != nil && !s.current.replays() {
		if s.d.unlinked == nil {
			s.d.unlinked = map[Ino]*Files{}
		}
		s.d.unlinked[orphaned] = s
	}
	s.d.invalidate(batch, s)
}

func (s *Files) err() error { return causeOf(s.ended) }

// causeOf is context.Cause without its lock, for a context that is rarely done.
func causeOf(ctx context.Context) error {
	if ctx.Err() == nil {
		return nil
	}
	return context.Cause(ctx)
}
