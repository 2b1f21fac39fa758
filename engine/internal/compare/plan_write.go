package compare

import (
	"errors"
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file writes the bytes that a merge makes itself, where the rest of a plan only shares what is stored already.

func putData(t *filesys.Txn, content []byte) (ranges []address.Range, err error) {
	const recordBytes = 1 << 20
	for part := range slices.Chunk(content, recordBytes) {
		stored, err := t.PutData(part)
		if err != nil {
			return nil, err
		}
		ranges = append(ranges, stored)
	}
	return ranges, nil
}

// fileWrite makes or replaces a file that is not empty, and makes the directories on the way to it. What it makes has
// the owner and the permissions of the directory that it starts from.
type fileWrite struct {
	top     filesys.Attr
	names   []string
	content string
}

func (w *fileWrite) mode() uint32 { return syscall.S_IFREG | w.top.Mode&0o666 }

func (w *fileWrite) apply(run func(func(*filesys.Txn) error) error) error {
	at := w.top
	for i, name := range w.names {
		spec := filesys.Spec{Mode: w.top.Mode, UID: w.top.UID, GID: w.top.GID}
		if i == len(w.names)-1 {
			spec.Mode = w.mode()
		}
		err := run(func(t *filesys.Txn) (err error) {
			dir := at.Ino
			if at, err = t.Lookup(dir, name); errors.Is(err, errs.ErrNotFound) {
				at, err = t.Make(dir, name, spec)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	err := run(func(t *filesys.Txn) error {
		_, err := t.SetAttr(at.Ino, filesys.AttrChange{Size: new(int64)})
		return err
	})
	if err != nil {
		return err
	}
	return run(func(t *filesys.Txn) error {
		file, err := t.EditFile(at.Ino, false)
		if err != nil {
			return err
		}
		ranges, err := putData(t, []byte(w.content))
		if err != nil {
			return err
		}
		return file.Write(0, ranges)
	})
}
