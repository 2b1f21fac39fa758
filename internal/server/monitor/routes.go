// Package monitor serves what watches one node: its health, its Prometheus metrics and its profiles. Nothing here is
// forwarded, and only the check of an administrator's token needs a cluster's leader.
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

// ErrStranger is for a token that is missing or unknown.
var ErrStranger = errors.New("this needs a valid token")

// Node is the server being watched.
type Node interface {
	// Engine is nil while it does not lead its cluster.
	Engine() *engine.Engine
	// Cluster is nil for a single node.
	Cluster() *engine.Cluster
	// Halted returns a fault that only a restart mends.
	Halted() error
	// MountsDown counts the mounts that could not be made again after a restart.
	MountsDown() int64
	// IsAdmin reports whether a request has an administrator's token. It fails with ErrStranger for an invalid one.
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

// Before returns a handler that leaves all other requests to next. If it is trusted, a request with no token is the
// operator's.
func (s Routes) Before(next http.Handler, trusted bool) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", next)
	mux.Handle("/healthz", probe(s.unhealthy))
	mux.Handle("/readyz", probe(s.unready))
	mux.Handle("/metrics", s.guarded(s.Metrics.handler(s.Node), trusted, s.MetricsToken))
	for name, profile := range map[string]http.HandlerFunc{"": pprof.Index, "profile": pprof.Profile, "trace": pprof.Trace} {
		mux.Handle("/debug/pprof/"+name, s.guarded(profile, trusted, nil))
	}
	return mux
}

// WhileStarting is Before for a node that has no engine yet.
func WhileStarting(next http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", next)
	mux.Handle("/healthz", probe(func() string { return "" }))
	mux.Handle("/readyz", probe(func() string { return notServing }))
	return mux
}

const notServing = "the server is starting or stopping"

// These answer anybody, so they name no path, bucket or node.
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

// skipBody keeps the server from waiting for a body for as long as a stranger likes.
func skipBody(w http.ResponseWriter, r *http.Request) {
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second))
	}
}

func probe(trouble func() string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		skipBody(w, r)
		if why := trouble(); why != "" {
			http.Error(w, why, http.StatusServiceUnavailable)
		} else {
			_, _ = fmt.Fprintln(w, "ok") // if that fails, the client has gone
		}
	}
}

// guarded admits administrators, and whoever has the secret, if there is one.
func (s Routes) guarded(next http.Handler, trusted bool, secret []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		skipBody(w, r)
		token, given := socket.BearerToken(r)
		admitted, err := !given && trusted || secret != nil && subtle.ConstantTimeCompare([]byte(token), secret) == 1, error(nil)
		if !admitted && !given {
			err = ErrStranger
		} else if !admitted {
			admitted, err = s.Node.IsAdmin(r)
		}
		switch {
		case errors.Is(err, ErrStranger):
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, err.Error(), http.StatusUnauthorized)
		case err != nil:
			http.Error(w, "the token cannot be checked now, since that needs the cluster's leader", http.StatusServiceUnavailable)
		case !admitted:
			http.Error(w, "only an administrator may do that", http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	}
}
