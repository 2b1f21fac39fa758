package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

const (
	renewal = 250 * time.Millisecond
	// dialTimeout bounds one attempt to reach a server, so that a lost attempt does not hold up the next.
	dialTimeout = 2 * time.Second
	// The delay between tries doubles from the first of these to the second.
	firstDelay, longestDelay = 10 * time.Millisecond, 200 * time.Millisecond
	// firstTries is how many connections a new session may lose before it gives up.
	firstTries = 5
)

// final marks an error after which the session must not connect again.
type final struct{ error }

func (f final) Unwrap() error { return f.error }

// refusal marks an error with which a server has answered, and that may pass, as when its host's disk has failed.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// asRefusal is asFinal for the error of a request.
func asRefusal(err error) error {
	if err == nil || errors.Is(err, errDisconnected) {
		return err
	}
	return asFinal(refusal{err})
}

// asFinal marks the errors by which a server that has the disk refuses the session.
func asFinal(err error) error {
	kinds := []error{vfs.ErrStale, vfs.ErrNotFound, vfs.ErrBusy, vfs.ErrDenied, vfs.ErrBadToken, vfs.ErrInvalid}
	codes := []connect.Code{connect.CodeUnauthenticated, connect.CodePermissionDenied, connect.CodeNotFound}
	isKind := func(kind error) bool { return errors.Is(err, kind) }
	if slices.ContainsFunc(kinds, isKind) || slices.Contains(codes, connect.CodeOf(err)) {
		return final{err}
	}
	return err
}

func (s *session) begin(ctx context.Context) (conn *connection, err error) {
	for range firstTries {
		conn, err = s.connect(ctx, false)
		if !errors.Is(err, errDisconnected) {
			break
		}
	}
	return conn, err
}

// stayConnected replaces each connection that is lost, until the session ends.
func (s *session) stayConnected(conn *connection) {
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay}
	for conn != nil {
		began := time.Now()
		s.manageDelegation(conn)
		<-conn.drained
		if s.ended.Err() != nil {
			return
		}
		s.mu.Lock()
		s.setConnection(nil, nil)
		s.mu.Unlock()
		s.report(slog.LevelWarn, "lost the server, so I/O is paused", "cause", context.Cause(conn.ended))
		if time.Since(began) > longestDelay {
			delays.Reset()
			conn = s.reconnect(0)
		} else { // A server that is stopping may take a session, and drop it at once.
			conn = s.reconnect(delays.Next())
		}
	}
}

func (s *session) report(level slog.Level, message string, attributes ...any) {
	if !s.leaving.Load() {
		s.opts.Log.Log(context.Background(), level, message, attributes...)
	}
}

// reconnect makes its first attempt after a delay. It returns nil if the session ends first.
func (s *session) reconnect(delay time.Duration) *connection {
	lost, back := time.Now(), false
	var noRoom error // This is the last attempt's refusal, if that is temporary. mu guards it and back.
	giveUp := time.AfterFunc(s.opts.Patience, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.conn == nil && !back {
			s.setConnection(nil, cmp.Or(noRoom, fmt.Errorf("no server has answered for %v", s.opts.Patience)))
		}
	})
	defer func() {
		giveUp.Stop()
		s.mu.Lock()
		defer s.mu.Unlock()
		back = true
	}()
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay}
	for ; backoff.Sleep(s.ended, delay) == nil; delay = delays.Next() {
		ctx, cancel := context.WithTimeout(s.ended, dialTimeout)
		conn, err := s.connect(ctx, true)
		cancel()
		if err == nil {
			s.report(slog.LevelInfo, "I/O has resumed", "after", time.Since(lost).Round(time.Millisecond))
			return conn
		}
		if _, isFinal := errors.AsType[final](err); isFinal {
			s.fail(err)
			s.report(slog.LevelError, "I/O fails from now on; start again with a new mount or attachment",
				"cause", context.Cause(s.ended))
		}
		notTaken := errors.New("the server has not taken the session back: " + err.Error()) // Programs get EIO.
		_, refused := errors.AsType[refusal](err)
		s.mu.Lock()
		noRoom = nil
		if errors.Is(err, vfs.ErrTooLarge) || lacksRoom(err) {
			noRoom = notTaken
		} else if refused { // Only the server's operator can help, so calls do not wait.
			s.setConnection(nil, notTaken)
		}
		s.mu.Unlock()
	}
	return nil
}

// connect returns a connection that has become the session's. Only dialling is bound by ctx, since a server
// that falls silent after that is noticed by the connection itself.
func (s *session) connect(ctx context.Context, resume bool) (*connection, error) {
	socket, err := s.dial(ctx)
	if err != nil {
		return nil, asFinal(err)
	}
	conn := newConnection(socket)
	stop := context.AfterFunc(s.ended, func() { conn.disconnect(context.Cause(s.ended)) })
	context.AfterFunc(conn.ended, func() { stop() })
	err = s.hello(conn, resume)
	if err == nil {
		s.tasks.Go(func() { s.renew(conn) })
		s.tasks.Go(func() { s.closeInBackground(conn) })
		go s.cache.follow(conn) // Close does not wait for this, since it may be waiting for the kernel.
		err = s.resume(conn)
	}
	if _, failed := errors.AsType[final](err); failed {
		// This spares others the wait for its lease to expire. A goodbye would have it reported as clean.
		_, _ = conn.roundTrip(&wire.Request{Op: wire.Op_OP_ABANDON})
	}
	if err != nil {
		conn.disconnect(err)
		<-conn.drained
		return nil, err
	}
	return conn, nil
}

func (s *session) hello(conn *connection, resume bool) error {
	asked := time.Now()
	reply, err := conn.roundTrip(&wire.Request{Op: wire.Op_OP_HELLO, Hello: &wire.Hello{
		Ref: s.opts.Ref.String(), Lease: s.lease, Resume: resume, Device: s.device,
		Holder: s.opts.Holder, Machine: s.opts.Machine, ReadOnly: s.opts.ReadOnly,
		Exclusive: s.opts.Exclusive, Force: s.opts.Force,
	}})
	welcome := reply.GetWelcome()
	if welcome == nil {
		return asRefusal(cmp.Or(err, errors.New("the server's greeting lacks the session's state")))
	}
	conn.rules, conn.cacheKey = welcome.GetRules(), welcome.GetCacheKey()
	if !resume {
		s.readOnly, s.blank = welcome.GetReadOnly(), welcome.GetBlank()
		s.cacheTime = time.Duration(welcome.GetCacheNanos())
		s.cache.renewed(asked)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if lost := s.backlog.reconcile(welcome); lost != nil {
		return final{lost}
	}
	return asFinal(err)
}

// renew keeps the lease alive. If the server refuses, it drops the connection, and the next greeting says why.
func (s *session) renew(conn *connection) {
	for {
		asked := time.Now()
		reply, err := conn.roundTrip(&wire.Request{Op: wire.Op_OP_RENEW})
		if err != nil {
			conn.disconnect(err)
			return
		}
		s.cache.renewed(asked)
		s.noteClock(reply.GetUnixNano(), asked)
		select {
		case <-time.After(renewal - time.Since(asked)):
		case <-conn.ended.Done():
			return
		}
	}
}

// resume puts the server back where the last connection left it, and then lets calls use this one.
func (s *session) resume(conn *connection) error {
	if err := s.replay(conn); err != nil {
		return err
	}
	if _, err := conn.roundTrip(&wire.Request{Op: wire.Op_OP_REPLAYED}); err != nil {
		return err
	}
	if err := s.reopen(conn); err != nil {
		return err
	}
	resumed, err := conn.roundTrip(&wire.Request{Op: wire.Op_OP_RESUMED})
	if err != nil {
		return err
	}
	if resumed.GetOffer() && conn.hasSameRules() {
		s.delegate(conn)
	}
	for {
		s.mu.Lock()
		if len(s.unlocks) == 0 {
			clear(s.orphans)
			s.setConnection(conn, nil)
			s.mu.Unlock()
			return nil
		}
		unlock := s.unlocks[0]
		s.mu.Unlock()
		// Any other error is for a file that is gone.
		if _, err := conn.roundTrip(unlock); errors.Is(err, errDisconnected) {
			return err
		}
		s.mu.Lock()
		s.unlocks = s.unlocks[1:]
		s.mu.Unlock()
	}
}

// replay makes the backlog's changes again. Nothing else touches the backlog while there is no connection.
func (s *session) replay(conn *connection) error {
	s.mu.Lock()
	lost := slices.Clone(s.backlog.unsynced)
	s.mu.Unlock()
	for batch := range slices.Chunk(lost, vfs.MaxAwaited) {
		var calls []*call
		for _, made := range batch {
			calls = append(calls, conn.start(&call{request: made.request, payload: made.payload}))
		}
		for i, c := range calls {
			err := c.wait()
			if errors.Is(err, errDisconnected) {
				return err
			}
			if err != nil {
				return asRefusal(fmt.Errorf("a change that the server lost cannot be made again: %w", err))
			}
			if c.reply.GetAttr().GetIno() != batch[i].ino || c.reply.GetCount() != batch[i].count {
				return final{errors.New("a change that the server lost had a different outcome when it was made again")}
			}
		}
	}
	return nil
}

func (s *session) reopen(conn *connection) error {
	var files []*file
	s.mu.Lock()
	for _, same := range s.files {
		files = append(files, same...)
	}
	s.mu.Unlock()
	files = slices.DeleteFunc(files, func(f *file) bool { return f.stale.Load() })
	for batch := range slices.Chunk(files, wire.MaxEntries) {
		request := &wire.Request{Op: wire.Op_OP_REOPEN}
		for _, f := range batch {
			request.Reopen = append(
				request.Reopen,
				&wire.Handle{
					Number:   f.number,
					Ino:      uint64(f.ino),
					Writable: f.writable,
					Born:     f.born,
					Era:      f.era.Load(),
				},
			)
		}
		reply, err := conn.roundTrip(request)
		if err != nil {
			return err
		}
		for _, f := range batch {
			f.stale.Store(slices.Contains(reply.GetStale(), f.number))
			f.era.Store(reply.GetEra())
		}
	}
	return nil
}
