package objects

import (
	"errors"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Content is bytes to store as an object or a part. It is for one goroutine.
type Content struct {
	payload objectfs.Payload
	small   []byte // the bytes, if they are only in memory
	file    File   // otherwise, the file that holds them
	offset  int64  // where they start in that file
	staged  bool   // whether that file was made for this Content
}

// Size returns how many bytes the content has.
func (c *Content) Size() int64 { return c.payload.Size }

// Close releases the bytes, unless they were stored.
func (c *Content) Close() error {
	if !c.staged {
		return nil
	}
	return c.file.Close()
}

// Content returns n bytes of a reader from OpenToShare, which must stay open for as long as they are used.
// Storing them on any of the tenant's disks shares them, and copies nothing.
func (r *Reader) Content(offset, n int64) (*Content, error) {
	if r.file == nil || offset < 0 || n < 0 || n > r.Size-offset {
		return nil, errs.New(errs.ErrInvalid, "only bytes within an object from OpenToShare can be shared")
	}
	return &Content{payload: objectfs.Payload{Size: n}, file: r.file, offset: offset}, nil
}

// stagedBytes returns how much of the content its disk already counts against its size.
func (c *Content) stagedBytes() int64 {
	if c.staged {
		return c.Size()
	}
	return 0
}

// findExtents completes the payload of content that is in a file. The extents can be many, so this is left until a
// change needs them.
func (c *Content) findExtents(manyExtents bool) error {
	return c.file.Locate(func(v filesys.View, ino vfs.Ino) error {
		var payload objectfs.Payload
		err := (objectfs.View{View: v, AllowManyExtents: manyExtents}).Gather(&payload, ino, c.offset, c.Size())
		if err != nil {
			return err
		}
		c.payload = payload
		return nil
	})
}

// put completes the payload of content that is in memory, by adding it to a disk's journal.
func (c *Content) put(disk Disk) error {
	stored, err := disk.Put(c.small)
	c.payload.Extents = []filesys.Extent{{To: c.Size(), Data: stored}}
	return err
}

// smallBuffer is the size of the largest body that is staged in memory, and of the buffer that an upload uses while
// the large ones are all taken.
const smallBuffer = 64 << 10

// An upload takes several large buffers, so that it can fill one while the others are being hashed.
const (
	largeBuffer  = 1 << 20
	largeBuffers = 4
)

// Stage reads a body to its end, and writes it to digest as it goes. Size is how long the body should be, or
// negative if that is not known. Until the content is stored it has no name, and a crash leaves nothing of it.
func (b Bucket) Stage(body io.Reader, size int64, digest io.Writer) (*Content, error) {
	if 0 <= size && size <= smallBuffer {
		return stageInMemory(body, size, digest)
	}
	file, err := b.disk.CreateUnnamed(max(size, 0))
	if err != nil {
		return nil, err
	}
	written, err := b.service.copyBody(file, body, digest)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Content{payload: objectfs.Payload{Size: written}, file: file, staged: true}, nil
}

func stageInMemory(body io.Reader, size int64, digest io.Writer) (*Content, error) {
	buf := make([]byte, size+1)
	n, err := readFull(body, buf)
	if err != nil {
		return nil, err
	}
	if int64(n) > size {
		return nil, errs.New(errs.ErrInvalid, "the body is longer than its stated size")
	}
	_, err = digest.Write(buf[:n])
	return &Content{payload: objectfs.Payload{Size: int64(n)}, small: buf[:n]}, err
}

// readFull fills p, or reads less if the body ends. Unlike io.ReadFull, it keeps the body's own
// io.ErrUnexpectedEOF apart from its end.
func readFull(body io.Reader, p []byte) (n int, err error) {
	for n < len(p) && err == nil {
		var more int
		more, err = body.Read(p[n:])
		n += more
	}
	if err == io.EOF {
		return n, nil
	}
	return n, err
}

// copyBody copies a body to a file and to digest, and returns its length. It never waits for large buffers, but goes
// on with a small one until some are free, so stalled uploads hold up nobody.
func (s *Service) copyBody(to File, body io.Reader, digest io.Writer) (offset int64, err error) {
	var buf []byte
	for !s.staging.TryAcquire(largeBuffers * largeBuffer) {
		if buf == nil {
			buf = make([]byte, smallBuffer)
		}
		n, err := readFull(body, buf)
		if err != nil || n == 0 {
			return offset, err
		}
		if _, err := digest.Write(buf[:n]); err != nil {
			return offset, err
		}
		err = to.Write(buf[:n], offset, vfs.WriteOptions{})
		offset += int64(n)
		if err != nil || n < len(buf) {
			return offset, err
		}
	}
	defer s.staging.Release(largeBuffers * largeBuffer)
	return copyWithLargeBuffers(to, offset, body, digest)
}

// copyWithLargeBuffers copies the rest of a body to a file from an offset on, and returns where it ends.
func copyWithLargeBuffers(to File, offset int64, body io.Reader, digest io.Writer) (end int64, err error) {
	buffers := bufpool.Get(largeBuffers * largeBuffer)
	defer bufpool.Put(buffers)

	// Besides those in the channel, one buffer is being hashed and one is being filled. So none is reused too early.
	filled := make(chan []byte, largeBuffers-2)
	var hashing errgroup.Group
	hashing.Go(func() (err error) {
		for p := range filled {
			if err == nil {
				_, err = digest.Write(p)
			}
		}
		return err
	})
	for i, n := 0, largeBuffer; n == largeBuffer && err == nil; i++ {
		buf := buffers[i%largeBuffers*largeBuffer:][:largeBuffer]
		n, err = readFull(body, buf)
		if err != nil {
			break
		}
		filled <- buf[:n]
		err = to.Write(buf[:n], offset, vfs.WriteOptions{Bulk: offset >= MaxCached})
		offset += int64(n)
	}
	close(filled)
	return offset, errors.Join(err, hashing.Wait())
}
