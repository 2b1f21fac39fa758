package uncached

import "context"

type onceKey struct{}

// Once marks the context of a read whose bytes nobody is likely to want again soon.
func Once(ctx context.Context) context.Context { return context.WithValue(ctx, onceKey{}, true) }

// IsOnce reports whether Once marked a context.
func IsOnce(ctx context.Context) bool { return ctx.Value(onceKey{}) != nil }
