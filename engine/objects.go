package engine

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

type (
	// Object describes one Version of a Key: whether it is the Latest or a DeleteMarker, its Size, when it
	// was Modified, its Sums and its Lock, and the PartCount and Upload that made it, if one did.
	Object = objectfs.Object
	// Sums are an ETag, and perhaps an Algorithm with its Checksum, which may be Composite. They come from
	// whoever stores the content. A file that was written in any other way has a made-up ETag.
	Sums = objectfs.Sums
	// Details are an object's Headers and Tags.
	Details = objectfs.Details
	// Pair is a header's or a tag's Name and Value.
	Pair = objectfs.Pair
	// Part is the Number, Size and Sums of a part, and when it was Modified.
	Part = objectfs.Part
	// Condition may refuse a change with any error. It is given the version in question or nil, and runs
	// with the disk locked, perhaps more than once.
	Condition = objectfs.Condition
	// ListOptions choose up to Limit keys with a Prefix, After a key and perhaps AfterID among its versions or
	// uploads. Those with a Delimiter after the prefix are listed as one.
	ListOptions = objectfs.ListOptions
	// Listing is a page of Objects and Prefixes, and the options for the Next if there is one.
	Listing = objectfs.Listing
)

// Limits and names of objects.
const (
	MaxKeyLength = objectfs.MaxKey
	MaxParts     = objectfs.MaxParts
	MaxPartSize  = objectfs.MaxPartSize
	// NullVersion is the version of what was stored while a disk made none.
	NullVersion = objectfs.NullVersion
)

// Objects is a disk or a checkpoint, seen as a bucket. Every regular file is an object whose key is its
// path, and a key that ends in a slash is a directory. No symbolic link is followed. A block disk is the
// read-only object ImageName.
//
// Each change is atomic, and when it returns it is durable and shows in every session. A key that cannot
// be a path fails with ErrInvalid, or with ErrNotDir or ErrIsDir if another file is in its way.
type Objects struct {
	a   *Access
	ref Ref
	s   *Files
}

// OpenObjects is cheap enough for each request. It is not a session, so it needs no closing, and keeps
// nobody from removing the disk.
func (a *Access) OpenObjects(ctx context.Context, ref Ref) (_ *Objects, err error) {
	defer a.auditRead(&err, "open", ref)
	var d *entry
	if err := a.e.warming(func(bool) (err error) {
		a.e.mu.RLock()
		defer a.e.mu.RUnlock()
		if d, err = a.find(ctx, ref, mayRead); err != nil {
			return err
		}
		return d.ready()
	}); err != nil {
		return nil, err
	}
	guest := &Files{e: a.e, d: d, guest: true, ended: a.ended, tryKeys: tryKeysOf(ctx)}
	guest.readOnly = ref.Checkpoint != "" || a.ReadOnly()
	return &Objects{a, ref, guest}, nil
}

// lockOwner is the disk whose locks hold in an entry.
func (d *entry) lockOwner() uint64 { return cmp.Or(d.info.Load().GetDisk(), d.id()) }

// readObjects reads the disk, or a session on a frozen copy of it.
func readObjects[T any](o *Objects, s *Files, get func(objectfs.View) (T, error)) (T, error) {
	result, err := readUnconfirmed(s.ended, s, func(v filesys.View) (T, error) {
		return get(objectfs.NewView(v, o.s.d.info.Load()))
	})
	return result, cmp.Or(o.settle(), err)
}

// settle keeps an answer back until what it shows would survive a failover.
func (o *Objects) settle() error {
	return o.a.e.settle(max(o.s.d.lastWrite.Load(), o.a.e.catalogWritten.Load()))
}

// completeObject fills in what the catalog knows best. A block disk's writes leave its image's inode alone, so
// its time and ETag go by when this run last saw it change.
func (s *Files) completeObject(o *Object) {
	if info := s.d.info.Load(); s.d.isBlock() {
		written := s.d.written.Load()
		o.Size, o.Modified, o.Sums = info.GetSize(), time.Unix(0, written), Sums{ETag: objectfs.MadeUpETag(written)}
	}
}

func (o *Objects) list(opts ListOptions, list func(objectfs.View, ListOptions) (Listing, error)) (Listing, error) {
	if strings.Contains(opts.Prefix+opts.After, "\x00") {
		return Listing{}, errs.New(ErrInvalid, "no key holds a zero byte")
	}
	return readObjects(o, o.s, func(v objectfs.View) (Listing, error) {
		v.AllowProvisional = true // as in the bucket's own listing
		page, err := list(v, opts)
		for i := range page.Objects {
			o.s.completeObject(&page.Objects[i])
		}
		return page, err
	})
}

// List returns a page of the objects, in order of key. It costs the same however many there are.
func (o *Objects) List(opts ListOptions) (Listing, error) {
	return o.list(opts, objectfs.View.ListObjects)
}

// ListVersions is List with every version and delete marker of each key, newest first.
func (o *Objects) ListVersions(opts ListOptions) (Listing, error) {
	return o.list(opts, objectfs.View.ListVersions)
}

// ListUploads is List for the uploads in progress, each described as the object that it will be.
func (o *Objects) ListUploads(opts ListOptions) (Listing, error) {
	return o.list(opts, objectfs.View.ListUploads)
}

// Upload describes an upload in progress, with up to limit of its parts that follow the one with a number.
func (o *Objects) Upload(key, id string, after, limit int) (upload Object, parts []Part, err error) {
	upload, err = readObjects(o, o.s, func(v objectfs.View) (Object, error) {
		upload, err := v.Upload(key, id)
		if err == nil && limit > 0 {
			parts, err = v.Parts(upload, max(after, 0), limit)
		}
		return upload, err
	})
	return upload, parts, err
}

var errImageIsReadOnly = errs.New(ErrReadOnly, "a block disk cannot be changed as an object; write it through NBD or a mount")

// Writable returns why the caller cannot change objects here, if it cannot.
func (o *Objects) Writable() (err error) {
	defer o.a.auditRead(&err, "write objects", o.ref)
	return o.require(mayWrite)
}

func (o *Objects) require(want right) error {
	switch err := o.a.require(context.Background(), want); {
	case err != nil:
		return err
	case o.ref.Checkpoint != "":
		return errs.New(ErrReadOnly, "a checkpoint cannot be changed")
	case o.s.d.isBlock():
		return errImageIsReadOnly
	case o.s.d.linkIsReadOnly():
		return errs.New(ErrReadOnly, "the disk may not write its linked bucket; write a branch of it")
	case o.s.readOnly:
		return store.ErrReadOnlyServer
	}
	return o.s.d.awaitAdmission(o.s.ended, o.s.tryKeys)
}

// objectChange is one change to a key.
type objectChange struct {
	action, key string
	priority    journal.Priority
	content     *Content // if it adds any
}

// change is edit, and then a sync.
func (o *Objects) change(c objectChange, operate func(*objectfs.Txn) error) error {
	if err := o.edit(c, operate); err != nil {
		return cmp.Or(o.settle(), err)
	}
	return o.s.Sync()
}

func (o *Objects) edit(c objectChange, operate func(*objectfs.Txn) error) (err error) {
	defer o.a.audit(&err, c.action, o.ref, "key", Redact(c.key))
	if err := o.require(mayWrite); err != nil {
		return err
	}
	return o.a.e.pacingBulky(o.s.ended, func(bulky bool) error {
		if err := c.content.gather(bulky); err != nil {
			return err
		}
		alive, renew, err := c.content.prepare(o.s, c.priority)
		if err != nil {
			return err
		}
		return o.s.changeAdmitted(alive, c.priority, renew, func(t *filesys.Txn) error {
			t.Fresh = c.content.fresh()
			objects := objectfs.NewTxn(t, o.s.d.info.Load())
			objects.Bulky = bulky
			return operate(objects)
		})
	})
}

// admitGuest lets a change through from outside any session. It needs Engine.mu.
func (d *entry) admitGuest() error {
	for _, s := range d.sessions {
		if s.exclusive {
			return errs.New(ErrBusy, "the disk is in exclusive use by %s", s.holder)
		}
		s.shared.Store(true)
	}
	return nil
}

// noteWrite keeps the time that stands for a block disk's content.
func (d *entry) noteWrite() {
	if info := d.info.Load(); info.GetKind() == record.Kind_KIND_BLOCK && info.GetDisk() != 0 {
		d.written.Store(info.GetCreatedUnixNano())
	} else if info.GetKind() == record.Kind_KIND_BLOCK {
		d.written.Store(max(d.written.Load()+1, d.account.e.opts.now().UnixNano()))
	}
}
