package ext4

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"math"
	"slices"
	"syscall"
)

// This file writes what describes the whole file system: its journal, its groups and its superblock.

// superblock is the start of struct ext4_super_block.
type superblock struct {
	Inodes, Blocks, _, FreeBlocks, FreeInodes, _ uint32
	LogBlockSize, LogClusterSize                 uint32
	BlocksPerGroup, ClustersPerGroup             uint32
	InodesPerGroup, _, Written                   uint32
	_, MaxMounts, Magic, State, OnErrors, _      uint16
	Checked, _, _, Revision, _, FirstIno         uint32
	InodeSize, Group                             uint16
	Compatible, Incompatible, ReadOnlyCompatible uint32
	UUID                                         [16]byte
	_                                            [104]byte
	JournalIno, _, _                             uint32
	HashSeed                                     [16]byte
	HashVersion, JournalBackupType               uint8
	_                                            uint16
	MountOptions, _, Created                     uint32
	JournalMap                                   [60]byte
	_, JournalSize, _, _, _                      uint32
	MinInodeExtraSize, WantedInodeExtraSize      uint16
	Flags                                        uint32
}

// These are the features, by the names that mkfs.ext4 gives them, and the field that each is in.
const (
	hasJournal, extAttr, dirIndex = 0x4, 0x8, 0x20 // Compatible
	filetype, extents             = 0x2, 0x40      // Incompatible

	sparseSuper, largeFile, hugeFile, uninitBG, dirNlink, extraIsize = 0x1, 0x2, 0x8, 0x10, 0x20, 0x40
)

// groupDescriptor is struct ext4_group_desc, without the checksum that ends it.
type groupDescriptor struct {
	BlockBitmap, InodeBitmap, InodeTable       uint32
	FreeBlocks, FreeInodes, Directories, Flags uint16
	_                                          [8]byte
	NeverUsedInodes                            uint16
}

// These are a group's flags. The kernel works out a bitmap that is marked as not written.
const inodeBitmapUnwritten, blockBitmapUnwritten, inodeTableZeroed = 0x1, 0x2, 0x4

// journalSuperblock is the start of journal_superblock_t, which is big-endian.
type journalSuperblock struct {
	Magic, Type, _, BlockSize, Blocks, FirstBlock, Sequence uint32
	_                                                       [5]uint32
	UUID                                                    [16]byte
	Users                                                   uint32
}

func randomID() (id [16]byte) {
	_, _ = rand.Read(id[:]) // It never fails.
	return id
}

// writeJournal writes an empty journal, and returns its inode, or nil if the disk is too small for one.
func (w *writer) writeJournal() (*diskInode, error) {
	const magic, superblockV2 = 0xc03b3998, 4
	blocks := w.journalBlocks()
	if blocks == 0 {
		return nil, nil
	}
	var c content
	for c.blocks < int64(blocks) {
		if _, _, err := w.extend(&c, c.blocks, int64(blocks)-c.blocks); err != nil {
			return nil, err
		}
	}
	start, err := binary.Append(nil, binary.BigEndian, journalSuperblock{
		Magic: magic, Type: superblockV2, BlockSize: blockSize, Blocks: blocks, FirstBlock: 1, Sequence: 1,
		UUID: w.uuid, Users: 1,
	})
	if err != nil {
		return nil, err
	}
	if err := w.writeBlocks(c.extents[0].Start, start); err != nil {
		return nil, err
	}
	journal := &diskInode{Mode: syscall.S_IFREG | 0o600, Links: 1, Flags: hasExtentsFlag}
	return journal, w.finishInode(journalIno, journal, &c, int64(blocks)*blockSize)
}

func (w *writer) newSuperblock(journal *diskInode) superblock {
	const (
		magic, clean, remountReadOnly, dynamicRevision = 0xef53, 1, 2, 1
		halfMD4, unsignedHash                          = 1, 0x2
		userXattrsAndACLs                              = 0xc
		log4KiB                                        = 2
	)
	now, inodes := uint32(w.now.Unix()), w.inodesPerGroup*uint32(len(w.groups))
	s := superblock{
		Magic: magic, Revision: dynamicRevision, UUID: w.uuid, State: clean, OnErrors: remountReadOnly,
		Blocks: w.blocks, BlocksPerGroup: blocksPerGroup, ClustersPerGroup: blocksPerGroup,
		LogBlockSize: log4KiB, LogClusterSize: log4KiB,
		Inodes: inodes, FreeInodes: inodes - w.lastIno(), InodesPerGroup: w.inodesPerGroup, FirstIno: firstFreeIno,
		InodeSize: inodeSize, MinInodeExtraSize: inodeExtraSize, WantedInodeExtraSize: inodeExtraSize,
		Created: now, Written: now, Checked: now, MaxMounts: math.MaxUint16, MountOptions: userXattrsAndACLs,
		HashSeed: randomID(), HashVersion: halfMD4, Flags: unsignedHash,
		Compatible: extAttr | dirIndex, Incompatible: filetype | extents,
		ReadOnlyCompatible: sparseSuper | largeFile | hugeFile | uninitBG | dirNlink | extraIsize,
	}
	for _, g := range w.groups {
		s.FreeBlocks += g.length - g.used
	}
	if journal != nil {
		s.Compatible |= hasJournal
		s.JournalIno, s.JournalBackupType, s.JournalMap, s.JournalSize = journalIno, 1, journal.Map, journal.SizeLow
	}
	return s
}

// writeGroups writes each group's bitmaps and inodes, and every copy of the superblock and the descriptors.
func (w *writer) writeGroups(journal *diskInode) error {
	var descriptors []byte
	for i := range w.groups {
		d, err := w.writeGroup(i)
		if err != nil {
			return err
		}
		checksum := crc16(slices.Concat(w.uuid[:], encode(uint32(i)), encode(d)))
		descriptors = append(append(descriptors, encode(d)...), encode(checksum)...)
	}
	super := w.newSuperblock(journal)
	for i, g := range w.groups {
		if !hasSuperblock(uint32(i)) {
			continue
		}
		super.Group = uint16(min(i, math.MaxUint16))
		block := encode(super)
		if i == 0 {
			const bootSectorsSize = 1024
			block = append(make([]byte, bootSectorsSize), block...)
		}
		if err := w.writeBlocks(g.start, append(padTo(block, blockSize), descriptors...)); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) writeGroup(i int) (groupDescriptor, error) {
	g, tableSize := &w.groups[i], int(w.inodesPerGroup)*inodeSize
	table := w.inodeTable[min(i*tableSize, len(w.inodeTable)):min((i+1)*tableSize, len(w.inodeTable))]
	inodes := uint32(len(table) / inodeSize)
	d := groupDescriptor{
		BlockBitmap: g.blockBitmap, InodeBitmap: g.inodeBitmap(), InodeTable: g.inodeTable(), Flags: inodeTableZeroed,
		FreeBlocks: uint16(g.length - g.used), Directories: g.directories,
		FreeInodes: uint16(w.inodesPerGroup - inodes), NeverUsedInodes: uint16(w.inodesPerGroup - inodes),
	}
	if inodes == 0 && i > w.current && i < len(w.groups)-1 { // The last group must always have its bitmap.
		d.Flags |= blockBitmapUnwritten
	} else if err := w.writeBlocks(g.blockBitmap, bitmap(g.used, g.length)); err != nil {
		return d, err
	}
	if inodes == 0 {
		d.Flags |= inodeBitmapUnwritten
		return d, nil
	}
	return d, w.writeBlocks(g.inodeBitmap(), append(bitmap(inodes, w.inodesPerGroup), table...))
}

// bitmap returns a block in which the bits from used up to length are clear, and the rest are set.
func bitmap(used, length uint32) []byte {
	block := bytes.Repeat([]byte{0xff}, blockSize)
	for bit := used; bit < length; bit++ {
		block[bit/8] &^= 1 << (bit % 8)
	}
	return block
}

// crc16 is the checksum of a group descriptor, which is CRC-16/MODBUS.
func crc16(data []byte) uint16 {
	const reversedPolynomial = 0xa001
	crc := uint16(math.MaxUint16)
	for _, b := range data {
		crc ^= uint16(b)
		for range 8 {
			crc = crc>>1 ^ crc&1*reversedPolynomial
		}
	}
	return crc
}
