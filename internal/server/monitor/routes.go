// Package monitor serves one node's health probes, Prometheus metrics and profiles. Nothing here is forwarded, and only
// the check of an administrator's token needs a cluster's leader.
package monitor

import (
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"net/http/pprof"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/socket"
)

// ErrUnauthenticated is the error for a token that is missing or unknown.
var ErrUnauthenticated = errors.New("this request needs a valid token")

// Node is the server being watched.
type Node interface {
	// Engine returns nil while the node does not lead its cluster.
	Engine() *engine.Engine
	// Cluster returns nil for a single server.
	Cluster() *engine.Cluster
	// Halted returns a fault that only a restart can clear, or nil.
	Halted() error
	// MountsDown counts the mounts that could not be made again after a restart.
	MountsDown() int64
	// IsAdmin reports whether a request has an administrator's token. It fails with ErrUnauthenticated for an invalid
	// one.
	IsAdmin(*http.Request) (bool, error)
}

// Routes are /healthz, /readyz, /metrics and /debug/pprof/.
type Routes struct {
	Node         Node
	Metrics      *Metrics
	MetricsToken []byte
	// Serving is false while the node starts, and while it stops.
	Serving func() bool
}

// Wrap returns a handler that serves these routes, and passes all other requests to next. If trusted is set, a request
// with no token is the operator's.
func (s Routes) Wrap(next http.Handler, trusted bool) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", next)
	mux.Handle("/healthz", probe(s.unhealthy))
	mux.Handle("/readyz", probe(s.unready))
	mux.Handle("/metrics", s.guarded(s.Metrics.handler(s.Node), trusted, s.MetricsToken))
	for name, profile := range map[string]http.HandlerFunc{
		"": pprof.Index, "profile": pprof.Profile, "trace": pprof.Trace,
	} {
		mux.Handle("/debug/pprof/"+name, s.guarded(profile, trusted, nil))
	}
	return mux
}

// WhileStarting is like Routes.Wrap, for a node that has no engine yet.
func WhileStarting(next http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", next)
	mux.Handle("/healthz", probe(func() string { return "" }))
	mux.Handle("/readyz", probe(func() string { return notServing }))
	return mux
}

const notServing = "the server is starting or stopping"

// unhealthy says why the node is unhealthy, if it is. Anybody may ask it or unready, so they name no path, bucket or
// node.
func (s Routes) unhealthy() string {
	if s.Node.Halted() != nil {
		return "the server takes no more writes; 'coppice status' says why"
	}
	return ""
}

func (s Routes) unready() string {
	if !s.Serving() {
		return notServing
	}
	if c := s.Node.Cluster(); c != nil && c.Leader == "" {
		return "the cluster has no leader that this node can reach"
	}
	return s.unhealthy()
}

// skipBody keeps the server from waiting for a body for as long as an unauthenticated client likes.
func skipBody(w http.ResponseWriter, r *http.Request) {
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second))
	}
}

func probe(problem func() string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		skipBody(w, r)
		if why := problem(); why != "" {
			http.Error(w, why, http.StatusServiceUnavailable)
		} else {
			_, _ = fmt.Fprintln(w, "ok") // A failure means that the client has gone.
		}
	}
}

// guarded admits administrators, and callers whose token is the secret, if one is set.
func (s Routes) guarded(next http.Handler, trusted bool, secret []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		skipBody(w, r)
		token, given := socket.BearerToken(r)
		hasSecret := secret != nil && subtle.ConstantTimeCompare([]byte(token), secret) == 1
		admitted := !given && trusted || hasSecret
		var err error
		if !admitted && !given {
			err = ErrUnauthenticated
		} else if !admitted {
			admitted, err = s.Node.IsAdmin(r)
		}
		switch {
		case errors.Is(err, ErrUnauthenticated):
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, err.Error(), http.StatusUnauthorized)
		case err != nil:
			http.Error(w, "the token cannot be checked now, since that needs the cluster's leader",
				http.StatusServiceUnavailable)
		case !admitted:
			http.Error(w, "only an administrator may do that", http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	}
}
