package history

import (
	"cmp"
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Materialize copies into a checkpoint all that it shows of a linked bucket, and then unties it from the bucket.
func (h *History) Materialize(ctx context.Context, caller *auth.Caller, ref vfs.Ref) (catalog.Checkpoint, error) {
	c := h.Catalog
	checkpoint, err := c.LookUp(ctx, caller, ref, auth.MayWrite)
	if err != nil {
		return catalog.Checkpoint{}, err
	}
	if !checkpoint.IsCheckpoint() {
		return catalog.Checkpoint{}, errs.New(errs.ErrInvalid, "only a checkpoint can be materialized")
	}
	ctx, done, err := h.life.BeginCall(ctx)
	if err != nil {
		return catalog.Checkpoint{}, err
	}
	defer done()
	if view := links.ViewOf(checkpoint.Volume); view != nil {
		if err := view.Materialize(ctx); err != nil {
			return catalog.Checkpoint{}, cmp.Or(h.life.Check(ctx), err)
		}
		request := catalog.Request{Right: auth.MayWrite, Priority: journal.Metadata, Disk: checkpoint}
		err = c.Change(ctx, caller, request, func(ch *catalog.Change) error {
			info, t := ch.Edit(checkpoint), checkpoint.NewTxn(false)
			info.LinkedTo, info.AsOf = 0, 0
			linkfs.ForgetBucket(t)
			return checkpoint.PrepareBatch(ch.EditTree(checkpoint.ID(), t))
		})
	}
	c.RLock()
	defer c.RUnlock()
	return c.DescribeCheckpoint(caller, checkpoint), err
}
