package engine

import (
	"context"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// MaxBranches is the most branches that one call makes.
const MaxBranches = 10_000

// BranchOptions describe new branches.
type BranchOptions struct {
	// Image says that the source is one, and not the tenant's own.
	Image  bool
	Labels Labels
	// TTL is how long each is kept, or longer while it is in use. Zero is for ever.
	TTL time.Duration
}

// Branch makes a disk for each name, all or none, that starts as the source. If the source is a
// disk, it is checkpointed first.
func (a *Access) Branch(ctx context.Context, source Ref, names ...string) ([]Disk, error) {
	return a.BranchWith(ctx, source, BranchOptions{}, names...)
}

// BranchWith is Branch with options.
func (a *Access) BranchWith(ctx context.Context, source Ref, opts BranchOptions, names ...string) (made []Disk, err error) {
	action, findSource := "branch", a.findToBranch
	if opts.Image {
		action, findSource = "branch image", a.findImage
	}
	defer a.audit(&err, action, source, "first", strings.Join(names[:min(1, len(names))], ""), "count", len(names))
	if len(names) == 0 || len(names) > MaxBranches {
		return nil, errs.New(ErrInvalid, "one call makes 1 to %d branches", MaxBranches)
	}
	if opts.Image {
		if err := a.prepareImage(ctx, source); err != nil {
			return nil, err
		}
	}
	defer a.pinCheckpoint(ctx, source)()
	resume, err := a.gatherWrites(ctx, source, mayRead)
	if err != nil {
		return nil, err
	}
	defer resume()
	err = a.changeCatalog(ctx, mayWrite, journal.UserData, nil, func(c *catalogChange) error {
		from, err := findSource(ctx, source)
		if err != nil {
			return err
		}
		c.after = func() {
			for _, name := range names {
				made = append(made, a.describeLocked(c.disks[c.tenant][name]))
			}
		}
		return a.addBranches(c, from, opts, names)
	})
	return made, err
}

func (a *Access) addBranches(c *catalogChange, from *entry, opts BranchOptions, names []string) error {
	if err := c.checkRoom(len(names)); err != nil {
		return err
	}
	origin := from.info.Load()
	if origin.GetDisk() == 0 {
		origin = c.automatic(from, "branch-", "branched as "+names[0])
	}
	content := origin
	if opts.Image {
		files := c.imageFiles(from)
		if files == nil {
			return errs.New(ErrBusy, "the image was just replaced; try again")
		}
		content = files.info.Load()
	}
	taken, ancestors := make(map[string]bool, len(names)), branchAncestors(origin)
	for _, name := range names {
		if err := c.checkFree(name); err != nil {
			return err
		} else if taken[name] {
			return errs.New(ErrInvalid, "%q is listed twice", name)
		}
		taken[name] = true
		info := c.add(name, content)
		info.Origin, info.Parent, info.Ancestors = origin.GetId(), origin.GetId(), ancestors
		if a.token.GetToken().GetBranches() {
			info.MadeBy = a.token.GetId()
		}
		if err := c.mark(info, opts.Labels, opts.TTL); err != nil {
			return err
		}
	}
	return nil
}
