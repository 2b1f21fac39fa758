// Package ask is how the processes that serve a machine's devices are called: on a Unix socket, a byte of greeting and then
// one JSON value each way.
package ask

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/internal/socket"
)

// ErrNoAnswer means that the other process closed the connection first.
var ErrNoAnswer = errors.New("the process that serves it has ended")

// ErrSilent means that the other process did not take the call, so the request has had no effect.
var ErrSilent = errors.New("the process that serves it does not answer, and may be stopped; 'coppice attachments' gives its pid")

const greetingTime = 10 * time.Second

type answer[T any] struct {
	Result T
	Error  *wire.Error
}

// Call sends a request to a socket, and returns what Answer gave. An error keeps its text, and its kind among the engine's.
func Call[T any](ctx context.Context, dir, name string, request any) (result T, err error) {
	conn, err := socket.Dial(ctx, dir, name)
	if err != nil {
		return result, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var a answer[T]
	silent := time.AfterFunc(greetingTime, func() { _ = conn.Close() })
	if _, err = conn.Read(make([]byte, 1)); !silent.Stop() {
		return result, ErrSilent
	} else if err == nil {
		err = json.NewEncoder(conn).Encode(request)
	}
	if err == nil {
		err = json.NewDecoder(conn).Decode(&a)
	}
	if err != nil && ctx.Err() != nil {
		return result, ctx.Err()
	} else if err != nil {
		return result, fmt.Errorf("%w (%w)", ErrNoAnswer, err)
	}
	return a.Result, a.Error.Err()
}

// Answer serves one Call, and closes the connection. The context that it passes on ends if the caller goes.
func Answer[R, T any](ctx context.Context, conn net.Conn, serve func(context.Context, R) (T, error)) error {
	defer conn.Close()
	if _, err := io.WriteString(conn, "\n"); err != nil {
		return err
	}
	var request R
	silent := time.AfterFunc(time.Minute, func() { _ = conn.Close() })
	err := json.NewDecoder(conn).Decode(&request)
	if silent.Stop(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, conn)
		cancel()
	}()
	result, err := serve(ctx, request)
	return json.NewEncoder(conn).Encode(answer[T]{result, wire.NewError(err)})
}
