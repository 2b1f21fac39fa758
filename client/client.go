// Package client calls a server's control API: through the socket in its data directory, or over the
// network with a token. The requests and responses are in api/v1, and errors carry Connect codes.
package client

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/socket"
)

// Options say which server to call, and as whom.
type Options struct {
	// DataDir is the data directory of a server on this machine. It is used if Server is empty.
	DataDir string
	// Server is a URL, such as https://host:7070. It needs a Token. Given several, with commas between them, a call
	// tries each in turn for up to 30 seconds until one can answer, and takes effect at most once.
	// In a fleet, the client learns which cluster has its tenant, and calls that one while it can.
	Server string
	// Token limits the client to what it covers. Through DataDir, a client with none may do anything.
	Token string
	// Tenant is the tenant in which an administrator works. The default is the token's own.
	Tenant string
	// CA holds PEM certificates to trust in place of the system's.
	CA []byte
	// Insecure allows a token to go to another machine without TLS.
	Insecure bool
	// CheckAddress, if it is set, may refuse each address that is about to be dialled, once its name has been resolved.
	CheckAddress func(netip.Addr) error `json:"-"`
}

// Client is safe for concurrent use.
type Client struct {
	coppicev1.DiskServiceClient
	coppicev1.FileServiceClient
	coppicev1.NodeServiceClient
	coppicev1.AccessServiceClient
	coppicev1.ClusterServiceClient
	coppicev1.FleetServiceClient
	coppicev1.PushServiceClient
	coppicev1.SandboxServiceClient

	caller *caller
}

// DialError means that no server could be reached, so the request had no effect.
type DialError struct{ error }

func (e DialError) Unwrap() error { return e.error }

var plainWord = regexp.MustCompile(`^[\w-]*$`)

// New returns a client. It connects when it is first used.
func New(opts Options) (*Client, error) {
	opts.Token = strings.TrimSpace(opts.Token)
	if !plainWord.MatchString(opts.Token + opts.Tenant) {
		return nil, errors.New("a token, and a tenant's name, hold only letters, digits, '_' and '-'")
	}
	c, err := newCaller(opts, false)
	if err != nil {
		return nil, err
	}
	const base = "http://server" // The caller replaces this with a real server's URL.
	plain := connect.WithAcceptCompression("gzip", nil, nil)
	return &Client{
		DiskServiceClient:    coppicev1.NewDiskServiceClient(c, base, plain),
		FileServiceClient:    coppicev1.NewFileServiceClient(c, base, plain),
		NodeServiceClient:    coppicev1.NewNodeServiceClient(c, base, plain),
		AccessServiceClient:  coppicev1.NewAccessServiceClient(c, base, plain),
		ClusterServiceClient: coppicev1.NewClusterServiceClient(c, base, plain),
		FleetServiceClient:   coppicev1.NewFleetServiceClient(c, base, plain),
		PushServiceClient:    coppicev1.NewPushServiceClient(c, base, plain),
		SandboxServiceClient: coppicev1.NewSandboxServiceClient(c, base, plain),
		caller:               c,
	}, nil
}

// Server returns the URLs of the servers that the client calls, in a canonical form. It is empty for a DataDir.
func (c *Client) Server() string {
	if c.caller.opts.Server == "" {
		return ""
	}
	var urls []string
	for _, u := range c.caller.servers {
		urls = append(urls, u.String())
	}
	slices.Sort(urls)
	return strings.Join(urls, ",")
}

// Close closes the connections that are not in use.
func (c *Client) Close() {
	c.caller.close()
	if r := c.caller.route.Load(); r != nil {
		r.close()
	}
}

func (o Options) serverURLs() (servers []*url.URL, err error) {
	errMalformed := errors.New("a server's URL is like https://host:7070, with commas between several")
	for _, text := range strings.Fields(strings.ReplaceAll(o.Server, ",", " ")) {
		u, err := url.Parse(strings.TrimRight(text, "/"))
		switch {
		case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.User != nil ||
			u.RawQuery != "":
			return nil, errMalformed
		case u.Scheme == "http" && !o.Insecure && !socket.IsLoopback(u.Hostname()):
			return nil, fmt.Errorf("the token would go to %s in the clear; use https://, or pass --insecure",
				u.Hostname())
		}
		servers = append(servers, u)
	}
	if len(servers) == 0 {
		return nil, errMalformed
	}
	return servers, nil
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
