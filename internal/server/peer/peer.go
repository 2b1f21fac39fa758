// Package peer connects the nodes of a cluster, and has each end prove that it has the cluster's key.
//
// A connection starts as a request to the control listener, and is upgraded. Each end then sends an HMAC of
// both ends' nonces and of the TLS session, the caller first. A proof is good for that session alone, so
// nobody can stand in between, and the nodes need not trust each other's certificates.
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
	// Path is followed by the name of a service.
	Path        = "/peer/"
	protocol    = "coppice-peer/1"
	nonceHeader = "Coppice-Nonce"
	patience    = 3 * time.Second // for a handshake
)

// Dialer is safe for concurrent use.
type Dialer struct {
	Key []byte
	TLS bool
	// Insecure allows addresses off loopback without TLS.
	Insecure bool
	// Stall, if set, ends a connection whose bytes go unacknowledged for so long. Otherwise TCP backs off
	// during a partition, and is slow to notice its end.
	Stall time.Duration
}

// Check refuses an address that data may not go to.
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
	dialer := net.Dialer{Timeout: patience, Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { // without it, a connection is only slower to fail
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(d.Stall.Milliseconds()))
		})
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	if d.TLS {
		conn = tls.Client(conn, &tls.Config{MinVersion: tls.VersionTLS13, InsecureSkipVerify: true}) // the proofs verify it
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if err := errors.Join(d.introduce(conn, address, service), conn.SetDeadline(time.Time{}), ctx.Err()); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (d Dialer) introduce(conn net.Conn, address, service string) error {
	nonce := rand.Text()
	_, err := fmt.Fprintf(conn, "GET %s%s HTTP/1.1\r\nHost: peer\r\nConnection: Upgrade\r\nUpgrade: %s\r\n%s: %s\r\n\r\n",
		Path, service, protocol, nonceHeader, nonce)
	var response *http.Response
	if err == nil {
		response, err = http.ReadResponse(bufio.NewReader(conn), nil) // nothing follows it until the proof
	}
	if err != nil {
		return fmt.Errorf("no usable answer from %s (%w); all nodes or none must use TLS", address, err)
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		return fmt.Errorf("%s is not a node of a cluster, or differs from this one in using TLS (%s)", address, response.Status)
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
	if proved, err := expect(conn, theirs); err != nil || proved {
		return err
	}
	return fmt.Errorf("%s has another cluster key: %w", address, wrongKey{})
}

type wrongKey struct{}

func (wrongKey) Error() string { return "every node needs the same --cluster-key-file" }
func (wrongKey) Unwrap() error { return engine.ErrWrongKey }

func proofs(key []byte, state *tls.ConnectionState, service, callerNonce, calledNonce string) (caller, called []byte, err error) {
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

func expect(conn net.Conn, proof []byte) (bool, error) {
	got := make([]byte, len(proof))
	_, err := io.ReadFull(conn, got)
	return hmac.Equal(got, proof), err
}

// Handler gives each connection from a Dialer with the key to a service, which must close it. It tells
// refused where any other came from.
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
		_ = conn.SetDeadline(time.Now().Add(patience))
		_, _ = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n%s: %s\r\n\r\n", protocol, nonceHeader, nonce)
		proved, err := expect(conn, theirs)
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
