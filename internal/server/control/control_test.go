package control_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/control"
)

// withoutMounts is a node that has nothing to unmount.
type withoutMounts struct{ control.Node }

func (withoutMounts) Removing(_ string, _ engine.Ref, remove func() error) error { return remove() }

func serve(t *testing.T) *httptest.Server {
	e, err := engine.Open(t.TempDir(), engine.Options{})
	require.NoError(t, err)
	server := httptest.NewServer(control.Handler(e, withoutMounts{}))
	t.Cleanup(func() {
		server.Close()
		require.NoError(t, e.Close())
	})
	return server
}

func TestPlainJSONWorksAsFromCurl(t *testing.T) {
	server := serve(t)
	for _, call := range []struct {
		method, body string
		status       int
		answer       string
	}{
		{"CreateDisk", `{"name": "a"}`, http.StatusOK, `"files"`},
		{"CreateCheckpoint", `{"disk": "a", "name": "c1"}`, http.StatusOK, `"c1"`},
		{"CreateBranch", `{"source": "a@c1", "name": "b"}`, http.StatusOK, `"a@c1"`},
		{"CreateBranch", `{"source": "a@c1", "name": "b"}`, http.StatusConflict, "already_exists"},
		{"CreateBranch", `{"source": "a@", "name": "c"}`, http.StatusBadRequest, "names no checkpoint"},
		{"CreateBranch", `{"source": "a", "name": "c", "count": 2000000000}`, http.StatusBadRequest, "1 to 10000"},
		{"CreateCheckpoint", `{"disk": "absent"}`, http.StatusNotFound, "not_found"},
		{"CreateDisk", `{"name": "c", "kind": "tape"}`, http.StatusBadRequest, "not a kind of disk"},
		{
			"CreateDisk", `{"name": "` + strings.Repeat("x", control.MaxMessage) + `"}`, http.StatusTooManyRequests,
			"larger than",
		},
	} {
		response, err := server.Client().Post(server.URL+"/coppice.v1.DiskService/"+call.method,
			"application/json", strings.NewReader(call.body))
		require.NoError(t, err)
		answer, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		require.Contains(t, string(answer), call.answer)
		require.Equal(t, call.status, response.StatusCode)
	}
}

func TestAnImportThatStopsEarlyMakesNoDisk(t *testing.T) {
	server := serve(t)
	client := coppicev1.NewDiskServiceClient(server.Client(), server.URL)
	stream, err := client.ImportDisk(t.Context())
	require.NoError(t, err)
	require.NoError(t, stream.Send(&coppicev1.ImportDiskRequest{
		Step: &coppicev1.ImportDiskRequest_Disk{Disk: &coppicev1.CreateDiskRequest{Name: "a"}},
	}))
	_, err = stream.CloseAndReceive()
	require.Equal(t, connect.CodeInvalidArgument, connect.CodeOf(err))
	list, err := client.ListDisks(t.Context(), &coppicev1.ListDisksRequest{})
	require.NoError(t, err)
	require.Empty(t, list.GetDisks())
}

type stuckNode struct {
	control.Node
	asked func()
}

func (n stuckNode) Mount(ctx context.Context, _ *coppicev1.Mount) (*coppicev1.Mount, error) {
	n.asked()
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestARequestThatAStopCutsShortIsWorthSendingAgain(t *testing.T) {
	e, err := engine.Open(t.TempDir(), engine.Options{})
	require.NoError(t, err)
	server := httptest.NewServer(control.Handler(e, stuckNode{asked: func() { assert.NoError(t, e.Close()) }}))
	defer server.Close()
	_, err = coppicev1.NewNodeServiceClient(server.Client(), server.URL).Mount(t.Context(), &coppicev1.MountRequest{})
	require.Equal(t, connect.CodeUnavailable, connect.CodeOf(err), err)
}
