package engine

import (
	"context"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

const (
	// MaxMessageLength is the most bytes in a checkpoint's message.
	MaxMessageLength = 1024
	// MaxBranches is the most branches that one call makes.
	MaxBranches = 10_000
)

// CheckpointOptions describe a new checkpoint.
type CheckpointOptions struct {
	// Name defaults to one that the store has never used.
	Name    string
	Message string
	// Good marks the state as one to roll back to.
	Good bool
}

// Checkpoint saves a disk's present state. It holds every write that returned before the call.
func (a *Access) Checkpoint(ctx context.Context, disk string, opts CheckpointOptions) (made Checkpoint, err error) {
	defer func() { a.audit(&err, "checkpoint", Ref{disk, made.Ref.Checkpoint}) }()
	if opts.Name != "" {
		if err := CheckName(opts.Name); err != nil {
			return made, err
		}
	}
	if len(opts.Message) > MaxMessageLength || !utf8.ValidString(opts.Message) {
		return made, errs.New(ErrInvalid, "a message is at most %d bytes of UTF-8", MaxMessageLength)
	} else if err := a.awaitGrace(ctx, Ref{Disk: disk}); err != nil {
		return made, err
	}
	err = a.changeCatalog(ctx, mayWrite, journal.Ordinary, nil, func(c *catalogChange) error {
		d, err := a.find(ctx, Ref{Disk: disk}, mayWrite)
		if err != nil {
			return err
		} else if d.checkpoints[opts.Name] != nil {
			return errs.New(ErrExists, "checkpoint %s already exists", Ref{disk, opts.Name})
		}
		info := c.checkpoint(d, "c")
		if opts.Name != "" {
			info.Name = opts.Name
		}
		info.Message, info.Good = opts.Message, opts.Good
		c.after = func() { made = a.describeCheckpoint(c.byID[info.GetId()]) }
		return nil
	})
	return made, err
}

// checkpoint adds a checkpoint of a disk, named by the prefix and its id.
func (c *catalogChange) checkpoint(d *entry, prefix string) *record.Entry {
	name := func() string { return prefix + strconv.FormatUint(c.newestID+1, 10) }
	for d.checkpoints[name()] != nil {
		c.newestID++
	}
	disk := d.copyInfo()
	info := c.add(name(), disk)
	info.Disk, info.Parent, disk.Parent = disk.GetId(), disk.GetParent(), info.GetId()
	info.ObjectLock = disk.GetObjectLock()
	c.put(disk, 0)
	return info
}

// Branch makes a disk for each name, all or none, that starts as the source. If the source is a
// disk, it is checkpointed first.
func (a *Access) Branch(ctx context.Context, source Ref, names ...string) (made []Disk, err error) {
	defer a.auditBranch(&err, "branch", source, names)
	if err := a.awaitGrace(ctx, source); err != nil {
		return nil, err
	}
	return a.branch(ctx, names, func() (*entry, error) { return a.findToBranch(ctx, source) })
}

func (a *Access) auditBranch(err *error, action string, source Ref, names []string) {
	a.audit(err, action, source, "first", strings.Join(names[:min(1, len(names))], ""), "count", len(names))
}

func (a *Access) branch(ctx context.Context, names []string, findSource func() (*entry, error)) (made []Disk, err error) {
	if len(names) == 0 || len(names) > MaxBranches {
		return nil, errs.New(ErrInvalid, "one call makes 1 to %d branches", MaxBranches)
	}
	err = a.changeCatalog(ctx, mayWrite, journal.Ordinary, nil, func(c *catalogChange) error {
		from, err := findSource()
		if err != nil {
			return err
		} else if err := c.checkRoom(len(names)); err != nil {
			return err
		}
		origin := from.info.Load()
		if origin.GetDisk() == 0 {
			origin = c.checkpoint(from, "branch-")
			origin.Automatic, origin.Message = true, "branched as "+names[0]
		}
		taken := make(map[string]bool, len(names))
		for _, name := range names {
			if err := c.checkFree(name); err != nil {
				return err
			} else if taken[name] {
				return errs.New(ErrInvalid, "%q is listed twice", name)
			}
			taken[name] = true
			info := c.add(name, origin)
			info.Origin, info.Parent = origin.GetId(), origin.GetId()
			if a.token.GetToken().GetBranches() {
				info.MadeBy = a.token.GetId()
			}
		}
		c.after = func() {
			for _, name := range names {
				made = append(made, a.describeLocked(c.disks[c.tenant][name]))
			}
		}
		return nil
	})
	return made, err
}
