package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"syscall"
)

// trackedConn is a connection that a change of policy may close.
type trackedConn struct {
	net.Conn
	proxy   *Proxy
	target  Target
	address netip.Addr // unset for the guest's end
	opaque  bool       // set for the guest's end of a tunnel to which no secret can be added
	// nameHidden, if set, is why the proxy cannot see which site the tunnel asks for. Proxy.mu guards it.
	nameHidden refusal
}

func (c *trackedConn) check(p Policy) error {
	if c.nameHidden != "" && !p.Rules.allowAnyName(c.target) {
		return c.nameHidden
	}
	if c.opaque && len(p.secretsFor("https", c.target)) > 0 {
		return refusal(c.target.String() + " has just been given a secret")
	}
	if !c.address.IsValid() {
		return p.Rules.check(c.target)
	}
	return p.Rules.checkAddress(c.target, c.address)
}

func (c *trackedConn) Read(b []byte) (int, error) {
	defer c.proxy.touch()
	return c.Conn.Read(b)
}

func (c *trackedConn) Write(b []byte) (int, error) {
	defer c.proxy.touch()
	return c.Conn.Write(b)
}

func (c *trackedConn) Close() error {
	c.proxy.mu.Lock()
	delete(c.proxy.open, c)
	c.proxy.mu.Unlock()
	return c.Conn.Close()
}

// track registers a connection. It checks the policy again, since that may have changed while the connection was being
// made.
func (p *Proxy) track(c *trackedConn) (*trackedConn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := c.check(p.policy); err != nil {
		return nil, errors.Join(err, c.Conn.Close())
	}
	p.open[c] = struct{}{}
	return c, nil
}

// dial resolves the name, and sends no packet to an address that is refused.
func (p *Proxy) dial(ctx context.Context, t Target) (*trackedConn, error) {
	dialer := net.Dialer{Timeout: timeout, Control: func(_, address string, _ syscall.RawConn) error {
		at, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		return p.currentPolicy().Rules.checkAddress(t, at.Addr())
	}}
	conn, err := dialer.DialContext(ctx, "tcp", t.String())
	if err != nil {
		return nil, err
	}
	return p.track(&trackedConn{
		Conn: conn, proxy: p, target: t, address: conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr(),
	})
}

func (p *Proxy) connect(w http.ResponseWriter, r *http.Request, t Target) {
	policy := p.currentPolicy()
	if err := policy.Rules.check(t); err != nil {
		p.fail(w, t, err)
		return
	}
	if len(policy.secretsFor("https", t)) > 0 {
		p.intercept(w, t)
		return
	}
	hostConn, err := p.dial(r.Context(), t)
	if err != nil {
		p.fail(w, t, err)
		return
	}
	defer func() { _ = hostConn.Close() }()
	p.recordDecision(Decision{Target: t, Allowed: true})
	guestConn, err := p.establish(w, t, true)
	if err != nil {
		return
	}
	defer func() { _ = guestConn.Close() }()
	p.relay(guestConn, hostConn)
}

// establish accepts a CONNECT request, and takes over the guest's connection.
func (p *Proxy) establish(w http.ResponseWriter, t Target, opaque bool) (*trackedConn, error) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n") // If this fails, so does the next use of the connection.
	return p.track(&trackedConn{Conn: bufferedConn{conn, buffered.Reader}, proxy: p, target: t, opaque: opaque})
}

// bufferedConn is a connection that first yields what the guest sent before its CONNECT was answered.
type bufferedConn struct {
	net.Conn
	in *bufio.Reader
}

func (c bufferedConn) Read(b []byte) (int, error) {
	if c.in.Buffered() > 0 {
		return c.in.Read(b)
	}
	return c.Conn.Read(b)
}

// intercept terminates the guest's TLS at the proxy, so that secrets can be added to each request.
func (p *Proxy) intercept(w http.ResponseWriter, t Target) {
	config, err := p.tlsConfigFor(t)
	if err != nil {
		p.fail(w, t, err)
		return
	}
	guestConn, err := p.establish(w, t, false)
	if err != nil {
		return
	}
	p.serveRequests(guestConn, config, t)
}

// tlsConfigFor returns the configuration with which the proxy answers a guest's TLS in a target's name.
func (p *Proxy) tlsConfigFor(t Target) (*tls.Config, error) {
	certificate, err := p.authority.issue(t.Host)
	checkName := func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		err := t.checkName(hello)
		if err != nil {
			p.recordDecision(Decision{Target: t, Reason: err.Error()})
		}
		return nil, err
	}
	return &tls.Config{Certificates: []tls.Certificate{certificate}, GetConfigForClient: checkName}, err
}

// serveRequests forwards each request in a tunnel to its target. The configuration is nil for plain HTTP.
func (p *Proxy) serveRequests(guestConn net.Conn, config *tls.Config, t Target) {
	var l net.Listener = &singleConnListener{Conn: guestConn, closed: make(chan struct{})}
	scheme := "http"
	if config != nil {
		l, scheme = tls.NewListener(l, config), "https"
	}
	p.serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { p.forward(w, r, scheme, t) }))
}

// singleConnListener is a connection, and a listener that accepts it once.
type singleConnListener struct {
	net.Conn
	accepted bool
	closing  sync.Once
	closed   chan struct{}
}

func (c *singleConnListener) Accept() (net.Conn, error) {
	if !c.accepted {
		c.accepted = true
		return c, nil
	}
	<-c.closed
	return nil, net.ErrClosed
}

func (c *singleConnListener) Addr() net.Addr { return c.LocalAddr() }

func (c *singleConnListener) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return c.Conn.Close()
}
