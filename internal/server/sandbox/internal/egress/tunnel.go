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

// tracked is a connection that a change of policy may close.
type tracked struct {
	net.Conn
	proxy   *Proxy
	target  Target
	address netip.Addr // unset for the guest's end
	opaque  bool       // it is the guest's end of a tunnel, in which no secret can be added
	// nameHidden, if set, is why the proxy cannot see which site the tunnel asks for. Proxy.mu guards it.
	nameHidden refusal
}

func (c *tracked) check(p Policy) error {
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

func (c *tracked) Read(b []byte) (int, error) {
	defer c.proxy.touch()
	return c.Conn.Read(b)
}

func (c *tracked) Write(b []byte) (int, error) {
	defer c.proxy.touch()
	return c.Conn.Write(b)
}

func (c *tracked) Close() error {
	c.proxy.mu.Lock()
	delete(c.proxy.open, c)
	c.proxy.mu.Unlock()
	return c.Conn.Close()
}

// track decides again, since the policy may have changed while the connection was being made.
func (p *Proxy) track(c *tracked) (*tracked, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := c.check(p.policy); err != nil {
		return nil, errors.Join(err, c.Conn.Close())
	}
	p.open[c] = struct{}{}
	return c, nil
}

// dial resolves the name, and sends no packet to an address that is refused.
func (p *Proxy) dial(ctx context.Context, t Target) (*tracked, error) {
	dialer := net.Dialer{Timeout: patience, Control: func(_, address string, _ syscall.RawConn) error {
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
	return p.track(&tracked{Conn: conn, proxy: p, target: t, address: conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()})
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
	far, err := p.dial(r.Context(), t)
	if err != nil {
		p.fail(w, t, err)
		return
	}
	defer func() { _ = far.Close() }()
	p.note(Decision{Target: t, Allowed: true})
	near, err := p.establish(w, t, true)
	if err != nil {
		return
	}
	defer func() { _ = near.Close() }()
	p.relay(near, far)
}

// establish takes over the guest's connection.
func (p *Proxy) establish(w http.ResponseWriter, t Target, opaque bool) (*tracked, error) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n") // if that fails, so does the next use
	return p.track(&tracked{Conn: readAhead{conn, buffered.Reader}, proxy: p, target: t, opaque: opaque})
}

// readAhead starts with what the guest sent before it was answered.
type readAhead struct {
	net.Conn
	in *bufio.Reader
}

func (c readAhead) Read(b []byte) (int, error) {
	if c.in.Buffered() > 0 {
		return c.in.Read(b)
	}
	return c.Conn.Read(b)
}

// intercept ends the guest's TLS here, so that each request can be given its secrets.
func (p *Proxy) intercept(w http.ResponseWriter, t Target) {
	config, err := p.tlsConfigFor(t)
	if err != nil {
		p.fail(w, t, err)
		return
	}
	near, err := p.establish(w, t, false)
	if err != nil {
		return
	}
	p.serveRequests(near, config, t)
}

// tlsConfigFor has the proxy answer a guest's TLS as a target would.
func (p *Proxy) tlsConfigFor(t Target) (*tls.Config, error) {
	certificate, err := p.authority.issue(t.Host)
	checkName := func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		err := t.checkName(hello)
		if err != nil {
			p.note(Decision{Target: t, Reason: err.Error()})
		}
		return nil, err
	}
	return &tls.Config{Certificates: []tls.Certificate{certificate}, GetConfigForClient: checkName}, err
}

// serveRequests forwards each request in a tunnel to its target. The configuration is nil for plain HTTP.
func (p *Proxy) serveRequests(near net.Conn, config *tls.Config, t Target) {
	var l net.Listener = &onlyConn{Conn: near, closed: make(chan struct{})}
	scheme := "http"
	if config != nil {
		l, scheme = tls.NewListener(l, config), "https"
	}
	p.serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { p.forward(w, r, scheme, t) }))
}

// onlyConn is a connection, and a listener that accepts it once.
type onlyConn struct {
	net.Conn
	accepted bool
	closing  sync.Once
	closed   chan struct{}
}

func (c *onlyConn) Accept() (net.Conn, error) {
	if !c.accepted {
		c.accepted = true
		return c, nil
	}
	<-c.closed
	return nil, net.ErrClosed
}

func (c *onlyConn) Addr() net.Addr { return c.LocalAddr() }

func (c *onlyConn) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return c.Conn.Close()
}
