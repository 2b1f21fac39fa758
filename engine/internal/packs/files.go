package packs

import (
	"errors"
	"os"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/uncached"
)

// This file reads packs straight from their files, which it keeps open, where the bucket is a folder on the host.

const maxOpenPacks = 512

// folder is a bucket whose objects are the host's files.
type folder interface {
	OpenFile(key string) (*os.File, error)
}

// readUncached fills p from a pack in a bucket that has no cache before it.
func (s *Store) readUncached(object *record.Object, p []byte, offset int64, mode readMode) error {
	if f, ok := s.opts.Bucket.(folder); ok {
		switch err := s.readFile(f, object.GetName(), p, offset, mode); {
		case err == nil:
			return nil
		case errors.Is(err, uncached.ErrWouldWait):
			return errs.ErrCold
		}
		s.memory.files.Forget(object.GetName()) // The bucket can say better what is wrong.
	}
	return s.get(s.life, object, offset, p)
}

func (s *Store) readFile(f folder, name string, p []byte, offset int64, mode readMode) error {
	handle, err := s.memory.files.Acquire(name, f.OpenFile)
	if err != nil {
		return err
	}
	defer handle.Release()
	if mode == waitForNothing {
		_, err = uncached.TryReadAt(handle.File, p, offset)
	} else {
		_, err = handle.File.ReadAt(p, offset)
	}
	return err
}
