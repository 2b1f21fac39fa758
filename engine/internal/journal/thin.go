package journal

import (
	"cmp"
	"errors"
	"slices"

	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sys/unix"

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
	f, err := s.fs.OpenReadWrite(s.path(start), vfs.WriteCategoryUnspecified)
	if err == nil {
		err = errors.Join(punchHoles(f, holesAround(spans, extent{start, start + s.size}), start), f.Close())
	}
	if err != nil {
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

// punchHoles is given the file of the segment that starts at a file offset.
func punchHoles(f vfs.File, holes []extent, start int64) error {
	punch := func(offset, n int64) error {
		return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, n)
	}
	if f.Fd() == vfs.InvalidFd { // The file is not the host's, as in a simulation.
		punch = func(offset, n int64) error {
			_, err := f.WriteAt(make([]byte, n), offset)
			return err
		}
	} else if linked, err := hasOtherLinks(f); linked || err != nil {
		return err // A copy of the data directory shares the file, and may need all of it.
	}
	for _, hole := range holes {
		if err := punch(hole.from-start, hole.to-hole.from); err != nil {
			return err
		}
	}
	return nil
}

func hasOtherLinks(f vfs.File) (bool, error) {
	var stat unix.Stat_t
	err := unix.Fstat(int(f.Fd()), &stat)
	return stat.Nlink > 1, err
}
