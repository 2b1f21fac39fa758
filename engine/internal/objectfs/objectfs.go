// Package objectfs holds the rules by which a file system is also an S3 bucket. Every regular file is an object
// whose key is its path, and a key that ends in a slash is a directory.
//
// What only objects have (ETags, headers, tags, versions, uploads and locks) is stored in the same tree, in items
// that POSIX operations neither read nor maintain. So a mount can do anything to a file, and this package works
// out afterwards which of those items still apply.
//
// As in package filesys, an operation only reads the tree and lists its edits. The package takes no locks.
package objectfs

import (
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// View reads a file system as a bucket.
type View struct {
	filesys.View
	// AllowManyExtents allows operations on objects of many extents, which otherwise fail with ErrManyExtents.
	AllowManyExtents bool

	disk        uint64 // the disk whose Object Locks are in force here
	versionedAt int64  // when the disk first kept versions, in Unix nanoseconds, or zero
	expires     bool   // set if the disk has lifecycle rules
}

// NewView returns a View of the disk or checkpoint that a catalog entry describes.
func NewView(fs filesys.View, info *record.Entry) View {
	v := View{View: fs, versionedAt: info.GetVersionedUnixNano(), expires: len(info.GetLifecycle()) > 0}
	if info.GetObjectLock() != nil { // A pushed tree may hold locks that name any id.
		v.disk = info.StableID()
	}
	return v
}

// Txn adds changes to objects to a transaction of the file system. Its reads see the tree as it was before them.
type Txn struct {
	View
	fs         *filesys.Txn
	versioning record.Versioning
	objectLock *record.ObjectLock // nil unless the disk has Object Lock turned on
}

// NewTxn returns a Txn on the disk that a catalog entry describes.
func NewTxn(fs *filesys.Txn, info *record.Entry) *Txn {
	return &Txn{
		View: NewView(fs.View, info), fs: fs, versioning: info.GetVersioning(), objectLock: info.GetObjectLock(),
	}
}

// Object describes one version of an object.
type Object struct {
	Key string
	// Version is NullVersion for an object that was stored while the disk kept no versions.
	Version              string
	Latest, DeleteMarker bool
	Size                 int64
	Modified             time.Time
	Sums
	// PartCount and Upload are set if the object was uploaded in parts.
	PartCount int
	Upload    string
	Lock      ObjectLock

	ino        vfs.Ino
	hasHeaders bool
	stored     int64 // see Stored
}

// Stored returns when a version last arrived or changed on a disk that has lifecycle rules, whatever time it was
// given. The time is zero for the delete marker of a file that a mount removed, since nothing records when.
func Stored(o Object) time.Time {
	if o.stored == 0 {
		return time.Time{}
	}
	return time.Unix(0, o.stored)
}

// Inode returns the inode that holds an object's bytes. It is not a method, since Object is part of the public API.
func Inode(o Object) vfs.Ino { return o.ino }

// Sums identify content. They come from whoever stores the content, and are not checked.
type Sums struct {
	ETag string
	// Algorithm names the Checksum, if there is one.
	Algorithm, Checksum string
	// Composite says that the Checksum was computed from the checksums of the parts.
	Composite bool
}

// Pair is a header or a tag.
type Pair struct{ Name, Value string }

// Details are what an object has besides its bytes. Headers describe the bytes, so only Tags outlast a write to
// the object's file.
type Details struct{ Headers, Tags []Pair }

// Object describes the version with an id. With no id it describes the latest, which may be a delete marker.
func (v View) Object(objectKey, id string) (Object, error) {
	h, ver, err := v.findVersion(objectKey, id)
	if err != nil {
		return Object{}, err
	}
	return v.describe(h, ver)
}

// raiseLimit lets the operation add more data than the disk's size would allow, because it also frees that much,
// or because the tree counts that data already.
func (t *Txn) raiseLimit(bytes int64) {
	if t.fs.Limit > 0 {
		t.fs.Limit += bytes
	}
}
