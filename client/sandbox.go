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

// sendParts returns only an error of the reader's. If a part cannot be sent, the stream's answer says why.
func sendParts(r io.Reader, send func([]byte) error) error {
	for buffer := make([]byte, partBytes); r != nil; {
		n, err := r.Read(buffer)
		if sent := n == 0 || send(buffer[:n]) == nil; !sent || errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// BootSandbox is CreateSandbox, given a request that lacks only its files. The initrd may be nil.
func (c *Client) BootSandbox(ctx context.Context, request *coppicev1.CreateSandboxRequest, kernel, initrd io.Reader) (*coppicev1.Sandbox, error) {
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

// RunInSandbox is Exec with a command's three streams, of which the input may be nil. A status other than 0 is no
// error. If the command ends first, a read of the input may still be waiting when this returns.
func (c *Client) RunInSandbox(ctx context.Context, request *coppicev1.ExecRequest, stdin io.Reader, stdout, stderr io.Writer) (*coppicev1.Exit, error) {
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
				go c.feed(ctx, &coppicev1.SendInputRequest{Name: request.GetName(), Id: step.Id}, stdin, cancel)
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

func (c *Client) feed(ctx context.Context, first *coppicev1.SendInputRequest, stdin io.Reader, fail context.CancelCauseFunc) {
	stream, err := c.SendInput(ctx)
	if err == nil {
		_ = stream.Send(first) // the answer says why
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
