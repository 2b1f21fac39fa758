package journal

import (
	"errors"
	"io/fs"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/errs"
)

// Hole is a run of whole blocks in one segment. Its offset is from the segment's start.
type Hole struct{ Offset, Len int64 }

// Puncher is a file system that punches holes in its own way, as a simulated one must.
type Puncher interface {
	// PunchHole makes part of a file read as zeros, and frees its space.
	PunchHole(f vfs.File, hole Hole) error
}

// ErrNotPunched means that one segment cannot be punched now, though others may.
var ErrNotPunched = errors.New("the segment cannot be punched")

// Punch durably frees parts of the segment that starts at a file offset. Nothing may need them again, and a read of
// them fails with ErrDamaged. It fails with errors.ErrUnsupported on a file system that has no holes.
func (j *Journal) Punch(start int64, holes []Hole) error {
	if start+j.files.size > j.synced.Load() {
		return ErrNotPunched
	}
	j.files.trimMu.Lock()
	defer j.files.trimMu.Unlock()
	err := j.files.punch(start, holes)
	switch {
	case err == nil, errors.Is(err, ErrNotPunched), errors.Is(err, errors.ErrUnsupported):
		return err
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOSPC): // Splitting an extent can take room.
		return ErrNotPunched
	}
	return errs.New(errs.ErrFailed, "punch %s: %w", j.files.path(start), err)
}

// punch needs trimMu, since opening the file would bring it back if it had just been deleted.
func (s *segments) punch(start int64, holes []Hole) (err error) {
	info, err := s.fs.Stat(s.path(start))
	if err != nil {
		return err
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && stat.Nlink > 1 {
		return ErrNotPunched // The other name is a copy, which needs the bytes.
	}
	f, err := s.fs.OpenReadWrite(s.path(start), vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	punchHole := fallocateHole
	if puncher, ok := s.fs.(Puncher); ok {
		punchHole = puncher.PunchHole
	}
	for _, hole := range holes {
		if err := punchHole(f, hole); err != nil {
			return err
		}
	}
	return f.Sync()
}

func fallocateHole(f vfs.File, hole Hole) error {
	if f.Fd() == vfs.InvalidFd {
		return errors.ErrUnsupported
	}
	for {
		err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, hole.Offset, hole.Len)
		if !errors.Is(err, syscall.EINTR) {
			return err
		}
	}
}
