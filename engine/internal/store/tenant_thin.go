package store

import (
	"errors"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// All tenants write to the same segments. If those were kept whole for one tenant's waiting data, other tenants'
// traffic would use up its share. So the rest of each is given back to the host.

// thinner remembers which segments have been thinned.
type thinner struct {
	unsupported atomic.Bool // the host cannot punch holes

	mu   sync.Mutex
	left map[int64]int64 // by the start of a segment, the length of the spans that it was last thinned to
}

// bySegment lists each span under the start of every segment that it touches.
func (s *Store) bySegment(spans []journal.Range) map[int64][]journal.Range {
	segments := map[int64][]journal.Range{}
	for _, span := range spans {
		from, to := journal.BlocksOf(span)
		for start := s.wholeSegments(from); start < to; start += s.dir.id.SegmentSize {
			segments[start] = append(segments[start], span)
		}
	}
	return segments
}

// thinWaitingSegments follows a trim.
func (s *Store) thinWaitingSegments() {
	t := &s.thinner
	if t.unsupported.Load() || s.opts.ReadOnly || s.InFolder() || s.space.pins.Load() > 0 {
		return
	}
	if s.group != nil && s.divergesBefore(s.Flushed().Position.Byte) {
		return // The flush is of another history, and says nothing about this journal.
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	// The place is read before the spans, since those of a later flush hold all that it still needs before that place.
	before := s.wholeSegments(min(s.Flushed().Position.Byte, s.journal.Floor()))
	segments := s.bySegment(s.neededSpans())
	maps.DeleteFunc(segments, func(start int64, _ []journal.Range) bool { return start >= before })
	last := t.left
	t.left = map[int64]int64{}
	for start, spans := range segments {
		var length int64
		for _, span := range spans {
			length += span.Len
		}
		if length != last[start] {
			if err := s.thin(start, spans, before); err != nil {
				t.unsupported.Store(errors.Is(err, errors.ErrUnsupported))
				s.opts.Log.Warn("a tenant's waiting data keeps whole segments of the journal", "error", err)
				return
			}
		}
		t.left[start] = length
	}
}

// thin is for a segment that lies before the given place.
func (s *Store) thin(start int64, spans []journal.Range, before int64) error {
	err := s.dir.owner.update(func(next *record.Owner) { next.SparseBefore = max(next.GetSparseBefore(), before) })
	if err != nil {
		return err
	}
	return s.journal.Thin(start, spans)
}
