package push

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Options adjust a push. engine.PushOptions documents its fields.
type Options struct {
	To, As       string
	Force, Image bool
	Progress     func(Progress)
}

// Pushed is the outcome of a push.
type Pushed struct {
	Progress
	// Checkpoint is the one that was pushed, or that has the pushed disk's state. Time is when it was made.
	Checkpoint vfs.Ref
	Time       time.Time
	// LeftOut counts the disk's older checkpoints that the receiver has had and removed, and so did not take again.
	LeftOut int
}

// Push copies a checkpoint, or a disk with its checkpoints, to the Receive at the other end of a connection.
func (s *Service) Push(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, conn io.ReadWriteCloser, opts Options,
) (pushed Pushed, err error) {
	err = s.send(ctx, caller, conn, opts.Progress, func(ctx context.Context, out *sender) error {
		head, err := s.findHead(ctx, caller, ref, opts)
		if err != nil {
			return err
		}
		defer head.Hold()()
		offer := &Offer{WholeDisk: ref.Checkpoint == "", Force: opts.Force, Image: opts.Image}
		pushed, err = out.pushDisk(ctx, caller, head, offer, opts.As)
		if err != nil || !offer.GetWholeDisk() || s.History.ReadOnly || !caller.Has(auth.MayWrite) {
			return err
		}
		return s.keepBase(ctx, caller, head, opts.To)
	})
	return pushed, err
}

// findHead returns the checkpoint that a ref names, or one with the present state of the disk that it names.
func (s *Service) findHead(
	ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts Options,
) (*catalog.Entry, error) {
	right := auth.MayRead
	if opts.Image {
		right = auth.MayAdminister
	}
	e, err := s.Catalog.LookUp(ctx, caller, ref, right)
	switch {
	case err != nil:
		return nil, err
	case e.Info().GetLinkedTo() != 0:
		return nil, errs.New(errs.ErrInvalid,
			"%s needs its linked bucket, which the receiver may not reach; push a materialized checkpoint", ref)
	case opts.Image && !e.Info().GetImage():
		return nil, errs.New(errs.ErrNotFound, "there is no image %s", ref)
	case opts.Image: // An image that release 1 shared may lack the copy of its files.
		return e, s.History.Share(ctx, caller, ref)
	case e.IsCheckpoint():
		return e, nil
	}
	return s.History.CheckpointToPush(ctx, caller, e)
}

func (s *Service) keepBase(ctx context.Context, caller *auth.Caller, head *catalog.Entry, receiver string) error {
	request := catalog.Request{Right: auth.MayWrite, Priority: journal.Freeing}
	return s.Catalog.Change(ctx, caller, request, func(ch *catalog.Change) error {
		receiver := history.PushBaseName(receiver)
		if !head.Removed() && !slices.Contains(head.Info().GetPushBases(), receiver) {
			history.MovePushBase(s.Catalog.DiskOf(head), ch.Edit(head), receiver, ch.Edit)
		}
		return nil
	})
}

// pushDisk completes an offer, and makes the push. As is the disk's name at the receiver, if that is another.
func (s *sender) pushDisk(
	ctx context.Context, caller *auth.Caller, head *catalog.Entry, offer *Offer, as string,
) (pushed Pushed, err error) {
	s.Catalog.RLock()
	pushed.Checkpoint, pushed.Time = s.Catalog.RefOf(head.ID()), record.Time(head.Info().GetCreatedUnixNano())
	own, relatives, err := s.completeOffer(caller, head, offer)
	s.Catalog.RUnlock()
	if err != nil {
		return pushed, err
	}
	if as != "" {
		offer.Disk.Name = as
	}
	holdings, err := s.askForHoldings(&Frame{Offer: offer})
	if err != nil {
		return pushed, err
	}
	isHeld, isWanted := identitySet(holdings.GetIdentities()), map[uint64]bool{}
	for _, id := range holdings.GetWanted() {
		isWanted[id] = true
	}
	for _, t := range own {
		isHead := t.subject.GetId() == head.ID()
		t.wanted = isWanted[t.subject.GetId()] && (isHead || offer.GetWholeDisk()) // A receiver cannot ask for more.
		if offer.GetWholeDisk() && !t.wanted && !isHeld[t.identity] {
			pushed.LeftOut++
		}
	}
	if err := s.sendTrees(ctx, append(relatives, own...), holdings); err != nil {
		return pushed, err
	}
	finish := &Finish{}
	for _, t := range own {
		isHead := t.subject.GetId() == head.ID()
		if isHead && !t.present {
			return pushed, errs.New(errs.ErrNotFound, "%s was just removed", pushed.Checkpoint)
		}
		if isHead || t.wanted && t.present {
			finish.Checkpoints = append(finish.Checkpoints, describeForReceiver(t.subject))
		}
	}
	err = s.askUntilDone(&Frame{Finish: finish})
	pushed.Progress = s.progress
	return pushed, err
}

// describeForReceiver returns the part of a checkpoint's record that means something in another store.
func describeForReceiver(info *record.Entry) *record.Entry {
	return &record.Entry{
		Id: info.GetId(), Name: info.GetName(), CreatedUnixNano: info.GetCreatedUnixNano(),
		Message: info.GetMessage(), Labels: info.GetLabels(), Ancestors: info.GetAncestors(),
		Automatic: info.GetAutomatic(), ExpiresUnixNano: info.GetExpiresUnixNano(),
		Versioning: info.GetVersioning(), VersionedUnixNano: info.GetVersionedUnixNano(),
	}
}

// completeOffer lists the checkpoints of the head's disk, and their relatives. It needs the catalog locked.
func (s *sender) completeOffer(
	caller *auth.Caller, head *catalog.Entry, offer *Offer,
) (own, relatives []*candidate, err error) {
	c := s.Catalog
	disk, headTree := c.DiskOf(head), head
	if offer.GetImage() {
		headTree = c.ImageFiles(head)
	}
	if head.Removed() || headTree == nil {
		return nil, nil, errs.New(errs.ErrNotFound, "the checkpoint was just removed or unshared")
	}
	offer.Head = head.ID()
	offer.Disk = &record.Entry{
		Name: disk.Name(), Identity: c.IdentityOf(disk.Info()).Bytes(), Kind: disk.Info().GetKind(),
		Origin: disk.Info().GetOrigin(),
	}
	if c.Covers(caller, disk.Volume) {
		offer.Disk.Labels = disk.Info().GetLabels()
	}
	for _, checkpoint := range disk.Checkpoints() {
		if checkpoint == head {
			own = append(own, s.checkpointCandidate(head, headTree))
		} else if c.Covers(caller, checkpoint.Volume) && isFixed(checkpoint) {
			own = append(own, s.offeredAs(checkpoint, offer.GetImage()))
		}
	}
	relatives = s.relativesOf(caller, head, offer.GetImage())
	offer.Checkpoints, offer.Relatives = s.listOffered(own), s.listOffered(relatives)
	return own, relatives, nil
}

// offeredAs returns a checkpoint's own tree, or if it is an image and is wanted as one, the tree of its files.
func (s *Service) offeredAs(checkpoint *catalog.Entry, image bool) *candidate {
	if files := s.Catalog.ImageFiles(checkpoint); image && files != nil {
		return s.checkpointCandidate(checkpoint, files)
	}
	return s.checkpointCandidate(checkpoint, checkpoint)
}

// relativesOf returns the checkpoints that the caller may read, of the other disks that have an ancestor in common with
// the head's, or of which either grew from the other.
func (s *sender) relativesOf(caller *auth.Caller, head *catalog.Entry, asImages bool) (relatives []*candidate) {
	c, disk := s.Catalog, head.Info().GetDisk()
	family := map[uint64]bool{disk: true}
	for _, ancestor := range head.Info().GetAncestors() {
		family[ancestor.GetDisk()] = true
	}
	inFamily := func(ancestor *record.Ancestor) bool { return family[ancestor.GetDisk()] }
	for _, e := range c.Select(func(e *catalog.Entry) bool {
		info := e.Info()
		related := family[info.GetDisk()] || slices.ContainsFunc(info.GetAncestors(), inFamily)
		return related && info.GetDisk() != disk && isFixed(e) && !c.IsHidden(e)
	}) {
		if c.Covers(caller, e.Volume) {
			relatives = append(relatives, s.offeredAs(e, asImages))
		} else if e.Info().GetImage() && c.ImageFiles(e) != nil && caller.Has(auth.MayManage) {
			relatives = append(relatives, s.offeredAs(e, true))
		}
	}
	return relatives
}

func (s *Service) listOffered(candidates []*candidate) (offered []*Offered) {
	for _, t := range candidates {
		parent := s.Catalog.SkipDeleted(t.subject.GetDisk(), t.subject.GetParent())
		offered = append(offered, &Offered{
			Id: t.subject.GetId(), Identity: t.identity.Bytes(), Parent: parent,
			Disk: t.subject.GetDisk(), Good: t.subject.GetGood(),
		})
	}
	return offered
}
