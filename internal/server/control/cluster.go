package control

import (
	"cmp"
	"context"
	"errors"
	"net/http"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

type clusterService struct{}

func clusterMessage(c engine.Cluster) *coppicev1.GetClusterResponse {
	return &coppicev1.GetClusterResponse{Leader: c.Leader,
		Term: c.Term,
		Nodes: messages(c.Nodes, func(n engine.Node) *coppicev1.ClusterNode {
			return &coppicev1.ClusterNode{
				Name:        n.Name,
				Zone:        n.Zone,
				Address:     n.Address,
				Votes:       n.Votes,
				Leaving:     n.Leaving,
				Up:          n.Up,
				BehindBytes: n.Behind,
			}
		})}
}

func (clusterService) GetCluster(
	ctx context.Context, _ *coppicev1.GetClusterRequest,
) (*coppicev1.GetClusterResponse, error) {
	cluster, err := caller(ctx).Cluster(ctx)
	return clusterMessage(cluster), err
}

func (clusterService) AddNode(ctx context.Context, r *coppicev1.AddNodeRequest) (*coppicev1.AddNodeResponse, error) {
	return &coppicev1.AddNodeResponse{}, caller(ctx).AddNode(ctx,
		engine.Peer{Name: r.GetName(), Address: r.GetAddress()})
}

func (clusterService) RemoveNode(
	ctx context.Context, r *coppicev1.RemoveNodeRequest,
) (*coppicev1.RemoveNodeResponse, error) {
	return &coppicev1.RemoveNodeResponse{}, caller(ctx).RemoveNode(ctx, r.GetName())
}

func (clusterService) TransferLead(
	ctx context.Context, r *coppicev1.TransferLeadRequest,
) (*coppicev1.TransferLeadResponse, error) {
	before, err := caller(ctx).Cluster(ctx)
	if err != nil {
		return nil, err
	}
	name, err := caller(ctx).TransferLead(ctx, r.GetName())
	return &coppicev1.TransferLeadResponse{Name: name, Term: before.Term}, err
}

// OwnViewHandler answers GetCluster with what one replica knows, for the operator.
func OwnViewHandler(r *engine.Replica) http.Handler {
	return connect.NewUnaryHandlerSimple(coppicev1.ClusterServiceGetClusterProcedure,
		func(context.Context, *coppicev1.GetClusterRequest) (*coppicev1.GetClusterResponse, error) {
			return clusterMessage(r.Cluster()), nil
		})
}

// OwnHandler serves OwnProcedures on a cluster's node, which may have no engine. The leader function returns a client
// that calls the leader with a request's credentials, so the leader authenticates the sender.
func OwnHandler(
	node Node, leader func(*http.Request) coppicev1.NodeServiceClient, operator func(*http.Request) bool,
) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, handler := coppicev1.NewNodeServiceHandler(ownService{node: node, leader: leader(r), operator: operator(r)},
			connect.WithReadMaxBytes(64<<10), connect.WithInterceptors(errorCodes),
			connect.WithCompression("gzip", nil, nil),
			rpc.KnownFields())
		handler.ServeHTTP(w, r)
	})
}

// OwnProcedures are about the node that is asked, and so cannot simply be forwarded.
var OwnProcedures = []string{
	coppicev1.NodeServiceGetStatusProcedure, coppicev1.NodeServiceMountProcedure, coppicev1.NodeServiceUnmountProcedure,
}

type ownService struct {
	coppicev1.UnimplementedNodeServiceHandler
	node     Node
	leader   coppicev1.NodeServiceClient
	operator bool
}

func (s ownService) GetStatus(
	ctx context.Context, r *coppicev1.GetStatusRequest,
) (*coppicev1.GetStatusResponse, error) {
	status, err := s.leader.GetStatus(ctx, r)
	if err != nil {
		return nil, withoutHeaders(err)
	}
	s.node.Describe(status)
	return status, nil
}

// withoutHeaders returns the leader's error with its code and message, but without its headers.
func withoutHeaders(err error) error {
	if answer, ok := errors.AsType[*connect.Error](err); ok {
		return connect.NewError(answer.Code(), errors.New(answer.Message()))
	}
	return err
}

func (s ownService) requireAdmin(ctx context.Context) (tenant string, err error) {
	status, err := s.leader.GetStatus(ctx, &coppicev1.GetStatusRequest{})
	if err == nil && !status.GetAdmin() {
		err = connect.NewError(connect.CodePermissionDenied, errors.New("only an administrator may do that"))
	}
	return status.GetTenant(), withoutHeaders(err)
}

func (s ownService) Mount(ctx context.Context, r *coppicev1.MountRequest) (_ *coppicev1.MountResponse, err error) {
	wanted, response := cmp.Or(r.GetMount(), &coppicev1.Mount{}), &coppicev1.MountResponse{}
	if call, ok := connect.CallInfoForHandlerContext(ctx); ok { // The mount passes these keys on to the leader.
		ctx = engine.WithinTries(ctx, call.RequestHeader().Get(coppicev1.TryHeader))
	}
	wanted.Tenant, err = s.requireAdmin(ctx)
	if err == nil {
		response.Mount, err = s.node.Mount(ctx, wanted)
	}
	return response, withoutHeaders(err)
}

// Unmount does not ask the leader about the operator, whose mounts may be stuck because there is no leader.
func (s ownService) Unmount(
	ctx context.Context, r *coppicev1.UnmountRequest,
) (_ *coppicev1.UnmountResponse, err error) {
	response := &coppicev1.UnmountResponse{}
	if !s.operator {
		_, err = s.requireAdmin(ctx)
	}
	if err == nil {
		response.Mount, err = s.node.Unmount(r.GetDir(), r.GetForce())
	}
	return response, err
}
