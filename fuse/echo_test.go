package fuse

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAPauseGivesUpOnAChildWhoseCallNeverReturns(t *testing.T) {
	var e echo
	e.childMu.Lock() // A call holds this while it waits for the server.
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	paused := make(chan error, 1)
	go func() { paused <- e.pause(ctx) }()
	select {
	case err := <-paused:
		require.ErrorIs(t, err, context.DeadlineExceeded)
	case <-time.After(time.Minute):
		t.Fatal("the pause is still waiting for the child")
	}

	e.childMu.Unlock()
	require.ErrorIs(t, e.raise(&event{}), errEchoPaused, "no further call is made")
	require.NoError(t, e.pause(t.Context()))
	e.resume()
	require.False(t, e.isStopped())
}
