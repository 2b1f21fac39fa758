package ext4

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/disk/acl"
	"github.com/coppicefs/coppice/vfs"
)

// xattrPrefixes has the numbers that stand for the starts of attributes' names.
var xattrPrefixes = map[string]uint8{"user.": 1, vfs.AccessACL: 2, vfs.DefaultACL: 3, "trusted.": 4, "security.": 6}

type xattrHeader struct {
	Magic, References, Blocks uint32
	_                         [5]uint32
}

type xattrEntry struct {
	NameLength, Prefix   uint8
	ValueOffset          uint16
	_, ValueLength, Hash uint32
}

// xattr is an extended attribute as ext4 has it.
type xattr struct {
	prefix uint8
	name   string // what follows the prefix
	value  []byte
}

func newXattr(x *coppicev1.Xattr) (_ xattr, err error) {
	name, value := string(x.GetName()), x.GetValue()
	if len(name) == 0 || len(name) > math.MaxUint8 {
		return xattr{}, fmt.Errorf("the name of its attribute %.100q must have 1 to %d bytes", name, math.MaxUint8)
	}
	if name == vfs.AccessACL || name == vfs.DefaultACL {
		value, err = encodeACL(value)
	}
	for prefix, number := range xattrPrefixes {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			return xattr{number, rest, value}, err
		}
	}
	return xattr{0, name, value}, err
}

// encodeACL converts an ACL to ext4's own form, in which an entry that names nobody has no id.
func encodeACL(value []byte) ([]byte, error) {
	const version = 1
	list, err := acl.Parse(value)
	encoded := encode(uint32(version))
	for _, e := range list {
		encoded = append(encoded, encode([]uint16{uint16(e.Tag), e.Permissions})...)
		if e.Tag == acl.User || e.Tag == acl.Group {
			encoded = append(encoded, encode(e.ID)...)
		}
	}
	return encoded, err
}

func (x xattr) hash() (hash uint32) {
	for _, c := range []byte(x.name) {
		hash = bits.RotateLeft32(hash, 5) ^ uint32(c)
	}
	for word := range slices.Chunk(padTo(slices.Clone(x.value), 4), 4) {
		hash = bits.RotateLeft32(hash, 16) ^ binary.LittleEndian.Uint32(word)
	}
	return hash
}

// writeXattrs writes an inode's extended attributes in a block, and returns its number, which is zero if there are
// none. The block has the entries at its start, in the order in which the kernel searches, and the values at its end.
func (w *writer) writeXattrs(c *content, attributes []*coppicev1.Xattr) (_ uint32, err error) {
	const magic, endMarkerSize = 0xea020000, 4
	if len(attributes) == 0 {
		return 0, nil
	}
	xattrs := make([]xattr, len(attributes))
	for i, x := range attributes {
		if xattrs[i], err = newXattr(x); err != nil {
			return 0, err
		}
	}
	slices.SortFunc(xattrs, func(a, b xattr) int {
		return cmp.Or(cmp.Compare(a.prefix, b.prefix), len(a.name)-len(b.name), strings.Compare(a.name, b.name))
	})
	block, valuesStart := make([]byte, blockSize), blockSize
	entries := encode(xattrHeader{Magic: magic, References: 1, Blocks: 1})
	for _, x := range xattrs {
		valuesStart = (valuesStart - len(x.value)) &^ 3
		entry := xattrEntry{
			NameLength: uint8(len(x.name)), Prefix: x.prefix, ValueOffset: uint16(valuesStart),
			ValueLength: uint32(len(x.value)), Hash: x.hash(),
		}
		entries = padTo(slices.Concat(entries, encode(entry), []byte(x.name)), 4)
		if len(entries)+endMarkerSize > valuesStart {
			return 0, fmt.Errorf("its extended attributes do not fit in the %d bytes that ext4 allows", blockSize)
		}
		copy(block[valuesStart:], x.value)
	}
	copy(block, entries)
	return w.writeExtraBlock(c, block)
}
