// Package egress is a sandbox's only way out: an HTTP proxy that refuses what no rule allows, and adds secrets.
//
// What must hold:
//   - A name is resolved only once a rule allows it, and each address is decided on as it is dialled.
//   - A host is asked only for the site that was allowed, as far as that is sent unencrypted.
//   - Every open connection is one that the present policy allows.
//   - A secret goes only to its own host, over verified TLS or loopback, and is in no log or error.
package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"
)

const (
	maxConnections = 256
	maxDecisions   = 100
	// Requests beyond this rate per second are delayed, so that a guest cannot flood the log.
	requestRate, requestBurst = 200, 1000
	timeout                   = 30 * time.Second
)

// Policy is what a proxy allows and adds.
type Policy struct {
	Rules   Rules
	Secrets []Secret
}

// Decision is what became of one request or tunnel.
type Decision struct {
	Time              time.Time
	Target            Target
	Allowed, Brokered bool
	Reason            string
}

// Proxy serves one sandbox.
type Proxy struct {
	authority *Authority
	log       *slog.Logger
	upstream  *http.Transport
	limiter   *rate.Limiter
	closed    context.Context
	close     context.CancelFunc
	lastUsed  atomic.Pointer[time.Time]

	mu        sync.Mutex
	policy    Policy
	open      map[*trackedConn]struct{}
	decisions []Decision
}

// Serve runs a proxy in the background, until it is closed.
func Serve(l net.Listener, policy Policy, authority *Authority, log *slog.Logger) *Proxy {
	p := &Proxy{
		authority: authority,
		log:       log,
		limiter:   rate.NewLimiter(requestRate, requestBurst),
		policy:    policy,
		open:      map[*trackedConn]struct{}{},
	}
	p.closed, p.close = context.WithCancel(context.Background())
	p.upstream = &http.Transport{
		TLSHandshakeTimeout: timeout, IdleConnTimeout: timeout, MaxIdleConns: 16, MaxResponseHeaderBytes: 256 << 10,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			t, err := ParseTarget(address)
			if err != nil {
				return nil, err
			}
			return p.dial(ctx, t)
		},
	}
	p.touch()
	go p.serve(netutil.LimitListener(l, maxConnections), http.HandlerFunc(p.handle))
	return p
}

// discardLog discards the log of net/http, whose text the guest could choose.
var discardLog = log.New(io.Discard, "", 0)

func (p *Proxy) serve(l net.Listener, handler http.Handler) {
	server := &http.Server{
		Handler: handler, ErrorLog: discardLog, BaseContext: func(net.Listener) context.Context { return p.closed },
		ReadHeaderTimeout: timeout, IdleTimeout: 4 * timeout, MaxHeaderBytes: 64 << 10,
	}
	defer context.AfterFunc(p.closed, func() { _ = server.Close() })()
	_ = server.Serve(l) // Serve returns when the listener is closed.
	_ = server.Close()
}

// SetPolicy closes the connections that the new policy does not allow, and the tunnels that would go without a secret.
func (p *Proxy) SetPolicy(policy Policy) {
	p.mu.Lock()
	p.policy = policy
	var refused []*trackedConn
	for c := range p.open {
		if c.check(policy) != nil {
			refused = append(refused, c)
		}
	}
	p.mu.Unlock()
	for _, c := range refused {
		_ = c.Close()
		if c.address.IsValid() && p.closed.Err() == nil {
			p.recordDecision(Decision{
				Target: c.target, Reason: "a connection was closed, since the rules have changed",
			})
		}
	}
}

// Close ends every connection.
func (p *Proxy) Close() {
	p.close()
	p.SetPolicy(Policy{})
}

// LastUsed returns when data last went to or came from a host.
func (p *Proxy) LastUsed() time.Time { return *p.lastUsed.Load() }

func (p *Proxy) touch() { p.lastUsed.Store(new(time.Now())) }

// Decisions returns the latest decisions, oldest first.
func (p *Proxy) Decisions() []Decision {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.decisions)
}

func (p *Proxy) currentPolicy() Policy {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.policy
}

func (p *Proxy) recordDecision(d Decision) {
	d.Time = time.Now()
	p.log.Info("egress", "target", d.Target.String(), "allowed", d.Allowed, "brokered", d.Brokered, "reason", d.Reason)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.decisions = append(p.decisions[max(0, len(p.decisions)+1-maxDecisions):], d)
}

// fail answers a request that was refused, or whose host could not be reached.
func (p *Proxy) fail(w http.ResponseWriter, t Target, err error) {
	d := Decision{Target: t, Allowed: true, Reason: strings.ToValidUTF8(fmt.Sprintf("%.300s", err), "?")}
	status := http.StatusBadGateway
	if refused, ok := errors.AsType[refusal](err); ok {
		d.Allowed, d.Reason, status = false, string(refused), http.StatusForbidden
	}
	p.recordDecision(d)
	http.Error(w, "the sandbox's proxy: "+d.Reason, status)
}

func (p *Proxy) handle(w http.ResponseWriter, r *http.Request) {
	t, err := ParseTarget(r.URL.Host)
	if r.URL.Scheme == "http" && r.URL.Port() == "" {
		t.Port = httpPort
	}
	switch {
	case err != nil || r.Method != http.MethodConnect && r.URL.Scheme != "http" && r.URL.Scheme != "https":
		http.Error(w, "the sandbox's proxy takes CONNECT, and requests for http and https URLs", http.StatusBadRequest)
	case r.Method != http.MethodConnect:
		p.forward(w, r, r.URL.Scheme, t)
	case p.limiter.Wait(r.Context()) == nil:
		p.connect(w, r, t)
	}
}

// forward sends one request on. It goes to the target and names it, whatever its own Host header says.
func (p *Proxy) forward(w http.ResponseWriter, r *http.Request, scheme string, t Target) {
	if p.limiter.Wait(r.Context()) != nil {
		return
	}
	policy := p.currentPolicy()
	secrets := policy.secretsFor(scheme, t)
	if err := errors.Join(policy.Rules.check(t), secrets.check(r)); err != nil {
		p.fail(w, t, err)
		return
	}
	(&httputil.ReverseProxy{
		Transport: p.upstream, ErrorLog: discardLog, FlushInterval: -1,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme = scheme
			r.Out.URL.Host = t.String()
			r.Out.URL.RawQuery = r.In.URL.RawQuery
			r.Out.Host = t.hostHeader(scheme)
			dropProtocolUpgrade(r.Out.Header)
			secrets.addTo(r.Out)
		},
		ModifyResponse: func(response *http.Response) error {
			if err := secrets.maskResponse(response); err != nil {
				return err
			}
			p.recordDecision(Decision{Target: t, Allowed: true, Brokered: len(secrets) > 0})
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { p.fail(w, t, secrets.maskError(err)) },
	}).ServeHTTP(secrets.withoutInterim(w), r)
}

func (t Target) hostHeader(scheme string) string {
	if scheme == "http" && t.Port == httpPort || scheme == "https" && t.Port == httpsPort {
		return strings.TrimSuffix(t.String(), fmt.Sprint(":", t.Port))
	}
	return t.String()
}
