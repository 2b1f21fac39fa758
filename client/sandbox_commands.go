package client

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// CommandIO connects a command in a sandbox to its caller. Stdin and Started may be nil. If the command ends first, a
// read of Stdin may still be waiting afterwards.
type CommandIO struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Started is called before any output is written.
	Started func(*coppicev1.Command)
}

// RunInSandbox calls Exec, and connects the command's standard streams. Stdin may be nil. An exit status other than 0
// is not an error.
func (c *Client) RunInSandbox(
	ctx context.Context, request *coppicev1.ExecRequest, stdin io.Reader, stdout, stderr io.Writer,
) (*coppicev1.Exit, error) {
	return c.RunCommand(ctx, request, CommandIO{Stdin: stdin, Stdout: stdout, Stderr: stderr})
}

// RunCommand is RunInSandbox for a caller that needs the command's id, such as to resize its terminal.
func (c *Client) RunCommand(
	ctx context.Context, request *coppicev1.ExecRequest, streams CommandIO,
) (*coppicev1.Exit, error) {
	request = proto.CloneOf(request)
	request.Input = streams.Stdin != nil
	input := &coppicev1.SendInputRequest{Name: request.GetName()}
	return c.follow(ctx, input, streams, func(ctx context.Context) (*commandStream, error) {
		return c.Exec(ctx, request)
	})
}

// StartCommand starts a command in the background, and returns at once.
func (c *Client) StartCommand(ctx context.Context, request *coppicev1.ExecRequest) (*coppicev1.Command, error) {
	request = proto.CloneOf(request)
	request.Background = true
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Exec(ctx, request)
	if err != nil {
		return nil, err
	}
	defer func() { cancel(); _ = stream.Close() }()
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), io.ErrUnexpectedEOF)
	}
	return stream.Msg().GetCommand(), nil
}

// FollowCommand calls JoinCommand, and connects the command's standard streams. It leaves the command's stdin open, and
// says on Stderr if some output is no longer kept.
func (c *Client) FollowCommand(
	ctx context.Context, request *coppicev1.JoinCommandRequest, streams CommandIO,
) (*coppicev1.Exit, error) {
	input := &coppicev1.SendInputRequest{Name: request.GetName(), KeepOpen: true}
	return c.follow(ctx, input, streams, func(ctx context.Context) (*commandStream, error) {
		return c.JoinCommand(ctx, request)
	})
}

type commandStream = connect.ServerStreamForClient[coppicev1.ExecResponse]

// follow reads a command's stream to its exit. Input lacks only the command's id.
func (c *Client) follow(
	ctx context.Context, input *coppicev1.SendInputRequest, streams CommandIO,
	open func(context.Context) (*commandStream, error),
) (*coppicev1.Exit, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stream, err := open(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { cancel(nil); _ = stream.Close() }()
	for err == nil && stream.Receive() {
		switch step := stream.Msg().GetStep().(type) {
		case *coppicev1.ExecResponse_Id:
			if streams.Started != nil {
				streams.Started(stream.Msg().GetCommand())
			}
			if streams.Stdin != nil {
				input.Id = step.Id
				go c.sendStdin(ctx, input, streams.Stdin, cancel)
			}
		case *coppicev1.ExecResponse_Stdout:
			_, err = streams.Stdout.Write(step.Stdout)
		case *coppicev1.ExecResponse_Stderr:
			_, err = streams.Stderr.Write(step.Stderr)
		case *coppicev1.ExecResponse_Skipped:
			_, err = fmt.Fprintf(streams.Stderr, "coppice: %d bytes of output are no longer kept\n", step.Skipped)
		case *coppicev1.ExecResponse_Exit:
			return step.Exit, nil
		}
	}
	return nil, cmp.Or(err, context.Cause(ctx), stream.Err(), io.ErrUnexpectedEOF)
}

func (c *Client) sendStdin(
	ctx context.Context, first *coppicev1.SendInputRequest, stdin io.Reader, fail context.CancelCauseFunc,
) {
	err := c.WriteInput(ctx, first, stdin)
	isUnwanted := first.GetKeepOpen() && connect.IsWireError(err) // A command that was joined may have ended.
	if err != nil && !isUnwanted {
		fail(fmt.Errorf("send the command's input: %w", err))
	}
}

// WriteInput calls SendInput with a first message, and streams the input after it. The input may be nil.
func (c *Client) WriteInput(ctx context.Context, first *coppicev1.SendInputRequest, input io.Reader) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.SendInput(ctx)
	if err != nil {
		return err
	}
	_ = stream.Send(first) // If this fails, the stream's response says why.
	send := func(part []byte) error { return stream.Send(&coppicev1.SendInputRequest{Data: part}) }
	if err := sendParts(input, send); err != nil {
		return err
	}
	_ = stream.Send(&coppicev1.SendInputRequest{End: true})
	_, err = stream.CloseAndReceive()
	return err
}
