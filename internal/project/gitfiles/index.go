package gitfiles

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"hash/maphash"
	"io"
	"slices"
)

// MaxPathBytes is the length of the longest path that git can work with on Linux.
const MaxPathBytes = 4096

// Index is the set of paths that a repository tracks. It holds only a hash of each. The zero Index is empty.
type Index struct {
	hashes, dirs []uint64 // sorted
	// entries is a digest of each entry's mode, object, flags and path. It is zero unless all of them were read.
	entries uint64
}

var seed = maphash.MakeSeed()

// ReadIndex reads up to maxPaths paths from a .git/index file of version 2, 3 or 4, as gitformat-index(5) describes it.
// It stops at the first entry that it cannot read, which in a repository that uses SHA-256 is the very first.
//
// The usual libraries hold every whole path at once, and a small file of version 4 can expand to gigabytes of them.
func ReadIndex(r io.Reader, maxPaths int) Index {
	in := indexReader{Reader: bufio.NewReaderSize(r, 16*MaxPathBytes)}
	var header struct {
		Magic          [4]byte
		Version, Count uint32
	}
	err := binary.Read(in, binary.BigEndian, &header)
	if err != nil || string(header.Magic[:]) != "DIRC" || header.Version < 2 || header.Version > 4 {
		return Index{}
	}
	in.sharesPrefixes = header.Version == 4
	in.digest.SetSeed(seed)
	var x Index
	var previous []byte
	for len(x.hashes) < min(int(header.Count), maxPaths) && in.next() {
		x.hashes = append(x.hashes, maphash.Bytes(seed, in.path))
		for dir := in.path; len(x.dirs) < maxPaths; {
			end := bytes.LastIndexByte(dir, '/')
			if end < 0 || bytes.HasPrefix(previous, dir[:end+1]) {
				break
			}
			dir = dir[:end]
			x.dirs = append(x.dirs, maphash.Bytes(seed, dir))
		}
		previous = append(previous[:0], in.path...)
	}
	slices.Sort(x.hashes)
	slices.Sort(x.dirs)
	if len(x.hashes) == int(header.Count) {
		x.entries = in.digest.Sum64() | 1
	}
	return x
}

// SameEntries reports whether two indexes are known to stage the same content.
func (x Index) SameEntries(other Index) bool { return x.entries != 0 && x.entries == other.entries }

// Len returns the number of paths.
func (x Index) Len() int { return len(x.hashes) }

// Has reports whether the repository tracks a path, which starts at its top directory.
func (x Index) Has(path string) bool {
	_, found := slices.BinarySearch(x.hashes, maphash.String(seed, path))
	return found
}

// HasUnder reports whether the repository tracks anything in or below a directory.
func (x Index) HasUnder(dir string) bool {
	_, found := slices.BinarySearch(x.dirs, maphash.String(seed, dir))
	return found
}

type indexReader struct {
	*bufio.Reader
	sharesPrefixes bool
	path           []byte // that of the last entry
	digest         maphash.Hash
}

// An entry starts with fixedBytes, of which the last two are flags. With extendedFlag, two more bytes follow.
const (
	fixedBytes   = 62
	modeAt       = 24
	objectAt     = 40 // The flags follow the object's id.
	extendedFlag = 0x4000
	lengthMask   = 0xfff
)

// next reads an entry, and reports whether it could.
func (in *indexReader) next() bool {
	fixed, err := in.Peek(fixedBytes)
	if err != nil {
		return false
	}
	_, _ = in.digest.Write(fixed[modeAt : modeAt+4])
	_, _ = in.digest.Write(fixed[objectAt:])
	flags, size := binary.BigEndian.Uint16(fixed[fixedBytes-2:]), fixedBytes
	if flags&extendedFlag != 0 {
		size += 2
	}
	if _, err := in.Discard(size); err != nil {
		return false
	}
	dropped := len(in.path)
	if in.sharesPrefixes {
		dropped = in.readDropped()
	}
	rest, err := in.ReadSlice(0)
	if err != nil || dropped > len(in.path) {
		return false
	}
	in.path = append(in.path[:len(in.path)-dropped], bytes.TrimSuffix(rest, []byte{0})...)
	if len(in.path) > MaxPathBytes || min(len(in.path), lengthMask) != int(flags&lengthMask) {
		return false
	}
	_, _ = in.digest.Write(in.path)
	if !in.sharesPrefixes { // The entry is padded to a multiple of 8 bytes.
		_, err = in.Discard((8 - (size+len(rest))%8) % 8)
	}
	return err == nil
}

// readDropped reads how many bytes at the end of the last path the next one lacks. After a failure it returns more than
// any path has.
func (in *indexReader) readDropped() int {
	for n := 0; n <= MaxPathBytes; n = (n + 1) << 7 {
		b, err := in.ReadByte()
		if err != nil {
			break
		}
		n |= int(b & 0x7f)
		if b&0x80 == 0 {
			return n
		}
	}
	return MaxPathBytes + 1
}
