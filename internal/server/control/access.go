package control

import (
	"context"
	"errors"
	"fmt"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/e2bkey"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

type accessService struct{ node Node }

// TenantOptions converts the settings of a request.
func TenantOptions(s *coppicev1.TenantSettings) (opts engine.TenantOptions) {
	if s == nil {
		return opts
	}
	if s.MaxDisks != nil {
		opts.MaxDisks = new(int(s.GetMaxDisks()))
	}
	if s.GetRegions() != nil {
		opts.Regions = new(s.GetRegions().GetNames())
	}
	opts.Quota, opts.BucketURL, opts.CredentialsFile = s.Quota, s.Bucket, s.CredentialsFile
	opts.KeyFile, opts.OldKeyFile = s.KeyFile, s.OldKeyFile
	opts.LinkCredentialsFile, opts.ServerBucketFallback = s.LinkCredentialsFile, s.ServerBucketFallback
	return opts
}

func (accessService) CreateTenant(
	ctx context.Context, r *coppicev1.CreateTenantRequest,
) (*coppicev1.CreateTenantResponse, error) {
	if fleetOf(ctx) != nil || r.GetCluster() != "" {
		return changeFleet(ctx, "create tenant in fleet", r.GetName(), Fleet.CreateTenant, r)
	}
	tenant, err := caller(ctx).CreateTenant(ctx, r.GetName(), TenantOptions(r.GetSettings()))
	return &coppicev1.CreateTenantResponse{Tenant: TenantMessage(tenant)}, err
}

func (accessService) SetTenant(
	ctx context.Context, r *coppicev1.SetTenantRequest,
) (*coppicev1.SetTenantResponse, error) {
	if fleetOf(ctx) != nil {
		return changeFleet(ctx, "set tenant in fleet", r.GetName(), Fleet.SetTenant, r)
	}
	tenant, err := caller(ctx).SetTenant(ctx, r.GetName(), TenantOptions(r.GetSettings()))
	return &coppicev1.SetTenantResponse{Tenant: TenantMessage(tenant)}, err
}

func (accessService) ListTenants(
	ctx context.Context, r *coppicev1.ListTenantsRequest,
) (*coppicev1.ListTenantsResponse, error) {
	if fleetOf(ctx) != nil {
		return askFleet(ctx, "list tenants", Fleet.ListTenants, r)
	}
	tenants, err := caller(ctx).Tenants(ctx)
	if err != nil {
		return nil, err
	}
	tenants, next, err := rpc.Page(tenants, r, func(t engine.Tenant) string { return t.Name })
	return &coppicev1.ListTenantsResponse{Tenants: messages(tenants, TenantMessage), NextCursor: next}, err
}

func (s accessService) RemoveTenant(
	ctx context.Context, r *coppicev1.RemoveTenantRequest,
) (*coppicev1.RemoveTenantResponse, error) {
	if fleetOf(ctx) != nil {
		return changeFleet(ctx, "remove tenant from fleet", r.GetName(), Fleet.RemoveTenant, r)
	}
	return &coppicev1.RemoveTenantResponse{}, s.node.Removing(r.GetName(), engine.Ref{}, func() error {
		return caller(ctx).RemoveTenant(ctx, r.GetName(), engine.RemoveOptions{Force: r.GetForce()})
	})
}

func (accessService) CreateToken(
	ctx context.Context, r *coppicev1.CreateTokenRequest,
) (_ *coppicev1.CreateTokenResponse, err error) {
	opts := engine.TokenOptions{
		Branches: r.GetBranches(), ReadOnly: r.GetReadOnly(), Admin: r.GetAdmin(), TTL: r.GetTtl().AsDuration(),
	}
	if r.GetTtl() != nil && opts.TTL == 0 {
		return nil, fmt.Errorf("%w: a token's lifetime must be more than zero; "+
			"leave it out for a token that never expires", engine.ErrInvalid)
	}
	if r.Ref != nil {
		if opts.Ref, err = engine.ParseRef(r.GetRef()); err != nil {
			return nil, err
		}
	}
	token, secret, err := caller(ctx).CreateToken(ctx, opts)
	return tokenResponse(token, secret), err
}

func tokenResponse(token engine.Token, secret string) *coppicev1.CreateTokenResponse {
	accessKey, secretKey := engine.KeyPair(secret)
	return &coppicev1.CreateTokenResponse{
		Token: tokenMessage(token), Secret: secret, S3AccessKey: accessKey, S3SecretKey: secretKey,
		E2BApiKey: e2bkey.Of(secret),
	}
}

func (accessService) ListTokens(
	ctx context.Context, r *coppicev1.ListTokensRequest,
) (*coppicev1.ListTokensResponse, error) {
	tokens, err := caller(ctx).Tokens(ctx)
	if err != nil {
		return nil, err
	}
	tokens, next, err := rpc.Page(tokens, r, func(t engine.Token) string { return t.ID })
	return &coppicev1.ListTokensResponse{Tokens: messages(tokens, tokenMessage), NextCursor: next}, err
}

func (accessService) RevokeToken(
	ctx context.Context, r *coppicev1.RevokeTokenRequest,
) (*coppicev1.RevokeTokenResponse, error) {
	a := caller(ctx)
	err := a.RevokeToken(ctx, r.GetId())
	mayBeElsewhere := errors.Is(err, engine.ErrNotFound) || errors.Is(err, engine.ErrMoved)
	if mayBeElsewhere && fleetOf(ctx) != nil && a.Admin() {
		return changeFleet(ctx, "revoke token in fleet", engine.TokenID(r.GetId()), Fleet.RevokeToken, r)
	}
	return &coppicev1.RevokeTokenResponse{}, err
}

func (accessService) SetImage(ctx context.Context, r *coppicev1.SetImageRequest) (*coppicev1.SetImageResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	if fleetOf(ctx) != nil && caller(ctx).Tenant() == engine.DefaultTenant {
		return changeFleet(ctx, "set image in fleet", r.GetRef(), Fleet.SetImage, r)
	}
	return &coppicev1.SetImageResponse{}, caller(ctx).Share(ctx, ref, r.GetShared())
}

func (accessService) ListImages(
	ctx context.Context, r *coppicev1.ListImagesRequest,
) (*coppicev1.ListImagesResponse, error) {
	images, err := caller(ctx).Images(ctx)
	if err != nil {
		return nil, err
	}
	images = withOtherImages(ctx, images)
	images, next, err := rpc.Page(images, r, checkpointKey)
	return &coppicev1.ListImagesResponse{Images: messages(images, checkpointMessage), NextCursor: next}, err
}
