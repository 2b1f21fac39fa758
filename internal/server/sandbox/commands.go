package sandbox

import (
	"cmp"
	"context"
	"fmt"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// This file has the calls about a command that has been started.

func commandOf(p guest.Process) *coppicev1.Command {
	return &coppicev1.Command{
		Id: p.ID, Pid: p.PID, Command: p.Args, Env: p.Env, Dir: p.Dir, User: p.User, Terminal: p.Terminal != nil,
		Started: timestamppb.New(p.Started), Exit: exitOf(p.Result),
	}
}

func exitOf(r *guest.Result) *coppicev1.Exit {
	if r == nil {
		return nil
	}
	return &coppicev1.Exit{Status: r.Status, TimedOut: r.TimedOut, Signal: r.Signal}
}

func (h service) JoinCommand(ctx context.Context, r *coppicev1.JoinCommandRequest, stream *execStream) error {
	call, err := h.callGuest(ctx, r.GetName(), guest.Request{Join: &guest.Join{ID: r.GetId(), Offset: r.GetOffset()}})
	if err != nil {
		return err
	}
	defer call.end()
	payload, err := awaitStart(call.ctx, call.Conn)
	if err != nil {
		return err
	}
	started, err := decode[guest.Process](payload)
	if err != nil {
		return err
	}
	exit, err := call.followCommand(started, stream)
	if err != nil {
		return err
	}
	return sendExit(stream, exit)
}

func (h service) ListCommands(
	ctx context.Context, r *coppicev1.ListCommandsRequest,
) (*coppicev1.ListCommandsResponse, error) {
	call, err := h.callGuest(ctx, r.GetName(), guest.Request{List: true})
	if err != nil {
		return nil, err
	}
	defer call.end()
	all, err := awaitItems[guest.Process](call)
	if err != nil {
		return nil, err
	}
	all, next, err := rpc.Page(all, r, func(p guest.Process) string { return fmt.Sprint(p.Started.UnixNano(), p.ID) })
	response := &coppicev1.ListCommandsResponse{NextCursor: next}
	for _, p := range all {
		response.Commands = append(response.Commands, commandOf(p))
	}
	return response, err
}

func (h service) SignalCommand(
	ctx context.Context, r *coppicev1.SignalCommandRequest,
) (*coppicev1.SignalCommandResponse, error) {
	const lastSignal = 64
	if r.GetSignal() < 1 || r.GetSignal() > lastSignal {
		return nil, invalid("a signal's number is from 1 to %d", lastSignal)
	}
	err := h.tellGuest(ctx, r.GetName(), guest.Request{Signal: &guest.Signal{ID: r.GetId(), Number: r.GetSignal()}})
	return &coppicev1.SignalCommandResponse{}, err
}

func (h service) ResizeTerminal(
	ctx context.Context, r *coppicev1.ResizeTerminalRequest,
) (*coppicev1.ResizeTerminalResponse, error) {
	size, err := terminalSize(r.GetSize())
	if err == nil {
		err = h.tellGuest(ctx, r.GetName(), guest.Request{Resize: &guest.Resize{ID: r.GetId(), Size: size}})
	}
	return &coppicev1.ResizeTerminalResponse{}, err
}

// SendInput does not resume a sandbox unless keep_open is set, since a pause has then cut off the command's Exec too.
// It succeeds if the command has ended, since a command need not read its input.
func (h service) SendInput(
	ctx context.Context, stream *connect.ClientStream[coppicev1.SendInputRequest],
) (*coppicev1.SendInputResponse, error) {
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), errIncompleteStream)
	}
	c, first, response := callerOf(ctx), stream.Msg(), &coppicev1.SendInputResponse{}
	name, id, keepOpen := first.GetName(), first.GetId(), first.GetKeepOpen()
	if _, err := c.authorize(ctx, name, mayWrite); err != nil {
		return nil, err
	}
	s := h.session(c.key(name))
	if s == nil && !keepOpen {
		return response, nil
	}
	if s != nil && s.agentVersion == 0 && !keepOpen {
		return response, s.sendAttachedInput(id, stream)
	}
	call, err := h.callGuest(ctx, name, guest.Request{Input: &guest.Input{ID: id, KeepOpen: keepOpen}})
	if err != nil {
		return nil, err
	}
	defer call.end()
	call.makePassive() // The caller may have nothing to send for hours.
	if err := sendInput(call.Conn, stream); err != nil {
		if !keepOpen {
			call.session.kill(id)
		}
		return nil, err
	}
	if _, err := call.await(nil); keepOpen {
		return response, err
	}
	return response, nil // The command's own stream reports a guest that has gone.
}

// sendAttachedInput is SendInput for the agent of release 1, which takes input only where the command was started.
func (s *session) sendAttachedInput(id string, stream *connect.ClientStream[coppicev1.SendInputRequest]) error {
	conn, isRunning := s.attached.Load(id)
	if !isRunning {
		return nil
	}
	err := sendInput(conn.(*guest.Conn), stream)
	if err != nil {
		s.kill(id)
	}
	return err
}
