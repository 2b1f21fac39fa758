package client

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/coppicefs/coppice/internal/backoff"
)

// Small calls on the socket use HTTP/1.1, whose fewer wake-ups save a quarter of a checkpoint's time.

var errFrozen = errors.New("it has stopped answering, so the request may or may not take effect")

// isSmall is for a request that has been sent whole before any refusal can close its connection.
func isSmall(r *http.Request) bool { return !isStream(r) && r.ContentLength <= 16<<10 }

// callLocally has no pings, so while a call goes on it asks now and then whether the server does.
func (c *caller) callLocally(r *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(r.Context())
	defer cancel(nil)
	defer time.AfterFunc(pingAfter, func() {
		for ctx.Err() == nil && !c.isFrozen(ctx) {
			_ = backoff.Sleep(ctx, pingAfter) // The loop checks ctx.
		}
		cancel(errFrozen)
	}).Stop()
	return readWhole(c.local.RoundTrip(c.addressTo(c.servers[0], r.WithContext(ctx))))
}

func (c *caller) isFrozen(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, longPatience)
	defer cancel()
	probe, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/healthz", nil) // which is well formed
	if response, err := c.local.RoundTrip(probe); err == nil {
		_ = response.Body.Close() // any answer will do
	}
	return ctx.Err() != nil
}
