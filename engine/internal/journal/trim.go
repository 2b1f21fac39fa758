package journal

import (
	"slices"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

// The journal holds every segment from its floor on. Below the floor it holds only those that it has been told to keep.

// ErrTrimmed is the error for an address that the journal no longer holds.
var ErrTrimmed = errs.New(errs.ErrDamaged, "the journal no longer holds the data")

// Floor is the file offset from which the journal holds everything.
func (j *Journal) Floor() int64 { return j.files.floor.Load() }

// KeptBytes is the size of the segments that the journal holds below its floor.
func (j *Journal) KeptBytes() int64 { return int64(len(*j.files.kept.Load())) * j.files.size }

// Holds reports whether an address has not been trimmed.
func (j *Journal) Holds(addr Addr) bool { return j.HoldsOffset(address.ToFileOffset(addr.Offset)) }

// HoldsOffset is Holds for a file offset.
func (j *Journal) HoldsOffset(fileOffset int64) bool {
	if fileOffset >= j.Floor() {
		return true
	}
	_, kept := slices.BinarySearch(*j.files.kept.Load(), fileOffset-fileOffset%j.files.size)
	return kept
}

// SegmentPath returns the path of the file that holds a file offset, or once held it.
func (j *Journal) SegmentPath(fileOffset int64) string {
	return j.files.path(fileOffset - fileOffset%j.files.size)
}

// Trim deletes the segments that lie wholly before a file offset and are synced, except for those whose starts are in
// keep. A crash may bring any of them back, which does no harm.
func (j *Journal) Trim(before int64, keep map[int64]bool) error {
	return j.files.trim(min(before, j.synced.Load()), keep)
}

func (s *segments) trim(before int64, keep map[int64]bool) error {
	s.trimMu.Lock()
	defer s.trimMu.Unlock()
	passed := slices.Clone(*s.kept.Load())
	for ; s.first+s.size <= before; s.first += s.size {
		passed = append(passed, s.first)
	}
	var kept []int64
	for _, start := range slices.Compact(passed) { // The segment that the floor lies in may have been kept already.
		if keep[start] || start+s.size > before {
			kept = append(kept, start)
		} else {
			s.undeleted = append(s.undeleted, start)
		}
	}
	// In this order, no reader misses a kept segment, and none takes a deleted file for damage.
	s.kept.Store(&kept)
	s.floor.Store(max(s.floor.Load(), s.first))
	for ; len(s.undeleted) > 0; s.undeleted = s.undeleted[1:] {
		if err := s.remove(s.undeleted[0]); err != nil {
			return errs.New(errs.ErrFailed, "trim the journal: %w", err)
		}
	}
	return nil
}

// findFloor sets the floor and the kept segments from the files, and returns the file offset past the last.
func (s *segments) findFloor(opts Options) (end int64, err error) {
	starts, end, err := s.list(opts.Start)
	if err != nil {
		return 0, err
	}
	opts.Start = max(opts.Start, min(opts.SparseBefore, end))
	s.sparseBefore.Store(opts.Start)
	first := end
	if len(starts) > 0 {
		first = starts[0]
	}
	s.first = first - first%s.size
	if opts.GapsBefore > 0 {
		limit := max(opts.Start, min(opts.GapsBefore, end))
		s.first = limit - limit%s.size
		n, _ := slices.BinarySearch(starts, s.first)
		for ; n > 0 && starts[n-1] == s.first-s.size && s.first > opts.Start; n-- {
			s.first -= s.size
		}
		if s.first < opts.Start && slices.Contains(starts, s.first) { // Spans may have been copied to its first part.
			n++
		}
		s.kept.Store(new(starts[:n]))
	}
	s.floor.Store(max(s.first, opts.Start))
	return end, nil
}
