package fleet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// An image's name is the fleet's. Its home is the member on which it was shared, and the directory knows nothing of it.

// ownImages lists the images that this cluster has, copies included.
func (f *Fleet) ownImages(ctx context.Context) (*message.Images, error) {
	checkpoints, err := f.engine.Images(ctx)
	if err != nil {
		return nil, err
	}
	own := &message.Images{}
	for _, c := range checkpoints {
		image := &message.Image{}
		isCopy, err := f.records.read(copyFile(c.Ref.String()), image)
		if err != nil {
			return nil, err
		}
		if !isCopy || f.membership.Load().GetView().Member(image.GetHome()) == nil { // Its home may have left.
			image = &message.Image{
				Ref: c.Ref.String(), CreatedUnixNano: c.Created.UnixNano(), Home: f.membership.Load().GetSelf(),
			}
		}
		image.Message, image.UsedBytes = c.Message, c.Used
		own.Images = append(own.Images, image)
	}
	return own, nil
}

func imageNamed(images *message.Images, ref string) *message.Image {
	for _, image := range images.GetImages() {
		if image.GetRef() == ref {
			return image
		}
	}
	return nil
}

// OtherImages lists the images that were shared on the other members that answer.
func (f *Fleet) OtherImages(ctx context.Context) (images []engine.Checkpoint) {
	for r := range askEach[*message.Images](ctx, f, f.others(), &message.ListImages{}) {
		for _, image := range r.answer.GetImages() {
			if ref, err := engine.ParseRef(image.GetRef()); err == nil && !image.GetIsCopy() {
				images = append(images, engine.Checkpoint{
					Ref: ref, Image: true, Created: time.Unix(0, image.GetCreatedUnixNano()),
					Message: image.GetMessage(), Used: image.GetUsedBytes(),
				})
			}
		}
	}
	return images
}

// isAnothersName reports whether some other image has a checkpoint's name. A copy was made when its original was.
func isAnothersName(images []engine.Checkpoint, ref string, createdUnixNano int64) bool {
	return slices.ContainsFunc(images, func(image engine.Checkpoint) bool {
		return image.Ref.String() == ref && image.Created.UnixNano() != createdUnixNano
	})
}

// checkCandidateImages refuses a cluster that would give the name of one of the fleet's images a second meaning.
func (f *Fleet) checkCandidateImages(ctx context.Context, cluster string, candidate *message.Identity) error {
	own, err := f.engine.Images(ctx)
	if err != nil {
		return err
	}
	images := append(own, f.OtherImages(ctx)...)
	for _, image := range candidate.GetImages().GetImages() {
		if isAnothersName(images, image.GetRef(), image.GetCreatedUnixNano()) {
			return errs.New(engine.ErrExists, "cluster %s cannot join, since the fleet already has another image "+
				"named %s; unshare one of them", cluster, image.GetRef())
		}
	}
	return nil
}

// SetImage shares a checkpoint of this cluster, or ends an image on every member.
func (f *Fleet) SetImage(ctx context.Context, r *coppicev1.SetImageRequest) (*coppicev1.SetImageResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	if r.GetShared() {
		if here, err := f.engine.DescribeCheckpoint(ctx, ref); err == nil && !here.Image &&
			isAnothersName(f.OtherImages(ctx), ref.String(), here.Created.UnixNano()) {
			return nil, errs.New(engine.ErrExists,
				"%s is already the name of an image of another cluster; unshare that, or use another name", ref)
		}
		if err := f.engine.Share(ctx, ref, true); err != nil {
			return nil, err
		}
		return &coppicev1.SetImageResponse{}, f.records.remove(copyFile(ref.String())) // A copy becomes an original.
	}
	var failures []error
	found, ends := false, make(chan error)
	others := f.others()
	for _, m := range others {
		go func() {
			_, err := ask[*message.Done](ctx, f, m, &message.Unshare{Ref: ref.String()})
			ends <- err
		}()
	}
	ownErr := f.unshare(ctx, ref)
	for range others {
		if err := <-ends; err == nil {
			found = true
		} else if !errors.Is(err, engine.ErrNotFound) {
			failures = append(failures, err)
		}
	}
	if len(failures) > 0 {
		return nil, fmt.Errorf("%s is no longer an image on the clusters that answered; run the command again when "+
			"the rest are back: %w", ref, errors.Join(append(failures, ignore(engine.ErrNotFound, ownErr))...))
	}
	if found {
		ownErr = ignore(engine.ErrNotFound, ownErr)
	}
	return &coppicev1.SetImageResponse{}, ownErr
}

// unshare ends this cluster's image of a name.
func (f *Fleet) unshare(ctx context.Context, ref engine.Ref) error {
	noted := &message.Image{}
	isCopy, err := f.records.read(copyFile(ref.String()), noted)
	if err != nil {
		return err
	}
	if isCopy {
		return f.endCopy(noted)
	}
	return f.engine.Share(ctx, ref, false)
}

// ImageRemoved has the other members end their copies of the images that this one no longer has.
func (f *Fleet) ImageRemoved(ctx context.Context) { f.tell(ctx, f.others(), &message.CheckCopies{}) }

// FetchImage copies an image to this cluster from another member. It fails with ErrNotFound if none has it.
func (f *Fleet) FetchImage(ctx context.Context, ref engine.Ref) error {
	// The caller's context may carry a request's id, which must go with the branch and not with the copy.
	fetching, cancel := context.WithCancel(f.ctx)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	release, err := f.imageDisks.acquire(fetching, ref.Disk)
	if err != nil {
		return err
	}
	defer release()
	if here, _ := f.engine.DescribeCheckpoint(fetching, ref); here.Image {
		return nil
	}
	from, image, err := f.findImage(fetching, ref)
	if err != nil {
		return err
	}
	if err := f.noteCopy(fetching, image); err != nil {
		return err
	}
	conn, _, err := f.open(fetching, from, &message.SendImage{Ref: ref.String()})
	if err == nil {
		err = f.engine.Receive(fetching, conn)
	}
	if errors.Is(err, engine.ErrExists) {
		return errs.New(engine.ErrExists, "image %s cannot be copied to this cluster, whose tenant \"default\" has "+
			"something else of that name; an administrator must share it under another", ref)
	}
	if err != nil {
		return fmt.Errorf("copy image %s from cluster %s: %w", ref, from.GetName(), err)
	}
	return nil
}

// findImage returns an image's home, or a member with a copy if the home does not answer.
func (f *Fleet) findImage(ctx context.Context, ref engine.Ref) (*message.Member, *message.Image, error) {
	var copies []reply[*message.Images]
	var silent []string
	for r := range askEach[*message.Images](ctx, f, f.others(), &message.ListImages{}) {
		image := imageNamed(r.answer, ref.String())
		switch {
		case r.err != nil:
			silent = append(silent, r.from.GetName())
		case image.GetIsCopy():
			copies = append(copies, r)
		case image != nil:
			return r.from, image, nil
		}
	}
	for _, r := range copies {
		image := imageNamed(r.answer, ref.String())
		if slices.Contains(silent, f.membership.Load().GetView().Member(image.GetHome()).GetName()) {
			return r.from, image, nil
		}
	}
	if len(silent) > 0 {
		return nil, nil, errs.New(engine.ErrUnavailable,
			"no cluster that answers has an image %s, and %s did not answer", ref, strings.Join(silent, " and "))
	}
	return nil, nil, errs.New(engine.ErrNotFound, "there is no image %s", ref)
}

func (f *Fleet) sendImage(call *message.SendImage, accept func() (net.Conn, error)) error {
	ref, err := engine.ParseRef(call.GetRef())
	if err != nil {
		return err
	}
	conn, err := accept()
	if err != nil {
		return err
	}
	_, err = f.engine.Push(f.ctx, ref, conn, engine.PushOptions{To: "the fleet", Image: true})
	return err
}
