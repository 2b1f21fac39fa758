package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

// This file and the others named objects are the public face of package objects. They check rights,
// write the audit log, and make changes durable.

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
	// ListOptions choose up to Limit keys with a Prefix, After a key and perhaps AfterID among its versions or
	// uploads. Those with a Delimiter after the prefix are listed as one.
	ListOptions = objectfs.ListOptions
	// Listing is a page of Objects and Prefixes, and the options for the Next if there is one.
	Listing = objectfs.Listing
	// ObjectRef names a Version of a Key, or with no Version the latest. WithParts asks for the parts that the object
	// was made of.
	ObjectRef = objects.Ref
	// Description is an Object, which may be a delete marker, with its Details and its Parts.
	Description = objects.Description
	// ObjectReader is a Description and an io.ReaderAt. It reads one state of an object, whatever happens to the
	// object meanwhile, until Close. If it came from OpenToShare, Content(offset, n) returns some of its bytes to store
	// on any of the tenant's disks without a copy. The reader must stay open until they are stored.
	ObjectReader = objects.Reader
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
	access  *Access
	ref     Ref
	entry   *catalog.Entry
	session *volume.Session
	bucket  objects.Bucket
}

// OpenObjects is cheap enough to call for each request. The result is not a session, so it needs no closing, and
// keeps nobody from removing the disk.
func (a *Access) OpenObjects(ctx context.Context, ref Ref) (_ *Objects, err error) {
	defer a.auditRefusal(&err, "open", ref)
	c := a.engine.catalog
	var entry *catalog.Entry
	err = c.Volumes.RetryCold(func(bool) (err error) {
		c.RLock()
		defer c.RUnlock()
		entry, err = c.Find(ctx, a.caller, ref, auth.MayRead)
		if err != nil {
			return err
		}
		return entry.Ready()
	})
	if err != nil {
		return nil, err
	}
	o := &Objects{access: a, ref: ref, entry: entry}
	disk, session := entry.AsObjects(a.caller, volume.TryKeysOf(ctx), o.settle)
	o.session, o.bucket = session, a.engine.objects.Bucket(disk)
	return o, nil
}

// settle returns once the disk as it is now would survive a failover.
func (o *Objects) settle() error { return o.access.engine.catalog.Settle(o.entry.LastWrite()) }

// List returns a page of the objects, in order of key. It costs the same however many there are.
func (o *Objects) List(opts ListOptions) (Listing, error) {
	return o.bucket.List(opts, objectfs.View.ListObjects)
}

// ListVersions is List with every version and delete marker of each key, newest first.
func (o *Objects) ListVersions(opts ListOptions) (Listing, error) {
	return o.bucket.List(opts, objectfs.View.ListVersions)
}

// ListUploads is List for the uploads in progress, each described as the object that it will be.
func (o *Objects) ListUploads(opts ListOptions) (Listing, error) {
	return o.bucket.List(opts, objectfs.View.ListUploads)
}

// Upload describes an upload in progress, with up to limit of its parts whose numbers are greater than after.
func (o *Objects) Upload(key, id string, after, limit int) (upload Object, parts []Part, err error) {
	return o.bucket.Upload(key, id, after, limit)
}

// Describe returns all that is known of a version. It fails with ErrNotFound if there is no such version.
func (o *Objects) Describe(ref ObjectRef) (Description, error) { return o.bucket.Describe(ref) }

// Open is Describe, with the object's bytes.
func (o *Objects) Open(ref ObjectRef) (*ObjectReader, error) { return o.bucket.Open(ref) }

// OpenToShare is Open for a reader whose Content will be stored again.
func (o *Objects) OpenToShare(ref ObjectRef) (*ObjectReader, error) { return o.bucket.OpenToShare(ref) }
