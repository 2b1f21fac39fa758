package dir

import (
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// pieceBytes is how much of an object is written between two calls of a Pacer.
const pieceBytes = 512 << 10

// Pacer lets a bucket share its disk with more urgent writes.
type Pacer interface {
	// Pace is called between the pieces of a large object. It may call writeBack, which returns once the disk has been
	// given the pieces so far, and it may pause.
	Pace(ctx context.Context, writeBack func() error) error
}

// Paced returns the bucket with a pacer for its puts. Only one of the two is to be closed.
func (b *Bucket) Paced(p Pacer) *Bucket { return &Bucket{root: b.root, path: b.path, pacer: p} }

// fill writes an object's body to a new file.
func (b *Bucket) fill(ctx context.Context, f *os.File, body *io.SectionReader) error {
	for offset := int64(0); offset < body.Size(); offset += pieceBytes {
		if offset > 0 && b.pacer != nil {
			if err := b.pacer.Pace(ctx, func() error { return writeBack(f) }); err != nil {
				return err
			}
		}
		if _, err := io.Copy(f, io.NewSectionReader(body, offset, pieceBytes)); err != nil {
			return err
		}
	}
	return nil
}

// writeBack makes nothing durable. Its failure counts all the same, since the fsync would not report that again.
func writeBack(f *os.File) error {
	err := unix.SyncFileRange(int(f.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT)
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EINTR) {
		return nil
	}
	return os.NewSyscallError("sync_file_range", err)
}
