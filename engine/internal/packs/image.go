package packs

import (
	"cmp"
	"context"
	"iter"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// image is a pack as the bucket has it, fetched past the cache.
type image struct {
	codec  frame.Codec
	stored []byte
	footer *footer

	opened  int // one more than the frame that content is from
	content []byte
}

// fetchImage fetches a whole pack, or only its footer.
func (s *Store) fetchImage(ctx context.Context, pack *record.Pack, whole bool) (m *image, err error) {
	object, from := pack.GetObject(), pack.GetFooter()
	if whole {
		from = 0
	}
	m = &image{stored: make([]byte, object.GetSize()-from)}
	m.codec, err = s.current.Load().keys.Codec(object.GetName(), object.GetKey())
	if err != nil {
		return nil, err
	}
	if err := s.get(ctx, object, from, m.stored); err != nil {
		return nil, err
	}
	content, err := m.codec.Open(m.stored[pack.GetFooter()-from:], pack.GetFooter())
	if err == nil {
		m.footer, err = decodeFooter(content, pack.GetFooter())
	}
	return m, err
}

func (m *image) frame(i int) (_ []byte, err error) {
	if m.opened != i+1 {
		offset, size := m.footer.frameAt(i)
		m.opened = 0
		m.content, err = m.codec.Open(m.stored[offset:][:size], offset)
		if err != nil {
			return nil, err
		}
		m.opened = i + 1
	}
	return m.content, nil
}

func (m *image) readAt(p []byte, addr journal.Addr) error {
	for len(p) > 0 {
		at, ok := m.footer.locate(journal.Range{Addr: addr, Len: int64(len(p))})
		if !ok {
			return absent(addr)
		}
		content, err := m.frame(at.frame)
		if err == nil {
			content, err = at.of(content)
		}
		if err != nil {
			return err
		}
		p, addr.Offset = p[copy(p, content):], addr.Offset+at.len
	}
	return nil
}

type fetchedImage struct {
	*image
	err error
}

// images fetches packs a few ahead of their use, and yields them in order.
func (s *Store) images(ctx context.Context, packs table, whole bool) iter.Seq2[*record.Pack, fetchedImage] {
	ahead := map[bool]int{true: 2, false: 16}[whole]
	return func(yield func(*record.Pack, fetchedImage) bool) {
		ctx, cancel := context.WithCancel(ctx)
		var waiting []chan fetchedImage
		defer func() {
			cancel()
			for _, result := range waiting {
				<-result
			}
		}()
		for i, pack := range packs {
			for _, next := range packs[i+len(waiting) : min(len(packs), i+ahead)] {
				result := make(chan fetchedImage, 1)
				waiting = append(waiting, result)
				go func() {
					m, err := s.fetchImage(ctx, next, whole)
					result <- fetchedImage{m, cmp.Or(ctx.Err(), err)}
				}()
			}
			fetched := <-waiting[0]
			waiting = waiting[1:]
			if !yield(pack, fetched) {
				return
			}
		}
	}
}
