package ext4

import (
	"encoding/binary"
	"io"
	"slices"
)

// extent maps a run of a file's blocks. It is never longer than the 32,768 blocks that the format allows, since the
// free blocks of two groups never touch.
type extent struct {
	FileBlock uint32
	Length    uint16
	_         uint16
	Start     uint32
}

// extentIndex points to a node of an extent tree.
type extentIndex struct {
	FileBlock, Node uint32
	_               uint32
}

type extentHeader struct {
	Magic, Entries, MaxEntries, Depth uint16
	_                                 uint32
}

const (
	extentMagic     = 0xf30a
	extentEntrySize = 12 // of an extent, an index and a header alike
	entriesInInode  = 4
	entriesInBlock  = blockSize/extentEntrySize - 1
)

// content is the blocks that an inode has been given.
type content struct {
	extents []extent
	blocks  int64 // including those of the extent tree and of the attributes
}

// encode returns a structure as the disk has it.
func encode(structure any) []byte {
	encoded, err := binary.Append(nil, binary.LittleEndian, structure)
	if err != nil {
		panic(err) // It has a field with no fixed size.
	}
	return encoded
}

// extend gives a file up to wanted blocks at fileBlock, which is after all that it has.
func (w *writer) extend(c *content, fileBlock, wanted int64) (start, length uint32, err error) {
	start, length = w.allocate(wanted)
	if length == 0 {
		return 0, 0, w.tooSmall()
	}
	c.blocks += int64(length)
	if len(c.extents) > 0 {
		last := &c.extents[len(c.extents)-1]
		if last.Start+uint32(last.Length) == start && int64(last.FileBlock)+int64(last.Length) == fileBlock {
			last.Length += uint16(length)
			return start, length, nil
		}
	}
	c.extents = append(c.extents, extent{FileBlock: uint32(fileBlock), Length: uint16(length), Start: start})
	return start, length, nil
}

// writeData adds length bytes to a file, at an offset that is after all its data so far.
func (w *writer) writeData(c *content, data io.Reader, offset, length int64) error {
	for end := offset + length; offset < end; {
		start, blocks, err := w.blocksAt(c, offset/blockSize, blocksFor(end)-offset/blockSize)
		if err != nil {
			return err
		}
		skipped := offset % blockSize
		part := w.buf[:min(end-offset, int64(blocks)*blockSize-skipped)]
		if _, err := io.ReadFull(data, part); err != nil {
			return err
		}
		if _, err := w.disk.WriteAt(part, int64(start)*blockSize+skipped); err != nil {
			return err
		}
		offset += int64(len(part))
	}
	return nil
}

// blocksAt returns blocks for a file's data, no more than the buffer holds. Two runs of data may share a block, if the
// hole between them is small.
func (w *writer) blocksAt(c *content, fileBlock, wanted int64) (start, length uint32, err error) {
	if len(c.extents) > 0 {
		if last := c.extents[len(c.extents)-1]; int64(last.FileBlock)+int64(last.Length) > fileBlock {
			return last.Start + uint32(last.Length) - 1, 1, nil
		}
	}
	return w.extend(c, fileBlock, min(wanted, int64(len(w.buf)/blockSize)))
}

// writeExtraBlock writes a block that belongs to an inode, but is not part of its data.
func (w *writer) writeExtraBlock(c *content, data []byte) (uint32, error) {
	block, length := w.allocate(1)
	if length == 0 {
		return 0, w.tooSmall()
	}
	c.blocks++
	return block, w.writeBlocks(block, data)
}

// writeExtentTree writes a file's extent tree from the leaves up, and returns its root, which belongs in the inode.
func (w *writer) writeExtentTree(c *content) (root [60]byte, err error) {
	node := func(entries []byte, maxEntries, depth uint16) []byte {
		count := uint16(len(entries) / extentEntrySize)
		header := extentHeader{Magic: extentMagic, Entries: count, MaxEntries: maxEntries, Depth: depth}
		return append(encode(header), entries...)
	}
	entries, depth := encode(c.extents), uint16(0)
	for ; len(entries) > entriesInInode*extentEntrySize; depth++ {
		var indexes []extentIndex
		for part := range slices.Chunk(entries, entriesInBlock*extentEntrySize) {
			block, err := w.writeExtraBlock(c, node(part, entriesInBlock, depth))
			if err != nil {
				return root, err
			}
			// Both kinds of entry start with their first block in the file.
			indexes = append(indexes, extentIndex{FileBlock: binary.LittleEndian.Uint32(part), Node: block})
		}
		entries = encode(indexes)
	}
	copy(root[:], node(entries, entriesInInode, depth))
	return root, nil
}
