package node

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/monitor"
)

// This file keeps a node answering probes and signals while it starts, which a slow bucket can drag out.

// serveControlPort holds every request but a probe until it is given the handler.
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
		panic(http.ErrAbortHandler) // to its client, there never was a server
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

var errStartGivenUp = errors.New("stopped before the store had opened; what the data directory holds is as a crash would leave it, so keep that")

// openUnlessStopped leaves a start that outlasts ctx to the end of the process, which is safe at any moment.
func (n *node) openUnlessStopped(ctx context.Context, opts engine.Options) (*engine.Engine, error) {
	type outcome struct {
		e   *engine.Engine
		err error
	}
	opened, givenUp := make(chan outcome), make(chan struct{})
	defer context.AfterFunc(ctx, func() { time.AfterFunc(requestGrace, func() { close(givenUp) }) })()
	go func() {
		e, err := n.open(ctx, opts)
		select {
		case opened <- outcome{e, err}:
		case <-givenUp:
			if err == nil {
				_ = e.Close() // the caller has been told to keep the directory
			}
		}
	}()
	select {
	case o := <-opened:
		return o.e, o.err
	case <-givenUp:
		return nil, errStartGivenUp
	}
}

// open may wait for a bucket that is down, but not for one that refuses.
func (n *node) open(ctx context.Context, opts engine.Options) (*engine.Engine, error) {
	for {
		e, err := engine.Open(n.config.DataDir, opts)
		if !n.config.WaitForBucket || !errors.Is(err, engine.ErrBucket) || backends.Permanent(err) {
			return e, err
		}
		n.config.Log.Warn("waiting for the bucket", "error", err)
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w (%w)", errStartGivenUp, err)
		}
	}
}
