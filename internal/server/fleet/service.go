package fleet

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// Handler wraps a handler of package control for the same engine. That then serves the FleetService, and its calls
// about tenants and images cover the whole fleet. So those calls need no routing.
func (f *Fleet) Handler(api http.Handler) http.Handler { return control.WithFleet(f, api) }

// GetFleet is part of the FleetService.
func (f *Fleet) GetFleet(ctx context.Context, _ *coppicev1.GetFleetRequest) (*coppicev1.GetFleetResponse, error) {
	f.greetDirectory(ctx)
	m, err := f.requireMember(ctx)
	if errors.Is(err, errNoFleet) {
		return &coppicev1.GetFleetResponse{}, nil
	}
	if err != nil {
		return nil, err
	}
	view := m.GetView()
	response := &coppicev1.GetFleetResponse{
		Cluster: m.Me().GetName(), Moves: make([]*coppicev1.TenantMove, len(view.GetMoves())),
	}
	var following sync.WaitGroup
	for i, move := range view.GetMoves() {
		following.Go(func() { response.Moves[i] = f.askAboutMove(ctx, view, move) })
	}
	measured := loads{}
	for r := range askEach[*message.Load](ctx, f, view.GetMembers(), &message.Measure{ListTenants: true}) {
		measured[r.from.GetId()] = r.answer
		response.Clusters = append(response.Clusters, describeMember(view, r))
	}
	following.Wait()
	slices.SortFunc(response.Clusters, func(a, b *coppicev1.FleetCluster) int {
		return strings.Compare(a.GetName(), b.GetName())
	})
	response.SuggestedMoves = measured.suggest(view)
	return response, nil
}

func describeMember(view *message.View, r reply[*message.Load]) *coppicev1.FleetCluster {
	m := r.from
	cluster := &coppicev1.FleetCluster{
		Name: m.GetName(), Urls: m.GetUrls(), Region: m.GetRegion(), Directory: m.GetId() == view.GetDirectory(),
		State:        strings.ToLower(strings.TrimPrefix(m.GetState().String(), "STATE_")),
		DrainFailure: m.GetDrainFailure(), Fault: errorText(r.err),
	}
	proto.Merge(cluster, r.answer.GetCluster())
	return cluster
}

func (f *Fleet) askAboutMove(ctx context.Context, view *message.View, move *message.Move) *coppicev1.TenantMove {
	ctx, cancel := context.WithTimeout(ctx, quickTimeout)
	defer cancel()
	call := &message.Follow{Generation: move.GetGeneration()}
	status, err := ask[*coppicev1.TenantMove](ctx, f, view.Member(move.GetFrom()), call)
	if err != nil {
		status = statusOf(view, move, stageUnknown)
		status.Fault = errorText(err)
	}
	return status
}

// MoveTenant is part of the FleetService.
func (f *Fleet) MoveTenant(ctx context.Context, r *coppicev1.MoveTenantRequest) (*coppicev1.MoveTenantResponse, error) {
	move, err := askDirectory[*coppicev1.TenantMove](ctx, f, r)
	return &coppicev1.MoveTenantResponse{Move: move}, err
}

// GetMove is part of the FleetService.
func (f *Fleet) GetMove(ctx context.Context, r *coppicev1.GetMoveRequest) (*coppicev1.GetMoveResponse, error) {
	move, err := askDirectory[*coppicev1.TenantMove](ctx, f, r)
	return &coppicev1.GetMoveResponse{Move: move}, err
}

// AbandonMove is part of the FleetService.
func (f *Fleet) AbandonMove(
	ctx context.Context, r *coppicev1.AbandonMoveRequest,
) (*coppicev1.AbandonMoveResponse, error) {
	move, err := askDirectory[*coppicev1.TenantMove](ctx, f, r)
	return &coppicev1.AbandonMoveResponse{Move: move}, err
}
