// Package rpc holds what Coppice's Connect services and clients share: the mapping of errors, strict decoding,
// and the age of a request that is sent again.
package rpc

import (
	"context"

	"connectrpc.com/connect"
)

// MapErrors is an interceptor that passes every handler's error through a function, even when the error is nil.
type MapErrors func(context.Context, error) error

// WrapUnary is part of connect.Interceptor.
func (mapped MapErrors) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		response, err := next(ctx, request)
		return response, mapped(ctx, err)
	}
}

// WrapStreamingHandler is part of connect.Interceptor.
func (mapped MapErrors) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		return mapped(ctx, next(ctx, conn))
	}
}

// WrapStreamingClient is part of connect.Interceptor.
func (MapErrors) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}
