package catalog

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
)

// ResizeOptions adjust Resize.
type ResizeOptions struct {
	// Shrink allows a block disk to get smaller, which discards what lies past its new end.
	Shrink bool
}

// Resize sets a block disk's size, or the most data that a files disk may hold.
func (c *Catalog) Resize(ctx context.Context, caller *auth.Caller, disk *Entry, size int64, opts ResizeOptions) error {
	request := Request{Right: auth.MayManage, Priority: journal.Metadata, Disk: disk}
	err := c.Change(ctx, caller, request, func(ch *Change) error {
		info := ch.Edit(disk)
		info.Size = size
		if err := CheckSize(info); err != nil {
			return err
		}
		if err := disk.Ready(); err != nil {
			return err
		}
		if disk.IsBlock() {
			return ch.resizeImage(disk, size, opts)
		}
		if size > 0 && size < disk.Used() {
			return errs.New(errs.ErrInvalid,
				"disk %q already holds %d bytes, which is more than that", disk.Name(), disk.Used())
		}
		return nil
	})
	if err == nil {
		disk.AwaitCaches(nil)
	}
	return err
}

func (ch *Change) resizeImage(disk *Entry, size int64, opts ResizeOptions) error {
	if was := disk.Info().GetSize(); size < was {
		if !opts.Shrink {
			return errs.New(errs.ErrWouldLose,
				"shrinking %q from %d bytes would discard what lies past its new end", disk.Name(), was)
		}
		if writer := disk.ImageWriter(); writer != nil {
			return errs.New(errs.ErrBusy,
				"%s is being written by %s, so it cannot shrink", disk.Name(), writer.Holder())
		}
	}
	t := disk.NewTxn(false)
	if err := t.ResizeImage(volume.ImageIno, size); err != nil {
		return err
	}
	batch := ch.EditTree(disk.ID(), t)
	ch.After = func() { disk.Invalidate(batch, nil) }
	return disk.PrepareBatch(batch)
}
