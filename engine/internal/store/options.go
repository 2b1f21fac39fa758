package store

import (
	"io"
	"log/slog"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Options describe a Store. Package engine documents those that users set, checks them, and fills in their defaults.
type Options struct {
	Memory, CacheSize, JournalSize int64

	// Bucket is nil for the folder in the data directory.
	Bucket      backends.Bucket
	BucketName  string
	Key, OldKey []byte
	Grace       time.Duration
	// OpenBucket opens a tenant's own bucket.
	OpenBucket func(*record.Bucket) (OpenedBucket, error)

	TakeOver, ReadOnly, Alone, Salvage bool
	TakeOverWait                       time.Duration
	// MustWrite fails a start that would otherwise be read-only until the bucket is back.
	MustWrite bool
	// Founding is set while the store is prepared for a new cluster. Its Close then does not release the bucket.
	Founding bool
	// PackEverything has the folder take all the data from the journal, so that it can be moved to a bucket.
	PackEverything bool
	// Encrypt has Open encrypt the data directory. The bucket must be known to have the Key.
	Encrypt bool
	// NewestFormat is the latest storage format that this server knows.
	NewestFormat uint32

	Log    *slog.Logger
	OnSync func(time.Duration)

	// These are how the store uses its host, and tests replace them.
	FS     vfs.FS
	Now    func() time.Time
	Random io.Reader
	Locate func(path string) *record.Location
	// Folder, if set, is used in place of the folder in the data directory.
	Folder backends.Bucket

	// SegmentSize and PackBytes are chosen to suit the host if they are zero.
	SegmentSize, PackBytes int64
}

// OpenedBucket is a tenant's own bucket, ready to use. The store closes it.
type OpenedBucket struct {
	Bucket backends.Bucket
	// Key encrypts what goes to the bucket, and OldKey is the key that it replaces.
	Key, OldKey []byte
}

// fitTo chooses the size of packs. A full pack must fit in one request, and a small host must have room to clean two.
func (o *Options) fitTo(d *dataDir) {
	if o.PackBytes != 0 {
		return
	}
	o.PackBytes = min(o.Memory/64, 16<<20)
	if o.Bucket == nil {
		o.PackBytes = min(o.PackBytes, d.reserve/4)
	}
}

// These are shares of the memory budget. With that of the packs they are about half, and the garbage collector has the
// rest.
func (o *Options) nodeCacheBytes() int64  { return o.Memory / 6 }
func (o *Options) indexCacheBytes() int64 { return min(o.Memory/64, 12<<20) }
func (o *Options) dirtyBytes() int64      { return min(o.Memory/20, 64<<20) }
func (o *Options) tenantPackBytes() int64 { return min(o.PackBytes, o.Memory/256) }
