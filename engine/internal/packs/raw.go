package packs

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// rawPack is a pack as the bucket stores it, fetched without the cache.
type rawPack struct {
	codec  frame.Codec
	stored []byte
	footer *footer

	opened  int // one more than the index of the frame that content holds, or zero if it holds none
	content []byte
}

// fetchRaw fetches a whole pack, or only its footer. A resident pack has nothing to fetch.
func (s *Store) fetchRaw(ctx context.Context, pack *record.Pack, whole bool) (m *rawPack, err error) {
	if isResident(pack) {
		return &rawPack{}, nil
	}
	object, from := pack.GetObject(), pack.GetFooter()
	if whole {
		from = 0
	}
	m = &rawPack{stored: make([]byte, object.GetSize()-from)}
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

func (m *rawPack) frame(i int) ([]byte, error) {
	if m.opened != i+1 {
		at := m.footer.whole(i)
		from := m.footer.spanOf(at)
		m.opened, m.content = 0, slices.Grow(m.content[:0], frameSize)[:at.len]
		if err := from.open(m.codec, m.content, m.stored[from.offset:]); err != nil {
			return nil, err
		}
		m.opened = i + 1
	}
	return m.content, nil
}

func (m *rawPack) readAt(p []byte, addr journal.Addr) error {
	for len(p) > 0 {
		at, ok := m.footer.locate(journal.Range{Addr: addr, Len: int64(len(p))})
		if !ok {
			return absent(addr)
		}
		content, err := m.frame(at.frame)
		if err != nil {
			return err
		}
		p, addr.Offset = p[copy(p, content[at.skip:][:at.len]):], addr.Offset+at.len
	}
	return nil
}

type fetchedPack struct {
	*rawPack
	err error
}

// rawPacks fetches packs a few ahead of their use, and yields them in order.
func (s *Store) rawPacks(ctx context.Context, packs table, whole bool) iter.Seq2[*record.Pack, fetchedPack] {
	ahead := map[bool]int{true: 2, false: 16}[whole]
	return func(yield func(*record.Pack, fetchedPack) bool) {
		ctx, cancel := context.WithCancel(ctx)
		var waiting []chan fetchedPack
		defer func() {
			cancel()
			for _, result := range waiting {
				<-result
			}
		}()
		for i, pack := range packs {
			for _, next := range packs[i+len(waiting) : min(len(packs), i+ahead)] {
				result := make(chan fetchedPack, 1)
				waiting = append(waiting, result)
				go func() {
					m, err := s.fetchRaw(ctx, next, whole)
					result <- fetchedPack{m, cmp.Or(ctx.Err(), err)}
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
