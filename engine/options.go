package engine

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// Options adjust an Engine. The zero value is ready to use.
type Options struct {
	// Memory is the budget that caches and buffers are sized from. The default is DefaultMemory.
	Memory int64
	// Log receives what goes wrong in the background. The default discards it.
	Log *slog.Logger
	// Salvage lets Open go on when a synced change is damaged and cannot be replayed. That change
	// and all later ones are dropped. It also lets Open write the HEAD of a bucket that has lost it.
	Salvage bool
	// OnIdle is called when the engine has been idle for a while and has let go of its caches.
	OnIdle func()
	// OnSync is told how long each caller waited for its writes to be durable. It must be quick, and safe for
	// concurrent use.
	OnSync func(time.Duration)

	// Bucket is where the store is flushed to. It should retry by itself, as those from bucketurl do,
	// and the caller closes it. The default is a folder in the data directory, whose content moves
	// to a bucket that is given later.
	Bucket backends.Bucket
	// BucketName stands for it in messages.
	BucketName string
	// TakeOver lets an unused data directory, or a copy of one, take the bucket's store. An owner that is running hands
	// it over with every write that it has acknowledged.
	TakeOver bool
	// TakeOverWait is how long the store's last owner must be silent before it is taken for dead, and fenced. The
	// default is DefaultTakeOverWait. If it is negative, the owner is not asked.
	TakeOverWait time.Duration
	// ReadOnly refuses every change and never writes the bucket. An unused data directory then
	// serves the bucket's last flush, and any other serves what it holds itself.
	ReadOnly bool
	// MustWrite has Open fail with ErrBucket where it would otherwise be read-only until the bucket is back. That is
	// after a clean stop, since another server may have taken the store by now.
	MustWrite bool
	// Alone opens a replica's data directory as a single node, for good, and fences the rest of its
	// cluster. Writes that only the other replicas had are lost. With ReadOnly, it stays a replica.
	Alone bool
	// Key encrypts the bucket and the data directory. It is at least MinKey random bytes.
	Key []byte
	// OldKey is the key that Key replaces. It is needed for one start.
	OldKey []byte
	// CacheSize is the most host space for data that the bucket holds too. The default is a quarter of the file
	// system that holds the data directory, but at least 1 GiB and at most 128 times Memory.
	CacheSize int64
	// JournalSize is the most that may wait for the bucket before writers get ErrNoSpace. The default
	// is DefaultJournalSize.
	JournalSize int64
	// Grace is how long the bucket keeps an object that is no longer used, for read-only servers
	// that may want it. The default is DefaultGrace, and none for the folder. Negative is none.
	Grace time.Duration
	// OpenBucket opens a tenant's own bucket, and makes no request. Without it, tenants share Bucket.
	OpenBucket func(TenantBucket) (OpenedBucket, error)
	// OpenOrigin opens a linked disk's bucket, and makes no request. What it returns should retry by itself,
	// and the engine closes it. Without it, no disk can be linked.
	OpenOrigin func(LinkedBucket) (backends.Origin, error)
	// DialReceiver returns a connection on which another server takes a push. Without it, no standing copy runs.
	DialReceiver func(context.Context, Receiver) (io.ReadWriteCloser, error)
	// KeepAutomatic is how long a checkpoint that nobody asked for is kept. The default is DefaultKeepAutomatic.
	// Negative is for ever.
	KeepAutomatic time.Duration
	// StatusFile returns what a mount shows as status.json in its DotDir. Without it, there is no such file.
	StatusFile func(ctx context.Context, a *Access, disk string) ([]byte, error)

	dir string // the data directory

	// Tests replace these.
	locate       func(path string) *record.Location
	fs           vfs.FS
	folder       backends.Bucket
	now          func() time.Time
	random       io.Reader
	segmentSize  int64
	packBytes    int64
	linkSizes    linked.Sizes
	background   func(*Engine)
	newestFormat uint32 // the latest format that this server knows
}

// Defaults and bounds of Options.
const (
	DefaultMemory      = 1 << 30
	MinMemory          = 128 << 20
	DefaultCacheSize   = 10 << 30 // for a file system that does not report its size
	MinCacheSize       = 4 << 20
	DefaultJournalSize = 4 << 30
	MinJournalSize     = 16 << 20
	DefaultGrace       = 5 * time.Minute
	MinKey             = frame.MinSecret

	DefaultTakeOverWait  = 10 * time.Second
	DefaultKeepAutomatic = 7 * 24 * time.Hour
)

// The memory budget allows one catalog entry, and one lease, for each of these.
const memoryPerEntry, memoryPerLease = 4 << 10, 1 << 20

// defaultCacheSize suits the file system that holds a data directory, or will hold it. The store shrinks the cache
// further as that fills. Memory bounds it too, since each file of the cache takes a little.
func (o *Options) defaultCacheSize(dir string) int64 {
	const least, perByteOfMemory = 1 << 30, 128
	usage, err := o.fs.GetDiskUsage(dir)
	for errors.Is(err, fs.ErrNotExist) && filepath.Dir(dir) != dir {
		dir = filepath.Dir(dir)
		usage, err = o.fs.GetDiskUsage(dir)
	}
	if err != nil || usage.TotalBytes == 0 {
		return DefaultCacheSize
	}
	size := min(int64(usage.TotalBytes/4)/perByteOfMemory, o.Memory) * perByteOfMemory
	return max(least, size&^(1<<20-1))
}

func (o *Options) fillDefaults(dir string) error {
	o.dir, o.fs = dir, cmp.Or(o.fs, vfs.Default)
	o.Memory = cmp.Or(o.Memory, DefaultMemory)
	if o.CacheSize == 0 {
		o.CacheSize = o.defaultCacheSize(dir)
	}
	o.JournalSize = cmp.Or(o.JournalSize, DefaultJournalSize)
	o.KeepAutomatic = min(cmp.Or(o.KeepAutomatic, DefaultKeepAutomatic), catalog.MaxTTL)
	switch {
	case o.Memory < MinMemory:
		return errs.New(ErrInvalid, "the memory budget must be at least %d MiB", MinMemory>>20)
	case o.CacheSize < MinCacheSize:
		return errs.New(ErrInvalid, "the cache must be at least %d MiB", MinCacheSize>>20)
	case o.JournalSize < MinJournalSize:
		return errs.New(ErrInvalid, "the journal's limit must be at least %d MiB", MinJournalSize>>20)
	case o.Key != nil && len(o.Key) < MinKey:
		return errs.New(ErrInvalid, "a key is at least %d bytes; make one with: openssl rand -hex 32", MinKey)
	case o.Key == nil && o.OldKey != nil:
		return errs.New(ErrInvalid, "an old key needs a new one, since a store cannot stop being encrypted")
	case o.TakeOver && o.ReadOnly:
		return errs.New(ErrInvalid, "a read-only server cannot take a store over")
	}
	if o.Bucket != nil {
		o.BucketName, o.Grace = cmp.Or(o.BucketName, "the bucket"), cmp.Or(o.Grace, DefaultGrace)
	}
	o.Log = cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	o.linkSizes = cmp.Or(o.linkSizes, linked.DefaultSizes)
	o.random, o.newestFormat = cmp.Or(o.random, rand.Reader), cmp.Or(o.newestFormat, record.NewestFormat)
	o.TakeOverWait = cmp.Or(o.TakeOverWait, DefaultTakeOverWait)
	if o.locate == nil {
		o.locate = store.LocateOnHost
	}
	if o.background == nil {
		o.background = (*Engine).startBackground
	}
	if o.now == nil {
		o.now = time.Now
	}
	return nil
}

// forStore needs the defaults to have been filled in.
func (o *Options) forStore() store.Options {
	opts := store.Options{
		Memory: o.Memory, CacheSize: o.CacheSize, JournalSize: o.JournalSize,
		Bucket: o.Bucket, BucketName: o.BucketName, Key: o.Key, OldKey: o.OldKey, Grace: o.Grace,
		TakeOver: o.TakeOver, ReadOnly: o.ReadOnly, Alone: o.Alone, Salvage: o.Salvage, TakeOverWait: o.TakeOverWait,
		MustWrite: o.MustWrite, NewestFormat: o.newestFormat, Log: o.Log, OnSync: o.OnSync,
		FS: o.fs, Now: o.now, Random: o.random, Locate: o.locate, Folder: o.folder,
		SegmentSize: o.segmentSize, PackBytes: o.packBytes,
	}
	if open := o.OpenBucket; open != nil {
		opts.OpenBucket = func(b *record.Bucket) (OpenedBucket, error) { return open(catalog.TenantBucketOf(b)) }
	}
	return opts
}
