// Package client calls a server's control API: through the socket in its data directory, or over the
// network with a token. The requests and responses are in api/v1, and errors carry Connect codes.
package client

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/socket"
)

// Options say which server to call, and as whom.
type Options struct {
	// DataDir is that of a server on this machine. It is used if there is no Server.
	DataDir string
	// Server is a URL, such as https://host:7070. It needs a Token.
	Server string
	// Token limits the client to what it covers. Through DataDir, a client with none may do anything.
	Token string
	// Tenant is the one that an administrator works in. The default is the token's own.
	Tenant string
	// CA is PEM certificates to trust in place of the system's.
	CA []byte
	// Insecure allows a token to go to another machine without TLS.
	Insecure bool
}

// Client is safe for concurrent use.
type Client struct {
	coppicev1.DiskServiceClient
	coppicev1.NodeServiceClient
	coppicev1.AccessServiceClient

	transport *http.Transport
}

// DialError means that no server could be reached, so the request had no effect.
type DialError struct{ error }

func (e DialError) Unwrap() error { return e.error }

var plainWord = regexp.MustCompile(`^[\w-]*$`)

// New returns a client. It connects when it is first used.
func New(opts Options) (*Client, error) {
	if opts.Token = strings.TrimSpace(opts.Token); !plainWord.MatchString(opts.Token + opts.Tenant) {
		return nil, errors.New("a token, and a tenant's name, hold only letters, digits, '_' and '-'")
	}
	// HTTP/2, so that a server can refuse an import while the client is still sending.
	transport := &http.Transport{
		Protocols: new(http.Protocols), DisableCompression: true, TLSHandshakeTimeout: dialPatience,
		HTTP2: &http.HTTP2Config{MaxReadFrameSize: 1 << 20, SendPingTimeout: time.Minute},
	}
	transport.Protocols.SetHTTP2(true)
	transport.Protocols.SetUnencryptedHTTP2(true)
	base, dial := "http://localhost", func(ctx context.Context, _, _ string) (net.Conn, error) { // only a name
		return socket.Dial(ctx, opts.DataDir, socket.Control)
	}
	if opts.Server != "" {
		var err error
		if base, err = opts.serverURL(); err != nil {
			return nil, err
		} else if transport.TLSClientConfig, err = opts.tlsConfig(); err != nil {
			return nil, err
		}
		dial = (&net.Dialer{Timeout: dialPatience}).DialContext
	}
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, DialError{err}
		}
		return conn, nil
	}

	c, plain := caller{transport, opts}, connect.WithAcceptCompression("gzip", nil, nil)
	return &Client{
		coppicev1.NewDiskServiceClient(c, base, plain), coppicev1.NewNodeServiceClient(c, base, plain),
		coppicev1.NewAccessServiceClient(c, base, plain), transport,
	}, nil
}

const dialPatience = 15 * time.Second

// Close closes the connections that are not in use.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

func (o Options) serverURL() (string, error) {
	u, err := url.Parse(strings.TrimSpace(o.Server))
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.User != nil || u.RawQuery != "":
		return "", errors.New("a server's URL is like https://host:7070")
	case u.Scheme == "http" && !o.Insecure && !socket.IsLoopback(u.Hostname()):
		return "", fmt.Errorf("the token would go to %s in the clear; use https://, or pass --insecure", u.Hostname())
	}
	return strings.TrimRight(u.String(), "/"), nil
}

func (o Options) tlsConfig() (*tls.Config, error) {
	if o.CA == nil {
		return &tls.Config{}, nil
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(o.CA) {
		return nil, errors.New("the CA file holds no PEM certificate")
	}
	return &tls.Config{RootCAs: roots}, nil
}

// caller says who is calling in each request. It follows no redirect, so the token goes nowhere else.
type caller struct {
	transport *http.Transport
	opts      Options
}

func (c caller) Do(r *http.Request) (*http.Response, error) {
	if c.opts.Token != "" {
		r.Header.Set("Authorization", "Bearer "+c.opts.Token)
	}
	if c.opts.Tenant != "" {
		r.Header.Set(coppicev1.TenantHeader, c.opts.Tenant)
	}
	return c.transport.RoundTrip(r)
}
