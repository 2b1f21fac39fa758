package engine

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// Kind is what a disk holds.
type Kind string

// The kinds of disk.
const (
	KindFiles Kind = "files" // a POSIX tree
	KindBlock Kind = "block" // one sparse device
)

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
	// Origin is the checkpoint that a branch began as, while that exists.
	Origin      Ref
	Checkpoints int
	// LastGood is the newest checkpoint marked good, if any.
	LastGood string
	// Holders describes each open session.
	Holders []string
	// InBucket is set while the bucket has every write to it.
	InBucket bool
}

// Checkpoint describes a checkpoint.
type Checkpoint struct {
	Ref     Ref
	Created time.Time
	Message string
	Good    bool
	// Automatic is set when a branch or a rollback made it.
	Automatic bool
	// Parent is the checkpoint that this state grew from, while that exists.
	Parent Ref
	Used   int64
	// InBucket is set once the bucket has it.
	InBucket bool
}

// Disks lists every disk, sorted by name.
func (e *Engine) Disks(ctx context.Context) ([]Disk, error) {
	e.mu.RLock()
	entries := slices.Collect(maps.Values(e.catalog.disks))
	e.mu.RUnlock()
	disks := make([]Disk, len(entries))
	for i, d := range entries {
		disks[i] = e.describe(d)
	}
	slices.SortFunc(disks, func(a, b Disk) int { return cmp.Compare(a.Name, b.Name) })
	return disks, e.usable(ctx)
}

// Disk describes one disk.
func (e *Engine) Disk(ctx context.Context, name string) (Disk, error) {
	d, err := e.find(ctx, Ref{Disk: name})
	if err != nil {
		return Disk{}, err
	}
	return e.describe(d), nil
}

// Checkpoints lists a disk's checkpoints, oldest first. With no name it lists every disk's in turn.
func (e *Engine) Checkpoints(ctx context.Context, disk string) (checkpoints []Checkpoint, err error) {
	e.mu.RLock()
	defer e.mu.RUnlock()
	names := []string{disk}
	if disk == "" {
		names = slices.Sorted(maps.Keys(e.catalog.disks))
	}
	byAge := func(a, b *entry) int { return cmp.Compare(a.id(), b.id()) }
	for _, name := range names {
		d, err := e.catalog.find(Ref{Disk: name})
		if err != nil {
			return nil, err
		}
		for _, c := range slices.SortedFunc(maps.Values(d.checkpoints), byAge) {
			checkpoints = append(checkpoints, e.catalog.describeCheckpoint(c))
		}
	}
	return checkpoints, e.usable(ctx)
}

func (e *Engine) find(ctx context.Context, ref Ref) (*entry, error) {
	if err := e.usable(ctx); err != nil {
		return nil, err
	}
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.catalog.find(ref)
}

func (e *Engine) describe(d *entry) Disk {
	d.mu.RLock()
	defer d.mu.RUnlock()
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.catalog.describe(d)
}

func (c *catalog) describe(d *entry) Disk {
	info := d.info.Load()
	disk := Disk{
		Name: info.GetName(), Kind: kindOf(info), Created: time.Unix(0, info.GetCreatedUnixNano()),
		Size: info.GetSize(), Used: d.tree.Mapped(), Origin: c.refOf(info.GetOrigin()), Checkpoints: len(d.checkpoints),
		InBucket: d.lastWrite.Load() <= c.flushed(),
	}
	if !d.isBlock() {
		disk.Inodes = d.totals.Inodes
	}
	if good := d.lastGood(); good != nil {
		disk.LastGood = good.info.Load().GetName()
	}
	for _, s := range d.sessions {
		disk.Holders = append(disk.Holders, s.holder)
	}
	return disk
}

// describeCheckpoint needs no entry lock, since a checkpoint's tree never changes.
func (c *catalog) describeCheckpoint(d *entry) Checkpoint {
	info := d.info.Load()
	return Checkpoint{
		Ref: c.refOf(info.GetId()), Created: time.Unix(0, info.GetCreatedUnixNano()), Message: info.GetMessage(),
		Good: info.GetGood(), Automatic: info.GetAutomatic(), Parent: c.refOf(info.GetParent()), Used: d.tree.Mapped(),
		InBucket: d.lastWrite.Load() <= c.flushed(),
	}
}

func (d *entry) lastGood() (last *entry) {
	for _, c := range d.checkpoints {
		if c.info.Load().GetGood() && (last == nil || c.id() > last.id()) {
			last = c
		}
	}
	return last
}

func kindOf(info *record.Entry) Kind {
	if info.GetKind() == record.Kind_KIND_BLOCK {
		return KindBlock
	}
	return KindFiles
}
