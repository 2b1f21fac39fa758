package journal

import "github.com/coppicefs/coppice/engine/internal/errs"

// ErrTrimmed is the error for an address that the journal no longer holds.
var ErrTrimmed = errs.New(errs.ErrDamaged, "the journal no longer holds it")

// Floor is the first place that the journal still holds.
func (j *Journal) Floor() int64 { return j.floor.Load() }

// Holds reports whether an address has not been trimmed.
func (j *Journal) Holds(addr Addr) bool { return placeOf(addr.Offset) >= j.floor.Load() }

// Trim gives the host back the segments that lie wholly before a place and are synced. A
// crash may bring any of them back, which does no harm.
func (j *Journal) Trim(before int64) error {
	j.trimMu.Lock()
	defer j.trimMu.Unlock()
	size := j.opts.SegmentSize
	for start := j.floor.Load(); start+size <= min(before, j.synced.Load()); start += size {
		j.floor.Store(start + size) // first, so that no reader takes the missing file for damage
		if err := j.files.remove(start); err != nil {
			j.floor.Store(start)
			return errs.New(errs.ErrFailed, "trim the journal: %w", err)
		}
	}
	return nil
}
