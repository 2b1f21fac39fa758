// Package slotfile keeps one small record in a file that is rewritten in place.
//
// The file holds the record twice, and the two slots are written one after the other. So a rewrite needs no space on a
// full host disk, and neither a torn write nor a bad sector loses the record.
//
//	0         4        8                     slotSize
//	+---------+--------+--------+------------+
//	| CRC-32  | length | record | left over  |    twice
//	+---------+--------+--------+------------+
package slotfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

const (
	slotSize   = 16 << 10
	headerSize = 8
)

// ReadAll returns a file's bytes, for Decode.
func ReadAll(fsys vfs.FS, path string) ([]byte, error) {
	f, err := fsys.Open(path)
	if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(f)
	return content, errors.Join(err, f.Close())
}

// Decode returns the record in the first slot that verifies, and false if neither does.
func Decode(content []byte) ([]byte, bool) {
	for ; len(content) >= slotSize; content = content[slotSize:] {
		end := headerSize + uint64(binary.LittleEndian.Uint32(content[4:]))
		if end <= slotSize && binary.LittleEndian.Uint32(content) == crc32.ChecksumIEEE(content[4:end]) {
			return content[headerSize:end], true
		}
	}
	return nil, false
}

// Write makes a record durable. If the file is missing or has no room for the slots, a new one takes its place, whole
// or not at all.
func Write(fsys vfs.FS, path string, record []byte) error {
	if headerSize+len(record) > slotSize {
		return fmt.Errorf("a record of %d bytes does not fit", len(record))
	}
	slot := append(make([]byte, headerSize, slotSize), record...)
	binary.LittleEndian.PutUint32(slot[4:], uint32(len(record)))
	binary.LittleEndian.PutUint32(slot, crc32.ChecksumIEEE(slot[4:]))

	info, err := fsys.Stat(path)
	if err == nil && info.Size() >= 2*slotSize {
		return writeSlots(fsys, path, slot)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	draft := path + ".new"
	if err := writeSlots(fsys, draft, slot[:slotSize]); err != nil {
		return err
	}
	if err := fsys.Rename(draft, path); err != nil {
		return err
	}
	return journal.SyncDir(fsys, fsys.PathDir(path))
}

func writeSlots(fsys vfs.FS, path string, slot []byte) error {
	f, err := fsys.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	for _, offset := range []int64{0, slotSize} {
		if _, err := f.WriteAt(slot, offset); err != nil {
			return errors.Join(err, f.Close())
		}
		if err := f.SyncData(); err != nil {
			return errors.Join(err, f.Close())
		}
	}
	return f.Close()
}
