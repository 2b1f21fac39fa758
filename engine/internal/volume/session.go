package volume

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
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
	// Machine says where the session's users are, so that a try can tell its own mount from others. If it is empty,
	// a running try admits only the token and the host that began the try.
	Machine string
	// Cache is told what other sessions change. With a Cache, an inode whose last name this session removes stays until
	// Forget, since the cache may still hand it out.
	Cache vfs.Cache
}

// Session is one client's use of a volume, as a POSIX file system. engine.Files documents the methods that users call.
type Session struct {
	volume    *Volume
	caller    *auth.Caller
	holder    string
	machine   string
	readOnly  bool
	exclusive bool
	frozen    bool
	writerID  uint64      // the session's number in the volume's resume record, if it may write
	shared    atomic.Bool // set once another session has been able to write the volume
	cache     *CacheFeed

	remote  Remote  // set if the client is another process
	request Request // the change that a remote client is making, or else localRequest
	// delegated is set while nobody else can change the volume without asking the session's client.
	delegated atomic.Bool

	// A transient session serves one request, such as one of S3. It is not among its volume's sessions and needs no
	// closing, so each of its edits must be admitted by itself, with the request's try keys.
	transient bool
	tryKeys   TryKeys

	ended context.Context // cancelled, with the reason, when the session can no longer be used
	end   context.CancelCauseFunc
}

// Register adds a session to the volume, with no check that it may be there. It needs the exclusive barrier.
func (v *Volume) Register(caller *auth.Caller, opts OpenOptions) *Session {
	lockorder.AssertHeld[lockorder.Barrier]()
	s := &Session{
		volume: v, caller: caller, holder: cmp.Or(opts.Holder, "a program"), machine: opts.Machine,
		readOnly: opts.ReadOnly, exclusive: opts.Exclusive, frozen: opts.Frozen, request: localRequest{},
	}
	s.ended, s.end = context.WithCancelCause(caller.Context())
	if opts.Cache != nil {
		s.cache = startCacheFeed(s.ended, s.end, opts.Cache)
	}
	for _, other := range v.sessions {
		other.shared.CompareAndSwap(false, !s.readOnly)
		s.shared.CompareAndSwap(false, !other.readOnly)
	}
	v.sessions = append(slices.Clone(v.sessions), s)
	return s
}

// Transient returns a session for one request, which can be used until alive ends.
func (v *Volume) Transient(alive context.Context, keys TryKeys) *Session {
	return &Session{volume: v, transient: true, tryKeys: keys, request: localRequest{}, ended: alive}
}

// Reader returns a transient session that only reads, and that never asks a cluster whether this node still leads.
func (v *Volume) Reader(alive context.Context) *Session {
	s := v.Transient(alive, nil)
	s.readOnly, s.frozen = true, true
	return s
}

// Sessions returns the volume's sessions, oldest first. The slice must not be changed. It needs the barrier.
func (v *Volume) Sessions() []*Session { return v.sessions }

// Volume returns the volume that the session is on.
func (s *Session) Volume() *Volume { return s.volume }

// Holder says who has the session.
func (s *Session) Holder() string { return s.holder }

// ReadOnly reports whether the session refuses writes.
func (s *Session) ReadOnly() bool { return s.readOnly }

// Exclusive reports whether no other session may write the volume.
func (s *Session) Exclusive() bool { return s.exclusive }

// Shared reports whether another session has been able to write the volume since this one began.
func (s *Session) Shared() bool { return s.shared.Load() }

// Context is cancelled, with the reason, when the session can no longer be used.
func (s *Session) Context() context.Context { return s.ended }

// Err returns that reason, or nil.
func (s *Session) Err() error { return lifetime.Cause(s.ended) }

// End makes every later call fail for a reason. The session must still be closed.
func (s *Session) End(reason error) { s.end(reason) }

// CacheTime returns how long a cache may keep an answer. It is zero, for no limit, unless the volume is a linked disk.
func (s *Session) CacheTime() time.Duration {
	if !s.volume.IsLinkedDisk() {
		return 0
	}
	return s.volume.Link().CacheTime()
}

// Sync returns once every write to the volume so far is durable, and shows in every other session.
func (s *Session) Sync() error {
	if err := s.Err(); err != nil || s.readOnly {
		return err
	}
	if err := s.volume.tenant.SyncWrites(s.volume.LastRecord()); err != nil {
		return err
	}
	s.volume.AwaitCaches(s)
	return nil
}

// SyncNotes makes the record of the session's beginning, or of its end, durable. It ignores a failure, since no write
// can be made durable then either.
func (s *Session) SyncNotes() {
	if s.writerID != 0 || s.volume.IsCheckpoint() {
		_ = s.volume.group.Store.Sync(s.volume.lastNote.Load())
	}
}

// Close ends the session cleanly, and closes its files.
func (s *Session) Close() { s.closeAs(record.How_HOW_CLEAN) }

func (s *Session) closeAs(how record.How) {
	v, g := s.volume, s.volume.group
	if cause := s.Err(); cause != nil {
		how = HowEnded(cause)
	}
	s.end(errs.New(errs.ErrClosed, "the session is closed"))
	v.Lock()
	s.closeFiles()
	g.Barrier.RLock()
	if g.life.Err() == nil { // During a shutdown, EndLocalWriters records the ending.
		s.noteEnding(how)
	}
	g.Barrier.RUnlock()
	v.Unlock()

	s.SyncNotes()
	if !s.readOnly {
		v.AwaitCaches(s)
	}
	g.Barrier.Lock()
	s.unregister()
	g.Barrier.Unlock()
	if s.frozen {
		g.Catalog.Unpin(v)
	}
}

// HowEnded returns what the resume report says of a session that was ended for a reason.
func HowEnded(reason error) record.How {
	if errors.Is(reason, errs.ErrClosed) {
		return record.How_HOW_INTERRUPTED
	}
	return record.How_HOW_FENCED
}

// Disconnect ends the session for a reason, closes its files and takes it off its volume. It leaves the resume record
// alone. It needs the volume locked for writing, and the exclusive barrier.
func (s *Session) Disconnect(reason error) {
	s.end(reason)
	s.closeFiles()
	s.unregister()
	delete(s.volume.reconnecting, s)
}

// closeFiles lets go of every inode that the session holds. It needs the volume locked for writing.
func (s *Session) closeFiles() {
	v := s.volume
	for _, files := range v.open {
		for _, f := range slices.Clone(files) {
			if f.session == s {
				f.unregister()
			}
		}
	}
	for ino, holder := range v.unlinked {
		if holder == s {
			delete(v.unlinked, ino)
		}
	}
	if len(v.open) == 0 && len(v.unlinked) == 0 { // A map keeps its memory when it is emptied.
		v.open, v.unlinked = nil, nil
	}
	v.MarkUnswept()
}

// unregister needs the exclusive barrier.
func (s *Session) unregister() {
	s.volume.sessions = slices.DeleteFunc(slices.Clone(s.volume.sessions), func(other *Session) bool {
		return other == s
	})
}

// keepUnlinked keeps an inode that has just lost its last name until the session's cache forgets it. Zero is no inode.
func (s *Session) keepUnlinked(ino vfs.Ino) {
	if ino == 0 || s.cache == nil || s.request.IsReplay() {
		return
	}
	if s.volume.unlinked == nil {
		s.volume.unlinked = map[vfs.Ino]*Session{}
	}
	s.volume.unlinked[ino] = s
}

// Forget says that the session's cache no longer knows an inode.
func (s *Session) Forget(ino vfs.Ino) {
	v := s.volume
	v.Lock()
	defer v.Unlock()
	if v.unlinked[ino] == s {
		delete(v.unlinked, ino)
		s.reap(ino)
	}
}

// reap destroys an inode if it has lost its last name and its last user. It needs the volume locked for writing.
func (s *Session) reap(ino vfs.Ino) {
	v := s.volume
	if v.totals.Orphans == 0 || s.frozen || v.group.ReadOnly || v.IsCheckpoint() {
		return
	}
	err := v.Maintain(journal.Freeing, false, func(t *filesys.Txn) error { return t.Reap(ino) })
	if err != nil {
		v.MarkUnswept()
	}
}

// InUse reports whether an inode is open, or is known to a cache though it has no name. Until every reconnecting client
// has reopened its files, all inodes count as in use. It needs the volume's lock.
func (v *Volume) InUse(ino vfs.Ino) bool {
	return len(v.open[ino]) > 0 || v.unlinked[ino] != nil || len(v.reconnecting) > 0
}
