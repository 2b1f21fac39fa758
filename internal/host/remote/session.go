// Package remote is the client's side of a session with a server in another process. It gives a mount or a device a
// vfs.FileSystem that outlasts the server: when the connection is lost, calls wait for a new one, and the changes that
// the server lost are replayed.
//
// What must hold:
//   - Every change that has returned is durable, or is in the backlog.
//   - A connection carries no new request until the backlog has been replayed on it, in order.
//   - If that cannot be done, the session fails, and every call fails from then on.
//   - The kernel's cache is dropped within vfs.CacheLease of asking for the last renewal that was granted.
//   - A request is answered from a delegation's view only within that time too.
//
// Lock order: session.ordering or a stream's lock, session.mu, then any mutex of a smaller part. Nothing waits for the
// network under session.mu.
package remote

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/host/hostcache"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// DefaultPatience is how long calls wait for a server, unless Options say otherwise.
const DefaultPatience = time.Minute

// Options describe a session.
type Options struct {
	Ref vfs.Ref
	// These mean what they do in engine.OpenOptions.
	ReadOnly, Exclusive, Force bool
	Holder, Machine            string
	// Lease is the session's id. The default is a NewLease.
	Lease uint64
	// Patience is how long calls wait while there is no server. They then fail, until there is one.
	Patience time.Duration
	// FailWhenFull has a device fail at once at a change for which there is no room, and not wait for some.
	FailWhenFull bool
	// CacheDir and CacheSize choose the host cache, as for hostcache.Share.
	CacheDir  string
	CacheSize int64
	// Server names whatever the Dial authenticates, such as by its URLs. Only sessions with one name share cached data.
	// It is empty for a server on this machine, from which only small files are worth caching.
	Server string
	Log    *slog.Logger
}

// Dial connects to whichever server has the disk now, as client.Client.DialMount does. An error with the
// Connect code of a refusal ends the session.
type Dial func(context.Context) (net.Conn, error)

// Opener starts a session for a mount. Only that start is bound by ctx.
func Opener(ctx context.Context, dial Dial, opts Options) vfs.Opener {
	return func(cache vfs.Cache) (vfs.FileSystem, error) {
		s := newSession(dial, opts, cache)
		if err := s.start(ctx); err != nil {
			return nil, err
		}
		return s, nil
	}
}

// NewLease draws an id for a session.
func NewLease() uint64 {
	var id [8]byte
	_, _ = rand.Read(id[:]) // It never fails.
	return binary.BigEndian.Uint64(id[:]) | 1
}

func (s *session) start(ctx context.Context) error {
	s.joinHostCache()
	conn, err := s.begin(ctx)
	if err != nil {
		s.fail(err)
		return err
	}
	s.tasks.Go(func() { s.stayConnected(conn) })
	s.tasks.Go(s.syncInBackground)
	go s.cache.guard(s.ended) // Close does not wait for this, since it may be waiting for the kernel.
	return nil
}

// joinHostCache gives the session a host cache until it ends. A folder that cannot be used does not stop a mount.
func (s *session) joinHostCache() {
	var err error
	s.hostCache, s.leaveHostCache, err = hostcache.Share(s.opts.CacheDir, s.opts.CacheSize, s.opts.Log)
	if err != nil {
		s.opts.Log.Warn("what is read will be cached in memory only", "error", err)
		s.hostCache, s.leaveHostCache, _ = hostcache.Share("", 0, nil) // With no folder, it cannot fail.
	}
	context.AfterFunc(s.ended, s.leaveHostCache)
}

type session struct {
	dial      Dial
	opts      Options
	lease     uint64
	device    bool
	readOnly  bool
	blank     bool
	cacheTime time.Duration
	cache     *cache
	ended     context.Context // cancelled, with the reason, when the session fails or is closed
	end       context.CancelCauseFunc
	tasks     sync.WaitGroup
	leaving   atomic.Bool  // set once Close says goodbye, after which a lost connection is not logged
	skew      atomic.Int64 // what must be added to this machine's clock, in nanoseconds

	walk       walk
	listingEnd atomic.Pointer[listingEnd] // the latest that a page has reached

	hostCache      *hostcache.Cache
	leaveHostCache func()

	// These are semaphores. Each has a slot taken for every request of its kind that awaits a reply.
	calls, changes, lockWaits, readAheads chan struct{}
	ordering                              sync.Mutex // held from when a change is numbered until it has been sent
	wantSync                              chan struct{}

	mu          sync.Mutex
	conn        *connection   // nil until a connection has replayed the backlog
	unreachable error         // set once there has been no connection for Options.Patience
	connChanged chan struct{} // closed and replaced when either of those changes
	backlog     backlog
	files       map[vfs.Ino][]*file
	lastFile    uint64
	opened      int
	orphans     map[vfs.Ino]struct{} // unlinked inodes that the server keeps until Forget
	unlocks     []*wire.Request      // for locks that may have been granted after their callers gave up
}

func newSession(dial Dial, opts Options, kernel vfs.Cache) *session {
	opts.Patience, opts.Log = cmp.Or(opts.Patience, DefaultPatience), cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	for _, text := range []*string{&opts.Holder, &opts.Machine} {
		*text = strings.ToValidUTF8((*text)[:min(len(*text), vfs.MaxHolder)], "")
	}
	s := &session{
		dial: dial, opts: opts, lease: cmp.Or(opts.Lease, NewLease()), cache: newCache(kernel),
		calls: make(chan struct{}, wire.MaxCalls), changes: make(chan struct{}, vfs.MaxAwaited),
		lockWaits: make(chan struct{}, wire.MaxLockWaits), wantSync: make(chan struct{}, 1),
		readAheads:  make(chan struct{}, maxReadAheads),
		connChanged: make(chan struct{}), files: map[vfs.Ino][]*file{}, orphans: map[vfs.Ino]struct{}{},
	}
	s.backlog.awaited = map[uint64]*change{}
	s.ended, s.end = context.WithCancelCause(context.Background())
	return s
}

// setConnection replaces the session's connection, and wakes the calls that wait for one. The caller holds mu.
func (s *session) setConnection(conn *connection, unreachable error) {
	s.conn, s.unreachable = conn, unreachable
	close(s.connChanged)
	s.connChanged = make(chan struct{})
}

// await waits for a connection that has replayed the backlog. If there is one already, it returns that even if
// ctx has ended.
func (s *session) await(ctx context.Context) (*connection, error) {
	for {
		s.mu.Lock()
		conn, unreachable, connChanged := s.conn, s.unreachable, s.connChanged
		s.mu.Unlock()
		if s.ended.Err() != nil {
			return nil, context.Cause(s.ended)
		}
		if conn != nil && conn.ended.Err() == nil {
			return conn, nil
		}
		if err := cmp.Or(unreachable, ctx.Err()); err != nil {
			return nil, err
		}
		select {
		case <-connChanged:
		case <-ctx.Done():
		case <-s.ended.Done():
		}
	}
}

// do makes a request that is harmless to repeat, and repeats it on each new connection until it is answered.
func (s *session) do(c *call) error {
	s.calls <- struct{}{}
	defer func() { <-s.calls }()
	for {
		conn, err := s.await(context.Background())
		if err != nil {
			return err
		}
		err = s.answerLocally(conn, c)
		if errors.Is(err, errNotLocal) {
			err = conn.start(c).wait()
		}
		if !errors.Is(err, errDisconnected) {
			return err
		}
	}
}

var (
	errUnmounted = errors.New("it was unmounted")
	errDetached  = fmt.Errorf("%w without its server", errUnmounted)
)

// failure is the error of a session that has failed. Only if no change was lost does it match vfs.ErrStale, or for a
// detached session vfs.ErrClosed, as later calls to its mount do.
type failure struct {
	cause error
	lost  bool
}

func (f failure) Error() string {
	if f.lost {
		return fmt.Sprintf("the session has failed, and may have lost its last changes: %v", f.cause)
	}
	return fmt.Sprintf("the session has ended: %v", f.cause)
}

func (f failure) Is(kind error) bool {
	switch {
	case kind == errUnmounted:
		return errors.Is(f.cause, errUnmounted)
	case f.lost:
		return false
	case errors.Is(f.cause, errDetached):
		return kind == vfs.ErrClosed
	}
	return kind == vfs.ErrStale
}

func (s *session) fail(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backlog.end()
	s.end(failure{cause, len(s.backlog.unsynced) > 0 || errors.Is(cause, errRestored)})
}

// Close waits for a server only if some change may not be durable. Without one, the lease expires by itself.
func (s *session) Close() error {
	var err error
	if s.backlogBytes() > 0 {
		err = s.Sync()
	}
	if err == nil {
		s.sayGoodbye()
	}
	s.fail(cmp.Or(err, errUnmounted))
	s.tasks.Wait()
	s.leaveHostCache()
	if err := context.Cause(s.ended); !errors.Is(err, vfs.ErrStale) && !errors.Is(err, vfs.ErrClosed) {
		return err
	}
	return nil
}

func (s *session) sayGoodbye() {
	s.leaving.Store(true)
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	s.calls <- struct{}{}
	defer func() { <-s.calls }()
	for ctx.Err() == nil {
		conn, err := s.await(ctx)
		if err != nil {
			return
		}
		if _, err := conn.roundTrip(&wire.Request{Op: wire.Op_OP_GOODBYE}); !errors.Is(err, errDisconnected) {
			return
		}
	}
}
