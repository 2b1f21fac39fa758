package routing

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/url"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet"
	"github.com/coppicefs/coppice/internal/server/peer"
)

// This file connects clusters. Once both ends have proved the fleet key, the called node sends one byte to say that it
// can serve the connection, so a node that has no leader is passed over.

// The services that clusters offer each other.
const (
	servicePrefix   = "fleet/"
	operatorService = servicePrefix + "operator"
	controlService  = servicePrefix + "control"
	s3Service       = servicePrefix + "s3"
	leaderService   = servicePrefix + "leader" // a connection that starts with an errand
	portService     = servicePrefix + "port"
)

const (
	// nextNodeDelay is how long a node has to accept a connection before the next one is called as well.
	nextNodeDelay = 250 * time.Millisecond
	// acceptTimeout is how long a cluster has to accept one, which is enough for an election.
	acceptTimeout = 10 * time.Second
)

// dialError means that a cluster could not be reached, so nothing was sent to it.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

// dial connects to a service on the first of a cluster's nodes that accepts.
func (rt *Router) dial(ctx context.Context, c fleet.Cluster, service string) (net.Conn, error) {
	conn, _, err := firstOf(ctx, c.URLs, nextNodeDelay, func(ctx context.Context, node string) (net.Conn, error) {
		return rt.dialNode(ctx, node, service)
	})
	if errors.Is(err, engine.ErrWrongKey) {
		rt.wrongKeyLog.Do(func() { rt.opts.Log.Error("another cluster has a different fleet key", "cluster", c.Name) })
	} else if err != nil {
		err = errs.New(engine.ErrUnavailable, "cannot reach cluster %s: %w", c.Name, err)
	}
	if err != nil {
		return nil, dialError{err}
	}
	return conn, nil
}

// firstOf returns the first connection that is made to any of the nodes. It calls each node once the one before has
// failed, or has had the delay to itself.
func firstOf(
	ctx context.Context, nodes []string, delay time.Duration, dial func(context.Context, string) (net.Conn, error),
) (_ net.Conn, node string, _ error) {
	type outcome struct {
		conn net.Conn
		node string
		err  error
	}
	ctx, cancel := context.WithTimeout(ctx, acceptTimeout)
	defer cancel()
	outcomes, done := make(chan outcome), make(chan struct{})
	defer close(done)
	call := func(node string) {
		conn, err := dial(ctx, node)
		select {
		case outcomes <- outcome{conn, node, err}:
		case <-done:
			if err == nil {
				_ = conn.Close() // The connection was never used.
			}
		}
	}
	var failures []error
	for called := 0; len(failures) < len(nodes); {
		var next <-chan time.Time
		if called < len(nodes) {
			go call(nodes[called])
			called++
			next = time.After(delay)
		}
		select {
		case o := <-outcomes:
			if o.err == nil {
				return o.conn, o.node, nil
			}
			failures = append(failures, o.err)
		case <-next:
		}
	}
	return nil, "", cmp.Or(errors.Join(failures...), errors.New("it has no URL"))
}

func (rt *Router) dialNode(ctx context.Context, node, service string) (net.Conn, error) {
	u, err := url.Parse(node)
	if err != nil {
		return nil, err
	}
	dialer := peer.Dialer{
		Key: rt.opts.Key, Fleet: true, TLS: u.Scheme == "https", Insecure: rt.opts.Insecure, Stall: time.Minute,
	}
	port := cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
	conn, err := dialer.Dial(ctx, net.JoinHostPort(u.Hostname(), port), service)
	if err != nil {
		return nil, err
	}
	if err := exchangeWithin(ctx, conn, func() error { return awaitAccept(conn) }); err != nil {
		return nil, fmt.Errorf("%s has no leader: %w", node, err)
	}
	return conn, nil
}

// exchangeWithin runs an exchange on a connection, and closes the connection if that fails or ctx ends first.
func exchangeWithin(ctx context.Context, conn net.Conn, exchange func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := exchange()
	if !stop() {
		return ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
	}
	return err
}

func accept(conn net.Conn) error {
	_, err := conn.Write([]byte{1})
	return err
}

func awaitAccept(conn net.Conn) error {
	_, err := io.ReadFull(conn, make([]byte, 1))
	return err
}

// send writes a message as JSON after its length, so that receive reads nothing beyond it.
func send(conn net.Conn, message any) error {
	text, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(text) > math.MaxUint16 {
		return errs.New(engine.ErrInvalid, "a message to another cluster is too long")
	}
	_, err = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(text))), text...))
	return err
}

func receive(conn net.Conn, message any) error {
	var length uint16
	if err := binary.Read(conn, binary.BigEndian, &length); err != nil {
		return err
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(conn, text); err != nil {
		return err
	}
	return json.Unmarshal(text, message)
}
