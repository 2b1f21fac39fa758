// Package remote is the session of a mount or a device with a server in another process. It gives package fuse a file
// system that outlasts the server: when the connection is lost, calls pause until there is another,
// and the changes that the server lost are made again.
//
// What must hold:
//   - Every change that has returned is durable, or is in the backlog.
//   - A connection carries no new request until the backlog has been replayed on it, in order.
//   - If that cannot be done, the session fails, and every call fails from then on.
//   - What the kernel has been told is dropped within vfs.CacheLease of asking for the last renewal.
//
// Lock order: session.ordering, session.mu, then any mutex of a smaller part. Nothing waits for the network
// under session.mu.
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
	Log      *slog.Logger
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
	_, _ = rand.Read(id[:]) // it never fails
	return binary.BigEndian.Uint64(id[:]) | 1
}

func (s *session) start(ctx context.Context) error {
	l, err := s.begin(ctx)
	if err != nil {
		s.fail(err)
		return err
	}
	s.tasks.Go(func() { s.stayConnected(l) })
	s.tasks.Go(s.settleInBackground)
	go s.cache.guard(s.ended) // which may be waiting for the kernel when the session ends
	return nil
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
	leaving   atomic.Bool // it has said goodbye, so a server that no longer knows it is no news

	// Each holds a place for every request of its kind that awaits a reply.
	calls, changes, lockWaits chan struct{}
	ordering                  sync.Mutex // held from when a change is numbered until it has been sent
	wantSettle                chan struct{}

	mu       sync.Mutex
	link     *link         // nil while there is none that has resumed
	absent   error         // set once there has been none for longer than calls wait
	moved    chan struct{} // closed when either of those changes
	backlog  backlog
	files    map[vfs.Ino][]*file
	lastFile uint64
	opened   int
	orphans  map[vfs.Ino]struct{} // those that the server keeps for the kernel
	unlocks  []*wire.Request      // for locks that may have been granted after their callers gave up
}

func newSession(dial Dial, opts Options, kernel vfs.Cache) *session {
	opts.Patience, opts.Log = cmp.Or(opts.Patience, DefaultPatience), cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	for _, text := range []*string{&opts.Holder, &opts.Machine} {
		*text = strings.ToValidUTF8((*text)[:min(len(*text), vfs.MaxHolder)], "")
	}
	s := &session{
		dial: dial, opts: opts, lease: cmp.Or(opts.Lease, NewLease()), cache: newCache(kernel),
		calls: make(chan struct{}, wire.MaxCalls), changes: make(chan struct{}, vfs.MaxAwaited),
		lockWaits: make(chan struct{}, wire.MaxLockWaits), wantSettle: make(chan struct{}, 1),
		moved: make(chan struct{}), files: map[vfs.Ino][]*file{}, orphans: map[vfs.Ino]struct{}{},
	}
	s.backlog.awaited = map[uint64]*change{}
	s.ended, s.end = context.WithCancelCause(context.Background())
	return s
}

// setLink needs mu.
func (s *session) setLink(l *link, absent error) {
	s.link, s.absent = l, absent
	close(s.moved)
	s.moved = make(chan struct{})
}

// await returns a link that has resumed, even if ctx has ended.
func (s *session) await(ctx context.Context) (*link, error) {
	for {
		s.mu.Lock()
		l, absent, moved := s.link, s.absent, s.moved
		s.mu.Unlock()
		if s.ended.Err() != nil {
			return nil, context.Cause(s.ended)
		} else if l != nil && l.ended.Err() == nil {
			return l, nil
		} else if err := cmp.Or(absent, ctx.Err()); err != nil {
			return nil, err
		}
		select {
		case <-moved:
		case <-ctx.Done():
		case <-s.ended.Done():
		}
	}
}

// do makes a request that is harmless to repeat, on as many links as it takes.
func (s *session) do(c *call) error {
	s.calls <- struct{}{}
	defer func() { <-s.calls }()
	for {
		l, err := s.await(context.Background())
		if err != nil {
			return err
		} else if err := l.start(c).wait(); !errors.Is(err, errCut) {
			return err
		}
	}
}

var errUnmounted = errors.New("it was unmounted")

// failure is the error of a session that has failed. Only if it lost nothing is it merely stale.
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
	return !f.lost && kind == vfs.ErrStale || kind == errUnmounted && errors.Is(f.cause, errUnmounted)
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
	if err := context.Cause(s.ended); !errors.Is(err, vfs.ErrStale) {
		return err
	}
	return nil
}

func (s *session) sayGoodbye() {
	s.leaving.Store(true)
	ctx, cancel := context.WithTimeout(context.Background(), dialTime)
	defer cancel()
	s.calls <- struct{}{}
	defer func() { <-s.calls }()
	for ctx.Err() == nil {
		l, err := s.await(ctx)
		if err != nil {
			return
		} else if _, err := l.ask(&wire.Request{Op: wire.Op_OP_GOODBYE}); !errors.Is(err, errCut) {
			return
		}
	}
}
