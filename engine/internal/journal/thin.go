package journal

import (
	"cmp"
	"errors"
	"slices"

	"github.com/coppicefs/coppice/internal/errs"
)

// A segment may be kept for a few spans, when a bucket has all the rest of it. Thinning gives that rest back to the
// host. Before Options.SparseBefore, bytes that do not verify are therefore taken for trimmed, and not for damaged.

// Thin punches holes in a kept segment, and leaves only the blocks of the given spans. The caller must first make sure
// that the journal is from now on opened with a SparseBefore past that segment. It fails with errors.ErrUnsupported
// where the host cannot punch holes.
func (j *Journal) Thin(start int64, spans []Range) error {
	s := j.files
	s.trimMu.Lock()
	defer s.trimMu.Unlock()
	if _, kept := slices.BinarySearch(*s.kept.Load(), start); !kept || start+s.size > s.floor.Load() {
		return nil
	}
	s.sparseBefore.Store(max(s.sparseBefore.Load(), start+s.size))
	var holes []Hole
	for _, hole := range holesAround(spans, extent{start, start + s.size}) {
		holes = append(holes, Hole{Offset: hole.from - start, Len: hole.to - hole.from})
	}
	if err := s.punch(start, holes); err != nil && !errors.Is(err, ErrNotPunched) {
		return errs.New(errs.ErrFailed, "punch holes in %s: %w", s.path(start), err)
	}
	return nil
}

// holesAround returns the parts of a segment that are in no block of any span.
func holesAround(spans []Range, segment extent) (holes []extent) {
	byOffset := func(a, b Range) int { return cmp.Compare(a.Offset, b.Offset) }
	for _, span := range slices.SortedFunc(slices.Values(spans), byOffset) {
		from, to := BlocksOf(span)
		if end := min(from, segment.to); end > segment.from {
			holes = append(holes, extent{segment.from, end})
		}
		segment.from = max(segment.from, to)
	}
	if segment.from < segment.to {
		holes = append(holes, segment)
	}
	return holes
}
