package objects

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// maxReadAtOnce is the largest object that Open reads into memory. A larger one is read from a snapshot.
	maxReadAtOnce = 128 << 10
	// MaxCached is the largest object that is read and written through the host's page cache.
	MaxCached = 16 << 20
)

// Ref names a version of an object. With no Version, it names the latest.
type Ref struct {
	Key, Version string
	// WithParts asks for the parts that the object was made of.
	WithParts bool
}

// Description is all that is known of an object, which may be a delete marker.
type Description struct {
	objectfs.Object
	objectfs.Details
	Parts []objectfs.Part
}

// Reader reads one state of an object, whatever happens to the object meanwhile.
type Reader struct {
	Description
	io.ReaderAt
	file File // nil if the bytes are in memory
}

// Close releases that state.
func (r *Reader) Close() error {
	if r.file == nil {
		return nil
	}
	return r.file.Close()
}

// read reads the disk, or a snapshot of it, as a bucket.
func (b Bucket) read(from Tree, read func(objectfs.View) error) error {
	err := from.Read(func(v filesys.View) error { return read(objectfs.NewView(v, b.disk.Info())) })
	// A failure is an answer too, and must not come from state that a failover could undo.
	if err := b.disk.Confirm(); err != nil {
		return err
	}
	return err
}

// describeImage corrects the size, time and ETag of a block disk's file. It leaves any other object as it is.
func describeImage(in Tree, o *objectfs.Object) {
	if image := in.Image(); image != nil {
		o.Size, o.Modified = image.Size, time.Unix(0, image.Written)
		o.Sums = objectfs.Sums{ETag: objectfs.SyntheticETag(image.Written)}
	}
}

// List returns one page from one of the listing methods of objectfs.View.
func (b Bucket) List(
	opts objectfs.ListOptions, list func(objectfs.View, objectfs.ListOptions) (objectfs.Listing, error),
) (page objectfs.Listing, err error) {
	if strings.Contains(opts.Prefix+opts.After, "\x00") {
		return page, errs.New(errs.ErrInvalid, "a prefix or a key cannot contain a zero byte")
	}
	err = b.read(b.disk, func(v objectfs.View) (err error) {
		v.AllowProvisional = true // A linked bucket's own listing does not read each object's metadata either.
		page, err = list(v, opts)
		for i := range page.Objects {
			describeImage(b.disk, &page.Objects[i])
		}
		return err
	})
	return page, err
}

// Upload describes an upload in progress, with up to limit of its parts whose numbers are greater than after.
func (b Bucket) Upload(key, id string, after, limit int) (upload objectfs.Object, parts []objectfs.Part, err error) {
	err = b.read(b.disk, func(v objectfs.View) (err error) {
		upload, err = v.Upload(key, id)
		if err != nil || limit <= 0 {
			return err
		}
		parts, err = v.Parts(upload, max(after, 0), limit)
		return err
	})
	return upload, parts, err
}

// CheckPut fails as Put would, as far as that can be told before there is any content.
func (b Bucket) CheckPut(object objectfs.NewObject) error {
	return b.read(b.disk, func(v objectfs.View) error { return v.CheckPut(object) })
}

// Describe describes a version of an object. It fails with ErrNotFound if there is no such version.
func (b Bucket) Describe(ref Ref) (Description, error) {
	d, _, err := b.load(b.disk, ref, 0)
	return d, err
}

// Open is like Describe, but also gives access to the object's bytes.
func (b Bucket) Open(ref Ref) (*Reader, error) {
	d, content, err := b.load(b.disk, ref, maxReadAtOnce)
	if err != nil {
		return nil, err
	}
	if d.Size > int64(len(content)) {
		return b.openSnapshot(ref)
	}
	return &Reader{Description: d, ReaderAt: bytes.NewReader(content)}, nil
}

// OpenToShare is like Open, for a reader whose Content will be stored again.
func (b Bucket) OpenToShare(ref Ref) (*Reader, error) {
	// A snapshot of a linked disk does not refresh what it knows of the bucket, so the disk must look first.
	if info := b.disk.Info(); info.GetLinkedTo() != 0 && info.GetAsOf() == 0 {
		if _, err := b.Describe(ref); err != nil {
			return nil, err
		}
	}
	return b.openSnapshot(ref)
}

func (b Bucket) openSnapshot(ref Ref) (*Reader, error) {
	snapshot, err := b.disk.Snapshot()
	if err != nil {
		return nil, err
	}
	d, _, err := b.load(snapshot, ref, 0)
	if err != nil {
		return nil, errors.Join(err, snapshot.Close())
	}
	file := snapshot.Open(objectfs.Inode(d.Object))
	if d.Size > MaxCached {
		return &Reader{Description: d, ReaderAt: file.Uncached(), file: file}, nil
	}
	return &Reader{Description: d, ReaderAt: file, file: file}, nil
}

// load describes an object. It also returns the object's bytes, unless there are more than maxBytes or some of them
// are only in a linked bucket.
func (b Bucket) load(from Tree, ref Ref, maxBytes int64) (d Description, content []byte, err error) {
	err = b.disk.ReadData(func(data filesys.Reader) error {
		found, err := b.locate(from, ref, maxBytes)
		if err != nil {
			return err
		}
		d.Object = found.object
		d.Details, err = found.metadata.Details(data)
		if err != nil {
			return err
		}
		if ref.WithParts {
			d.Parts, err = found.metadata.Parts(data)
			if err != nil {
				return err
			}
		}
		content = make([]byte, found.payload.Size)
		return filesys.ReadExtents(data, content, 0, found.payload.Extents)
	})
	return d, content, err
}

// located is an object with the addresses of what load reads.
type located struct {
	object   objectfs.Object
	metadata objectfs.Metadata
	payload  objectfs.Payload
}

func (b Bucket) locate(in Tree, ref Ref, maxBytes int64) (found located, err error) {
	err = b.read(in, func(v objectfs.View) (err error) {
		found = located{}
		found.object, err = v.Object(ref.Key, ref.Version)
		if err != nil {
			return err
		}
		describeImage(in, &found.object)
		found.metadata, err = v.Metadata(found.object)
		if err != nil || found.object.Size > maxBytes {
			return err
		}
		err = v.Gather(&found.payload, objectfs.Inode(found.object), 0, found.object.Size)
		if _, remote := errors.AsType[filesys.NotImported](err); remote {
			found.payload = objectfs.Payload{}
			return nil
		}
		return err
	})
	return found, err
}
