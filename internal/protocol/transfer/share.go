package transfer

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/engine"
)

// MaxShareWith is how many other disks an import may share data with.
const MaxShareWith = 8

// sharer stores an import's data by sharing that of other disks, where one has the same bytes at the same path and
// offset. It compares the bytes themselves, so whatever those disks hold, the import's result is the same.
type sharer struct {
	others []*otherDisk // the one that last had the data comes first
	path   string       // of the file that is being imported
	buf    []byte
}

type otherDisk struct {
	files    *engine.Files
	lookedUp bool         // whether file is that of the sharer's path
	file     *engine.File // nil if the disk has no file at that path
	failed   bool
}

func newSharer(others []*engine.Files) *sharer {
	s := &sharer{}
	for _, files := range others {
		s.others = append(s.others, &otherDisk{files: files})
	}
	return s
}

// moveTo says which file the next data is of.
func (s *sharer) moveTo(path string) {
	s.path = path
	for _, other := range s.others {
		if other.file != nil {
			_ = other.file.Close()
		}
		other.lookedUp, other.file = false, nil
	}
}

// share gives a file some data from another disk, and reports false if none has it. A disk that cannot be read, or
// cannot share, is not tried again.
func (s *sharer) share(file *engine.File, offset int64, data []byte) bool {
	for i, other := range s.others {
		if other.failed {
			continue
		}
		same, err := s.has(other, offset, data)
		if same {
			err = file.ShareFrom(other.file, offset, int64(len(data)))
		}
		other.failed = err != nil
		if same && err == nil {
			s.others[0], s.others[i] = other, s.others[0]
			return true
		}
	}
	return false
}

func (s *sharer) has(other *otherDisk, offset int64, data []byte) (bool, error) {
	if !other.lookedUp {
		other.lookedUp = true
		attr, err := other.files.Resolve(s.path)
		if err == nil && attr.Type() == syscall.S_IFREG {
			other.file, err = other.files.Open(attr.Ino, false)
		}
		if err != nil && !errors.Is(err, engine.ErrNotFound) && !errors.Is(err, engine.ErrNotDir) {
			return false, err
		}
	}
	if other.file == nil {
		return false, nil
	}
	s.buf = slices.Grow(s.buf[:0], len(data))[:len(data)]
	n, err := other.file.ReadAt(s.buf, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		return false, err
	}
	return bytes.Equal(s.buf[:n], data), nil
}
