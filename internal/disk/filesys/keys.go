package filesys

import (
	"encoding/binary"

	"github.com/coppicefs/coppice/internal/disk/fskey"
)

// These functions tell callers that compare or watch trees what a key is about. Package fskey has the layout.

func extentKey(ino Ino, end int64) []byte { return fskey.New(ino, fskey.Extent, uint64(end)) }

// Owner returns the inode that a key belongs to, or zero.
func Owner(k []byte) Ino {
	if len(k) < fskey.PrefixLen {
		return 0
	}
	return Ino(binary.BigEndian.Uint64(k))
}

// Name returns the name of the directory entry that a key stands for, if it stands for one.
func Name(k []byte) (string, bool) {
	if fskey.KindOf(k) != fskey.Name {
		return "", false
	}
	return string(fskey.Suffix(k)), true
}

// ExtentEnd returns the offset at which a key's extent ends, if it is an extent's key.
func ExtentEnd(k []byte) (int64, bool) {
	return int64(fskey.Number(k, 0)), fskey.KindOf(k) == fskey.Extent
}
