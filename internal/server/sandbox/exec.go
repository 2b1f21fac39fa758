package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

const (
	maxCommands = 256
	// tokenInterval is how often a running command's token is checked.
	tokenInterval = time.Second
)

type execStream = connect.ServerStream[coppicev1.ExecResponse]

func (h service) Exec(ctx context.Context, r *coppicev1.ExecRequest, stream *execStream) error {
	command := guest.Command{
		ID: rand.Text(), Args: r.GetCommand(), Env: r.GetEnv(), Dir: r.GetDir(), Timeout: r.GetTimeout().AsDuration(),
	}
	if len(command.Args) == 0 || command.Args[0] == "" {
		return invalid("there is no command")
	}
	if slices.ContainsFunc(command.Env, func(v string) bool { return strings.Index(v, "=") < 1 }) {
		return invalid("each variable must have the form NAME=VALUE")
	}
	if command.Timeout < 0 {
		return invalid("the timeout must not be negative")
	}
	s, err := h.registerCommand(ctx, r.GetName(), command.ID)
	if err != nil {
		return err
	}
	defer s.unregisterCommand(command.ID)
	conn, err := s.startCommand(command, r.GetInput())
	if err != nil {
		return err
	}
	defer conn.Close()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.alive, func() { cancel(context.Cause(s.alive)) })()
	go callerOf(ctx).keepAuthorizing(ctx, s.name, cancel)
	if command.Timeout > 0 { // The guest enforces the timeout. This timer is for a guest that has hung.
		late := failure(connect.CodeDeadlineExceeded, "the command has timed out, and the guest is not responding")
		defer time.AfterFunc(max(command.Timeout, command.Timeout+agentTimeout), func() { cancel(late) }).Stop()
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	// If this fails, ctx ends.
	_ = stream.Send(&coppicev1.ExecResponse{Step: &coppicev1.ExecResponse_Id{Id: command.ID}})
	outcome, err := conn.Await(func(kind guest.Kind, data []byte) error {
		if kind == guest.KindStderr {
			return stream.Send(&coppicev1.ExecResponse{Step: &coppicev1.ExecResponse_Stderr{Stderr: data}})
		}
		return stream.Send(&coppicev1.ExecResponse{Step: &coppicev1.ExecResponse_Stdout{Stdout: data}})
	})
	if err != nil {
		_ = conn.Close()
		s.kill(command.ID)
	}
	if err := agentError(ctx, outcome, err); err != nil {
		return err
	}
	return stream.Send(&coppicev1.ExecResponse{
		Step: &coppicev1.ExecResponse_Exit{Exit: &coppicev1.Exit{Status: outcome.Status, TimedOut: outcome.TimedOut}},
	})
}

// registerCommand waits for any change of the sandbox to end, and registers a command so that the sandbox does not
// count as idle.
func (h *Host) registerCommand(ctx context.Context, name, id string) (*session, error) {
	b, s, unlock, err := h.lockSandbox(ctx, name, mayWrite)
	if err != nil {
		return nil, err
	}
	defer unlock()
	why := b.rec.GetSandbox().GetReport().GetDetail()
	if b.state() == statePaused {
		return nil, refused("%s is paused (%s); resume it first", name, why)
	}
	if s == nil {
		return nil, refused("%s has %s (%s); start it first", name, b.state(), why)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.commands) >= maxCommands {
		return nil, failure(connect.CodeResourceExhausted, "a sandbox runs at most %d commands at once", maxCommands)
	}
	s.commands[id] = nil
	return s, nil
}

func (s *session) unregisterCommand(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.commands, id)
	s.lastCommand = time.Now()
}

// startCommand sends a command to the agent, and waits until it has started. The caller cannot cancel that, so a kill
// never arrives before its command.
func (s *session) startCommand(command guest.Command, hasInput bool) (*guest.Conn, error) {
	ctx, cancel := s.withAgentTimeout()
	defer cancel()
	conn, err := s.dial(ctx)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	err = conn.SendJSON(guest.KindRequest, guest.Request{Run: &command})
	if errors.Is(err, guest.ErrTooLong) {
		_ = conn.Close()
		return nil, invalid("a command and its variables must total at most %d MiB", guest.MaxPayload>>20)
	}
	if err == nil && !hasInput {
		err = conn.Send(guest.KindInput, nil)
	}
	if err == nil {
		_, _, err = conn.Receive()
	}
	if err != nil {
		_ = conn.Close()
		return nil, agentError(ctx, guest.Result{}, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.commands[command.ID] = conn
	return conn, nil
}

// kill ends a command, unless its sandbox has been paused or has ended.
func (s *session) kill(id string) {
	if s.alive.Err() == nil {
		_ = s.callAgent(guest.Request{Kill: id}) // A guest that does not answer is not running the command either.
	}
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

// SendInput succeeds at once if the command has ended, since a command need not read its input.
func (h service) SendInput(
	ctx context.Context, stream *connect.ClientStream[coppicev1.SendInputRequest],
) (*coppicev1.SendInputResponse, error) {
	errIncompleteStream := invalid("the input stream must name its command first, and set end last")
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), errIncompleteStream)
	}
	c, name, id := callerOf(ctx), stream.Msg().GetName(), stream.Msg().GetId()
	if _, err := c.authorize(ctx, name, mayWrite); err != nil {
		return nil, err
	}
	s := h.session(c.key(name))
	conn := s.command(id)
	for conn != nil {
		for part := range slices.Chunk(stream.Msg().GetData(), guest.MaxPayload) {
			if conn.Send(guest.KindInput, part) != nil {
				conn = nil
				break
			}
		}
		if conn == nil {
			break
		}
		if stream.Msg().GetEnd() {
			_ = conn.Send(guest.KindInput, nil) // The command's own stream reports a guest that has gone.
			break
		}
		if !stream.Receive() {
			if s.command(id) != nil {
				s.kill(id)
			}
			return nil, cmp.Or(stream.Err(), errIncompleteStream)
		}
	}
	return &coppicev1.SendInputResponse{}, nil
}

// command returns the connection of a running command, or nil. The session may be nil.
func (s *session) command(id string) *guest.Conn {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.commands[id]
}
