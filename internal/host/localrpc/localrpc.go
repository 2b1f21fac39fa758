// Package localrpc carries calls between Coppice's processes on one machine, as Connect over a Unix socket.
//
// The messages are plain Go structs, sent as JSON, and are no part of the public API. An error keeps its text, and
// still matches its kind in package vfs. A daemon may outlive the release that started it, so add
// methods and fields, and change none.
package localrpc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/internal/socket"
)

// ErrDisconnected means that the other process closed the connection before it answered.
var ErrDisconnected = errors.New("the process that serves it has ended")

// ErrUnresponsive means that the other process did not answer in time. The request was not sent, and has no effect.
var ErrUnresponsive = errors.New(
	"the process that serves it does not answer, and may be stopped; 'coppice attachments' or 'ps' gives its pid")

const (
	// pingTimeout is how long a caller waits for a sign of life.
	pingTimeout = 10 * time.Second
	// idleTimeout is how long a server waits for a request on an open connection.
	idleTimeout = time.Minute
)

// Method is the path of a procedure, such as "/coppice.local.Attachment/Detach", with the types of its messages.
type Method[Request, Response any] string

// ping is answered by every Server.
const ping Method[struct{}, struct{}] = "/coppice.local.Process/Ping"

// Call calls the method on the socket of that name in dir. If it cannot connect, the error wraps the system's.
//
// It pings first. A process that is stopped would otherwise find the request when it continues, and carry it out long
// after the caller was told that it had failed.
func (m Method[Request, Response]) Call(ctx context.Context, dir, name string, request Request) (Response, error) {
	var none Response
	transport := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := socket.Dial(ctx, dir, name)
		if err != nil {
			return nil, dialError{err}
		}
		return conn, nil
	}}
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport}

	pingCtx, cancel := context.WithTimeoutCause(ctx, pingTimeout, ErrUnresponsive)
	defer cancel()
	if _, err := ping.send(pingCtx, client, struct{}{}); err != nil {
		return none, err
	}
	return m.send(ctx, client, request)
}

func (m Method[Request, Response]) send(ctx context.Context, client *http.Client, request Request) (Response, error) {
	procedure := connect.NewClient[Request, Response](
		client,
		"http://localhost"+string(m),
		connect.WithCodec(jsonCodec{}),
	)
	response, err := procedure.CallUnary(ctx, connect.NewRequest(&request))
	if err != nil {
		var none Response
		return none, decodeError(ctx, err)
	}
	return *response.Msg, nil
}

// Handle has a server answer the method. The handler's context ends if the caller disconnects.
func (m Method[Request, Response]) Handle(s *Server, handle func(context.Context, Request) (Response, error)) {
	unary := func(ctx context.Context, request *Request) (*Response, error) {
		response, err := handle(ctx, *request)
		if err != nil {
			return nil, encodeError(err)
		}
		return &response, nil
	}
	s.mux.Handle(string(m), connect.NewUnaryHandlerSimple(string(m), unary, connect.WithCodec(jsonCodec{})))
}

// Server answers the methods that have been given to it with Handle. Its zero value is ready to use.
type Server struct {
	// OnConnection, if set, is called with 1 when a connection opens and with -1 when it closes.
	OnConnection func(change int)

	mux http.ServeMux
}

// HandleHTTP has a server answer the procedures under a path with a handler of another kind.
func (s *Server) HandleHTTP(path string, handler http.Handler) { s.mux.Handle(path, handler) }

// Listen creates or replaces a socket that only its owner may use. Closing the listener leaves the socket's path, since
// another process may have inherited the socket.
func Listen(ctx context.Context, dir, name string) (*net.UnixListener, error) {
	f, err := socket.ListenForChild(ctx, dir, name)
	if err != nil {
		return nil, err
	}
	return descriptor.Listener(f)
}

// Serve answers calls until the listener is closed, and returns once the last connection has closed too.
// The end of ctx ends the handlers' contexts, but not Serve.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	ping.Handle(s, func(context.Context, struct{}) (struct{}, error) { return struct{}{}, nil })
	var open sync.WaitGroup
	defer open.Wait()
	count := func(change int) {
		if s.OnConnection != nil {
			s.OnConnection(change)
		}
		open.Add(change)
	}
	server := &http.Server{
		Handler: &s.mux, ReadHeaderTimeout: idleTimeout, IdleTimeout: idleTimeout,
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				count(1)
			case http.StateClosed:
				count(-1)
			}
		},
	}
	if err := server.Serve(l); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// dialError marks a failure to connect, so that it can be told from a connection that broke.
type dialError struct{ error }

// encodeError sends a handler's error as a detail, which keeps its kind.
func encodeError(err error) error {
	message := wire.NewError(err)
	detail, detailErr := connect.NewErrorDetail(message)
	if detailErr != nil {
		return detailErr
	}
	encoded := connect.NewError(connect.CodeUnknown, errors.New(message.GetMessage()))
	encoded.AddDetail(detail)
	return encoded
}

// decodeError returns the handler's error, or says why the call did not reach the handler or return from it.
func decodeError(ctx context.Context, err error) error {
	if answer, ok := errors.AsType[*connect.Error](err); ok && connect.IsWireError(err) {
		for _, detail := range answer.Details() {
			value, _ := detail.Value() // A detail of an unknown type is not the handler's error.
			if message, ok := value.(*wire.Error); ok {
				return message.Err()
			}
		}
		return err
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if failed, ok := errors.AsType[dialError](err); ok {
		return failed.error
	}
	return fmt.Errorf("%w (%v)", ErrDisconnected, err) //nolint:errorlint // Its errno must not pass for a dial's.
}

// jsonCodec replaces Connect's, which takes only protocol buffers.
type jsonCodec struct{}

func (jsonCodec) Name() string                             { return "json" }
func (jsonCodec) Marshal(message any) ([]byte, error)      { return json.Marshal(message) }
func (jsonCodec) Unmarshal(data []byte, message any) error { return json.Unmarshal(data, message) }
