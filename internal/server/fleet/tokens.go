package fleet

import (
	"context"
	"errors"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
)

// RevokeToken ends a token on whichever cluster has it.
func (f *Fleet) RevokeToken(
	ctx context.Context, r *coppicev1.RevokeTokenRequest,
) (response *coppicev1.RevokeTokenResponse, err error) {
	id := engine.TokenID(r.GetId()) // The request may have the whole secret, which is not to be passed on.
	for range 2 {                   // The token's tenant may move just after it has been found.
		response, err = f.findAndRevoke(ctx, id)
		if !errors.Is(err, engine.ErrNotFound) && !errors.Is(err, engine.ErrUnavailable) {
			break
		}
	}
	return response, err
}

func (f *Fleet) findAndRevoke(ctx context.Context, id string) (*coppicev1.RevokeTokenResponse, error) {
	f.routes.forget(locator{tokenID: id})
	route, err := f.RouteToken(ctx, id, "")
	if errors.Is(err, engine.ErrBadToken) {
		return nil, errs.New(engine.ErrNotFound, "there is no token %.20q", id)
	}
	if err != nil {
		return nil, err
	}
	m, err := memberNamed(f.membership.Load().GetView(), route.Cluster.Name)
	if err != nil {
		return nil, err
	}
	return ask[*coppicev1.RevokeTokenResponse](ctx, f, m, &coppicev1.RevokeTokenRequest{Id: id})
}
