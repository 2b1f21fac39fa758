package client_test

import (
	"context"
	"net"
	"net/http"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func TestAServerThatResetsItsConnectionIsUnavailable(t *testing.T) {
	type connKey struct{}
	url, l := listen(t)
	begun := make(chan struct{})
	server := &http.Server{
		Protocols: new(http.Protocols),
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, c)
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == coppicev1.DiskServiceExportProcedure {
				w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
				_, _ = w.Write(make([]byte, 5)) // an empty message
				w.(http.Flusher).Flush()
				<-begun
			}
			conn := r.Context().Value(connKey{}).(*net.TCPConn)
			_, _ = conn.SetLinger(0), conn.Close()
		}),
	}
	server.Protocols.SetUnencryptedHTTP2(true)
	go func() { _ = server.Serve(l) }()
	c := dial(t, url)

	_, err := c.Flush(t.Context(), &coppicev1.FlushRequest{})
	require.Equal(t, connect.CodeUnavailable, connect.CodeOf(err), err)

	stream := must(c.Export(t.Context(), &coppicev1.ExportRequest{}))
	require.True(t, stream.Receive())
	close(begun)
	require.False(t, stream.Receive())
	require.Equal(t, connect.CodeUnavailable, connect.CodeOf(stream.Err()), stream.Err())
}
