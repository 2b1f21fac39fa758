package storetest

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/dir"
	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// The compressor is shared, and makes its channels at first use. That must not happen under one test's fake clock.
func init() {
	codec := frame.NewCodec("", nil)
	if _, err := codec.Open(codec.Append(nil, make([]byte, 1000)), 0); err != nil {
		panic(err)
	}
}

// Bucket is one host's connection to a bucket in a folder.
type Bucket struct {
	backends.Bucket
	// Down fails every read and write of an object.
	Down atomic.Bool
	// Asked is set once the host has written a question to the store's owner.
	Asked atomic.Bool
}

var errDown = errors.New("the bucket is down")

// Get is part of backends.Bucket.
func (b *Bucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if b.Down.Load() {
		return backends.Object{}, errDown
	}
	return b.Bucket.Get(ctx, key, offset, p)
}

// Put is part of backends.Bucket.
func (b *Bucket) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	if b.Down.Load() {
		return "", errDown
	}
	if key == "QUESTION" {
		b.Asked.Store(true)
	}
	return b.Bucket.Put(ctx, key, body, when)
}

// Host is a machine whose disk is in memory. Its Options may be changed between starts.
type Host struct {
	store.Options
	Disk *vfs.MemFS
	Link *Bucket
	// Location is what the host says of any file.
	Location *record.Location
}

// NewHost returns a machine with an empty disk, whose bucket is the given folder.
func NewHost(t testing.TB, bucketFolder string) *Host {
	bucket, err := dir.Open(bucketFolder)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, bucket.Close()) })
	h := &Host{Disk: vfs.NewCrashableMem(), Link: &Bucket{Bucket: bucket}}
	h.Location = &record.Location{Boot: rand.Text()}
	h.Options = store.Options{
		Memory: 128 << 20, CacheSize: 4 << 20, JournalSize: 16 << 20, SegmentSize: 128 << 10, PackBytes: 256 << 10,
		Bucket: h.Link, BucketName: bucketFolder, TakeOverWait: 10 * time.Second, NewestFormat: record.NewestFormat,
		Log: slog.New(slog.DiscardHandler), FS: h.Disk, Now: time.Now, Random: rand.Reader,
		Locate: func(string) *record.Location { return h.Location },
	}
	return h
}

// UseDisk gives the host another disk.
func (h *Host) UseDisk(disk *vfs.MemFS) { h.Disk, h.FS = disk, disk }

// SyncedFiles returns a copy of the disk as a power cut would leave it.
func (h *Host) SyncedFiles() *vfs.MemFS { return h.Disk.CrashClone(vfs.CrashCloneCfg{}) }
