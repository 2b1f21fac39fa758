package client

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/coppicefs/coppice/internal/backoff"
)

// Small calls on the socket use HTTP/1.1, whose fewer wake-ups save a quarter of a checkpoint's time.

var errUnresponsive = errors.New("the server has stopped answering, so the request may or may not take effect")

// isSmall reports whether a request is small enough to be sent whole before a refusal can close its connection.
func isSmall(r *http.Request) bool { return !isStream(r) && r.ContentLength <= 16<<10 }

// callLocally sends a request over HTTP/1.1. That has no pings, so during a long call it probes the server's health
// from time to time.
func (c *caller) callLocally(r *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(r.Context())
	defer cancel(nil)
	defer time.AfterFunc(pingAfter, func() {
		for ctx.Err() == nil && !c.isUnresponsive(ctx) {
			_ = backoff.Sleep(ctx, pingAfter) // The loop checks ctx.
		}
		cancel(errUnresponsive)
	}).Stop()
	return readWhole(c.local.RoundTrip(c.addressTo(c.servers[0], r.WithContext(ctx))))
}

func (c *caller) isUnresponsive(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, longTimeout)
	defer cancel()
	// The URL is constant, so this cannot fail.
	probe, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/healthz", nil)
	if response, err := c.local.RoundTrip(probe); err == nil {
		_ = response.Body.Close() // Any answer shows that the server is alive.
	}
	return ctx.Err() != nil
}
