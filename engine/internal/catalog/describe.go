package catalog

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/vfs"
)

// This file describes disks and checkpoints to callers.

// Kind is what a disk holds.
type Kind string

// The kinds of disk.
const (
	KindFiles Kind = "files" // a POSIX tree
	KindBlock Kind = "block" // one sparse device
)

// KindOf returns the kind of a disk or a checkpoint.
func KindOf(info *record.Entry) Kind {
	if info.GetKind() == record.Kind_KIND_BLOCK {
		return KindBlock
	}
	return KindFiles
}

// Disk describes a disk.
type Disk struct {
	Name    string
	Kind    Kind
	Created time.Time
	// Size is a block disk's size, or the most data that a files disk may hold. Zero is no limit.
	Size int64
	// Used is the data that the disk holds, whether or not others share it.
	Used int64
	// Inodes counts the files, directories and other inodes of a files disk.
	Inodes int64
	// Origin is the checkpoint that a branch began as, while that exists, if the caller may see it.
	Origin      vfs.Ref
	Checkpoints int
	// LastGood is the name of the newest checkpoint that is marked good, if there is any.
	LastGood string
	// Holders says who has each open session.
	Holders []string
	// Sessions says more of those sessions. Only Access.Disk sets it.
	Sessions []volume.SessionInfo
	// InBucket is set while the bucket has every write to the disk. With no bucket it is never set.
	InBucket bool
	// Link is set for a linked disk, and for a branch that still shows its bucket.
	Link *links.Info
	// Parent is the checkpoint that the disk's present state grew from, while that exists. Edited is set if the disk
	// may differ from it.
	Parent vfs.Ref
	Edited bool
	Labels Labels
	// Expires is zero for never.
	Expires  time.Time
	Schedule Schedule
}

// Checkpoint describes a checkpoint.
type Checkpoint struct {
	Ref     vfs.Ref
	Created time.Time
	Message string
	Good    bool
	// Automatic is set if nobody asked for the checkpoint.
	Automatic bool
	// Image is set if every tenant may branch it.
	Image bool
	// Parent is the checkpoint that this state grew from, while that exists.
	Parent vfs.Ref
	Used   int64
	// InBucket is set once the bucket has the checkpoint.
	InBucket bool
	// Linked is set while it needs a linked bucket.
	Linked bool
	Labels Labels
	// Expires is zero for never.
	Expires time.Time
	// Reused is set only by Access.Checkpoint, if that made no new checkpoint.
	Reused bool
}

// DescribeDisk needs the disk and the catalog locked, or the exclusive barrier.
func (c *Catalog) DescribeDisk(caller *auth.Caller, e *Entry) Disk {
	info := e.Info()
	disk := Disk{
		Name: info.GetName(), Kind: KindOf(info), Created: time.Unix(0, info.GetCreatedUnixNano()),
		Size: info.GetSize(), Used: e.Used(), InBucket: e.InBucket(), Link: links.Describe(e.Volume, caller),
		Origin: c.RefFor(caller, info.GetOrigin()), Parent: c.RefFor(caller, c.parentOf(e)), Edited: e.Edited(),
		Checkpoints: len(e.checkpoints), Schedule: ScheduleOf(info),
		Labels: LabelsOf(info), Expires: record.Time(info.GetExpiresUnixNano()),
	}
	if !e.IsBlock() {
		disk.Inodes = e.Totals().Inodes
	}
	if good := e.LastGood(); good != nil {
		disk.LastGood = good.Name()
	}
	for _, s := range e.Sessions() {
		disk.Holders = append(disk.Holders, s.Holder())
	}
	return disk
}

// DescribeCheckpoint needs the catalog locked.
func (c *Catalog) DescribeCheckpoint(caller *auth.Caller, e *Entry) Checkpoint {
	info := e.Info()
	return Checkpoint{
		Ref: c.RefOf(e.ID()), Created: time.Unix(0, info.GetCreatedUnixNano()), Message: info.GetMessage(),
		Good: info.GetGood(), Automatic: info.GetAutomatic(), Image: info.GetImage(),
		Parent: c.RefFor(caller, c.parentOf(e)), Used: e.Used(),
		InBucket: e.InBucket(), Linked: info.GetLinkedTo() != 0,
		Labels: LabelsOf(info), Expires: record.Time(info.GetExpiresUnixNano()),
	}
}

// Disk is DescribeDisk for a caller that holds no lock.
func (c *Catalog) Disk(caller *auth.Caller, e *Entry) Disk {
	e.RLock()
	defer e.RUnlock()
	c.RLock()
	defer c.RUnlock()
	return c.DescribeDisk(caller, e)
}

// Disks describes every disk that a caller may see, in order of name.
func (c *Catalog) Disks(caller *auth.Caller) []Disk {
	c.RLock()
	entries := c.coveredDisks(caller)
	c.RUnlock()
	disks := make([]Disk, len(entries))
	for i, e := range entries {
		disks[i] = c.Disk(caller, e)
	}
	slices.SortFunc(disks, func(a, b Disk) int { return cmp.Compare(a.Name, b.Name) })
	return disks
}

// Checkpoints describes a disk's checkpoints, oldest first. With no name it describes all that the caller may see, disk
// by disk.
func (c *Catalog) Checkpoints(
	ctx context.Context, caller *auth.Caller, name string,
) (checkpoints []Checkpoint, err error) {
	c.RLock()
	defer c.RUnlock()
	disks, err := c.disksToList(ctx, caller, name)
	if err != nil {
		return nil, err
	}
	for _, disk := range disks {
		for _, checkpoint := range disk.Checkpoints() {
			if c.Covers(caller, checkpoint.Volume) {
				checkpoints = append(checkpoints, c.DescribeCheckpoint(caller, checkpoint))
			}
		}
	}
	return checkpoints, nil
}

// disksToList returns one disk, or with no name all of the tenant's. A token may cover a checkpoint without its disk.
func (c *Catalog) disksToList(ctx context.Context, caller *auth.Caller, name string) ([]*Entry, error) {
	if name != "" {
		disk, err := c.Find(ctx, caller, vfs.Ref{Disk: name}, auth.MayRead)
		return []*Entry{disk}, err
	}
	if err := caller.Require(ctx, auth.MayRead); err != nil {
		return nil, err
	}
	byName := func(a, b *Entry) int { return cmp.Compare(a.Name(), b.Name()) }
	return slices.SortedFunc(maps.Values(c.disks(caller.Tenant().ID())), byName), nil
}

// Tally counts the disks that a caller may see, their checkpoints, and the bytes that the disks hold. For an
// administrator it counts those of every tenant.
func (c *Catalog) Tally(caller *auth.Caller) (disks, checkpoints int, bytes int64) {
	var counted []*Entry
	c.RLock()
	if caller.Admin() {
		for _, ns := range c.namespaces {
			counted = slices.AppendSeq(counted, maps.Values(ns.disks))
		}
	} else {
		counted = c.coveredDisks(caller)
	}
	for _, disk := range counted {
		checkpoints += len(disk.checkpoints)
	}
	c.RUnlock()
	for _, disk := range counted {
		disk.RLock()
		bytes += disk.Used()
		disk.RUnlock()
	}
	return len(counted), checkpoints, bytes
}
