package fleet

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// A copy of an image has a record, which is written before the copy arrives. A member asks each copy's home about it
// from time to time, so a copy ends even if its cluster was down when the image was unshared.

// noteCopy records that an image may be about to arrive, unless this cluster has one of that name.
func (f *Fleet) noteCopy(ctx context.Context, image *message.Image) error {
	ref, err := engine.ParseRef(image.GetRef())
	if err != nil {
		return err
	}
	here, err := f.engine.DescribeCheckpoint(ctx, ref)
	if here.Image || ignore(engine.ErrNotFound, err) != nil {
		return err
	}
	return f.records.write(copyFile(ref.String()), &message.Image{
		Ref: ref.String(), Home: image.GetHome(), CreatedUnixNano: image.GetCreatedUnixNano(),
		IsCopy: true, WasHere: err == nil,
	})
}

// checkCopies ends each copy whose home says that it no longer shares the image.
func (f *Fleet) checkCopies(ctx context.Context) error {
	names, err := f.records.list(copiesDir)
	if err != nil {
		return err
	}
	var failures []error
	shared := map[uint64]*message.Images{} // by home, and nil for one that did not answer
	for _, name := range names {
		noted := &message.Image{}
		if found, err := f.records.read(copyFile(name), noted); !found {
			failures = append(failures, err)
			continue
		}
		home := f.membership.Load().GetView().Member(noted.GetHome())
		if home == nil { // Its home has left the fleet, so the copy is an original now.
			failures = append(failures, f.records.remove(copyFile(name)))
			continue
		}
		if _, asked := shared[home.GetId()]; !asked {
			for r := range askEach[*message.Images](ctx, f, []*message.Member{home}, &message.ListImages{}) {
				shared[home.GetId()] = r.answer
			}
		}
		if images := shared[home.GetId()]; images != nil && !isOriginalOf(imageNamed(images, name), noted) {
			failures = append(failures, f.dropCopy(noted))
		}
	}
	return errors.Join(failures...)
}

// isOriginalOf reports whether an image that a copy's home has is the one that was copied.
func isOriginalOf(image, noted *message.Image) bool {
	return image != nil && !image.GetIsCopy() && image.GetCreatedUnixNano() == noted.GetCreatedUnixNano()
}

// dropCopy ends a copy, and removes its record unless the copy may yet arrive.
func (f *Fleet) dropCopy(noted *message.Image) error {
	disk, _, _ := strings.Cut(noted.GetRef(), "@")
	m := f.membership.Load()
	mayArrive := slices.Contains(f.imageDisks.locked(), disk) || m.GetView().MoveInvolving(m.GetSelf()) != nil
	if err := f.endCopy(noted); ignore(engine.ErrNotFound, err) != nil || mayArrive {
		return ignore(engine.ErrNotFound, err)
	}
	return f.records.remove(copyFile(noted.GetRef()))
}

// endCopy unshares a copy, and deletes what was made for it and has not been used for anything else.
func (f *Fleet) endCopy(noted *message.Image) error {
	ref, err := engine.ParseRef(noted.GetRef())
	if err != nil {
		return err
	}
	if here, err := f.engine.DescribeCheckpoint(f.ctx, ref); !here.Image {
		return err
	}
	if err := f.engine.Share(f.ctx, ref, false); err != nil || noted.GetWasHere() {
		return err
	}
	if disk, err := f.engine.Disk(f.ctx, ref.Disk); err == nil && disk.Checkpoints == 1 && !disk.Edited {
		ref.Checkpoint = ""
	}
	return ignore(engine.ErrBusy, f.engine.Remove(f.ctx, ref, engine.RemoveOptions{}))
}
