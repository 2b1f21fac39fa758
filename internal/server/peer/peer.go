// Package peer connects the nodes of a cluster or of a fleet, and has each end prove that it has their key.
//
// A connection starts as a request to the control listener, and is upgraded. Each end then sends an HMAC of both ends'
// nonces and of the TLS session, the caller first. A proof is valid for that session alone, so a man in the middle
// cannot reuse it, and the nodes need not trust each other's certificates.
package peer

import (
	"bufio"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/socket"
)

const (
	// Path is the start of a peer request's URL path. The name of a service follows it.
	Path             = "/peer/"
	protocol         = "coppice-peer/1"
	nonceHeader      = "Coppice-Nonce"
	handshakeTimeout = 3 * time.Second
)

// Dialer connects to the other nodes. It is safe for concurrent use.
type Dialer struct {
	Key []byte
	// Fleet says that the key is a fleet's, and not a cluster's.
	Fleet bool
	TLS   bool
	// Insecure allows addresses off loopback without TLS.
	Insecure bool
	// Stall, if set, ends a connection whose bytes go unacknowledged for that long. Otherwise TCP backs off during a
	// partition, and is slow to notice that the partition has healed.
	Stall time.Duration
}

func (d Dialer) group() string {
	if d.Fleet {
		return "fleet"
	}
	return "cluster"
}

// Check refuses an address on another machine, unless TLS or Insecure is set.
func (d Dialer) Check(address string) error {
	if host, _, _ := net.SplitHostPort(address); !d.TLS && !d.Insecure && !socket.IsLoopback(host) {
		return fmt.Errorf("%s is another machine, so the nodes need --tls-cert and --tls-key, or --insecure", address)
	}
	return nil
}

// Dial connects to a node's service. It fails with engine.ErrWrongKey if their keys differ.
func (d Dialer) Dial(ctx context.Context, address, service string) (net.Conn, error) {
	if err := d.Check(address); err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: handshakeTimeout, Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { // Without this option, a connection is only slower to fail.
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(d.Stall.Milliseconds()))
		})
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	if d.TLS {
		// The proofs authenticate the other end.
		conn = tls.Client(conn, &tls.Config{MinVersion: tls.VersionTLS13, InsecureSkipVerify: true})
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
	err = d.handshake(conn, address, service)
	if err == nil {
		err = conn.SetDeadline(time.Time{})
	}
	// The end of ctx may have caused the failure, or may be about to set the deadline again.
	if err := errors.Join(err, ctx.Err()); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (d Dialer) handshake(conn net.Conn, address, service string) error {
	nonce := rand.Text()
	_, err := fmt.Fprintf(conn,
		"GET %s%s HTTP/1.1\r\nHost: peer\r\nConnection: Upgrade\r\nUpgrade: %s\r\n%s: %s\r\n\r\n",
		Path, service, protocol, nonceHeader, nonce)
	var response *http.Response
	if err == nil {
		// The other end sends nothing more until it has our proof, so the buffer loses nothing.
		response, err = http.ReadResponse(bufio.NewReader(conn), nil)
	}
	if err != nil {
		return fmt.Errorf("no usable answer from %s (%w); all nodes or none must use TLS", address, err)
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		return fmt.Errorf("%s is not a node of a %s, with a --%[2]s-key-file, or differs in using TLS (%s)",
			address, d.group(), response.Status)
	}
	var state *tls.ConnectionState
	if secure, ok := conn.(*tls.Conn); ok {
		state = new(secure.ConnectionState())
	}
	ours, theirs, err := proofs(d.Key, state, service, nonce, response.Header.Get(nonceHeader))
	if err != nil {
		return err
	}
	if _, err := conn.Write(ours); err != nil {
		return err
	}
	if proved, err := readProof(conn, theirs); err != nil || proved {
		return err
	}
	return fmt.Errorf("%s has another %s key: %w", address, d.group(), wrongKey{d.group()})
}

type wrongKey struct{ group string }

func (w wrongKey) Error() string { return "every node needs the same --" + w.group + "-key-file" }
func (wrongKey) Unwrap() error   { return engine.ErrWrongKey }

func proofs(
	key []byte, state *tls.ConnectionState, service, callerNonce, calledNonce string,
) (caller, called []byte, err error) {
	var session []byte
	if state != nil {
		session, err = state.ExportKeyingMaterial("EXPORTER-"+protocol, nil, sha256.Size)
	}
	prove := func(role string) []byte {
		mac := hmac.New(sha256.New, key)
		_, _ = fmt.Fprintf(mac, "%q %q %q %q %q %x", protocol, role, service, callerNonce, calledNonce, session)
		return mac.Sum(nil)
	}
	return prove("caller"), prove("called"), err
}

func readProof(conn net.Conn, proof []byte) (bool, error) {
	got := make([]byte, len(proof))
	_, err := io.ReadFull(conn, got)
	return hmac.Equal(got, proof), err
}

// Handler passes each connection from a Dialer that has the key to a service, which must close it. It calls refused
// with the address of a caller that has a different key.
func Handler(key []byte, services map[string]func(net.Conn), refused func(address string)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name := strings.TrimPrefix(r.URL.Path, Path)
		nonce := rand.Text()
		theirs, ours, err := proofs(key, r.TLS, name, r.Header.Get(nonceHeader), nonce)
		if err != nil || services[name] == nil || r.Header.Get("Upgrade") != protocol || r.ProtoMajor != 1 {
			http.Error(w, "this path is for other nodes, which speak "+protocol, http.StatusUpgradeRequired)
			return
		}
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
		_, _ = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n%s: "+
			"%s\r\n\r\n", protocol, nonceHeader, nonce)
		proved, err := readProof(conn, theirs)
		if err == nil && !proved {
			clear(ours)
			refused(r.RemoteAddr)
		}
		if err == nil {
			_, err = conn.Write(ours)
		}
		if err != nil || !proved || conn.SetDeadline(time.Time{}) != nil {
			_ = conn.Close()
			return
		}
		services[name](conn)
	})
}
