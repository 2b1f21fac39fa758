package s3gw

import (
	"io"
	"iter"
	"sync"
)

// A download takes a few large buffers while the budget has them, and fills the others while it sends one.
// Otherwise it takes a small one, so that stalled downloads hold up nobody.
const (
	smallBuffer = 64 << 10
	largeBuffer = 1 << 20
	readsAhead  = 8
)

// piece is a large buffer, and the read that fills it.
type piece struct {
	buf     [largeBuffer]byte
	reading sync.WaitGroup
	content []byte
	err     error
}

var largePieces = sync.Pool{New: func() any { return new(piece) }}

// pieces yields all of some content in order. Each is valid until the next.
func (g *gateway) pieces(content *io.SectionReader) iter.Seq2[[]byte, error] {
	size := content.Size()
	read := func(buf []byte, at int64) ([]byte, error) {
		n, err := content.ReadAt(buf[:min(int64(len(buf)), size-at)], at)
		return buf[:n], err
	}
	return func(yield func([]byte, error) bool) {
		count := min(readsAhead, (size+largeBuffer-1)/largeBuffer)
		if size <= smallBuffer || !g.downloads.TryAcquire(count*largeBuffer) {
			buf := make([]byte, min(size, smallBuffer))
			for at := int64(0); at < size && yield(read(buf, at)); at += smallBuffer {
			}
			return
		}
		defer g.downloads.Release(count * largeBuffer)

		start := func(p *piece, i int64) {
			if i*largeBuffer < size {
				p.reading.Go(func() { p.content, p.err = read(p.buf[:], i*largeBuffer) })
			}
		}
		ring := make([]*piece, count)
		for i := range count {
			ring[i] = largePieces.Get().(*piece)
			defer largePieces.Put(ring[i])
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
