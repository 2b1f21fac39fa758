package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// MaxDiskSize is the size of the largest block disk, and of the largest file.
	MaxDiskSize = filesys.MaxFileSize

	imageIno = Root + 1
)

// CreateOptions describe a new disk.
type CreateOptions struct {
	// Kind defaults to KindFiles.
	Kind Kind
	// Size is a block disk's size, or the most data that a files disk may hold.
	Size int64
	// ObjectLock makes a files disk that keeps versions of its objects, and can lock them.
	ObjectLock bool
	// Fill, if set, writes the disk's first content. The disk appears only once it has succeeded.
	Fill func(*Files) error
	// FillSize is how much data Fill will write, or a lower bound. If that could never fit the tenant's quota, Create
	// fails before any deleted disk is purged for it.
	FillSize int64
	// Link, if set, makes it a linked disk. The bucket is tried first, and nothing of it is copied.
	Link   *LinkOptions
	Labels Labels
	// TTL is how long it is kept, or longer while it is in use. Zero is for ever.
	TTL time.Duration
}

// Create makes a disk. Its root directory belongs to the user that runs the engine.
func (a *Access) Create(ctx context.Context, name string, opts CreateOptions) (_ Disk, err error) {
	defer a.audit(&err, "create", name)
	template := &record.Entry{Kind: record.Kind_KIND_FILES, Size: opts.Size}
	switch opts.Kind {
	case "", KindFiles:
	case KindBlock:
		template.Kind = record.Kind_KIND_BLOCK
	default:
		return Disk{}, errs.New(ErrInvalid, "%q is not a kind of disk", opts.Kind)
	}
	if err := checkSize(template); err != nil {
		return Disk{}, err
	}
	if err := a.checkFillSize(ctx, opts); err != nil {
		return Disk{}, err
	}
	var link *record.Link
	if opts.Link != nil {
		if opts.Kind == KindBlock || opts.ObjectLock || opts.Fill != nil {
			return Disk{}, errs.New(ErrInvalid, "a linked disk is a files disk with no versions, and starts as its bucket")
		} else if err := CheckName(name); err != nil {
			return Disk{}, err
		} else if link, err = a.tryLink(ctx, *opts.Link); err != nil {
			return Disk{}, err
		}
	}

	var d *entry
	err = a.changeCatalog(ctx, mayManage, journal.UserData, nil, func(c *catalogChange) error {
		if err := cmp.Or(c.checkFree(name), c.checkRoom(1)); err != nil {
			return err
		}
		var linkEntry *record.Entry
		if link != nil {
			linkEntry = c.add(linkName(link.GetUrl()), &record.Entry{Kind: record.Kind_KIND_LINK})
			linkEntry.Link = link
		}
		info := c.add(name, template)
		info.LinkedTo = linkEntry.GetId()
		if opts.ObjectLock {
			info.Versioning, info.ObjectLock = record.Versioning_VERSIONING_ENABLED, &record.ObjectLock{}
			info.VersionedUnixNano = c.now
		}
		if opts.Fill != nil {
			info.Name = ""
		}
		c.after = func() { d = c.byID[info.GetId()] }
		if err := c.mark(info, opts.Labels, opts.TTL); err != nil {
			return err
		}
		return a.e.formatDisk(c, info)
	})
	if err == nil && opts.Fill != nil {
		err = a.fill(ctx, d, name, opts.Fill)
	}
	if err != nil {
		return Disk{}, err
	}
	return a.describe(d), nil
}

func (a *Access) checkFillSize(ctx context.Context, opts CreateOptions) error {
	if opts.FillSize == 0 {
		return nil
	}
	if err := a.require(ctx, mayManage); err != nil {
		return err
	}
	if opts.FillSize < 0 {
		return errs.New(ErrInvalid, "the size of the data must not be negative")
	}
	if opts.Size > 0 && opts.FillSize > opts.Size {
		return errs.New(ErrNoSpace, "the data has at least %d bytes, which is more than the disk's size of %d",
			opts.FillSize, opts.Size)
	}
	return a.account.requireCouldFit(opts.FillSize)
}

func checkSize(info *record.Entry) error {
	switch size := info.GetSize(); {
	case size > MaxDiskSize:
		return errs.New(ErrTooLarge, "a disk is at most 1 EiB")
	case size < 0 || size == 0 && kindOf(info) == KindBlock:
		return errs.New(ErrInvalid, "the size must be more than zero")
	}
	return nil
}

func (c *catalogChange) checkFree(name string) error {
	if c.disks[c.tenant][name] != nil {
		return errs.New(ErrExists, "disk %q already exists", name)
	}
	return CheckName(name)
}

func (e *Engine) formatDisk(c *catalogChange, info *record.Entry) error {
	empty := e.trees.Open(tree.Ref{})
	t := &filesys.Txn{View: e.view(&empty, false), Now: e.opts.now()}
	uid, gid := uint32(os.Geteuid()), uint32(os.Getegid())
	if t.Format(uid, gid); info.GetLinkedTo() != 0 {
		linkfs.SetSource(t, Root, &record.Source{Object: &record.Plain{}})
	}
	if kindOf(info) == KindBlock {
		if _, err := t.Make(Root, ImageName, Spec{Mode: syscall.S_IFREG | 0o600, UID: uid, GID: gid}); err != nil {
			return err
		}
		if err := t.ResizeImage(imageIno, info.GetSize()); err != nil {
			return err
		}
	}
	c.edit(info.GetId(), t)
	return nil
}

// fill runs the caller's import on a disk that has no name yet, then names or removes it.
func (a *Access) fill(ctx context.Context, d *entry, name string, fill func(*Files) error) error {
	e := a.e
	e.mu.Lock()
	files := a.newSession(d, OpenOptions{Holder: "an import"})
	e.mu.Unlock()
	err := errors.Join(fill(files), files.Close())
	if err == nil {
		err = a.changeCatalog(ctx, mayManage, journal.UserData, nil, func(c *catalogChange) error {
			info := d.copyInfo()
			info.Name = name
			c.put(info, 0)
			return cmp.Or(c.checkFree(name), c.checkRoom(1))
		})
	}
	if err != nil {
		e.dropNameless(d)
	}
	return err
}

// dropNameless needs no record, since a restart would remove the entry too.
func (e *Engine) dropNameless(d *entry) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if d.info.Load().GetName() == "" && !d.removed {
		e.catalog.remove(d)
		if d.id() > e.catalog.frozenID { // no commit has it, so a short read costs no write
			e.catalog.changesMu.Lock()
			defer e.catalog.changesMu.Unlock()
			delete(e.catalog.changed, d.id())
		}
	}
}

// RemoveOptions adjust Remove.
type RemoveOptions struct {
	// Force removes it even if it is open, or has changes that its linked bucket lacks. Its handles fail with
	// ErrStale from then on.
	Force bool
	// IfEmpty fails with ErrNotEmpty if a disk has any file, version or checkpoint.
	IfEmpty bool
	// Purge removes it for good. If nothing has the name, the last disk or checkpoint deleted under it is purged.
	Purge bool
	// NoWait lets a purge return before the bucket has it, unless it ends a token or an image. It is for a purge that
	// only gives back space.
	NoWait bool
}

// Remove deletes a checkpoint, or a disk with its checkpoints. Branches made from them stay whole. A disk
// with a locked version fails with ErrRetained, whatever the options. Nothing is deleted in a linked bucket.
// Restore undoes the removal, within RestoreWindow and if KeepsDeleted.
//
// A removal that purges, or that ends a token or an image, is a withdrawal: it succeeds only once the bucket has it.
func (a *Access) Remove(ctx context.Context, ref Ref, opts RemoveOptions) error {
	return a.RemoveWithin(ctx, ref, opts, func(remove func() error) error { return remove() })
}

// RemoveWithin is Remove for a caller that has its own cleaning up to do. Within must call remove, which succeeds if
// the entry is gone from this server. Any wait for the bucket comes after within has returned.
func (a *Access) RemoveWithin(
	ctx context.Context, ref Ref, opts RemoveOptions, within func(remove func() error) error,
) error {
	var endedAccess bool
	err := within(func() (err error) {
		endedAccess, err = a.remove(ctx, ref, opts)
		return err
	})
	if endedAccess {
		a.confirmWithdrawal(ctx, &err, ref.String()+" is removed")
	} else if opts.Purge && !opts.NoWait {
		a.confirmPurge(ctx, &err, ref)
	}
	return err
}

// remove also reports whether the removal ended a token or an image.
func (a *Access) remove(ctx context.Context, ref Ref, opts RemoveOptions) (endedAccess bool, err error) {
	defer a.audit(&err, "remove", ref, "purge", opts.Purge)
	err = a.changeCatalog(ctx, mayWrite, journal.Freeing, nil, func(c *catalogChange) error {
		d, err := a.findToRemove(ctx, ref)
		if err != nil && opts.Purge && c.isFree(ref) {
			if deleted, _ := a.findDeleted(ctx, ref, 0); deleted != nil {
				c.op.Removes = append(c.op.Removes, deleted.id())
				return nil
			}
		}
		if err == nil && opts.IfEmpty {
			err = d.requireEmpty()
		}
		if err != nil {
			return err
		}
		endedAccess = c.holdsImage(d) || c.isTargetOfToken(d)
		return c.removeEntry(d, opts)
	})
	return endedAccess, err
}

func (c *catalogChange) isFree(ref Ref) bool {
	d, _ := c.find(c.tenant, ref)
	return d == nil
}

// removeAll has the op remove entries for good, in order.
func (c *catalogChange) removeAll(entries []*entry, opts RemoveOptions) error {
	opts.Purge = true
	for _, d := range entries {
		if err := c.removeEntry(d, opts); err != nil {
			return err
		}
	}
	return nil
}

// removeEntry has the op delete or purge an entry, and end its sessions. If it fails, the op is unchanged.
func (c *catalogChange) removeEntry(d *entry, opts RemoveOptions) error {
	if err := c.requireUnlocked(d); err != nil {
		return err
	}
	var sessions []*Files
	for _, part := range append(slices.Collect(maps.Values(d.checkpoints)), d) {
		if len(part.sessions) > 0 && !opts.Force {
			return errs.New(ErrBusy, "%s is in use by %s", c.refOf(part.id()), part.sessions[0].holder)
		}
		sessions = append(sessions, part.sessions...)
	}
	if disk := c.byID[d.info.Load().GetDisk()]; disk != nil && disk.triesFrom(d) {
		return errs.New(ErrRetained, "a running try may yet return to %s; remove it once that has ended", c.refOf(d.id()))
	}
	if !opts.Force {
		if d.try.Load() != nil {
			return errs.New(ErrBusy, "%s is in use by a try", c.refOf(d.id()))
		}
		if err := d.requireWrittenBack(); err != nil {
			return err
		}
	}
	if opts.Purge || !c.e.KeepsDeleted() {
		c.op.Removes = append(c.op.Removes, d.id())
	} else {
		c.delete(d)
	}
	c.endedSessions = append(c.endedSessions, sessions...)
	return nil
}

// ResizeOptions adjust Resize.
type ResizeOptions struct {
	// Shrink allows a block disk to get smaller, which discards what lies past its new end.
	Shrink bool
}

// Resize sets a block disk's size, or the most data that a files disk may hold (zero for no limit).
func (a *Access) Resize(ctx context.Context, name string, size int64, opts ResizeOptions) (_ Disk, err error) {
	defer a.audit(&err, "resize", name)
	e := a.e
	d, err := a.lookUp(ctx, Ref{Disk: name}, mayManage)
	if err != nil {
		return Disk{}, err
	}
	err = a.changeCatalog(ctx, mayManage, journal.Metadata, d, func(c *catalogChange) error {
		info := d.copyInfo()
		info.Size = size
		c.put(info, 0)
		if err := cmp.Or(checkSize(info), d.ready()); err != nil {
			return err
		} else if d.isBlock() {
			return e.resizeImage(c, d, size, opts)
		} else if size > 0 && size < d.tree.Mapped() {
			return errs.New(ErrInvalid, "disk %q already holds %d bytes, which is more than that", name, d.tree.Mapped())
		}
		return nil
	})
	if err != nil {
		return Disk{}, err
	}
	e.awaitCaches(d, nil)
	return a.describe(d), nil
}

func (e *Engine) resizeImage(c *catalogChange, d *entry, size int64, opts ResizeOptions) error {
	if info := d.info.Load(); size < info.GetSize() {
		if !opts.Shrink {
			return errs.New(ErrWouldLose, "shrinking %q from %d bytes would discard what lies past its new end",
				info.GetName(), info.GetSize())
		}
		if writer := d.writer(); writer != nil {
			return errs.New(ErrBusy, "%s is being written by %s, so it cannot shrink", info.GetName(), writer.holder)
		}
	}
	t := e.newTxn(d, false)
	if err := t.ResizeImage(imageIno, size); err != nil {
		return err
	}
	batch := c.edit(d.id(), t)
	c.after = func() { d.invalidate(batch, nil) }
	return d.tree.Prepare(batch)
}
