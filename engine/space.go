package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/catalog"
)

type (
	// Space is the Exclusive bytes of a Ref, which removing it would free. It may be Deleted already. The count is
	// Partial if time ran out.
	Space = catalog.Space
	// SpaceOptions have Access.Space measure one Disk, Select what it measures, be Stale, or Limit its time.
	SpaceOptions = catalog.SpaceOptions
)

// Space measures what removing each disk or checkpoint would free, in order of name. A disk counts together with its
// checkpoints. The cost depends on what is not shared. If the deadline of ctx passes, the rest are Partial.
func (a *Access) Space(ctx context.Context, opts SpaceOptions) ([]Space, error) {
	return a.engine.catalog.Space(ctx, a.caller, opts)
}
