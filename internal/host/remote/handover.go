package remote

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// This file moves a session to another process. The first process syncs, exports the session and detaches from it.
// The second resumes the lease on a new connection, as after any lost connection, and has nothing to replay.

// Session is a mount's session, with what the process that owns the mount needs besides vfs.FileSystem.
type Session struct{ *session }

// Open starts a session for a mount. Only that start is bound by ctx.
func Open(ctx context.Context, dial Dial, opts Options, cache vfs.Cache) (*Session, error) {
	fs, err := Opener(ctx, dial, opts)(cache)
	if err != nil {
		return nil, err
	}
	return &Session{fs.(*session)}, nil
}

// Err returns why the session has ended, or nil if it has not.
func (s *Session) Err() error { return context.Cause(s.ended) }

// AwaitServer returns once there is a server, or the session or ctx has ended. Unlike a call, it goes on waiting after
// Options.Patience has run out.
func (s *Session) AwaitServer(ctx context.Context) error {
	for !s.Connected() && s.Err() == nil && ctx.Err() == nil {
		s.mu.Lock()
		changed := s.connChanged
		s.mu.Unlock()
		if s.Connected() {
			break
		}
		select {
		case <-changed:
		case <-s.ended.Done():
		case <-ctx.Done():
		}
	}
	return errors.Join(s.Err(), ctx.Err())
}

// Connected reports whether the session has a server.
func (s *session) Connected() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn != nil && s.conn.ended.Err() == nil
}

// Cached returns all that the kernel may have cached, once the invalidations in progress have been passed to it.
func (s *Session) Cached() []vfs.Notice {
	s.cache.dropping.Lock()
	defer s.cache.dropping.Unlock()
	s.cache.unfinished.Wait()
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	return slices.Collect(maps.Keys(s.cache.known))
}

// Unsynced reports whether some change that has returned may not be durable.
func (s *session) Unsynced() bool { return s.backlogBytes() > 0 }

// Detach ends this process's use of the session, and tells no server. The lease stays until it expires, or until
// another process resumes or ends it. Changes that are not durable may be lost, and Close then says so.
func (s *session) Detach() { s.fail(errDetached) }

// State is a session that has no change in its backlog. It may be read by a later release, so add fields, and change
// none.
type State struct {
	Lease             uint64
	ReadOnly, Blank   bool
	CacheTime         time.Duration
	Sequence, Durable uint64
	Files             []FileState
	LastFile          uint64
	// Cached is all that the kernel may have cached.
	Cached []vfs.Notice
	// Failure is why the session has failed, if it has, and Lost is set if it may have lost changes.
	Failure string
	Lost    bool
}

// FileState is an open file.
type FileState struct {
	Number          uint64
	Ino             vfs.Ino
	Writable, Stale bool
	Born            *time.Time
	Era             int64
	LockOwners      []uint64
}

// Export makes the session's changes durable, and describes it. The caller must have no call in progress, and must
// make none unless it gives the handover up. The session goes on until Detach is called.
func (s *session) Export(ctx context.Context) (State, error) {
	if err := s.syncBacklog(ctx); err != nil && s.ended.Err() == nil {
		return State{}, fmt.Errorf("its last changes cannot be made durable: %w", err)
	}
	state := State{Lease: s.lease, ReadOnly: s.readOnly, Blank: s.blank, CacheTime: s.cacheTime}
	s.cache.mu.Lock()
	state.Cached = slices.Collect(maps.Keys(s.cache.known))
	s.cache.mu.Unlock()

	s.mu.Lock()
	defer s.mu.Unlock()
	if failed, ok := errors.AsType[failure](context.Cause(s.ended)); ok {
		state.Failure, state.Lost = failed.cause.Error(), failed.lost
	} else if s.backlog.bytes > 0 || len(s.unlocks) > 0 {
		return State{}, errors.New("it has changes or unlocks that are waiting for its server")
	}
	state.Sequence, state.Durable, state.LastFile = s.backlog.sequence, s.backlog.durable, s.lastFile
	for _, same := range s.files {
		for _, f := range same {
			state.Files = append(state.Files, f.export())
		}
	}
	return state, nil
}

// syncBacklog syncs if there is a need to. If ctx ends first, the sync goes on in the background.
func (s *session) syncBacklog(ctx context.Context) error {
	if !s.Unsynced() {
		return nil
	}
	outcome := make(chan error, 1)
	go func() { outcome <- s.Sync() }()
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (f *file) export() FileState {
	state := FileState{
		Number: f.number, Ino: f.ino, Writable: f.writable, Stale: f.stale.Load(), Era: f.era.Load(),
		LockOwners: slices.Collect(maps.Keys(f.owners)),
	}
	if f.born != nil {
		state.Born = new(f.born.VFS())
	}
	return state
}

// FileNumber returns the number by which an exported session knows one of its open files.
func FileNumber(f vfs.File) uint64 {
	if m, isImage := f.(image); isImage {
		f = m.File
	}
	return f.(*file).number
}

// Heir is a session that another process has exported. It does nothing until it is started.
type Heir struct {
	session *session
	failure error
	files   map[uint64]vfs.File
}

// Inherit prepares to go on with a mount's session. The options must be those with which it began.
func Inherit(dial Dial, opts Options, cache vfs.Cache, state State) (*Session, *Heir) {
	heir := newHeir(dial, opts, cache, state)
	return &Session{heir.session}, heir
}

// InheritDevice is like Inherit, for a session that OpenDevice began.
func InheritDevice(dial Dial, opts Options, cache vfs.Cache, state State) (*Device, *Heir) {
	d, opts := newDevice(opts)
	heir := newHeir(dial, opts, cache, state)
	d.session = heir.session
	d.device = true
	for number, f := range heir.files {
		heir.files[number] = image{f, d}
	}
	return d, heir
}

func newHeir(dial Dial, opts Options, cache vfs.Cache, state State) *Heir {
	opts.Lease, opts.Force = state.Lease, false
	s := newSession(dial, opts, cache)
	s.joinHostCache()
	s.readOnly, s.blank, s.cacheTime = state.ReadOnly, state.Blank, state.CacheTime
	s.backlog.sequence, s.backlog.durable, s.lastFile = state.Sequence, state.Durable, state.LastFile
	s.cache.note(state.Cached...)
	s.cache.renewed(time.Time{}) // This process has had no renewal.

	heir := &Heir{session: s, files: map[uint64]vfs.File{}}
	if state.Failure != "" {
		heir.failure = failure{errors.New(state.Failure), state.Lost}
	}
	for _, was := range state.Files {
		f := &file{s: s, number: was.Number, writable: was.Writable, owners: map[uint64]struct{}{}}
		f.era.Store(was.Era)
		f.stale.Store(was.Stale)
		f.hasLocked.Store(true) // It may have a flock, of which only the server has a record.
		for _, owner := range was.LockOwners {
			f.owners[owner] = struct{}{}
		}
		f.opened(&wire.Attr{Ino: uint64(was.Ino), Born: wire.NewTime(was.Born)})
		heir.files[was.Number] = f
	}
	return heir
}

// File returns the open file with a number, or nil.
func (h *Heir) File(number uint64) vfs.File { return h.files[number] }

// Start connects in the background. The other process must have detached from the session.
func (h *Heir) Start() {
	s := h.session
	go s.cache.guard(s.ended)
	if h.failure != nil {
		s.end(h.failure)
		return
	}
	s.tasks.Go(func() { s.stayConnected(s.reconnect(0)) })
	s.tasks.Go(s.syncInBackground)
}
