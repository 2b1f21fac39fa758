// Package fskey lays out the keys of a disk's tree. The packages filesys, objectfs and linkfs each own some of its
// kinds, and the values that are stored under those.
//
// A key is an inode number, a kind and a suffix, so everything about one inode is one range of keys. Items that
// belong to no inode are stored under inode 0. Numbers are big-endian, so that they sort in order.
package fskey

import (
	"encoding/binary"

	"github.com/coppicefs/coppice/vfs"
)

// Kind says what an item of the tree holds.
type Kind byte

// The kinds. Their numbers are stored, so new ones go at the end. Each comment gives the package that owns the
// kind, the key's suffix and the value. A star marks the kinds that are stored under inode 0. A caret marks a number
// whose bits are inverted, so that the highest sorts first.
const (
	Inode       Kind = 1 + iota // filesys                           -> attributes
	Parent                      // filesys    directory, cookie      -> nothing; one for each name of the inode
	Target                      // filesys                           -> a symbolic link's target
	Xattr                       // filesys    name                   -> value
	Name                        // filesys    name                   -> inode, type, cookie
	Listing                     // filesys    ^cookie                -> inode, type, name; newest first
	Extent                      // filesys    end offset             -> data, or a length of zeros or remote bytes
	Orphan                      // filesys  * inode                  -> nothing
	Metadata                    // objectfs   field                  -> a label, headers, tags or parts
	Part                        // objectfs   number                 -> record.Part
	Version                     // objectfs * object key, ^sequence  -> a kept version
	NullVersion                 // objectfs * object key             -> the sequence of its null version
	Upload                      // objectfs * object key, id         -> inode
	Lock                        // objectfs * disk, end, inode       -> nothing
	Known                       // linkfs   * object key             -> record.Known
	InodeKey                    // linkfs   * inode, object key      -> nothing; the reverse of Known
	Pending                     // linkfs   * inode                  -> when it last changed; the write-back queue
	Conflict                    // linkfs   * object key             -> record.Conflict
	Before                      // linkfs   * object key, tick       -> record.Before
	Fate                        // linkfs   * object id, object key  -> record.Fate; the key is its successor's
	Source                      // linkfs     object key             -> record.Source
	Uncertain                   // linkfs   * object key             -> until when a delete may still happen
	Depth                       // filesys                           -> a note of depth; only under the root
	Stamp                       // filesys                           -> a merge's time, and the time before it
)

// PrefixLen is the length of a key's inode number and kind.
const PrefixLen = 9

// No object key holds a zero byte or the byte 0xff. So an object key followed by PastKey sorts just after that key,
// and a prefix followed by PastPrefix sorts after every key that starts with it.
const (
	PastKey    = "\x01"
	PastPrefix = "\xff"
)

// New returns a key whose suffix is a list of numbers.
func New(ino vfs.Ino, kind Kind, numbers ...uint64) []byte {
	k := append(binary.BigEndian.AppendUint64(make([]byte, 0, 32), uint64(ino)), byte(kind))
	for _, n := range numbers {
		k = binary.BigEndian.AppendUint64(k, n)
	}
	return k
}

// Named returns a key whose suffix is a name.
func Named(ino vfs.Ino, kind Kind, name string) []byte { return append(New(ino, kind), name...) }

// End returns the least key after all of an inode's keys of one kind.
func End(ino vfs.Ino, kind Kind) []byte { return New(ino, kind+1) }

// Series returns the key, under inode 0, of one of the numbered items that an object key can have. A zero byte
// ends the object key, so its items sort before those of any longer key.
func Series(kind Kind, objectKey string, n uint64) []byte {
	return binary.BigEndian.AppendUint64(append(Named(0, kind, objectKey), 0), n)
}

// EndOfSeries returns the least key after all that Series makes for an object key.
func EndOfSeries(kind Kind, objectKey string) []byte { return Named(0, kind, objectKey+PastKey) }

// CutSeries is the reverse of Series. It returns zero values for a key that is too short.
func CutSeries(k []byte) (objectKey string, n uint64) {
	if len(k) < PrefixLen+9 {
		return "", 0
	}
	return string(k[PrefixLen : len(k)-9]), binary.BigEndian.Uint64(k[len(k)-8:])
}

// KindOf returns a key's kind, or zero if the key is too short to have one.
func KindOf(k []byte) Kind {
	if len(k) < PrefixLen {
		return 0
	}
	return Kind(k[PrefixLen-1])
}

// Suffix returns what follows a key's kind.
func Suffix(k []byte) []byte { return k[PrefixLen:] }

// Number returns the i-th number of a key's suffix, or zero if there are fewer.
func Number(k []byte, i int) uint64 {
	at := PrefixLen + 8*i
	if at+8 > len(k) {
		return 0
	}
	return binary.BigEndian.Uint64(k[at:])
}
