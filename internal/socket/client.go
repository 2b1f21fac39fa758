package socket

import (
	"context"
	"net"
	"net/http"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Client calls the control API of the server that holds a data directory.
type Client struct {
	coppicev1.DiskServiceClient
	coppicev1.NodeServiceClient
}

// DialError means that no server could be reached.
type DialError struct{ error }

func (e DialError) Unwrap() error { return e.error }

// NewClient returns a client. It connects when it is first used.
func NewClient(dataDir string) Client {
	// HTTP/2, so that a server can refuse an import while the client is still sending.
	transport := &http.Transport{
		Protocols: new(http.Protocols), DisableCompression: true, HTTP2: &http.HTTP2Config{MaxReadFrameSize: 1 << 20},
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := Dial(ctx, dataDir, Control)
			if err != nil {
				return nil, DialError{err}
			}
			return conn, nil
		},
	}
	transport.Protocols.SetUnencryptedHTTP2(true)
	const url = "http://localhost" // only a name; every connection goes to the socket
	client, plain := &http.Client{Transport: transport}, connect.WithAcceptCompression("gzip", nil, nil)
	return Client{coppicev1.NewDiskServiceClient(client, url, plain), coppicev1.NewNodeServiceClient(client, url, plain)}
}
