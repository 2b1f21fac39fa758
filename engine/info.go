package engine

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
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
	// Origin is the checkpoint that a branch began as, while that exists, if the caller may see it.
	Origin      Ref
	Checkpoints int
	// LastGood is the newest checkpoint marked good, if any.
	LastGood string
	// Holders describes each open session.
	Holders []string
	// Sessions says more of them. Only Access.Disk sets it.
	Sessions []Session
	// InBucket is set while the bucket has every write to it. With no bucket it never is.
	InBucket bool
	// Link is set for a linked disk, and for a branch that still shows its bucket.
	Link *Link
	// Parent is the checkpoint that its present state grew from, while that exists. Edited is set if it may differ from that.
	Parent Ref
	Edited bool
	Labels Labels
	// Expires is zero for never.
	Expires  time.Time
	Schedule Schedule
}

// Checkpoint describes a checkpoint.
type Checkpoint struct {
	Ref     Ref
	Created time.Time
	Message string
	Good    bool
	// Automatic is set when nobody asked for it.
	Automatic bool
	// Image is set if every tenant may branch it.
	Image bool
	// Parent is the checkpoint that this state grew from, while that exists.
	Parent Ref
	Used   int64
	// InBucket is set once the bucket has it.
	InBucket bool
	// Linked is set while it needs a linked bucket.
	Linked bool
	Labels Labels
	// Expires is zero for never.
	Expires time.Time
	// Reused is set only by Access.Checkpoint, if it made no new one.
	Reused bool
}

// Disks lists every disk that the caller may see, sorted by name.
func (a *Access) Disks(ctx context.Context) (disks []Disk, err error) {
	defer a.auditRead(&err, "list disks", "")
	defer a.e.settleCatalog(&err)
	if err := a.require(ctx, mayRead); err != nil {
		return nil, err
	}
	a.e.mu.RLock()
	entries := slices.DeleteFunc(slices.Collect(maps.Values(a.e.catalog.disks[a.tenant])), func(d *entry) bool { return !a.covers(d) })
	a.e.mu.RUnlock()
	disks = make([]Disk, len(entries))
	for i, d := range entries {
		disks[i] = a.describe(d)
	}
	slices.SortFunc(disks, func(a, b Disk) int { return cmp.Compare(a.Name, b.Name) })
	return disks, nil
}

// Disk describes one disk.
func (a *Access) Disk(ctx context.Context, name string) (_ Disk, err error) {
	defer a.auditRead(&err, "describe", name)
	defer a.e.settleCatalog(&err)
	d, err := a.lookUp(ctx, Ref{Disk: name}, mayRead)
	if err != nil {
		return Disk{}, err
	}
	disk := a.describe(d)
	disk.Sessions = a.e.describeSessions(d)
	return disk, disk.Link.addStatus(d)
}

// DescribeCheckpoint describes one checkpoint.
func (a *Access) DescribeCheckpoint(ctx context.Context, ref Ref) (_ Checkpoint, err error) {
	defer a.auditRead(&err, "describe", ref)
	defer a.e.settleCatalog(&err)
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	d, err := a.find(ctx, ref, mayRead)
	if err != nil {
		return Checkpoint{}, err
	} else if ref.Checkpoint == "" {
		return Checkpoint{}, errs.New(ErrInvalid, "%s is a disk, and not a checkpoint", ref)
	}
	return a.describeCheckpoint(d), nil
}

// Checkpoints lists a disk's checkpoints, oldest first. With no name it lists all that the caller may
// see, disk by disk.
func (a *Access) Checkpoints(ctx context.Context, disk string) (checkpoints []Checkpoint, err error) {
	defer a.auditRead(&err, "list checkpoints", disk)
	defer a.e.settleCatalog(&err)
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	disks, names := a.e.catalog.disks[a.tenant], []string{disk}
	if disk == "" {
		names, err = slices.Sorted(maps.Keys(disks)), a.require(ctx, mayRead)
	} else {
		_, err = a.find(ctx, Ref{Disk: disk}, mayRead)
	}
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		for _, c := range slices.SortedFunc(maps.Values(disks[name].checkpoints), byID) {
			if a.covers(c) {
				checkpoints = append(checkpoints, a.describeCheckpoint(c))
			}
		}
	}
	return checkpoints, nil
}

func (a *Access) describe(d *entry) Disk {
	d.mu.RLock()
	defer d.mu.RUnlock()
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	return a.describeLocked(d)
}

func (a *Access) describeLocked(d *entry) Disk {
	info := d.info.Load()
	disk := Disk{
		Name: info.GetName(), Kind: kindOf(info), Created: time.Unix(0, info.GetCreatedUnixNano()),
		Size: info.GetSize(), Used: d.tree.Mapped(), Origin: a.refOf(info.GetOrigin()), Checkpoints: len(d.checkpoints),
		InBucket: a.e.inBucket(d), Link: a.describeLink(d), Parent: a.refOf(a.e.catalog.parentOf(d)), Edited: d.edited.Load(),
		Labels: labelsOf(info), Expires: timeOf(info.GetExpiresUnixNano()), Schedule: scheduleOf(info),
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

// describeCheckpoint needs no entry lock, since a checkpoint's tree changes only with Engine.mu held for writing.
func (a *Access) describeCheckpoint(d *entry) Checkpoint {
	info := d.info.Load()
	return Checkpoint{
		Ref: a.e.catalog.refOf(info.GetId()), Created: time.Unix(0, info.GetCreatedUnixNano()), Message: info.GetMessage(),
		Good: info.GetGood(), Automatic: info.GetAutomatic(), Image: info.GetImage(), Parent: a.refOf(a.e.catalog.parentOf(d)),
		Used: d.tree.Mapped(), InBucket: a.e.inBucket(d), Linked: info.GetLinkedTo() != 0,
		Labels: labelsOf(info), Expires: timeOf(info.GetExpiresUnixNano()),
	}
}

// HasBucket reports whether the tenant's data goes anywhere but the folder in the data directory.
func (a *Access) HasBucket() bool { return a.account.HasBucket() }

func (e *Engine) inBucket(d *entry) bool {
	return d.account.HasBucket() && d.lastWrite.Load() <= d.account.FlushedTo()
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
