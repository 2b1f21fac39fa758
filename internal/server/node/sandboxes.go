package node

import (
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"strings"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/e2b"
	"github.com/coppicefs/coppice/internal/server/routing"
	"github.com/coppicefs/coppice/internal/server/sandbox"
)

// withSandboxes opens the sandbox host, and routes its requests to it ahead of the control API. The node must already
// hold the lock on its data directory.
func (n *node) withSandboxes(s *surfaces) (operator, remote http.Handler, err error) {
	if n.config.Sandboxes == nil && n.config.Network.E2B != "" {
		return nil, nil, errors.New("the E2B API needs sandboxes, which are turned off")
	}
	if n.config.Sandboxes == nil {
		off := http.HandlerFunc(refuseSandboxes)
		return routeSandboxes(off, s.operator), routeSandboxes(off, s.control), nil
	}
	opts := *n.config.Sandboxes
	opts.Server = client.Options{DataDir: n.config.DataDir}
	opts.Dir = filepath.Join(n.config.DataDir, "sandboxes")
	opts.Log = n.config.Log
	if n.config.Cluster != nil {
		opts.Node = n.config.Cluster.Node
	}
	if n.sandboxes, err = sandbox.Open(opts); err != nil {
		return nil, nil, err
	}
	return routeSandboxes(n.sandboxes.Handler(), s.operator), routeSandboxes(n.sandboxes.RemoteHandler(),
		s.control), nil
}

// Vet is part of control.Guard.
func (n *node) Vet(ctx context.Context, caller *engine.Access, request connect.AnyRequest) error {
	return n.guard.Vet(ctx, caller, request)
}

// vetBucketRemoval holds S3's DeleteBucket to the rules of the control API's Remove.
func (n *node) vetBucketRemoval(ctx context.Context, caller *engine.Access, disk string) error {
	err := n.Vet(ctx, caller, connect.NewRequest(&coppicev1.RemoveRequest{Ref: disk}))
	if refusal, ok := errors.AsType[*connect.Error](err); ok && refusal.Code() == connect.CodeFailedPrecondition {
		return errs.New(engine.ErrBusy, "%s", refusal.Message())
	}
	return err
}

// Removing is part of control.Node.
func (n *node) Removing(tenant string, ref engine.Ref, remove func() error) error {
	err := n.mountTable.Removing(tenant, ref, remove)
	if err == nil && n.sandboxes != nil && ref.Checkpoint == "" {
		n.sandboxes.NoteRemoval(tenant, ref.Disk)
	}
	return err
}

// e2bGateway needs the sandbox host to be open.
func (n *node) e2bGateway(ctx context.Context) http.Handler {
	opts := e2b.Options{
		Server: client.Options{DataDir: n.config.DataDir}, Host: n.sandboxes, Domain: n.config.Network.E2BDomain,
	}
	if n.router != nil {
		host := routing.SandboxHost{Router: n.router, Own: n.sandboxes}
		opts.Host, opts.Admit = host, host.Admit
	}
	return e2b.Handler(ctx, opts)
}

func routeSandboxes(sandboxes, rest http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/"+coppicev1.SandboxServiceName+"/") {
			sandboxes.ServeHTTP(w, r)
		} else {
			rest.ServeHTTP(w, r)
		}
	})
}

func refuseSandboxes(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Connection", "close") // Do not wait for the rest of the body.
	off := connect.NewError(connect.CodeUnimplemented, errors.New("this server runs no sandboxes"))
	_ = connect.NewErrorWriter().Write(w, r, off) // A failure means that the client has gone.
}

func (n *node) pauseSandboxes() {
	if n.sandboxes != nil {
		n.sandboxes.Close()
	}
}
