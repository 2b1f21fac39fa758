package client

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/tarcopy"
	"github.com/coppicefs/coppice/vfs"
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

// BootSandbox calls CreateSandbox with a request, and streams the kernel and the initrd after it. Either may be
// nil, as both are for a template.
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

// DialSandbox connects to a TCP port on a guest's loopback address, and resumes the sandbox if it is paused.
func (c *Client) DialSandbox(ctx context.Context, name string, port uint16) (net.Conn, error) {
	if err := vfs.CheckName(name); err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, err)
	}
	path := fmt.Sprintf("%s/%s/%d", coppicev1.PortPath, name, port)
	return c.dialAny(ctx, func(to *caller, server *url.URL) upgradeResult {
		return to.upgrade(ctx, server, path, coppicev1.PortProtocol)
	})
}

// PutGuestFile calls WriteGuestFile with a request, and streams the content after it.
func (c *Client) PutGuestFile(
	ctx context.Context, request *coppicev1.WriteGuestFileRequest, content io.Reader,
) (*coppicev1.GuestFile, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.WriteGuestFile(ctx)
	if err != nil {
		return nil, err
	}
	_ = stream.Send(request) // If this fails, the stream's response says why.
	send := func(part []byte) error { return stream.Send(&coppicev1.WriteGuestFileRequest{Data: part}) }
	if err := sendParts(content, send); err != nil {
		return nil, err
	}
	_ = stream.Send(&coppicev1.WriteGuestFileRequest{End: true})
	response, err := stream.CloseAndReceive()
	return response.GetFile(), err
}

// GetGuestFile calls ReadGuestFile, and writes the content to w.
func (c *Client) GetGuestFile(ctx context.Context, request *coppicev1.ReadGuestFileRequest, w io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := c.ReadGuestFile(ctx, request)
	if err != nil {
		cancel()
		return err
	}
	defer func() { cancel(); _ = stream.Close() }()
	for stream.Receive() {
		if _, err := w.Write(stream.Msg().GetData()); err != nil {
			return err
		}
	}
	return stream.Err()
}

// CopyToGuest makes a path in a guest a copy of a local file or directory.
func (c *Client) CopyToGuest(ctx context.Context, local string, to *coppicev1.GuestPath) error {
	r, w := io.Pipe()
	defer func() { _ = r.Close() }()
	go func() {
		archive := bufio.NewWriterSize(w, partBytes)
		err := tarcopy.Pack(archive, local)
		if err == nil {
			err = archive.Flush()
		}
		w.CloseWithError(err)
	}()
	_, err := c.PutGuestFile(ctx, &coppicev1.WriteGuestFileRequest{At: to, Archive: true}, r)
	return err
}

// CopyFromGuest makes a local path a copy of a file or a directory in a guest. The guest cannot have it write
// anywhere else.
func (c *Client) CopyFromGuest(ctx context.Context, from *coppicev1.GuestPath, local string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r, w := io.Pipe()
	defer func() { _ = r.Close() }()
	go func() {
		w.CloseWithError(c.GetGuestFile(ctx, &coppicev1.ReadGuestFileRequest{At: from, Archive: true}, w))
	}()
	return tarcopy.Unpack(r, local, nil)
}
