package routing

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet"
)

// Directory is what a cluster's Leader knows of routes. A claim that it is given has a token or a tenant, not both.
type Directory interface {
	// IsHere asks only the engine. It is true for an empty claim.
	IsHere(ctx context.Context, claim Claim) (bool, error)
	// Locate waits while the tenant is paused for a move. Stale names a cluster that has just refused the claim.
	// It fails with ErrNotFound if no cluster knows the claim.
	Locate(ctx context.Context, claim Claim, stale string) (fleet.Route, error)
	// Clusters lists the fleet's other clusters.
	Clusters(ctx context.Context) ([]fleet.Cluster, error)
}

// question is a call of a Directory by a node that does not lead. The URL's path names the method.
type question struct {
	Claim Claim
	Stale string
}

// ServeDirectory answers an AskLeader.
func ServeDirectory(d Directory) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var q question
		var answer any
		err := json.NewDecoder(r.Body).Decode(&q)
		switch {
		case err != nil:
		case r.URL.Path == "/is-here":
			answer, err = d.IsHere(r.Context(), q.Claim)
		case r.URL.Path == "/locate":
			answer, err = d.Locate(r.Context(), q.Claim, q.Stale)
		default:
			answer, err = d.Clusters(r.Context())
		}
		switch {
		case errors.Is(err, engine.ErrNotFound):
			http.Error(w, err.Error(), http.StatusNotFound)
		case err != nil:
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		default:
			_ = json.NewEncoder(w).Encode(answer) // A failure means that the other node has gone.
		}
	})
}

// NoFleet is the Directory of a leader that has no fleet key, as while a cluster's nodes are given one in turn.
type NoFleet struct{}

// IsHere is part of Directory.
func (NoFleet) IsHere(context.Context, Claim) (bool, error) { return true, nil }

// Locate is part of Directory.
func (NoFleet) Locate(context.Context, Claim, string) (fleet.Route, error) {
	return fleet.Route{Local: true}, nil
}

// Clusters is part of Directory.
func (NoFleet) Clusters(context.Context) ([]fleet.Cluster, error) { return nil, nil }

// AskLeader is the Directory of a node that does not lead. Its Transport leads to the leader's ServeDirectory.
type AskLeader struct{ Transport http.RoundTripper }

// IsHere is part of Directory.
func (a AskLeader) IsHere(ctx context.Context, claim Claim) (here bool, err error) {
	err = a.ask(ctx, "/is-here", question{Claim: claim}, &here)
	return here, err
}

// Locate is part of Directory.
func (a AskLeader) Locate(ctx context.Context, claim Claim, stale string) (route fleet.Route, err error) {
	err = a.ask(ctx, "/locate", question{claim, stale}, &route)
	return route, err
}

// Clusters is part of Directory.
func (a AskLeader) Clusters(ctx context.Context) (clusters []fleet.Cluster, err error) {
	err = a.ask(ctx, "/clusters", question{}, &clusters)
	return clusters, err
}

func (a AskLeader) ask(ctx context.Context, path string, q question, answer any) error {
	body, err := json.Marshal(q)
	if err != nil {
		return err
	}
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://leader"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := a.Transport.RoundTrip(r)
	if err != nil {
		return errs.New(engine.ErrUnavailable, "%w", err)
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(response.Body); err == nil && response.StatusCode == http.StatusOK {
		return json.Unmarshal(body, answer)
	}
	if response.StatusCode == http.StatusNotFound {
		return errs.New(engine.ErrNotFound, "%s", bytes.TrimSpace(body))
	}
	return errs.New(engine.ErrUnavailable, "the leader did not give the route: %s", bytes.TrimSpace(body))
}
