package engine

import (
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

type (
	// Disk describes a disk: its Name, Kind and Size, what it has Used, its Origin and Parent, its LastGood checkpoint,
	// its Sessions, Labels and Schedule, and when it Expires.
	Disk = catalog.Disk
	// Owner is the UID and the GID of a file.
	Owner = catalog.Owner
	// Kind is what a disk holds.
	Kind = catalog.Kind
	// Session describes an open session: its Holder, whether it is ReadOnly, Exclusive or Remote, and its Locks.
	Session = volume.SessionInfo
	// HeldLock is a Lock, and the Ino and Path of the file that it is on.
	HeldLock = volume.HeldLock
	// Labels are a caller's own notes. A key is 1 to 63 letters, digits and "._/-", and a value is any text.
	Labels = catalog.Labels
	// Schedule asks for a checkpoint Every so often, whenever the disk has changed, and says how many to Keep or what
	// time to KeepFor. The zero Schedule asks for none.
	Schedule = catalog.Schedule
	// UpdateOptions change Labels or a TTL, a checkpoint's Good mark or Message, or a disk's Schedule. A nil field is
	// left alone.
	UpdateOptions = catalog.UpdateOptions
	// ResizeOptions say whether a block disk may Shrink, which discards what lies past its new end.
	ResizeOptions = catalog.ResizeOptions
)

// The kinds of disk: a POSIX tree, and one sparse device.
const (
	KindFiles = catalog.KindFiles
	KindBlock = catalog.KindBlock
)

// MaxDiskSize is the size of the largest block disk, and of the largest file.
const MaxDiskSize = filesys.MaxFileSize

// CreateOptions describe a new disk.
type CreateOptions struct {
	// Kind defaults to KindFiles.
	Kind Kind
	// Size is a block disk's size, or the most data that a files disk may hold.
	Size int64
	// ObjectLock makes a files disk that keeps versions of its objects, and can lock them.
	ObjectLock bool
	// Fill, if it is set, writes the disk's first content. The disk appears only once Fill has succeeded.
	Fill func(*Files) error
	// FillSize is how much data Fill will write, or a lower bound. If that could never fit the tenant's quota, Create
	// fails before any deleted disk is purged for it.
	FillSize int64
	// Link, if it is set, makes a linked disk. The bucket is tried first, and nothing of it is copied.
	Link   *LinkOptions
	Labels Labels
	// TTL is how long the disk is kept, or longer while it is in use. Zero is for ever.
	TTL time.Duration
	// Owner has the disk's root directory, and the linked objects that name no owner. The default is the user that
	// runs the engine.
	Owner *Owner
}

// Create makes a disk.
func (a *Access) Create(ctx context.Context, name string, opts CreateOptions) (_ Disk, err error) {
	defer a.audit(&err, "create", name)
	wanted := catalog.NewDisk{
		Kind: opts.Kind, Size: opts.Size, ObjectLock: opts.ObjectLock, FillSize: opts.FillSize, Link: opts.Link,
		Labels: opts.Labels, TTL: opts.TTL, Owner: opts.Owner,
	}
	if opts.Fill != nil {
		wanted.Fill = func(s *volume.Session) error { return opts.Fill(&Files{s}) }
	}
	disk, err := a.engine.catalog.Create(ctx, a.caller, name, wanted)
	if err != nil {
		return Disk{}, err
	}
	return a.engine.catalog.Disk(a.caller, disk), nil
}

// Disks lists every disk that the caller may see, in order of name.
func (a *Access) Disks(ctx context.Context) (_ []Disk, err error) {
	defer a.auditAnswer(&err, "list disks", "")
	if err := a.caller.Require(ctx, auth.MayRead); err != nil {
		return nil, err
	}
	return a.engine.catalog.Disks(a.caller), nil
}

// Disk describes one disk, with its sessions and the status of its link.
func (a *Access) Disk(ctx context.Context, name string) (_ Disk, err error) {
	defer a.auditAnswer(&err, "describe", name)
	entry, err := a.lookUp(ctx, Ref{Disk: name}, auth.MayRead)
	if err != nil {
		return Disk{}, err
	}
	disk := a.engine.catalog.Disk(a.caller, entry)
	disk.Sessions = entry.DescribeSessions()
	return disk, links.AddStatus(disk.Link, entry.Volume)
}

// Update changes what is said of a disk or a checkpoint.
func (a *Access) Update(ctx context.Context, ref Ref, opts UpdateOptions) (err error) {
	defer a.audit(&err, "update", ref)
	return a.engine.catalog.Update(ctx, a.caller, ref, opts)
}

// Resize sets a block disk's size, or the most data that a files disk may hold (zero for no limit).
func (a *Access) Resize(ctx context.Context, name string, size int64, opts ResizeOptions) (_ Disk, err error) {
	defer a.audit(&err, "resize", name)
	disk, err := a.lookUp(ctx, Ref{Disk: name}, auth.MayManage)
	if err != nil {
		return Disk{}, err
	}
	if err := a.engine.catalog.Resize(ctx, a.caller, disk, size, opts); err != nil {
		return Disk{}, err
	}
	return a.engine.catalog.Disk(a.caller, disk), nil
}
