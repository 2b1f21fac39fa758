package egress

import (
	"bufio"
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

// One address often serves many sites, and chooses among them by the name that a client gives in its TLS hello or in its
// Host header. So a rule that allows a tunnel to one site must also hold the guest to that site's name. This file looks
// at what a guest first sends through a tunnel, and does that before any of it reaches the host.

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

// sniff waits for no more bytes than it takes to tell the protocol, and consumes none.
func sniff(guest *bufio.Reader) (protocol, error) {
	for n := 1; ; n++ {
		start, err := guest.Peek(n)
		if len(start) == 0 {
			return unknownProtocol, err
		}
		if found, ok := signatures[string(start)]; ok {
			return found, nil
		}
		undecided := false
		for signature := range signatures {
			undecided = undecided || strings.HasPrefix(signature, string(start))
		}
		if !undecided || err != nil {
			return unknownProtocol, nil
		}
	}
}

// tunnel joins a guest's connection to a host's.
type tunnel struct {
	near, far *tracked
	guest     *bufio.Reader // reads near
	retry     retryWatch
	// servingHTTP is set once the proxy answers the guest itself, and no longer needs far.
	servingHTTP atomic.Bool
}

// relay returns when the tunnel has ended.
func (p *Proxy) relay(near, far *tracked) {
	t := &tunnel{near: near, far: far, guest: bufio.NewReader(near), retry: retryWatch{asked: make(chan bool, 1)}}
	hostEnded := make(chan struct{})
	go func() { // This cannot wait for the guest's first bytes, since in some protocols the host speaks first.
		defer close(hostEnded)
		_, _ = io.Copy(near, io.TeeReader(far, &t.retry))
		close(t.retry.asked)
		if !t.servingHTTP.Load() {
			_ = near.Close() // The guest sees the end, however it came.
		}
	}()

	err := t.sendToHost()
	if refused, ok := errors.AsType[refusal](err); ok {
		p.note(Decision{Target: near.target, Reason: string(refused)})
		_, _ = near.Write(accessDeniedAlert)
	}
	guestFinished := err == nil || errors.Is(err, io.EOF) // It may still be waiting for an answer.
	if !guestFinished || far.Conn.(*net.TCPConn).CloseWrite() != nil {
		_ = far.Close()
	}
	<-hostEnded
}

func (t *tunnel) sendToHost() error {
	carried, err := sniff(t.guest)
	port := t.near.target.Port
	switch {
	case err != nil:
	case carried == tlsProtocol:
		err = t.sendHandshake()
	case carried == httpProtocol || carried == unknownProtocol && port == httpPort:
		t.serveHTTP()
		return net.ErrClosed
	case carried == unknownProtocol && port == httpsPort: // A TLS server may skip such bytes, and then take any name.
		err = t.near.hideName("the tunnel carries neither TLS, HTTP nor SSH")
	}
	if err != nil {
		return err
	}
	_, err = io.Copy(t.far, t.guest)
	return err
}

// serveHTTP handles a tunnel's plain requests like those that come with no tunnel, which sets their Host header.
func (t *tunnel) serveHTTP() {
	t.servingHTTP.Store(true)
	_ = t.far.Close()
	t.near.proxy.serveRequests(readAhead{t.near, t.guest}, nil, t.near.target)
}

// sendHandshake sends the guest's ClientHello on, and the second one too if the host asks for that.
func (t *tunnel) sendHandshake() error {
	if err := t.sendHello(); err != nil {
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
			return t.sendHello()
		}
		record, err := readRecord(t.guest)
		if err != nil {
			return err
		}
		if _, err := t.far.Write(record); err != nil {
			return err
		}
	}
}

func (t *tunnel) sendHello() error {
	records, err := readHello(t.guest)
	if err != nil {
		return err
	}
	hello, err := parseHello(records)
	if err != nil {
		return err
	}
	if err := t.near.target.checkName(hello); err != nil {
		return err
	}
	switch {
	case hello.ServerName == "":
		err = t.near.hideName("the TLS hello names no server")
	case encryptsName(hello):
		err = t.near.hideName("the TLS hello may hide another name; turn Encrypted Client Hello off in the client")
	}
	if err != nil {
		return err
	}
	_, err = t.far.Write(records)
	return err
}

// checkName refuses a hello that names another server than the target.
func (t Target) checkName(hello *tls.ClientHelloInfo) error {
	// The target's host is ASCII. Comparing lengths keeps out the other letters that Unicode folds to ASCII ones.
	if name := hello.ServerName; name == "" || len(name) == len(t.Host) && strings.EqualFold(name, t.Host) {
		return nil
	}
	return refusal(fmt.Sprintf("the tunnel is to %s, but its TLS hello names %.253q", t, hello.ServerName))
}

// hideName decides on a tunnel in which the proxy cannot see which site is asked for. The reason says why it cannot.
func (c *tracked) hideName(reason string) error {
	c.proxy.mu.Lock()
	defer c.proxy.mu.Unlock()
	c.nameHidden = reason
	return c.check(c.proxy.policy)
}

// allowAnyName reports whether the rules allow every site that a target's address may serve. They do if they allow every
// host, or the address itself.
func (rules Rules) allowAnyName(t Target) bool {
	_, notAddress := netip.ParseAddr(t.Host)
	return notAddress == nil || slices.ContainsFunc(rules, func(r Rule) bool { return r.Host == "*" && r.matches(t) })
}

// dropProtocolUpgrade keeps a request from switching to HTTP/2 or to TLS, after which the guest would name its own site.
// A host is free to ignore that offer, so every client goes on without it.
func dropProtocolUpgrade(header http.Header) {
	offer := strings.ToLower(header.Get("Upgrade"))
	if strings.Contains(offer, "h2") || strings.Contains(offer, "tls") {
		header.Del("Upgrade")
		header.Del("Connection")
	}
}
