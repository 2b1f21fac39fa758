package vfs

import (
	"regexp"
	"strings"

	"github.com/coppicefs/coppice/internal/errs"
)

// MaxNameLength is the longest name of a disk or a checkpoint.
const MaxNameLength = 63

var namePattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]*[a-z0-9])?$`)

// CheckName returns an ErrInvalid unless name can name a disk or a checkpoint.
func CheckName(name string) error {
	if len(name) > MaxNameLength || !namePattern.MatchString(name) {
		return errs.New(
			ErrInvalid,
			"%.80q is not a valid name: use 1 to %d of a-z, 0-9 and '-', with no '-' at either end",
			name,
			MaxNameLength,
		)
	}
	return nil
}

// Ref names a disk, or one of its checkpoints.
type Ref struct {
	Disk       string
	Checkpoint string // empty for the disk itself
}

// ParseRef reads DISK or DISK@CHECKPOINT.
func ParseRef(s string) (Ref, error) {
	disk, checkpoint, hasCheckpoint := strings.Cut(s, "@")
	if err := CheckName(disk); err != nil {
		return Ref{}, err
	}
	if !hasCheckpoint {
		return Ref{Disk: disk}, nil
	}
	if checkpoint == "" {
		return Ref{}, errs.New(ErrInvalid, "%q names no checkpoint: put a name after the '@', or drop it to mean the "+
			"disk", s)
	}
	return Ref{Disk: disk, Checkpoint: checkpoint}, CheckName(checkpoint)
}

func (r Ref) String() string {
	if r.Checkpoint == "" {
		return r.Disk
	}
	return r.Disk + "@" + r.Checkpoint
}
