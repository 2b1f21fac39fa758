package engine

import (
	"context"
	"errors"
	"io"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/errs"
)

// Content is bytes to store as an object or a part. It is for one goroutine.
type Content struct {
	payload objectfs.Payload
	small   []byte // if it is only in memory
	file    *File  // otherwise, what keeps the payload alive
	offset  int64  // in that file
	staged  bool   // that file is the Content's own
}

// Size is how many bytes it has.
func (c *Content) Size() int64 { return c.payload.Size }

// Close lets go of the bytes, unless they were stored.
func (c *Content) Close() error {
	if !c.staged {
		return nil
	}
	return c.file.Close()
}

// Content returns n bytes of a reader from OpenToShare, which must stay open for as long as they are used.
// Storing them on any of the tenant's disks shares them, and copies nothing.
func (r *ObjectReader) Content(offset, n int64) (*Content, error) {
	if r.file == nil || offset < 0 || n < 0 || n > r.Size-offset {
		return nil, errs.New(ErrInvalid, "only bytes within an object that was opened to share can be shared")
	}
	return &Content{payload: objectfs.Payload{Size: n}, file: r.file, offset: offset}, nil
}

// gather finds the extents of content that is in a file. They can be many, so it is left until they are needed.
func (c *Content) gather(bulky bool) error {
	if c == nil || c.file == nil {
		return nil
	}
	payload, err := read(c.file.ended, c.file.s, func(v filesys.View) (p objectfs.Payload, err error) {
		err = objectfs.View{View: v, Bulky: bulky}.Gather(&p, c.file.ino, c.offset, c.Size())
		return p, err
	})
	if err == nil {
		c.payload = payload
	}
	return err
}

// Stage reads a body to its end, and writes it to digest as it goes. Size is how long it should be, or
// negative if that is not known. Until it is stored it has no name, and a crash leaves nothing of it.
func (o *Objects) Stage(body io.Reader, size int64, digest io.Writer) (*Content, error) {
	if err := o.Writable(); err != nil {
		return nil, err
	}
	if size < 0 || size > smallBuffer {
		return o.stageInFile(body, size, digest)
	}
	small := make([]byte, size+1)
	n, err := fill(body, small)
	if err != nil {
		return nil, err
	} else if int64(n) > size {
		return nil, errs.New(ErrInvalid, "the body is longer than it was said to be")
	}
	_, err = digest.Write(small[:n])
	return &Content{payload: objectfs.Payload{Size: int64(n)}, small: small[:n]}, err
}

// fill is io.ReadFull, but a body's own io.ErrUnexpectedEOF is not taken for its end.
func fill(body io.Reader, p []byte) (n int, err error) {
	for n < len(p) && err == nil {
		var more int
		more, err = body.Read(p[n:])
		n += more
	}
	if err == io.EOF {
		err = nil
	}
	return n, err
}

func (o *Objects) stageInFile(body io.Reader, size int64, digest io.Writer) (_ *Content, err error) {
	if err := o.s.d.account.requireQuota(journal.Ordinary, max(size, 0)); err != nil {
		return nil, err
	}
	c := &Content{staged: true}
	if c.file, _, err = o.s.Create(Root, "", Spec{Mode: 0o600}); err != nil {
		return nil, err
	}
	if c.payload.Size, err = o.s.e.stream(c.file, body, digest); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// An upload takes a few large buffers while the budget has them, and digests the others while it fills one.
// Otherwise it goes on with a small one, so that stalled uploads hold up nobody.
const (
	smallBuffer   = 64 << 10
	uploadBuffers = 4
)

// cachedObject is how large an object can be, and stay in the host's page cache.
const cachedObject = 16 << 20

var largeBuffers = sync.Pool{New: func() any { return new([uploadBuffers][maxDataRecord]byte) }}

func (e *Engine) stream(f *File, body io.Reader, digest io.Writer) (total int64, err error) {
	for small := make([]byte, 0); !e.staging.TryAcquire(uploadBuffers * maxDataRecord); {
		if len(small) == 0 {
			small = make([]byte, smallBuffer)
		}
		n, err := fill(body, small)
		if err == nil {
			_, err = io.MultiWriter(digest, io.NewOffsetWriter(f, total)).Write(small[:n])
		}
		if total += int64(n); err != nil || n < len(small) {
			return total, err
		}
	}
	defer e.staging.Release(uploadBuffers * maxDataRecord)
	buffers := largeBuffers.Get().(*[uploadBuffers][maxDataRecord]byte)
	defer largeBuffers.Put(buffers)

	filled := make(chan []byte, uploadBuffers-2) // one more is being digested, and one filled
	var digesting errgroup.Group
	digesting.Go(func() (err error) {
		for p := range filled {
			if err == nil {
				_, err = digest.Write(p)
			}
		}
		return err
	})
	for i, n := 0, maxDataRecord; n == maxDataRecord && err == nil; i++ {
		buf := buffers[i%uploadBuffers][:]
		if n, err = fill(body, buf); err == nil {
			filled <- buf[:n]
			err = f.Write(buf[:n], total, WriteOptions{Bulk: total >= cachedObject})
			total += int64(n)
		}
	}
	close(filled)
	return total, errors.Join(err, digesting.Wait())
}

// prepare admits a change that stores the content, which may be nil, in a session's disk. It returns what
// must stay alive meanwhile, and how to add the content to the journal again.
func (c *Content) prepare(s *Files, priority journal.Priority) (alive context.Context, renew func() error, err error) {
	switch {
	case c == nil:
		return s.ended, nil, s.admit(s.ended, priority, 0)
	case c.file != nil && c.file.s.d.account != s.d.account:
		return nil, nil, errs.New(ErrDenied, "content cannot be shared between tenants")
	case c.staged && c.file.s.d != s.d:
		return nil, nil, errs.New(ErrInvalid, "content is stored on the disk that it was staged on")
	case c.staged: // it has been admitted, and refusing it now would free no room
		return c.file.ended, nil, s.admit(c.file.ended, journal.Adjusting, 0)
	case c.file != nil:
		return c.file.ended, nil, s.admit(s.ended, priority, 0)
	}
	if err := s.admit(s.ended, priority, c.Size()); err != nil || c.Size() == 0 {
		return s.ended, nil, err
	}
	renew = func() error {
		stored, err := s.d.account.Put(c.small)
		c.payload.Extents = []filesys.Extent{{To: c.Size(), Data: stored}}
		return err
	}
	return s.ended, renew, renew()
}

// fresh is what no tree holds yet of the content.
func (c *Content) fresh() journal.Range {
	if c == nil || len(c.small) == 0 {
		return journal.Range{}
	}
	return c.payload.Extents[0].Data
}

// stagedBytes is what its disk already holds of the content.
func (c *Content) stagedBytes() int64 {
	if c.staged {
		return c.Size()
	}
	return 0
}
