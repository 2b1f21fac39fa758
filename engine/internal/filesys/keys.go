package filesys

import "encoding/binary"

// A key is an inode number, a kind, and a suffix, so all of an inode is one range of keys. Numbers
// are big-endian.
const (
	kindInode    = 1 + iota //                  -> attributes
	kindParent              // directory cookie -> nothing; one for each of the inode's names
	kindTarget              //                  -> a symbolic link's target
	kindXattr               // name             -> value
	kindName                // name             -> inode, type, cookie
	kindListing             // ^cookie          -> inode, type, name; newest first
	kindExtent              // end offset       -> data, or the length of a run of zeros or of remote bytes
	kindOrphan              // inode            -> nothing; under inode 0
	kindFacet               // facet            -> what an object has besides its bytes
	kindPart                // number           -> a part of an upload
	kindVersion             // key 0 ^sequence  -> a kept version; under inode 0, as are the rest
	kindNull                // key              -> the sequence of its null version
	kindUpload              // key 0 id         -> inode
	kindLock                // disk end inode   -> nothing
	kindKnown               // key              -> record.Known
	kindPlaced              // inode key        -> nothing; a key that is Known for the inode, or about to be
	kindPending             // inode            -> when it last changed; the write-back queue
	kindConflict            // key              -> record.Conflict
	kindBefore              // key 0 tick       -> record.Before; in a link's own tree, as is the next
	kindFate                // hash, key        -> record.Fate, of the object with the hash; the key is its successor's
	kindSource              // key              -> record.Source; under its inode
	kindDoubt               // key              -> until when a delete may yet happen; under inode 0
	kindDepth               //                  -> depthNote; under the root
	kindStamp               //                  -> the time that a merge gave it, and its time before that

	prefixLen = 9
)

func key(ino Ino, kind byte, numbers ...uint64) []byte {
	k := append(binary.BigEndian.AppendUint64(make([]byte, 0, 32), uint64(ino)), kind)
	for _, n := range numbers {
		k = binary.BigEndian.AppendUint64(k, n)
	}
	return k
}

func namedKey(ino Ino, kind byte, name string) []byte { return append(key(ino, kind), name...) }

func extentKey(ino Ino, end int64) []byte { return key(ino, kindExtent, uint64(end)) }

// Owner returns the inode that a key belongs to, or zero.
func Owner(k []byte) Ino {
	if len(k) < prefixLen {
		return 0
	}
	return Ino(binary.BigEndian.Uint64(k))
}

// Name returns the directory entry that a key stands for, if it stands for one.
func Name(k []byte) (string, bool) {
	if kindOf(k) != kindName {
		return "", false
	}
	return string(k[prefixLen:]), true
}

// ExtentEnd returns the offset at which a key's extent ends, if it is an extent's key.
func ExtentEnd(k []byte) (int64, bool) { return int64(number(k, 0)), kindOf(k) == kindExtent }

func kindOf(k []byte) byte {
	if len(k) < prefixLen {
		return 0
	}
	return k[prefixLen-1]
}

// number returns the i-th number of a key's suffix, or zero.
func number(k []byte, i int) uint64 {
	if at := prefixLen + 8*i; at+8 <= len(k) {
		return binary.BigEndian.Uint64(k[at:])
	}
	return 0
}
