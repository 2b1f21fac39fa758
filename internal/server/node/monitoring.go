package node

import (
	"context"
	"errors"
	"net/http"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/monitor"
	"github.com/coppicefs/coppice/internal/socket"
)

// This file implements monitor.Node for a single server and for a member of a cluster.

func (n *node) withMonitoring(state monitor.Node, operator, remote http.Handler) (_, _ http.Handler) {
	routes := monitor.Routes{
		Node: state, Metrics: n.metrics, MetricsToken: n.config.Network.MetricsToken, Serving: n.serving.Load,
	}
	return routes.Wrap(operator, true), routes.Wrap(remote, false)
}

type singleNode struct {
	*mountTable
	e *engine.Engine
}

func (a singleNode) Engine() *engine.Engine   { return a.e }
func (a singleNode) Cluster() *engine.Cluster { return nil }
func (a singleNode) Halted() error            { return a.e.Halted() }

func (a singleNode) IsAdmin(r *http.Request) (bool, error) {
	token, _ := socket.BearerToken(r)
	caller, err := a.e.Authenticate(token, r.RemoteAddr)
	if errors.Is(err, engine.ErrBadToken) {
		return false, monitor.ErrUnauthenticated
	}
	return err == nil && caller.Admin(), err
}

func (m *member) Engine() *engine.Engine   { return m.replica.Leader().Engine }
func (m *member) Cluster() *engine.Cluster { return new(m.replica.Cluster()) }

// Halted always returns nil, since a replica that fails ends its process.
func (m *member) Halted() error { return nil }

func (m *member) IsAdmin(r *http.Request) (bool, error) {
	ctx, cancel := context.WithTimeout(r.Context(), leaderTimeout)
	defer cancel()
	status, err := m.remote.clientFor(r).GetStatus(ctx, &coppicev1.GetStatusRequest{})
	if connect.CodeOf(err) == connect.CodeUnauthenticated {
		return false, monitor.ErrUnauthenticated
	}
	return status.GetAdmin(), err
}
