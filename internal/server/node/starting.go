package node

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/monitor"
)

// This file keeps a node answering health probes and signals while it starts, which takes long if the bucket is slow.

// serveControlPort starts serving the control port. It answers health probes at once, and holds every other request
// until open is called with the handler.
func (n *node) serveControlPort(ctx context.Context, listeners *errgroup.Group) (open func(http.Handler)) {
	var handler http.Handler
	opened := make(chan struct{})
	held := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-opened:
			handler.ServeHTTP(w, r)
			return
		case <-ctx.Done():
		case <-r.Context().Done():
		}
		panic(http.ErrAbortHandler) // The client sees a dropped connection, as if no server had started.
	})
	starting := monitor.WhileStarting(held)
	gate := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-opened:
			handler.ServeHTTP(w, r)
		default:
			starting.ServeHTTP(w, r)
		}
	})
	if l, secure := n.ports.control, n.config.Network.TLS; l != nil {
		n.config.Log.Info("serving the control API", "address", l.Addr(), "tls", secure != nil)
		listeners.Go(func() error {
			return serveHTTP(ctx, netutil.LimitListener(l, maxConnections), n.controlServer(gate, secure))
		})
	}
	return func(h http.Handler) {
		handler = h
		close(opened)
	}
}

// holdUntil holds requests until the node's mounts are up. It lets the connections of mounts through, since they have
// changes to replay.
func holdUntil(ctx context.Context, restored <-chan struct{}, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != coppicev1.MountPath && !isClosed(restored) {
			select {
			case <-restored:
			case <-ctx.Done():
				panic(http.ErrAbortHandler)
			}
		}
		next.ServeHTTP(w, r)
	})
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

var errStartAbandoned = errors.New(
	"stopped before the store had opened; keep the data directory, which is as a crash would leave it")

// openUnlessStopped opens the engine, but abandons the attempt shortly after ctx ends. The process may then exit in the
// middle of the start, which is safe at any moment.
func (n *node) openUnlessStopped(ctx context.Context, opts engine.Options) (*engine.Engine, error) {
	type outcome struct {
		e   *engine.Engine
		err error
	}
	opened, abandoned := make(chan outcome), make(chan struct{})
	defer context.AfterFunc(ctx, func() { time.AfterFunc(shutdownTimeout, func() { close(abandoned) }) })()
	go func() {
		e, err := n.open(ctx, opts)
		select {
		case opened <- outcome{e, err}:
		case <-abandoned:
			if err == nil {
				_ = e.Close() // The caller has already been told to keep the directory.
			}
		}
	}()
	select {
	case o := <-opened:
		return o.e, o.err
	case <-abandoned:
		return nil, errStartAbandoned
	}
}

// open opens the engine. With WaitForBucket it retries while the bucket is down, but not if the bucket refuses access.
func (n *node) open(ctx context.Context, opts engine.Options) (*engine.Engine, error) {
	opts.MustWrite = n.config.WaitForBucket
	for {
		e, err := engine.Open(n.config.DataDir, opts)
		if !n.config.WaitForBucket || !errors.Is(err, engine.ErrBucket) || backends.Permanent(err) {
			return e, err
		}
		n.config.Log.Warn("waiting for the bucket", "error", err)
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w (%w)", errStartAbandoned, err)
		}
	}
}
