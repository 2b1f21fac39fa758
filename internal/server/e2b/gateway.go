// Package e2b lets E2B's SDKs drive sandboxes, and serves the guests' HTTP ports. It translates each request into calls
// of Coppice's own API, made with the token that the request stands for, so it decides nobody's rights itself.
//
// The SDKs use two services. One manages sandboxes, and takes an API key. The other, which E2B calls envd, runs
// commands and moves files, and takes an access token for one sandbox.
package e2b

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/lru"
)

const (
	// envdPort is the port at which the SDKs expect envd.
	envdPort = 49983
	// envdVersion tells the SDKs which features they may use.
	envdVersion = "0.6.4"

	sandboxHeader, portHeader = "E2b-Sandbox-Id", "E2b-Sandbox-Port"
)

// Host is what the gateway needs of the sandboxes' host, besides its API.
type Host interface {
	// SealingKey returns an AES key that every node of the store shares. It is nil until EnsureSealingKey is called.
	SealingKey(ctx context.Context) ([]byte, error)
	EnsureSealingKey(ctx context.Context) ([]byte, error)
	// DialPublicPort connects to a port of a running sandbox whose ports need no token.
	DialPublicPort(ctx context.Context, id string, port uint16) (net.Conn, error)
}

// Options describe a gateway.
type Options struct {
	// Server says which server to call. Its token is replaced with each caller's.
	Server client.Options
	Host   Host
	// Admit, if it is set, may refuse a call of the API by its token, before its body is read.
	Admit func(ctx context.Context, token string) error
	// Domain follows PORT-ID in the host name of a sandbox's port. The default is the one that a client has called.
	Domain string
}

type gateway struct {
	opts      Options
	api, envd *http.ServeMux
	issued    *lru.Cache[string, grant] // recent access tokens, with which URLs may have been signed
	creations *creations
	watchers  *watchers
}

// Handler returns a gateway. Its work in the background ends with ctx.
func Handler(ctx context.Context, opts Options) http.Handler {
	g := &gateway{
		opts: opts, issued: lru.New[string, grant](maxIssued, nil),
		creations: newCreations(), watchers: newWatchers(ctx),
	}
	g.api, g.envd = g.apiRoutes(), g.envdRoutes()
	return g
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	id, portText := sandboxOf(r)
	port, err := strconv.ParseUint(cmp.Or(portText, strconv.Itoa(envdPort)), 10, 16)
	switch {
	case err != nil || port == 0:
		writeError(w, invalid("a port is a number from 1 to 65535, not %.20q", portText))
	case id == "" && r.URL.Path != filesPath: // A signed URL need not name its sandbox.
		g.api.ServeHTTP(w, r)
	case port == envdPort:
		g.serveEnvd(w, r, id)
	default:
		g.servePort(w, r, id, uint16(port))
	}
}

// portHost matches PORT-ID.DOMAIN. The id must have a letter, since some machines are named after their addresses.
var portHost = regexp.MustCompile(`^(\d+)-([\d-]*[a-z][a-z\d-]*)\.`)

// sandboxOf returns the sandbox and the port that a request is for, from its host name or else from its headers.
func sandboxOf(r *http.Request) (id, port string) {
	if match := portHost.FindStringSubmatch(strings.ToLower(r.Host)); match != nil {
		return match[2], match[1]
	}
	return r.Header.Get(sandboxHeader), r.Header.Get(portHeader)
}

// domainFor returns the domain of sandboxes' host names, for the client that sent a request.
func (g *gateway) domainFor(r *http.Request) string {
	if g.opts.Domain != "" {
		return g.opts.Domain
	}
	if host, port, err := net.SplitHostPort(r.Host); err == nil && net.ParseIP(host).IsLoopback() {
		return "localhost:" + port // Every name under localhost is a loopback address.
	}
	return strings.TrimPrefix(r.Host, "api.")
}

// clientFor returns a client with a token. It refuses an empty one, with which a client would be the operator.
func (g *gateway) clientFor(token string) (*client.Client, error) {
	opts := g.opts.Server
	opts.Token = strings.TrimSpace(token)
	if opts.Token == "" {
		return nil, unauthenticated("this request needs an API key; 'coppice token create' prints one")
	}
	c, err := client.New(opts)
	if err != nil {
		return nil, unauthenticated("the API key is not one of Coppice's; 'coppice token create' prints one")
	}
	return c, nil
}
