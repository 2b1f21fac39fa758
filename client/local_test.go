package client

import (
	"context"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/socket"
)

func TestALocalCallOutwaitsASlowServerButNotAFrozenOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		freezes, conns := time.Now().Add(time.Hour), socket.NewQueue()
		server := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/healthz" || time.Now().After(freezes) {
				<-t.Context().Done()
			}
		})}
		go func() { _ = server.Serve(conns) }()
		defer func() { require.NoError(t, server.Close()) }()
		c, err := New(Options{})
		require.NoError(t, err)
		c.caller.local.DialContext = func(context.Context, string, string) (net.Conn, error) {
			near, far := net.Pipe()
			conns.Put(far)
			return near, nil
		}

		_, err = c.Flush(t.Context(), &coppicev1.FlushRequest{})
		require.ErrorIs(t, err, errUnresponsive)
		require.WithinRange(t, time.Now(), freezes, freezes.Add(pingAfter+longTimeout))
	})
}
