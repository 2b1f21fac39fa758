package routing

import (
	"context"
	"crypto/hkdf"
	"crypto/sha256"
	"net"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/internal/relay"
	"github.com/coppicefs/coppice/internal/server/fleet"
	"github.com/coppicefs/coppice/internal/server/sandbox"
)

// The E2B gateway calls its node's own socket with each caller's token, so its calls are routed like any client's. This
// file has the rest of what it needs in a fleet.

const (
	maxPortHosts = 10_000
	// portSearchRate limits how many times a second the fleet is searched for a sandbox, since anybody can cause that.
	portSearchRate = 20
)

// SandboxHost is an e2b.Host for a whole fleet.
type SandboxHost struct {
	*Router
	Own *sandbox.Host
}

// SealingKey is derived from the fleet key, so that a sandbox's access token opens on any cluster, and after a move.
func (h SandboxHost) SealingKey(context.Context) ([]byte, error) {
	return hkdf.Key(sha256.New, h.opts.Key, nil, "coppice sandbox access tokens", 32)
}

// EnsureSealingKey is part of e2b.Host.
func (h SandboxHost) EnsureSealingKey(ctx context.Context) ([]byte, error) { return h.SealingKey(ctx) }

// Admit refuses a token whose tenant excludes this region.
func (h SandboxHost) Admit(ctx context.Context, token string) error {
	to, err := h.locate(ctx, Claim{Token: token}, "")
	if err != nil {
		return connect.NewError(connect.CodeUnavailable, h.errUnreachable(err))
	}
	if h.isExcluded(to) {
		return connect.NewError(connect.CodePermissionDenied, h.errExcluded())
	}
	return nil
}

// portRequest asks a node for a connection to a public port, on behalf of a node in a region.
type portRequest struct {
	Sandbox, Region string
	Port            uint16
}

// DialPublicPort connects to a public port on any node. Such a request names no tenant, so the nodes are asked.
func (h SandboxHost) DialPublicPort(ctx context.Context, id string, port uint16) (net.Conn, error) {
	conn, refusal := h.Own.DialPublicPort(ctx, id, port)
	if connect.CodeOf(refusal) != connect.CodeUnauthenticated {
		return conn, refusal
	}
	dial := func(ctx context.Context, node string) (net.Conn, error) {
		conn, err := h.dialNode(ctx, node, portService)
		if err != nil {
			return nil, err
		}
		return conn, exchangeWithin(ctx, conn, func() error {
			if err := send(conn, portRequest{Sandbox: id, Region: h.opts.Region, Port: port}); err != nil {
				return err
			}
			return awaitAccept(conn)
		})
	}
	if node, known := h.portHosts.Get(id); known {
		if conn, _, err := firstOf(ctx, []string{node}, 0, dial); err == nil {
			return conn, nil
		}
		h.portHosts.Remove(id)
	}
	if !h.portSearches.Allow() {
		return nil, refusal
	}
	clusters, _ := h.opts.Directory().Clusters(ctx) // With no leader, there is nobody to ask.
	var nodes []string
	for _, c := range clusters {
		nodes = append(nodes, c.URLs...)
	}
	conn, node, err := firstOf(ctx, nodes, 0, dial)
	if err != nil {
		return nil, refusal
	}
	h.portHosts.Add(id, node, 1)
	return conn, nil
}

// servePort answers a portRequest, or closes the connection if this node does not run the sandbox.
func (h SandboxHost) servePort(conn net.Conn) {
	defer conn.Close()
	ctx, cancel := context.WithTimeout(h.life, acceptTimeout)
	defer cancel()
	var r portRequest
	err := exchangeWithin(ctx, conn, func() error {
		if err := accept(conn); err != nil {
			return err
		}
		return receive(conn, &r)
	})
	if err != nil || h.Own == nil {
		return
	}
	tenant := h.Own.PublicTenant(r.Sandbox)
	if tenant == "" {
		return
	}
	own, err := h.opts.Directory().Locate(ctx, Claim{Tenant: tenant}, "")
	if err != nil || !fleet.Allows(own.Regions, r.Region) {
		return
	}
	guest, err := h.Own.DialPublicPort(ctx, r.Sandbox, r.Port)
	if err != nil {
		return
	}
	defer guest.Close()
	if accept(conn) == nil {
		relay.Both(conn, guest)
	}
}
