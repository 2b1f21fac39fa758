package s3gw

import (
	"io"
	"iter"
	"sync"

	"github.com/coppicefs/coppice/internal/bufpool"
)

// If the budget allows, a download takes a few large buffers, and fills the others while it sends one. Otherwise it
// takes one small buffer, so that stalled downloads hold up nobody.
const (
	smallBuffer = 64 << 10
	largeBuffer = 1 << 20
	readsAhead  = 8
)

// readBuffer is a large buffer, and the read that fills it.
type readBuffer struct {
	buf     []byte
	reading sync.WaitGroup
	content []byte
	err     error
}

// takeLargeBuffers returns how many a download of a size gets. It takes several only while they are at most a quarter
// of those that are free, since one large buffer gains a later download more than an eighth gains this one.
func (g *gateway) takeLargeBuffers(size int64) int64 {
	if size <= smallBuffer {
		return 0
	}
	for count := min(readsAhead, (size+largeBuffer-1)/largeBuffer); count > 1; count-- {
		if g.downloads.TryAcquire(4 * count * largeBuffer) {
			g.downloads.Release(3 * count * largeBuffer)
			return count
		}
	}
	if g.downloads.TryAcquire(largeBuffer) {
		return 1
	}
	return 0
}

// readAhead yields all of content in order. Each slice is valid until the next one is yielded.
func (g *gateway) readAhead(content *io.SectionReader) iter.Seq2[[]byte, error] {
	size := content.Size()
	read := func(buf []byte, at int64) ([]byte, error) {
		n, err := content.ReadAt(buf[:min(int64(len(buf)), size-at)], at)
		return buf[:n], err
	}
	return func(yield func([]byte, error) bool) {
		count := g.takeLargeBuffers(size)
		if count == 0 {
			buf := make([]byte, min(size, smallBuffer))
			for at := int64(0); at < size && yield(read(buf, at)); at += smallBuffer {
			}
			return
		}
		defer g.downloads.Release(count * largeBuffer)

		start := func(p *readBuffer, i int64) {
			if i*largeBuffer < size {
				p.reading.Go(func() { p.content, p.err = read(p.buf, i*largeBuffer) })
			}
		}
		ring := make([]*readBuffer, count)
		for i := range count {
			ring[i] = &readBuffer{buf: bufpool.Get(largeBuffer)}
			defer bufpool.Put(ring[i].buf)
			defer ring[i].reading.Wait()
			start(ring[i], i)
		}
		for i := int64(0); i*largeBuffer < size; i++ {
			p := ring[i%count]
			p.reading.Wait()
			if !yield(p.content, p.err) {
				return
			}
			start(p, i+count)
		}
	}
}
