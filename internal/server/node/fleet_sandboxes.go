package node

import (
	"context"

	"github.com/coppicefs/coppice/internal/server/fleet"
)

// sandboxesForFleet returns nil if the node runs no sandboxes.
func (n *node) sandboxesForFleet() fleet.Sandboxes {
	if n.config.Sandboxes == nil {
		return nil
	}
	return openingHost{n}
}

// openingHost waits for the node's sandbox host, since a fleet may take up a move before that is open.
type openingHost struct{ *node }

func (h openingHost) await(ctx context.Context) error {
	select {
	case <-h.sandboxesServed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (h openingHost) Hold(ctx context.Context, tenant string) (release func(resume bool), err error) {
	if err := h.await(ctx); err != nil {
		return nil, err
	}
	return h.sandboxes.Hold(ctx, tenant)
}

func (h openingHost) CheckPaused(ctx context.Context, tenant string) error {
	if err := h.await(ctx); err != nil {
		return err
	}
	return h.sandboxes.CheckPaused(ctx, tenant)
}

func (h openingHost) Forget(ctx context.Context, tenant string) error {
	if err := h.await(ctx); err != nil {
		return err
	}
	return h.sandboxes.Forget(ctx, tenant)
}
