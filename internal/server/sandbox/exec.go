package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"math"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

type execStream = connect.ServerStream[coppicev1.ExecResponse]

func (h service) Exec(ctx context.Context, r *coppicev1.ExecRequest, stream *execStream) error {
	if err := checkCommand(r); err != nil {
		return err
	}
	var checkpoint string
	var err error
	if r.GetTry() {
		if checkpoint, err = h.beginTry(ctx, r.GetName()); err != nil {
			return err
		}
	}
	exit, err := h.runCommand(ctx, r, stream)
	if r.GetTry() {
		err = h.endTry(ctx, r.GetName(), checkpoint, exit, err)
	}
	if err != nil {
		return err
	}
	return sendExit(stream, exit)
}

func sendExit(stream *execStream, exit *coppicev1.Exit) error {
	return stream.Send(&coppicev1.ExecResponse{Step: &coppicev1.ExecResponse_Exit{Exit: exit}})
}

// runCommand streams all of a command but its exit, which it returns.
func (h *Host) runCommand(ctx context.Context, r *coppicev1.ExecRequest, stream *execStream) (*coppicev1.Exit, error) {
	call, err := h.enterGuest(ctx, r.GetName())
	if err != nil {
		return nil, err
	}
	defer call.end()
	s := call.session
	command := commandFor(r, s.currentRecord.Load().GetSandbox().GetSettings())
	started, err := call.startCommand(command, r.GetInput())
	if err != nil {
		return nil, err
	}
	if s.agentVersion == 0 {
		s.attached.Store(command.ID, call.Conn)
		defer s.attached.Delete(command.ID)
	}
	if command.Timeout > 0 { // The guest enforces the timeout. This timer is for a guest that has hung.
		late := failure(connect.CodeDeadlineExceeded, "the command has timed out, and the guest is not responding")
		defer time.AfterFunc(max(command.Timeout, command.Timeout+agentTimeout), func() { call.cancel(late) }).Stop()
	}
	exit, err := call.followCommand(started, stream)
	if err != nil && !command.Background && !errors.Is(err, errNoRoom) {
		_ = call.Close()
		s.kill(command.ID)
	}
	return exit, err
}

func checkCommand(r *coppicev1.ExecRequest) error {
	if len(r.GetCommand()) == 0 || r.GetCommand()[0] == "" {
		return invalid("there is no command")
	}
	if r.GetTimeout().AsDuration() < 0 {
		return invalid("the timeout must not be negative")
	}
	if r.GetTry() && r.GetBackground() {
		return invalid("a try cannot run in the background")
	}
	if r.GetTerminal() != nil {
		if _, err := terminalSize(r.GetTerminal()); err != nil {
			return err
		}
	}
	return checkVariables(r.GetEnv())
}

func checkVariables(env []string) error {
	if slices.ContainsFunc(env, func(v string) bool { return strings.Index(v, "=") < 1 }) {
		return invalid("each variable must have the form NAME=VALUE")
	}
	return nil
}

func terminalSize(size *coppicev1.TerminalSize) (guest.Size, error) {
	if max(size.GetRows(), size.GetColumns()) > math.MaxUint16 {
		return guest.Size{}, invalid("a terminal has at most %d rows and columns", math.MaxUint16)
	}
	return guest.Size{Rows: uint16(size.GetRows()), Columns: uint16(size.GetColumns())}, nil
}

// commandFor adds a sandbox's defaults to a request that has been checked.
func commandFor(r *coppicev1.ExecRequest, defaults *coppicev1.SandboxSettings) guest.Command {
	command := guest.Command{
		ID: rand.Text(), Args: r.GetCommand(), Env: slices.Concat(defaults.GetEnv(), r.GetEnv()),
		Dir: cmp.Or(r.GetDir(), defaults.GetDir()), User: cmp.Or(r.GetUser(), defaults.GetUser()),
		Timeout: r.GetTimeout().AsDuration(), Background: r.GetBackground(),
	}
	if r.GetTerminal() != nil {
		size, _ := terminalSize(r.GetTerminal())
		command.Terminal = &size
	}
	return command
}

// startCommand sends a command to the agent, and waits until it has started. The caller cannot cancel that, so a kill
// never arrives before its command.
func (c *guestCall) startCommand(command guest.Command, hasInput bool) (started guest.Process, err error) {
	if command.User != "" || command.Terminal != nil || command.Background {
		if err := c.session.requireAgentVersion(); err != nil {
			return started, err
		}
	}
	if err := c.sendUnchecked(guest.Request{Run: &command}); err != nil {
		return started, err
	}
	defer c.hangUpAtEnd()
	ctx, cancel := c.withStartTimeout()
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	if !hasInput && command.Terminal == nil {
		_ = c.Send(guest.KindInput, nil) // If this fails, so does the wait.
	}
	payload, err := awaitStart(ctx, c.Conn)
	if err != nil || c.session.agentVersion == 0 {
		return guest.Process{Command: command}, err
	}
	return decode[guest.Process](payload)
}

// followCommand streams a command's description and its output, and returns its exit.
func (c *guestCall) followCommand(started guest.Process, stream *execStream) (*coppicev1.Exit, error) {
	// If this fails, the call's context ends.
	_ = stream.Send(&coppicev1.ExecResponse{
		Step: &coppicev1.ExecResponse_Id{Id: started.ID}, Command: commandOf(started),
	})
	outcome, err := c.await(func(kind guest.Kind, data []byte) error {
		next := &coppicev1.ExecResponse{Step: &coppicev1.ExecResponse_Stdout{Stdout: data}}
		switch kind {
		case guest.KindStderr:
			next.Step = &coppicev1.ExecResponse_Stderr{Stderr: data}
		case guest.KindSkipped:
			skipped, err := decode[int64](data)
			if err != nil {
				return err
			}
			next.Step = &coppicev1.ExecResponse_Skipped{Skipped: skipped}
		}
		return stream.Send(next)
	})
	return exitOf(&outcome), err
}

// kill ends a command, unless its sandbox has been paused or has ended.
func (s *session) kill(id string) {
	if s.alive.Err() == nil {
		_ = s.callAgent(guest.Request{Kill: id}) // A guest that does not answer is not running the command either.
	}
}
