package catalog

import (
	"cmp"
	"context"
	"os"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// NewDisk describes a disk to make. engine.CreateOptions documents its fields.
type NewDisk struct {
	Kind       Kind
	Size       int64
	ObjectLock bool
	Fill       func(*volume.Session) error
	FillSize   int64
	Link       *links.Options
	Labels     Labels
	TTL        time.Duration
	Owner      *Owner
}

// Owner is a user and a group.
type Owner struct{ UID, GID uint32 }

// Create makes a disk.
func (c *Catalog) Create(ctx context.Context, caller *auth.Caller, name string, opts NewDisk) (*Entry, error) {
	template, err := opts.template()
	if err != nil {
		return nil, err
	}
	if err := opts.checkFillSize(ctx, caller); err != nil {
		return nil, err
	}
	owner := *cmp.Or(opts.Owner, &Owner{uint32(os.Geteuid()), uint32(os.Getegid())})
	var link *record.Link
	if opts.Link != nil {
		if err := vfs.CheckName(name); err != nil {
			return nil, err
		}
		link, err = c.Links.Probe(ctx, caller, *opts.Link)
		if err != nil {
			return nil, err
		}
		link.Uid, link.Gid = owner.UID, owner.GID
	}

	var disk *Entry
	err = c.Change(ctx, caller, Request{Right: auth.MayManage, Priority: journal.UserData}, func(ch *Change) error {
		if err := ch.checkNewDisk(name); err != nil {
			return err
		}
		var history *record.Entry
		if link != nil {
			history = ch.Add(links.Name(link.GetUrl()), &record.Entry{Kind: record.Kind_KIND_LINK})
			history.Link = link
		}
		info := ch.Add(name, template)
		info.LinkedTo = history.GetId()
		if opts.ObjectLock {
			info.Versioning, info.ObjectLock = record.Versioning_VERSIONING_ENABLED, &record.ObjectLock{}
			info.VersionedUnixNano = ch.Now
		}
		if opts.Fill != nil { // The disk gets its name once it has been filled.
			info.Name = ""
		}
		if err := ch.Mark(info, opts.Labels, opts.TTL); err != nil {
			return err
		}
		ch.After = func() { disk = c.entries[info.GetId()] }
		return ch.format(info, owner)
	})
	if err != nil {
		return nil, err
	}
	if opts.Fill != nil {
		if err := c.fill(ctx, caller, disk, name, opts.Fill); err != nil {
			c.Unpin(disk.Volume)
			return nil, err
		}
	}
	return disk, nil
}

// template checks the options, and returns a record with the disk's kind and size.
func (o NewDisk) template() (*record.Entry, error) {
	template := &record.Entry{Kind: record.Kind_KIND_FILES, Size: o.Size}
	switch o.Kind {
	case "", KindFiles:
	case KindBlock:
		template.Kind = record.Kind_KIND_BLOCK
	default:
		return nil, errs.New(errs.ErrInvalid, "%q is not a kind of disk", o.Kind)
	}
	if err := CheckSize(template); err != nil {
		return nil, err
	}
	if o.Link != nil && (o.Kind == KindBlock || o.ObjectLock || o.Fill != nil) {
		return nil, errs.New(errs.ErrInvalid,
			"a linked disk is a files disk with no versions, and starts as its bucket")
	}
	return template, nil
}

func (o NewDisk) checkFillSize(ctx context.Context, caller *auth.Caller) error {
	if o.FillSize == 0 {
		return nil
	}
	if err := caller.Require(ctx, auth.MayManage); err != nil {
		return err
	}
	if o.FillSize < 0 {
		return errs.New(errs.ErrInvalid, "the size of the data must not be negative")
	}
	if o.Size > 0 && o.FillSize > o.Size {
		return errs.New(errs.ErrNoSpace,
			"the data has at least %d bytes, which is more than the disk's size of %d", o.FillSize, o.Size)
	}
	return caller.Tenant().RequireCouldFit(o.FillSize)
}

// CheckSize refuses a size that no disk of a record's kind can have.
func CheckSize(info *record.Entry) error {
	switch size := info.GetSize(); {
	case size > filesys.MaxFileSize:
		return errs.New(errs.ErrTooLarge, "a disk is at most 1 EiB")
	case size < 0 || size == 0 && KindOf(info) == KindBlock:
		return errs.New(errs.ErrInvalid, "the size must be more than zero")
	}
	return nil
}

func (ch *Change) checkNewDisk(name string) error {
	if err := ch.CheckNameIsFree(name); err != nil {
		return err
	}
	return ch.CheckRoomForDisks(1)
}

// CheckNameIsFree refuses a name that no new disk of the caller's tenant can have.
func (ch *Change) CheckNameIsFree(name string) error {
	if ch.namespace().disks[name] != nil {
		return errs.New(errs.ErrExists, "disk %q already exists", name)
	}
	return vfs.CheckName(name)
}

// format has the op give a new disk its root directory, and a block disk its image.
func (ch *Change) format(info *record.Entry, owner Owner) error {
	empty := ch.catalog.Store.Trees().Open(tree.Ref{})
	t := &filesys.Txn{View: filesys.View{Tree: &empty}, Now: ch.catalog.Now()}
	t.Format(owner.UID, owner.GID)
	if info.GetLinkedTo() != 0 {
		linkfs.SetSource(t, vfs.Root, &record.Source{Object: &record.Plain{}})
	}
	if KindOf(info) == KindBlock {
		image := vfs.Spec{Mode: syscall.S_IFREG | 0o600, UID: owner.UID, GID: owner.GID}
		if _, err := t.Make(vfs.Root, vfs.ImageName, image); err != nil {
			return err
		}
		if err := t.ResizeImage(volume.ImageIno, info.GetSize()); err != nil {
			return err
		}
	}
	ch.EditTree(info.GetId(), t)
	return nil
}

// fill runs an import on a disk that has no name yet, and then names the disk.
func (c *Catalog) fill(
	ctx context.Context, caller *auth.Caller, disk *Entry, name string, fill func(*volume.Session) error,
) error {
	c.Lock()
	s := disk.Register(caller, volume.OpenOptions{Holder: "an import"})
	c.Unlock()
	err := fill(s)
	s.Close()
	if err != nil {
		return err
	}
	return c.Change(ctx, caller, Request{Right: auth.MayManage, Priority: journal.UserData}, func(ch *Change) error {
		ch.Edit(disk).Name = name
		return ch.checkNewDisk(name)
	})
}
