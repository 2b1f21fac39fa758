package history

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// CheckpointOptions describe a new checkpoint.
type CheckpointOptions struct {
	// Name defaults to one that the store has never used.
	Name    string
	Message string
	// Good marks the state as one to roll back to.
	Good   bool
	Labels catalog.Labels
	// TTL is how long the checkpoint is kept, unless it is in use or is its disk's last good one. Zero is for ever.
	TTL time.Duration
	// IfChanged returns the previous checkpoint if nothing has changed since. That checkpoint keeps its name and its
	// message, and takes the labels and any good mark. It expires when it was due to or when a new one would, whichever
	// is later.
	IfChanged bool
}

// Checkpoint saves a disk's present state.
func (h *History) Checkpoint(
	ctx context.Context, caller *auth.Caller, name string, opts CheckpointOptions,
) (made catalog.Checkpoint, err error) {
	if opts.Name != "" {
		if err := vfs.CheckName(opts.Name); err != nil {
			return made, err
		}
	}
	if err := catalog.CheckMessage(opts.Message); err != nil {
		return made, err
	}
	c := h.Catalog
	disk, err := c.LookUp(ctx, caller, vfs.Ref{Disk: name}, auth.MayWrite)
	if err != nil {
		return made, err
	}
	resume, err := disk.GatherWrites(ctx)
	if err != nil {
		return made, err
	}
	defer resume()
	err = c.ChangeCheckpoints(ctx, caller, journal.UserData, disk, func(ch *catalog.Change) (err error) {
		var info *record.Entry
		same := h.unchangedSince(disk)
		reused := opts.IfChanged && same != nil && mayReuse(disk, same, opts)
		if reused {
			info, err = reuse(ctx, ch, same, opts)
		} else {
			info, err = addRequested(ch, disk, opts)
		}
		ch.After = func() {
			made = c.DescribeCheckpoint(caller, c.Entry(info.GetId()))
			made.Reused = reused
		}
		return err
	})
	return made, err
}

// The rest of these need the catalog locked.

// addRequested has the op add a checkpoint that somebody has asked for.
func addRequested(ch *catalog.Change, disk *catalog.Entry, opts CheckpointOptions) (*record.Entry, error) {
	if disk.Checkpoint(opts.Name) != nil {
		return nil, errs.New(errs.ErrExists,
			"checkpoint %s already exists", vfs.Ref{Disk: disk.Name(), Checkpoint: opts.Name})
	}
	info := addCheckpoint(ch, disk, "c")
	info.Name, info.Message, info.Good = cmp.Or(opts.Name, info.GetName()), opts.Message, opts.Good
	return info, ch.Mark(info, opts.Labels, opts.TTL)
}

// addCheckpoint has the op add a checkpoint of a disk, whose name is the prefix and its id.
func addCheckpoint(ch *catalog.Change, disk *catalog.Entry, prefix string) *record.Entry {
	nextName := func() string { return prefix + strconv.FormatUint(ch.NewestID()+1, 10) }
	for disk.Checkpoint(nextName()) != nil {
		ch.SkipIDs(1)
	}
	source := disk.CopyInfo()
	info := ch.Add(nextName(), source)
	info.Disk, info.Parent = source.GetId(), source.GetParent()
	info.ObjectLock, info.Ancestors = source.GetObjectLock(), source.GetAncestors()
	info.FirstId = source.GetFirstId()
	info.Homes = homesAmong(disk.Holders())
	source.Parent = info.GetId()
	ch.Put(source)
	return info
}

// addAutomatic has the op add a checkpoint that nobody asked for.
func (h *History) addAutomatic(ch *catalog.Change, disk *catalog.Entry, prefix, message string) *record.Entry {
	info := addCheckpoint(ch, disk, prefix)
	info.Automatic, info.Message = true, volume.Truncate(message, catalog.MaxMessageLength)
	if h.KeepAutomatic > 0 {
		info.ExpiresUnixNano = ch.Now + int64(h.KeepAutomatic)
	}
	return info
}

// addAutomaticIfChanged is addAutomatic, but returns the previous checkpoint if that has the same state. It does not
// rely on a checkpoint that somebody has given a time to live.
func (h *History) addAutomaticIfChanged(ch *catalog.Change, disk *catalog.Entry, prefix, message string) *record.Entry {
	same := h.unchangedSince(disk)
	if same == nil || !same.Info().GetAutomatic() && same.Info().GetExpiresUnixNano() != 0 {
		return h.addAutomatic(ch, disk, prefix, message)
	}
	return same.Info()
}

// unchangedSince returns the disk's own checkpoint that has its present state, or nil.
func (h *History) unchangedSince(disk *catalog.Entry) *catalog.Entry {
	parent := h.Catalog.Entry(disk.Info().GetParent())
	if parent == nil || disk.Edited() || parent.Info().GetDisk() != disk.ID() {
		return nil
	}
	if !catalog.SameAncestors(parent.Info(), disk.Info()) {
		return nil
	}
	return parent
}

// mayReuse reports whether a checkpoint can stand for a new one. It cannot if a good mark would not make it the last
// good one, or if it would have to last both by a schedule's rule and by a time to live.
func mayReuse(disk, checkpoint *catalog.Entry, opts CheckpointOptions) bool {
	if opts.Good {
		if good := disk.LastGood(); good != nil && good.ID() > checkpoint.ID() {
			return false
		}
	}
	return opts.TTL == 0 || !checkpoint.Info().GetPeriodic()
}

// reuse has a checkpoint stand for one that was asked for.
func reuse(
	ctx context.Context, ch *catalog.Change, checkpoint *catalog.Entry, opts CheckpointOptions,
) (*record.Entry, error) {
	info := checkpoint.CopyInfo()
	expires, err := ch.Expiry(opts.TTL)
	if err != nil {
		return nil, err
	}
	switch was := info.GetExpiresUnixNano(); {
	case expires == 0:
		info.ExpiresUnixNano, info.Automatic, info.Periodic = 0, false, false
	case was != 0 && was < expires: // An automatic checkpoint stays so, and is thus kept while it is a merge's base.
		info.ExpiresUnixNano = expires
	}
	if opts.Good {
		ch.MarkGood(ctx, info)
	}
	if err := catalog.Relabel(info, nil, opts.Labels); err != nil {
		return nil, err
	}
	if !proto.Equal(info, checkpoint.Info()) {
		ch.Put(info)
	}
	return info, nil
}
