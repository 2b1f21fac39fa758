package history

import (
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// MaxBranches is the most branches that one call makes.
const MaxBranches = 10_000

// BranchOptions describe new branches.
type BranchOptions struct {
	// Image says that the source is an image, and not the tenant's own.
	Image  bool
	Labels catalog.Labels
	// TTL is how long each branch is kept, or longer while it is in use. Zero is for ever.
	TTL time.Duration
}

// Branch makes a disk for each name, all or none, that starts as the source.
func (h *History) Branch(
	ctx context.Context, caller *auth.Caller, source vfs.Ref, opts BranchOptions, names []string,
) (made []catalog.Disk, err error) {
	if len(names) == 0 || len(names) > MaxBranches {
		return nil, errs.New(errs.ErrInvalid, "one call makes 1 to %d branches", MaxBranches)
	}
	c, findSource := h.Catalog, h.findToBranch
	if opts.Image {
		if err := h.prepareImage(ctx, caller, source); err != nil {
			return nil, err
		}
		findSource = h.findImage
	}
	release := c.Hold(ctx, caller, source)
	defer release()
	resume, err := c.GatherWrites(ctx, caller, source)
	if err != nil {
		return nil, err
	}
	defer resume()
	request := catalog.Request{Right: auth.MayWrite, Priority: journal.UserData}
	err = c.Change(ctx, caller, request, func(ch *catalog.Change) error {
		from, err := findSource(ctx, caller, source)
		if err != nil {
			return err
		}
		branches, err := h.addBranches(ch, caller, from, opts, names)
		ch.After = func() {
			for _, info := range branches {
				made = append(made, c.DescribeDisk(caller, c.Entry(info.GetId())))
			}
		}
		return err
	})
	return made, err
}

// findToBranch returns the source of a branch. It needs the catalog locked.
func (h *History) findToBranch(ctx context.Context, caller *auth.Caller, ref vfs.Ref) (*catalog.Entry, error) {
	source, err := h.Catalog.Find(ctx, caller, ref, auth.MayWrite)
	if err == nil && !caller.Has(auth.MayManage) && !caller.Grant().GetBranches() {
		return nil, errs.New(errs.ErrDenied, "the token may not make branches")
	}
	return source, err
}

func (h *History) addBranches(
	ch *catalog.Change, caller *auth.Caller, source *catalog.Entry, opts BranchOptions, names []string,
) (branches []*record.Entry, err error) {
	if err := ch.CheckRoomForDisks(len(names)); err != nil {
		return nil, err
	}
	origin := source.Info()
	if !source.IsCheckpoint() {
		origin = h.addAutomatic(ch, source, "branch-", "branched as "+names[0])
	}
	content, homes := origin, h.homesOfBranch(origin)
	if opts.Image {
		files := h.Catalog.ImageFiles(source)
		if files == nil {
			return nil, errs.New(errs.ErrBusy, "the image was just replaced; try again")
		}
		content, homes = files.Info(), nil // An image may be another tenant's.
	}
	listed, ancestors := make(map[string]bool, len(names)), branchAncestors(origin)
	for _, name := range names {
		if err := ch.CheckNameIsFree(name); err != nil {
			return nil, err
		}
		if listed[name] {
			return nil, errs.New(errs.ErrInvalid, "%q is listed twice", name)
		}
		listed[name] = true
		info := ch.Add(name, content)
		info.Origin, info.Parent, info.Ancestors = origin.GetId(), origin.GetId(), ancestors
		info.Homes = homes
		if caller.Grant().GetBranches() {
			info.MadeBy = caller.Token().GetId()
		}
		if err := ch.Mark(info, opts.Labels, opts.TTL); err != nil {
			return nil, err
		}
		branches = append(branches, info)
	}
	return branches, nil
}
