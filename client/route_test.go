package client_test

import (
	"encoding/pem"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
)

// counting counts the API's calls, and not the checks of a route.
func counting(calls *atomic.Int64, next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/healthz" {
			calls.Add(1)
		}
		next.ServeHTTP(w, r)
	}
}

// naming answers as a node that has forwarded each request to a route.
func naming(route string, next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(coppicev1.RouteHeader, route)
		next.ServeHTTP(w, r)
	}
}

func TestAClientCallsTheRouteThatItHasLearntUntilThatFails(t *testing.T) {
	for name, fault := range map[string]http.HandlerFunc{
		"a lost answer": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"no leader":     func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"a cluster that has left the fleet": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("WWW-Authenticate", "Bearer")
			w.WriteHeader(http.StatusUnauthorized)
		},
	} {
		e, leader := newLeader(t)
		var forwarded, direct atomic.Int64
		var faulty atomic.Bool
		home := serve(t, counting(&direct, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if faulty.Load() {
				leader.ServeHTTP(httptest.NewRecorder(), r)
				fault(w, r)
			} else {
				leader.ServeHTTP(w, r)
			}
		})))
		c := dial(t, serve(t, counting(&forwarded, naming(home, leader))))
		require.Eventually(t, func() bool {
			must(c.ListDisks(t.Context(), &coppicev1.ListDisksRequest{}))
			return direct.Load() > 0
		}, time.Minute, time.Millisecond)
		before := forwarded.Load()
		must(c.CreateDisk(t.Context(), &coppicev1.CreateDiskRequest{Name: "a"}))
		require.NoError(t, must(c.DialMount(t.Context())).Close())
		require.Equal(t, before, forwarded.Load())

		faulty.Store(true)
		_, err := c.CreateDisk(t.Context(), &coppicev1.CreateDiskRequest{Name: "b"})
		require.NoError(t, err, name)
		require.Len(t, must(e.Disks(t.Context())), 2, name)
	}
}

func redirecting(route string, bodyBytes *atomic.Int64) http.HandlerFunc {
	return naming(route, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength < 0 {
			bodyBytes.Add(must(io.Copy(io.Discard, r.Body)))
		}
		w.WriteHeader(http.StatusTemporaryRedirect)
		_, _ = io.WriteString(w, `{"code": "failed_precondition", "message": "not in this region"}`)
	}))
}

func TestAStreamIsNotSentToANodeThatRedirects(t *testing.T) {
	e, leader := newLeader(t)
	must(e.Create(t.Context(), "a", engine.CreateOptions{}))
	var streamed atomic.Int64
	stream := must(dial(t, serve(t, redirecting(serve(t, leader.ServeHTTP), &streamed))).WriteFile(t.Context()))
	require.NoError(t, stream.Send(&coppicev1.WriteFileRequest{Disk: "a", Path: []byte("f"), End: true}))
	must(stream.CloseAndReceive())
	require.Zero(t, streamed.Load())
}

func TestATokenFollowsNoRouteInClearOrToAHostThatTheCADoesNotVouchFor(t *testing.T) {
	var reached atomic.Int64
	startTLS := func(handler http.Handler) *httptest.Server {
		server := httptest.NewUnstartedServer(handler)
		server.EnableHTTP2 = true
		server.StartTLS()
		t.Cleanup(server.Close)
		return server
	}
	// The certificate of test servers is for 127.0.0.1, and not for localhost.
	misnamed := strings.Replace(startTLS(counting(&reached, http.NotFoundHandler())).URL, "127.0.0.1", "localhost", 1)
	for _, route := range []string{serve(t, counting(&reached, http.NotFoundHandler())), misnamed, "no URL"} {
		given := startTLS(redirecting(route, new(atomic.Int64)))
		ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: given.Certificate().Raw})
		c := must(client.New(client.Options{Server: given.URL, Token: "secret", CA: ca, Insecure: true}))
		_, err := c.ListDisks(t.Context(), &coppicev1.ListDisksRequest{})
		require.Equal(t, connect.CodeFailedPrecondition, connect.CodeOf(err), "%s: %v", route, err)
		_, err = c.DialMount(t.Context())
		require.ErrorContains(t, err, "not in this region", route)
		c.Close()
	}
	require.Zero(t, reached.Load())
}
