package journal

import (
	"errors"
	"syscall"

	"github.com/coppicefs/coppice/internal/errs"
)

const allocationStep = 2 << 20

// A sync into space that the host has allocated but never written must wait for the host file
// system's own journal. So while syncs are small, the space just ahead is written with zeros, and
// one sync in many pays for all. Bulk writes skip this, since it would double their cost.
const (
	smallSync = 128 << 10
	zeroAhead = 1 << 20
)

// zeros is short so that the host caches the space in small pages, which are cheap to write back.
var zeros [16 << 10]byte

// space holds the file offsets up to which the files are allocated, and filled with zeros.
type space struct{ allocated, zeroed int64 }

// grow allocates host space up to a file offset. Steps end at the same places in every run, so after a restart
// on a full host disk they ask only for space that the files already hold.
func (s *space) grow(files *segments, need int64) error {
	step := min(allocationStep, files.size)
	for s.allocated < need {
		n := step - s.allocated%step
		err := files.allocate(s.allocated, n)
		if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
			return errs.New(errs.ErrNoSpace, "the host disk that holds %s is full", files.dir)
		}
		if err != nil {
			return errs.New(errs.ErrFailed, "extend the journal: %w", err)
		}
		s.allocated += n
	}
	return nil
}

// zeroFill writes zeros just ahead of the tail, unless enough are there already.
func (s *space) zeroFill(files *segments, writeOffset int64) error {
	if s.zeroed >= writeOffset+smallSync {
		return nil
	}
	s.zeroed = max(s.zeroed, writeOffset)
	for end := min(writeOffset+zeroAhead, s.allocated); s.zeroed < end; {
		n := min(int64(len(zeros))-s.zeroed%int64(len(zeros)), s.allocated-s.zeroed)
		if err := files.writeZeros(s.zeroed, n); err != nil {
			return err
		}
		s.zeroed += n
	}
	return nil
}
