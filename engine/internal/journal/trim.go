package journal

import (
	"github.com/coppicefs/coppice/engine/internal/address"
	"github.com/coppicefs/coppice/internal/errs"
)

// ErrTrimmed is the error for an address that the journal no longer holds.
var ErrTrimmed = errs.New(errs.ErrDamaged, "the journal no longer holds the data")

// Floor is the first file offset that the journal still holds.
func (j *Journal) Floor() int64 { return j.files.floor.Load() }

// Holds reports whether an address has not been trimmed.
func (j *Journal) Holds(addr Addr) bool { return address.ToFileOffset(addr.Offset) >= j.Floor() }

// Trim deletes the segments that lie wholly before a file offset and are synced. A crash may bring any of them back,
// which does no harm.
func (j *Journal) Trim(before int64) error { return j.files.trim(min(before, j.synced.Load())) }

func (s *segments) trim(before int64) error {
	s.trimMu.Lock()
	defer s.trimMu.Unlock()
	for ; s.first+s.size <= before; s.first += s.size {
		floor := s.floor.Load()
		// The floor rises first, so that no reader takes the missing file for damage.
		s.floor.Store(max(floor, s.first+s.size))
		if err := s.remove(s.first); err != nil {
			s.floor.Store(floor)
			return errs.New(errs.ErrFailed, "trim the journal: %w", err)
		}
	}
	return nil
}
