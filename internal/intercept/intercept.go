// Package intercept holds what every Connect service does around its handlers.
package intercept

import (
	"context"

	"connectrpc.com/connect"
)

// Errors is an interceptor that maps every handler's error, a nil one too.
type Errors func(context.Context, error) error

// WrapUnary is part of connect.Interceptor.
func (mapped Errors) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		response, err := next(ctx, request)
		return response, mapped(ctx, err)
	}
}

// WrapStreamingHandler is part of connect.Interceptor.
func (mapped Errors) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		return mapped(ctx, next(ctx, conn))
	}
}

// WrapStreamingClient is part of connect.Interceptor.
func (Errors) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}
