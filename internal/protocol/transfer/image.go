package transfer

import (
	"encoding/binary"
	"fmt"
)

const extFormat = "file system"

// requireWholeImage refuses a raw image that is shorter than its own partition table or file system says.
// Head is the start of the image. Any other content has no end that could be checked.
func requireWholeImage(name string, head []byte, size int64) error {
	what, declared := declaredSize(head)
	if declared <= uint64(size) {
		return nil
	}
	return fmt.Errorf("%s is cut short: it has %d bytes, and its %s needs %d; copy it again, or if only unused "+
		"space was cut, extend it with: truncate -s %[4]d %[1]s", name, size, what, declared)
}

func declaredSize(head []byte) (what string, size uint64) {
	const (
		sectorSize = 512
		// Offsets in a GPT header, which is the second sector.
		gptBackupSector = 32
		// Offsets in the superblock of ext2, ext3 or ext4.
		superblockAt, superblockSize                = 1024, 1024
		blocksLow, logBlockSize, magic, revision    = 0x04, 0x18, 0x38, 0x4c
		incompatibleFeatures, blocksHigh            = 0x60, 0x150
		extMagic, feature64Bit, largestLogBlockSize = 0xef53, 0x80, 6
	)
	if len(head) < superblockAt+superblockSize {
		return "", 0
	}
	numbers := binary.LittleEndian
	if gpt := head[sectorSize:]; string(gpt[:8]) == "EFI PART" {
		return "partition table", (numbers.Uint64(gpt[gptBackupSector:]) + 1) * sectorSize
	}
	super := head[superblockAt:]
	shift := numbers.Uint32(super[logBlockSize:])
	isExt := numbers.Uint16(super[magic:]) == extMagic && numbers.Uint32(super[revision:]) <= 1
	if !isExt || shift > largestLogBlockSize {
		return "", 0
	}
	blocks := uint64(numbers.Uint32(super[blocksLow:]))
	if numbers.Uint32(super[incompatibleFeatures:])&feature64Bit != 0 {
		blocks |= uint64(numbers.Uint32(super[blocksHigh:])) << 32
	}
	return extFormat, blocks * (1024 << shift)
}
