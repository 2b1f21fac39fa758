package e2b

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"strings"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/protocol/e2bkey"
)

// trafficHeader holds the sandbox's traffic access token, an API key or a token. The guest never sees it.
const trafficHeader = "E2b-Traffic-Access-Token"

// servePort passes an HTTP request or a WebSocket on to a port in a guest.
func (g *gateway) servePort(w http.ResponseWriter, r *http.Request, name string, port uint16) {
	conn, err := g.dialPort(r.Context(), strings.TrimSpace(r.Header.Get(trafficHeader)), name, port)
	if connect.CodeOf(err) == connect.CodeFailedPrecondition {
		err = failure(connect.CodeUnavailable, "the port is not open: %s", messageOf(err))
	}
	if err != nil {
		writeError(w, err)
		return
	}
	defer conn.Close()
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", "guest", r.In.URL.RawQuery
			r.SetXForwarded()
			for _, header := range []string{trafficHeader, sandboxHeader, portHeader} {
				r.Out.Header.Del(header)
			}
		},
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return conn, nil },
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 1 << 20,
		},
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0), // What a guest's server does wrong is not for the operator's log.
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			writeStatus(w, http.StatusBadGateway, "the server on the port has not answered: "+err.Error())
		},
	}
	proxy.ServeHTTP(w, r)
}

func (g *gateway) dialPort(ctx context.Context, credential, name string, port uint16) (_ net.Conn, err error) {
	if credential == "" {
		conn, err := g.opts.Host.DialPublicPort(ctx, name, port)
		if connect.CodeOf(err) == connect.CodeUnauthenticated {
			err = unauthenticated("a sandbox's port needs its traffic access token in the header " + trafficHeader)
		}
		return conn, err
	}
	granted := grant{Token: e2bkey.Token(credential), Name: name}
	if !strings.HasPrefix(granted.Token, errs.TokenPrefix) {
		if granted, err = g.unseal(ctx, credential, name, forPorts); err != nil {
			return nil, err
		}
	}
	c, _, err := g.redeem(ctx, granted)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	return c.DialSandbox(ctx, name, port)
}
