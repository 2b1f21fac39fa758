package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

const partBytes = 256 << 10

// sendParts sends everything that r holds, in parts. It returns only r's errors: if a part cannot be sent, the stream's
// response says why.
func sendParts(r io.Reader, send func([]byte) error) error {
	for buffer := make([]byte, partBytes); r != nil; {
		n, err := r.Read(buffer)
		if n > 0 && send(buffer[:n]) != nil {
			break
		}
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
	}
	return nil //nolint:nilerr // The stream's response says why a part could not be sent.
}

// BootSandbox calls CreateSandbox with a request, and streams the kernel and the initrd after it. The initrd may be
// nil.
func (c *Client) BootSandbox(
	ctx context.Context, request *coppicev1.CreateSandboxRequest, kernel, initrd io.Reader,
) (*coppicev1.Sandbox, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.CreateSandbox(ctx)
	if err != nil {
		return nil, err
	}
	if err := stream.Send(request); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	sendKernel := func(part []byte) error { return stream.Send(&coppicev1.CreateSandboxRequest{Kernel: part}) }
	sendInitrd := func(part []byte) error { return stream.Send(&coppicev1.CreateSandboxRequest{Initrd: part}) }
	if err := sendParts(kernel, sendKernel); err != nil {
		return nil, err
	}
	if err := sendParts(initrd, sendInitrd); err != nil {
		return nil, err
	}
	_ = stream.Send(&coppicev1.CreateSandboxRequest{End: true})
	response, err := stream.CloseAndReceive()
	return response.GetSandbox(), err
}

// RunInSandbox calls Exec, and connects the command's standard streams. Stdin may be nil. An exit status other than 0
// is not an error. If the command ends first, a read of stdin may still be waiting when RunInSandbox returns.
func (c *Client) RunInSandbox(
	ctx context.Context, request *coppicev1.ExecRequest, stdin io.Reader, stdout, stderr io.Writer,
) (*coppicev1.Exit, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	request = proto.CloneOf(request)
	request.Input = stdin != nil
	stream, err := c.Exec(ctx, request)
	if err != nil {
		return nil, err
	}
	defer func() { cancel(nil); _ = stream.Close() }()
	for err == nil && stream.Receive() {
		switch step := stream.Msg().GetStep().(type) {
		case *coppicev1.ExecResponse_Id:
			if stdin != nil {
				go c.sendStdin(ctx, &coppicev1.SendInputRequest{Name: request.GetName(), Id: step.Id}, stdin, cancel)
			}
		case *coppicev1.ExecResponse_Stdout:
			_, err = stdout.Write(step.Stdout)
		case *coppicev1.ExecResponse_Stderr:
			_, err = stderr.Write(step.Stderr)
		case *coppicev1.ExecResponse_Exit:
			return step.Exit, nil
		}
	}
	return nil, cmp.Or(err, context.Cause(ctx), stream.Err(), io.ErrUnexpectedEOF)
}

func (c *Client) sendStdin(
	ctx context.Context, first *coppicev1.SendInputRequest, stdin io.Reader, fail context.CancelCauseFunc,
) {
	stream, err := c.SendInput(ctx)
	if err == nil {
		_ = stream.Send(first) // If this fails, the stream's response says why.
		err = sendParts(stdin, func(part []byte) error { return stream.Send(&coppicev1.SendInputRequest{Data: part}) })
	}
	if err == nil {
		_ = stream.Send(&coppicev1.SendInputRequest{End: true})
		_, err = stream.CloseAndReceive()
	}
	if err != nil {
		fail(fmt.Errorf("send the command's input: %w", err))
	}
}
