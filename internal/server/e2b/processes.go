package e2b

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/e2b/internal/envd"
)

type processStream = connect.ServerStream[envd.ProcessResponse]

var errTags = unsupported("tags of processes")

func idOf(s *envd.Selector) (string, error) {
	if s.GetTag() != "" {
		return "", errTags
	}
	return strconv.Itoa(int(s.GetPid())), nil
}

func sizeOf(t *envd.Terminal) *coppicev1.TerminalSize {
	if t == nil {
		return nil
	}
	return &coppicev1.TerminalSize{Rows: t.GetSize().GetRows(), Columns: t.GetSize().GetCols()}
}

// start runs a command that outlasts its stream, but not the request's own timeout.
func (v *visit) start(ctx context.Context, r *envd.StartRequest, stream *processStream) error {
	if r.GetTag() != "" {
		return errTags
	}
	program := r.GetProcess()
	request := &coppicev1.ExecRequest{
		Name: v.grant.Name, Command: slices.Concat([]string{program.GetCmd()}, program.GetArgs()),
		Env: variablesOf(program.GetEnvs()), Dir: cmp.Or(program.GetCwd(), v.sandbox.GetSettings().GetDir(), "~"),
		User: v.user, Terminal: sizeOf(r.GetPty()), Input: !isFalse(r.Stdin), Background: true,
	}
	if !strings.HasPrefix(request.GetDir(), "/") && !strings.HasPrefix(request.GetDir(), "~") {
		request.Dir = "~/" + request.GetDir()
	}
	if deadline, has := ctx.Deadline(); has {
		request.Timeout = durationpb.New(max(time.Until(deadline), time.Millisecond))
	}
	command, err := v.Exec(ctx, request)
	if err != nil {
		return err
	}
	return relayCommand(command, stream)
}

// join sends only new output, as E2B does.
func (v *visit) join(ctx context.Context, r *envd.ProcessRequest, stream *processStream) error {
	id, err := idOf(r.GetProcess())
	if err != nil {
		return err
	}
	command, err := v.JoinCommand(ctx, &coppicev1.JoinCommandRequest{Name: v.grant.Name, Id: id, Offset: -1})
	if err != nil {
		return err
	}
	return relayCommand(command, stream)
}

func relayCommand(command *connect.ServerStreamForClient[coppicev1.ExecResponse], stream *processStream) error {
	defer func() { _ = command.Close() }()
	send, stop := keepAlive(stream, &envd.ProcessResponse{Event: &envd.ProcessEvent{Keepalive: &envd.Empty{}}})
	defer stop()
	var started *coppicev1.Command
	for command.Receive() {
		event := &envd.ProcessEvent{}
		switch step := command.Msg().GetStep().(type) {
		case *coppicev1.ExecResponse_Id:
			started = command.Msg().GetCommand()
			if started.GetPid() == 0 { // It could not be started, and its stderr says why.
				command.Receive()
				return invalid("%s", bytes.TrimSpace(command.Msg().GetStderr()))
			}
			event.Start = &envd.ProcessEvent_Start{Pid: uint32(started.GetPid())}
		case *coppicev1.ExecResponse_Stdout:
			event.Data = &envd.ProcessEvent_Data{Stdout: step.Stdout}
			if started.GetTerminal() {
				event.Data = &envd.ProcessEvent_Data{Pty: step.Stdout}
			}
		case *coppicev1.ExecResponse_Stderr:
			event.Data = &envd.ProcessEvent_Data{Stderr: step.Stderr}
		case *coppicev1.ExecResponse_Exit:
			if step.Exit.GetTimedOut() {
				return failure(connect.CodeDeadlineExceeded, "the command has timed out")
			}
			event.End = endOf(step.Exit)
		default:
			continue
		}
		if err := send(&envd.ProcessResponse{Event: event}); err != nil {
			return err
		}
	}
	return command.Err()
}

func endOf(exit *coppicev1.Exit) *envd.ProcessEvent_End {
	end := &envd.ProcessEvent_End{
		ExitCode: exit.GetStatus(), Exited: true, Status: fmt.Sprint("exit status ", exit.GetStatus()),
	}
	if exit.GetSignal() != 0 {
		end = &envd.ProcessEvent_End{ExitCode: -1, Status: fmt.Sprint("signal: ", syscall.Signal(exit.GetSignal()))}
	}
	if end.GetExitCode() != 0 {
		end.Error = new(end.GetStatus())
	}
	return end
}

func (v *visit) listProcesses(ctx context.Context, _ *envd.Empty) (*envd.ProcessList, error) {
	all, err := v.ListCommands(ctx, &coppicev1.ListCommandsRequest{Name: v.grant.Name})
	list := &envd.ProcessList{}
	for _, c := range all.GetCommands() {
		if c.GetExit() != nil || len(c.GetCommand()) == 0 {
			continue
		}
		program := &envd.Program{
			Cmd: c.GetCommand()[0], Args: c.GetCommand()[1:], Cwd: new(c.GetDir()), Envs: map[string]string{},
		}
		for _, variable := range c.GetEnv() {
			name, value, _ := strings.Cut(variable, "=")
			program.Envs[name] = value
		}
		list.Processes = append(list.Processes, &envd.ProcessList_Process{Config: program, Pid: uint32(c.GetPid())})
	}
	return list, err
}

func (v *visit) resize(ctx context.Context, r *envd.UpdateRequest) (*envd.Empty, error) {
	id, err := idOf(r.GetProcess())
	if err == nil && r.GetPty() != nil {
		_, err = v.ResizeTerminal(ctx,
			&coppicev1.ResizeTerminalRequest{Name: v.grant.Name, Id: id, Size: sizeOf(r.GetPty())})
	}
	return &envd.Empty{}, err
}

func (v *visit) signal(ctx context.Context, r *envd.SignalRequest) (*envd.Empty, error) {
	id, err := idOf(r.GetProcess())
	if err == nil {
		_, err = v.SignalCommand(ctx,
			&coppicev1.SignalCommandRequest{Name: v.grant.Name, Id: id, Signal: int32(r.GetSignal())})
	}
	return &envd.Empty{}, err
}

func (v *visit) sendInput(ctx context.Context, r *envd.InputRequest) (*envd.Empty, error) {
	id, err := idOf(r.GetProcess())
	if err == nil {
		data := slices.Concat(r.GetInput().GetStdin(), r.GetInput().GetPty())
		err = v.WriteInput(ctx,
			&coppicev1.SendInputRequest{Name: v.grant.Name, Id: id, KeepOpen: true}, bytes.NewReader(data))
	}
	return &envd.Empty{}, err
}

func (v *visit) closeStdin(ctx context.Context, r *envd.ProcessRequest) (*envd.Empty, error) {
	// Sending nothing resumes a paused sandbox, and reports a command that has ended.
	if _, err := v.sendInput(ctx, &envd.InputRequest{Process: r.GetProcess()}); err != nil {
		return nil, err
	}
	id, _ := idOf(r.GetProcess())
	return &envd.Empty{}, v.WriteInput(ctx, &coppicev1.SendInputRequest{Name: v.grant.Name, Id: id}, nil)
}

func streamInput(ctx context.Context, stream *connect.ClientStream[envd.InputStreamRequest]) (*envd.Empty, error) {
	var process *envd.Selector
	for stream.Receive() {
		process = cmp.Or(stream.Msg().GetStart().GetProcess(), process)
		if data := stream.Msg().GetData(); data != nil {
			_, err := visitOf(ctx).sendInput(ctx, &envd.InputRequest{Process: process, Input: data.GetInput()})
			if err != nil {
				return nil, err
			}
		}
	}
	return &envd.Empty{}, stream.Err()
}
