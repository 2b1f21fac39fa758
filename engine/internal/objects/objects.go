// Package objects serves a disk as an S3 bucket. It stages request bodies, runs the rules of package objectfs on the
// disk's tree, and gives readers a state of an object that does not change under them.
//
// It sees a disk only through the Disk interface. The caller checks the client's rights, and makes changes durable.
//
// Its only locks are the two semaphores of a Service. It never waits for either while it is inside a call of a Disk.
package objects

import (
	"context"
	"io"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// Service holds the resources that all of a server's buckets share.
type Service struct {
	staging     *semaphore.Weighted // bytes of the large buffers that uploads use
	largeChange *semaphore.Weighted // admits one change with many extents at a time
}

// NewService returns a Service whose large upload buffers take at most stagingBytes of memory.
func NewService(stagingBytes int64) *Service {
	return &Service{staging: semaphore.NewWeighted(stagingBytes), largeChange: semaphore.NewWeighted(1)}
}

// Tree is a file system to read: a disk, or a snapshot of one.
type Tree interface {
	// Read calls read with the tree locked. It may do so more than once, to fetch in between what read lacked.
	Read(read func(filesys.View) error) error
	// Image describes the one file of a block disk. It is nil for any other disk.
	Image() *Image
}

// Image is what the catalog knows of a block disk's file, whose inode is not kept up to date.
type Image struct {
	Size int64
	// Written stands for the content. It is when the server last saw that change, in Unix nanoseconds.
	Written int64
}

// Snapshot is a copy of a disk that never changes.
type Snapshot interface {
	Tree
	// Open opens an inode for reading, and hands the snapshot over to the file: closing that closes both.
	Open(ino vfs.Ino) File
	Close() error
}

// File is an open file, which keeps its bytes alive.
type File interface {
	io.ReaderAt
	// Uncached returns a reader whose large reads bypass the host's page cache.
	Uncached() io.ReaderAt
	Write(p []byte, offset int64, opts vfs.WriteOptions) error
	// Locate is like Tree.Read, for the tree that holds the file.
	Locate(read func(v filesys.View, ino vfs.Ino) error) error
	// Context ends, with the reason, when the file can no longer be used.
	Context() context.Context
	Close() error
}

// Disk is a disk or a checkpoint, as one request may use it.
type Disk interface {
	Tree
	// Info returns the disk's present entry in the catalog.
	Info() *record.Entry
	// Context ends, with the reason, when the caller may no longer use the disk.
	Context() context.Context
	// Confirm returns once all that the disk has shown so far would survive a failover.
	Confirm() error

	// ReadData calls read, which finds addresses in a Tree and then reads them with no lock held. If they are cleaned
	// away in between, it calls read again.
	ReadData(read func(data filesys.Reader) error) error
	Snapshot() (Snapshot, error)

	// CreateUnnamed makes a file that has no name, unless the tenant's quota has no room for size more bytes.
	CreateUnnamed(size int64) (File, error)
	// Owns reports whether a file belongs to the disk's tenant, and whether it is on this very disk.
	Owns(f File) (sameTenant, sameDisk bool)

	// Admit waits until the store has room for a change that adds n bytes. It fails once alive has ended.
	Admit(alive context.Context, priority journal.Priority, n int64) error
	// Put adds data to the journal, where it means nothing until an edit points to it.
	Put(p []byte) (journal.Range, error)
	// Edit applies an admitted change atomically, unless alive has ended. It may call edit more than once. If the
	// data in the transaction's Fresh range has become too old to use, it calls putAgain first.
	Edit(alive context.Context, priority journal.Priority, putAgain func() error, edit func(*filesys.Txn) error) error
}

// Bucket is a disk seen as a bucket. It holds no resources.
type Bucket struct {
	service *Service
	disk    Disk
}

// Bucket returns a disk as a bucket.
func (s *Service) Bucket(disk Disk) Bucket { return Bucket{service: s, disk: disk} }
