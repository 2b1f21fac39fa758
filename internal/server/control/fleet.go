package control

import (
	"context"
	"net/http"
	"slices"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
)

// Fleet is a server's part in a fleet. It checks no rights, so it is called only once the caller's have been checked.
type Fleet interface {
	coppicev1.FleetServiceHandler
	CreateTenant(context.Context, *coppicev1.CreateTenantRequest) (*coppicev1.CreateTenantResponse, error)
	SetTenant(context.Context, *coppicev1.SetTenantRequest) (*coppicev1.SetTenantResponse, error)
	RemoveTenant(context.Context, *coppicev1.RemoveTenantRequest) (*coppicev1.RemoveTenantResponse, error)
	ListTenants(context.Context, *coppicev1.ListTenantsRequest) (*coppicev1.ListTenantsResponse, error)
	RevokeToken(context.Context, *coppicev1.RevokeTokenRequest) (*coppicev1.RevokeTokenResponse, error)
	SetImage(context.Context, *coppicev1.SetImageRequest) (*coppicev1.SetImageResponse, error)
	// OtherImages lists the images that were shared on other clusters.
	OtherImages(context.Context) []engine.Checkpoint
	// FetchImage copies one of those to this cluster.
	FetchImage(context.Context, engine.Ref) error
	// ImageRemoved ends the other clusters' copies of any image that this one no longer has.
	ImageRemoved(context.Context)
	// LockSandboxRecord admits one change to a file of the SandboxesTenant, unless a move has frozen it.
	LockSandboxRecord(ctx context.Context, path string) (unlock func(), err error)
}

type fleetKey struct{}

// WithFleet gives a fleet to a Handler or a RemoteHandler.
func WithFleet(f Fleet, api http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		api.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), fleetKey{}, f)))
	})
}

// fleetOf returns nil on a server with no fleet key.
func fleetOf(ctx context.Context) Fleet {
	f, _ := ctx.Value(fleetKey{}).(Fleet)
	return f
}

var errNoFleetKey = errs.New(engine.ErrInvalid, "this server is in no fleet; start it with --fleet-key-file")

// changeFleet has the fleet make a change for an administrator, and logs that.
func changeFleet[Request, Response any](
	ctx context.Context, action, target string,
	method func(Fleet, context.Context, Request) (Response, error), r Request,
) (response Response, err error) {
	err = caller(ctx).Administer(ctx, action, target, func() (err error) {
		response, err = callFleet(ctx, method, r)
		return err
	})
	return response, err
}

// askFleet has the fleet answer an administrator's question, and logs only a refusal.
func askFleet[Request, Response any](
	ctx context.Context, action string, method func(Fleet, context.Context, Request) (Response, error), r Request,
) (Response, error) {
	if a := caller(ctx); !a.Admin() {
		return changeFleet(ctx, action, "", method, r)
	}
	return callFleet(ctx, method, r)
}

func callFleet[Request, Response any](
	ctx context.Context, method func(Fleet, context.Context, Request) (Response, error), r Request,
) (none Response, _ error) {
	if fleetOf(ctx) == nil {
		return none, errNoFleetKey
	}
	return method(fleetOf(ctx), ctx, r)
}

// withOtherImages adds the rest of a fleet's images to this cluster's, which take precedence.
func withOtherImages(ctx context.Context, images []engine.Checkpoint) []engine.Checkpoint {
	if fleetOf(ctx) == nil {
		return images
	}
	images = append(images, fleetOf(ctx).OtherImages(ctx)...)
	slices.SortStableFunc(images, func(a, b engine.Checkpoint) int {
		return strings.Compare(a.Ref.String(), b.Ref.String())
	})
	return slices.CompactFunc(images, func(a, b engine.Checkpoint) bool { return a.Ref == b.Ref })
}

// watchImages returns a function that tells the fleet if this cluster has lost an image since.
func watchImages(ctx context.Context) (check func()) {
	if fleetOf(ctx) == nil || !caller(ctx).Admin() {
		return func() {}
	}
	before, _ := caller(ctx).Images(ctx) // The other clusters also check by themselves.
	return func() {
		if after, _ := caller(ctx).Images(ctx); len(after) < len(before) {
			fleetOf(ctx).ImageRemoved(ctx)
		}
	}
}

// SandboxesTenant holds the records of a cluster's sandboxes.
const SandboxesTenant = "coppice-sandboxes"

// admitFileChange comes before each change to a file, and done comes after it.
func admitFileChange(ctx context.Context, path string) (done func(), err error) {
	if fleetOf(ctx) == nil || caller(ctx).Tenant() != SandboxesTenant {
		return func() {}, nil
	}
	return fleetOf(ctx).LockSandboxRecord(ctx, path)
}

type fleetService struct{}

func (fleetService) GetFleet(ctx context.Context, r *coppicev1.GetFleetRequest) (*coppicev1.GetFleetResponse, error) {
	return askFleet(ctx, "describe fleet", Fleet.GetFleet, r)
}

func (fleetService) AddCluster(
	ctx context.Context, r *coppicev1.AddClusterRequest,
) (*coppicev1.AddClusterResponse, error) {
	return changeFleet(ctx, "add cluster", r.GetName(), Fleet.AddCluster, r)
}

func (fleetService) RemoveCluster(
	ctx context.Context, r *coppicev1.RemoveClusterRequest,
) (*coppicev1.RemoveClusterResponse, error) {
	return changeFleet(ctx, "remove cluster", r.GetName(), Fleet.RemoveCluster, r)
}

func (fleetService) MoveTenant(
	ctx context.Context, r *coppicev1.MoveTenantRequest,
) (*coppicev1.MoveTenantResponse, error) {
	return changeFleet(ctx, "move tenant", r.GetTenant(), Fleet.MoveTenant, r)
}

func (fleetService) GetMove(ctx context.Context, r *coppicev1.GetMoveRequest) (*coppicev1.GetMoveResponse, error) {
	return askFleet(ctx, "describe move", Fleet.GetMove, r)
}

func (fleetService) AbandonMove(
	ctx context.Context, r *coppicev1.AbandonMoveRequest,
) (*coppicev1.AbandonMoveResponse, error) {
	return changeFleet(ctx, "abandon move", r.GetTenant(), Fleet.AbandonMove, r)
}
