package egress

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
)

// One address often serves many sites, and chooses among them by the name that a client gives in its TLS hello or in
// its Host header. So a rule that allows a tunnel to one site must also hold the guest to that site's name. This file
// looks at what a guest first sends through a tunnel, and does that before any of it reaches the host.

// protocol is what a guest's first bytes show a tunnel to carry.
type protocol int

const (
	unknownProtocol protocol = iota
	tlsProtocol
	httpProtocol
	sshProtocol
)

// signatures are the ways in which each protocol can begin. None is the start of another.
var signatures = func() map[string]protocol {
	all := map[string]protocol{"SSH-": sshProtocol, "OPTIONS *": httpProtocol}
	for kind := byte(recordChangeCipherSpec); kind <= recordApplicationData; kind++ {
		all[string([]byte{kind, 3})] = tlsProtocol
	}
	for method := range strings.FieldsSeq("GET HEAD POST PUT PATCH DELETE OPTIONS TRACE") {
		all[method+" /"], all[method+" http"] = httpProtocol, httpProtocol
	}
	return all
}()

// sniff returns the protocol that the guest has begun to speak. It waits for no more bytes than that takes, and
// consumes none.
func sniff(guest *bufio.Reader) (protocol, error) {
	for n := 1; ; n++ {
		start, err := guest.Peek(n)
		if errors.Is(err, io.EOF) { // The guest sent too little to be any of them.
			return unknownProtocol, nil
		}
		if err != nil {
			return unknownProtocol, err
		}
		if found, ok := signatures[string(start)]; ok {
			return found, nil
		}
		undecided := false
		for signature := range signatures {
			undecided = undecided || strings.HasPrefix(signature, string(start))
		}
		if !undecided {
			return unknownProtocol, nil
		}
	}
}

// tunnel joins a guest's connection to a host's.
type tunnel struct {
	guestConn, hostConn *trackedConn
	guest               *bufio.Reader // reads guestConn
	retry               retryWatch
	// servingHTTP is set once the proxy answers the guest itself, and no longer needs hostConn.
	servingHTTP atomic.Bool
}

// relay returns when the tunnel has ended.
func (p *Proxy) relay(guestConn, hostConn *trackedConn) {
	t := &tunnel{
		guestConn: guestConn,
		hostConn:  hostConn,
		guest:     bufio.NewReader(guestConn),
		retry:     retryWatch{asked: make(chan bool, 1)},
	}
	hostEnded := make(chan struct{})
	go func() { // This cannot wait for the guest's first bytes, since in some protocols the host speaks first.
		defer close(hostEnded)
		_, _ = io.Copy(guestConn, io.TeeReader(hostConn, &t.retry))
		close(t.retry.asked)
		if !t.servingHTTP.Load() {
			_ = guestConn.Close() // The guest sees the end, however it came.
		}
	}()

	err := t.sendToHost()
	if refused, ok := errors.AsType[refusal](err); ok {
		p.recordDecision(Decision{Target: guestConn.target, Reason: string(refused)})
		_, _ = guestConn.Write(accessDeniedAlert)
	}
	guestFinished := err == nil || errors.Is(err, io.EOF) // It may still be waiting for an answer.
	if !guestFinished || hostConn.Conn.(*net.TCPConn).CloseWrite() != nil {
		_ = hostConn.Close()
	}
	<-hostEnded
}

func (t *tunnel) sendToHost() error {
	carried, err := sniff(t.guest)
	if err != nil || t.guest.Buffered() == 0 {
		return err
	}
	port := t.guestConn.target.Port
	switch {
	case carried == tlsProtocol:
		err = t.sendHandshake()
	case carried == httpProtocol || carried == unknownProtocol && port == httpPort:
		return t.serveHTTP(nil)
	case carried == unknownProtocol && port == httpsPort: // A TLS server may skip such bytes, and then take any name.
		err = t.guestConn.allowHiddenName(errUnknownProtocol)
	}
	if err != nil {
		return err
	}
	_, err = io.Copy(t.hostConn, t.guest)
	return err
}

// serveHTTP handles a tunnel's requests like those that come with no tunnel, which sets their Host header. The
// configuration is nil for plain HTTP. It always ends in an error, since nothing is left to relay.
func (t *tunnel) serveHTTP(config *tls.Config) error {
	t.servingHTTP.Store(true)
	_ = t.hostConn.Close()
	t.guestConn.proxy.serveRequests(readerConn{t.guestConn, t.guest}, config, t.guestConn.target)
	return net.ErrClosed
}

// readerConn is a connection whose bytes now come through a reader.
type readerConn struct {
	net.Conn
	in io.Reader
}

func (c readerConn) Read(b []byte) (int, error) { return c.in.Read(b) }

// sendHandshake sends the guest's ClientHello on, and the second one too if the host asks for that.
func (t *tunnel) sendHandshake() error {
	records, err := t.sendHello()
	if errors.Is(err, errEncryptedName) {
		return t.terminateTLS(records)
	}
	if err != nil {
		return err
	}
	if _, err := t.guest.Peek(1); err != nil {
		return err
	}
	if !<-t.retry.asked { // What the guest sends next is held until the host has answered.
		return nil
	}
	for {
		kind, err := t.guest.Peek(1)
		if err != nil {
			return err
		}
		if kind[0] == recordHandshake {
			_, err := t.sendHello()
			return err
		}
		record, err := readRecord(t.guest)
		if err != nil {
			return err
		}
		if _, err := t.hostConn.Write(record); err != nil {
			return err
		}
	}
}

const (
	errNoName          = refusal("the TLS hello names no server")
	errEncryptedName   = refusal("the TLS hello has Encrypted Client Hello, which may hide another name")
	errUnknownProtocol = refusal("the tunnel carries neither TLS, HTTP nor SSH")
)

// sendHello returns the records of the hello even if it refuses to send them.
func (t *tunnel) sendHello() (records []byte, err error) {
	records, err = readHello(t.guest)
	if err != nil {
		return nil, err
	}
	hello, err := parseHello(records)
	if err != nil {
		return records, err
	}
	if err := t.guestConn.target.checkName(hello); err != nil {
		return records, err
	}
	switch {
	case hello.ServerName == "":
		err = t.guestConn.allowHiddenName(errNoName)
	case encryptsName(hello):
		err = t.guestConn.allowHiddenName(errEncryptedName)
	}
	if err == nil {
		_, err = t.hostConn.Write(records)
	}
	return records, err
}

// terminateTLS answers a hello here, in place of the host. Browsers send Encrypted Client Hello to every site, mostly
// with nothing hidden in it, and some cannot be told not to. This way they work if they trust the proxy's authority.
func (t *tunnel) terminateTLS(hello []byte) error {
	p, target := t.guestConn.proxy, t.guestConn.target
	config, err := p.tlsConfigFor(target)
	if err != nil {
		return err
	}
	p.recordDecision(Decision{
		Target: target, Allowed: true, Reason: string(errEncryptedName) + ", so the proxy ends TLS itself",
	})
	t.guest = bufio.NewReader(io.MultiReader(bytes.NewReader(hello), t.guest))
	return t.serveHTTP(config)
}

// checkName refuses a hello that names a different server from the target.
func (t Target) checkName(hello *tls.ClientHelloInfo) error {
	// The target's host is ASCII. Comparing lengths keeps out the other letters that Unicode folds to ASCII ones.
	if name := hello.ServerName; name == "" || len(name) == len(t.Host) && strings.EqualFold(name, t.Host) {
		return nil
	}
	return refusal(fmt.Sprintf("the tunnel is to %s, but its TLS hello names %.253q", t, hello.ServerName))
}

// allowHiddenName decides whether to allow a tunnel in which the proxy cannot see which site is asked for. The reason
// says why it cannot, and is the error if the tunnel is refused.
func (c *trackedConn) allowHiddenName(reason refusal) error {
	c.proxy.mu.Lock()
	defer c.proxy.mu.Unlock()
	if !c.proxy.policy.Rules.allowAnyName(c.target) {
		return reason
	}
	c.nameHidden = reason
	return nil
}

// allowAnyName reports whether the rules allow every site that a target's address may serve. They do if they allow
// every host, or the address itself.
func (rules Rules) allowAnyName(t Target) bool {
	_, parseErr := netip.ParseAddr(t.Host)
	return parseErr == nil || slices.ContainsFunc(rules, func(r Rule) bool { return r.Host == "*" && r.matches(t) })
}

// dropProtocolUpgrade keeps a request from switching to HTTP/2 or to TLS, after which the guest would name its own
// site. A host is free to ignore that offer, so every client goes on without it.
func dropProtocolUpgrade(header http.Header) {
	offer := strings.ToLower(header.Get("Upgrade"))
	if strings.Contains(offer, "h2") || strings.Contains(offer, "tls") {
		header.Del("Upgrade")
		header.Del("Connection")
	}
}
