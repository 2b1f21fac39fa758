package ext4

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

// inode is a node of the tree, with what the file system adds to it.
type inode struct {
	*transfer.Node
	number uint32
	links  int
	parent uint32 // of a directory; it is set when that parent is written
	path   string // for errors
}

// diskInode is struct ext4_inode.
type diskInode struct {
	Mode, UIDLow                               uint16
	SizeLow, Accessed, Changed, Modified, _    uint32
	GIDLow, Links                              uint16
	SectorsLow, Flags, _                       uint32
	Map                                        [60]byte // an extent tree's root, a short target, or a device
	_, XattrBlock, SizeHigh, _                 uint32
	SectorsHigh, _, UIDHigh, GIDHigh, _, _     uint16
	ExtraSize, _                               uint16
	ChangedExtra, ModifiedExtra, AccessedExtra uint32
	Created, CreatedExtra, _, _                uint32
}

const (
	inodeExtraSize = 32
	hasExtentsFlag = 0x80000
	maxLinks       = 65000
	sectorSize     = 512
)

// direntTypes has the number that a directory entry gives each type of file.
var direntTypes = map[uint32]uint8{
	syscall.S_IFREG: 1, syscall.S_IFDIR: 2, syscall.S_IFCHR: 3, syscall.S_IFBLK: 4, syscall.S_IFIFO: 5,
	syscall.S_IFSOCK: 6, syscall.S_IFLNK: 7,
}

// encodeTime returns the low bits of a time's seconds, and a word with two more bits and the nanoseconds.
func encodeTime(t time.Time) (low, extra uint32) {
	seconds := min(max(t.Unix(), math.MinInt32), math.MaxInt32+3<<32)
	return uint32(seconds), uint32((seconds-int64(int32(seconds)))>>32) | uint32(t.Nanosecond())<<2
}

func (w *writer) writeInode(ino *inode) error {
	attrs := ino.Attrs
	d := diskInode{
		Mode: uint16(attrs.GetMode()), UIDLow: uint16(attrs.GetUid()), UIDHigh: uint16(attrs.GetUid() >> 16),
		GIDLow: uint16(attrs.GetGid()), GIDHigh: uint16(attrs.GetGid() >> 16),
	}
	d.Modified, d.ModifiedExtra = encodeTime(attrs.GetModified().AsTime())
	var c content
	var size int64
	var err error
	switch target := attrs.GetTarget(); ino.Type() {
	case syscall.S_IFREG:
		size, d.Flags = attrs.GetSize(), hasExtentsFlag
		err = w.writeFile(&c, ino)
	case syscall.S_IFDIR:
		entries := w.directoryBlocks(ino)
		size, d.Flags = int64(len(entries)), hasExtentsFlag
		err = w.writeData(&c, bytes.NewReader(entries), 0, size)
	case syscall.S_IFLNK:
		size = int64(len(target))
		if size == 0 || size >= blockSize {
			return fmt.Errorf("a symbolic link's target must have 1 to %d bytes", blockSize-1)
		}
		if copy(d.Map[:], target) == len(d.Map) {
			d.Flags = hasExtentsFlag
			err = w.writeData(&c, bytes.NewReader(target), 0, size)
		}
	case syscall.S_IFCHR, syscall.S_IFBLK:
		field := d.Map[:4]
		if attrs.GetDevice() > math.MaxUint16 {
			field = d.Map[4:]
		}
		binary.LittleEndian.PutUint32(field, attrs.GetDevice())
	}
	if err != nil {
		return err
	}
	if ino.links > maxLinks {
		if ino.Type() != syscall.S_IFDIR {
			return fmt.Errorf("it has %d names, and ext4 allows %d", ino.links, maxLinks)
		}
		ino.links = 1 // For a directory, this means too many to count.
	}
	d.Links = uint16(ino.links)
	if d.XattrBlock, err = w.writeXattrs(&c, attrs.GetXattrs()); err != nil {
		return err
	}
	return w.finishInode(ino.number, &d, &c, size)
}

func (w *writer) writeFile(c *content, ino *inode) error {
	if ino.Attrs.GetSize() > maxSize {
		return errors.New("a file in ext4 must be smaller than 16 TiB")
	}
	return w.tree.ReadData(ino.Node, func(data io.Reader, offset, length int64) error {
		return w.writeData(c, data, offset, length)
	})
}

// finishInode fills in what follows from an inode's content, and puts the inode in the table.
func (w *writer) finishInode(number uint32, d *diskInode, c *content, size int64) (err error) {
	if d.Flags&hasExtentsFlag != 0 {
		if d.Map, err = w.writeExtentTree(c); err != nil {
			return err
		}
	}
	sectors := c.blocks * (blockSize / sectorSize)
	d.SectorsLow, d.SectorsHigh = uint32(sectors), uint16(sectors>>32)
	d.SizeLow, d.SizeHigh, d.ExtraSize = uint32(size), uint32(size>>32), inodeExtraSize
	d.Accessed, d.AccessedExtra = encodeTime(w.now)
	d.Changed, d.ChangedExtra = encodeTime(w.now)
	d.Created, d.CreatedExtra = encodeTime(w.now)
	copy(w.inodeTable[int(number-1)*inodeSize:], encode(d))
	return nil
}

// directoryBlocks returns a directory's entries, and counts the links that it has as a directory.
func (w *writer) directoryBlocks(dir *inode) (blocks []byte) {
	type dirent struct {
		Ino              uint32
		Length           uint16
		NameLength, Type uint8
	}
	const headerSize, lengthOffset = 8, 4
	var last int // the offset of the last entry
	fillBlock := func() {
		blocks = padTo(blocks, blockSize)
		binary.LittleEndian.PutUint16(blocks[last+lengthOffset:], uint16(len(blocks)-last))
	}
	add := func(name string, number, fileType uint32) {
		length := (headerSize + len(name) + 3) &^ 3
		if len(blocks)%blockSize+length > blockSize {
			fillBlock()
		}
		last = len(blocks)
		blocks = append(blocks, encode(dirent{number, uint16(length), uint8(len(name)), direntTypes[fileType]})...)
		blocks = padTo(append(blocks, name...), 4)
	}
	add(".", dir.number, syscall.S_IFDIR)
	add("..", dir.parent, syscall.S_IFDIR)
	dir.links = 2
	for _, name := range dir.Names() {
		child := w.byNode[dir.Child(name)]
		add(name, child.number, child.Type())
		if child.Type() == syscall.S_IFDIR {
			child.parent = dir.number
			dir.links++
		}
	}
	fillBlock()
	return blocks
}

// padTo appends zeros up to a multiple of a length.
func padTo(b []byte, multiple int) []byte {
	return append(b, make([]byte, (multiple-len(b)%multiple)%multiple)...)
}
