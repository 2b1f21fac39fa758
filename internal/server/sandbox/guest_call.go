package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

const (
	// maxCalls limits the calls into one guest: commands that are being followed, transfers, watches and connections.
	maxCalls = 1024
	// tokenInterval is how often the token of a call in progress is checked.
	tokenInterval = time.Second
)

// guestCall is a caller's request to a guest's agent. It ends with the caller's context, its token, or the VM.
type guestCall struct {
	*guest.Conn
	session *session
	ctx     context.Context
	cancel  context.CancelCauseFunc
	passive bool // set if the call does not keep the sandbox from being idle; session.mu guards it
}

// enterGuest returns a call that has sent nothing yet. It waits for any change of the sandbox to end, and resumes one
// that is paused. The caller must end the call.
func (h *Host) enterGuest(ctx context.Context, name string) (*guestCall, error) {
	b, s, unlock, err := h.lockSandbox(ctx, name, mayWrite)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if b.state() == statePaused {
		if err := b.launch(context.WithoutCancel(ctx)); err != nil {
			return nil, err
		}
		s = h.session(b.key)
	}
	if s == nil {
		return nil, refused("%s has %s (%s); start it first",
			name, b.state(), b.rec.GetSandbox().GetReport().GetDetail())
	}
	call, err := s.newCall(ctx)
	if err == nil {
		go callerOf(ctx).keepAuthorizing(call.ctx, name, call.cancel)
	}
	return call, err
}

func (s *session) newCall(ctx context.Context) (*guestCall, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.calls) >= maxCalls {
		return nil, failure(connect.CodeResourceExhausted, "a sandbox takes at most %d calls at once", maxCalls)
	}
	c := &guestCall{session: s}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	s.calls[c] = struct{}{}
	stop := context.AfterFunc(s.alive, func() { c.cancel(context.Cause(s.alive)) })
	context.AfterFunc(c.ctx, func() { stop() })
	return c, nil
}

func (c *guestCall) end() {
	c.cancel(nil)
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.calls, c)
	if !c.passive {
		s.lastCall = time.Now()
	}
}

// makePassive lets the sandbox be paused for idleness while the call goes on.
func (c *guestCall) makePassive() {
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	c.passive = true
}

func (c caller) keepAuthorizing(ctx context.Context, name string, cancel context.CancelCauseFunc) {
	for tick := time.Tick(tokenInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		if _, err := c.authorize(ctx, name, mayRead); isCode(err, connect.CodeUnauthenticated) {
			cancel(err)
		}
	}
}

// requireAgentVersion refuses what the agent of release 1 would ignore or misread.
func (s *session) requireAgentVersion() error {
	if s.agentVersion < guest.Version {
		return refused("%s has the guest agent of release 1, which can only run plain commands; "+
			"create a sandbox from its disk with a current initrd", s.name)
	}
	return nil
}

// callGuest enters a guest, and sends its agent a request. The caller must end the call.
func (h *Host) callGuest(ctx context.Context, name string, request guest.Request) (*guestCall, error) {
	call, err := h.enterGuest(ctx, name)
	if err != nil {
		return nil, err
	}
	if err := call.send(request); err != nil {
		call.end()
		return nil, err
	}
	return call, nil
}

// tellGuest is callGuest for a request that only succeeds or fails.
func (h *Host) tellGuest(ctx context.Context, name string, request guest.Request) error {
	call, err := h.callGuest(ctx, name, request)
	if err != nil {
		return err
	}
	defer call.end()
	_, err = call.await(nil)
	return err
}

func (c *guestCall) send(request guest.Request) error {
	if err := c.session.requireAgentVersion(); err != nil {
		return err
	}
	if err := c.sendUnchecked(request); err != nil {
		return err
	}
	c.hangUpAtEnd()
	return nil
}

// sendUnchecked sends a request that every agent knows. If it succeeds, the caller must call hangUpAtEnd.
func (c *guestCall) sendUnchecked(request guest.Request) (err error) {
	ctx, cancel := c.withStartTimeout()
	defer cancel()
	if c.Conn, err = c.session.dial(ctx); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	if err = c.SendJSON(guest.KindRequest, request); err == nil {
		return nil
	}
	_ = c.Close()
	if errors.Is(err, guest.ErrTooLong) {
		return invalid("a request to a guest, such as a command and its variables, must total at most %d MiB",
			guest.MaxPayload>>20)
	}
	return agentError(ctx, guest.Result{}, err)
}

// withStartTimeout bounds the start of a call. The caller cannot cancel that, but a root disk with no room does.
func (c *guestCall) withStartTimeout() (context.Context, context.CancelFunc) {
	timed, stopTimer := c.session.withAgentTimeout()
	ctx, cancel := context.WithCancelCause(timed)
	stopWatching := context.AfterFunc(c.ctx, func() {
		if cause := context.Cause(c.ctx); errors.Is(cause, errNoRoom) {
			cancel(cause)
		}
	})
	return ctx, func() {
		stopWatching()
		stopTimer()
	}
}

func (c *guestCall) hangUpAtEnd() { context.AfterFunc(c.ctx, func() { _ = c.Close() }) }

// await returns the agent's result, after calling each, if that is not nil, for every frame before it.
func (c *guestCall) await(each func(guest.Kind, []byte) error) (guest.Result, error) {
	var eachErr error
	outcome, err := c.Await(func(kind guest.Kind, payload []byte) error {
		if each != nil {
			eachErr = each(kind, payload)
		}
		return eachErr
	})
	if eachErr != nil && c.ctx.Err() == nil {
		return outcome, eachErr
	}
	return outcome, agentError(c.ctx, outcome, err)
}

// awaitStart returns the payload of the agent's first frame, unless that is a refusal.
func awaitStart(ctx context.Context, conn *guest.Conn) ([]byte, error) {
	kind, payload, err := conn.Receive()
	if err == nil && kind == guest.KindStarted {
		return payload, nil
	}
	var outcome guest.Result
	if err == nil {
		outcome, err = decode[guest.Result](payload)
	}
	return nil, cmp.Or(agentError(ctx, outcome, err), errGarbled)
}

var errGarbled = refused("the guest's agent has sent something that is not of its protocol")

func decode[T any](payload []byte) (value T, err error) {
	if json.Unmarshal(payload, &value) != nil {
		return value, errGarbled
	}
	return value, nil
}

// maxListingBytes bounds what a guest can have the host hold for one listing.
const maxListingBytes = 32 << 20

// awaitItems returns the items of the agent's answer.
func awaitItems[T any](call *guestCall) (items []T, err error) {
	const overhead = 128
	bytes := 0
	_, err = call.await(func(_ guest.Kind, payload []byte) error {
		bytes += len(payload) + overhead
		if bytes > maxListingBytes {
			return failure(connect.CodeResourceExhausted,
				"the listing is over %d MiB, or about 100,000 files; ask for less", maxListingBytes>>20)
		}
		item, err := decode[T](payload)
		items = append(items, item)
		return err
	})
	return items, err
}

// sendInput passes the data of a client's stream on to the agent, and then ends the input. The stream's first message
// must have been received. If the agent stops reading, its result says why.
func sendInput[T any, M interface {
	*T
	GetData() []byte
	GetEnd() bool
}](conn *guest.Conn, stream *connect.ClientStream[T]) error {
	for {
		part := M(stream.Msg())
		if _, err := conn.Writer(guest.KindInput).Write(part.GetData()); err != nil {
			return nil //nolint:nilerr // The result says why.
		}
		if part.GetEnd() {
			_ = conn.Send(guest.KindInput, nil)
			return nil
		}
		if !stream.Receive() {
			return cmp.Or(stream.Err(), errIncompleteStream)
		}
	}
}
