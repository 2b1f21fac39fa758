package ext4

const (
	blocksPerGroup    = 8 * blockSize // as many as one block of a bitmap covers
	maxInodesPerGroup = 8 * blockSize
	inodeSize         = 256
	inodesPerBlock    = blockSize / inodeSize
	descriptorSize    = 32
	// blocksPerInode gives as many inodes as mkfs.ext4 does.
	blocksPerInode = 4
)

// layout divides a disk into block groups, and hands out their blocks. A group starts with a copy of the superblock and
// the group descriptors, if it has one. Then come its block bitmap, its inode bitmap, its inode table and its data.
type layout struct {
	blocks           uint32
	inodesPerGroup   uint32
	descriptorBlocks uint32
	groups           []group
	current          int // the first group that may have a free block
}

type group struct {
	start, length uint32 // in blocks
	blockBitmap   uint32
	used          uint32 // how many of its blocks are used
	directories   uint16
}

func (g *group) inodeBitmap() uint32 { return g.blockBitmap + 1 }
func (g *group) inodeTable() uint32  { return g.blockBitmap + 2 }

// newLayout lays out a disk with room for at least some inodes, and reports whether that fits.
func newLayout(size int64, inodes uint32) (_ *layout, fits bool) {
	const minDataBlocks = 64
	blocks := size / blockSize
	if blocks == 0 {
		return nil, false
	}
	groups := (blocks + blocksPerGroup - 1) / blocksPerGroup
	wanted := max(blocks/blocksPerInode, 2*int64(inodes))
	perGroup := min((wanted/groups/inodesPerBlock+1)*inodesPerBlock, maxInodesPerGroup)
	l := &layout{
		blocks: uint32(blocks), inodesPerGroup: uint32(perGroup),
		descriptorBlocks: uint32(blocksFor(groups * descriptorSize)),
	}
	for i := range uint32(groups) {
		g := group{start: i * blocksPerGroup, blockBitmap: i * blocksPerGroup}
		g.length = min(blocksPerGroup, l.blocks-g.start)
		if hasSuperblock(i) {
			g.blockBitmap += 1 + l.descriptorBlocks
		}
		g.used = g.inodeTable() + l.inodesPerGroup/inodesPerBlock - g.start
		if g.used+minDataBlocks > g.length { // The last group is too short to be of use.
			return newLayout(int64(g.start)*blockSize, inodes)
		}
		l.groups = append(l.groups, g)
	}
	return l, int64(inodes) <= groups*perGroup
}

// hasSuperblock reports whether a group has a copy of the superblock. The first one does, and so do the powers of 3, 5
// and 7.
func hasSuperblock(group uint32) bool {
	for _, base := range []uint32{3, 5, 7} {
		power := uint32(1)
		for power < group {
			power *= base
		}
		if power == group {
			return true
		}
	}
	return group == 0
}

// allocate returns a run of up to wanted free blocks, which is empty if the disk is full.
func (l *layout) allocate(wanted int64) (start, length uint32) {
	for ; l.current < len(l.groups); l.current++ {
		if g := &l.groups[l.current]; g.used < g.length {
			start, length = g.start+g.used, uint32(min(wanted, int64(g.length-g.used)))
			g.used += length
			return start, length
		}
	}
	return 0, 0
}

// journalBlocks returns the length of the journal, which is zero on a disk that is too small for one. It is at most
// 64 MiB, since every block of a journal is stored sooner or later.
func (l *layout) journalBlocks() uint32 {
	const least, most = 1024, 16384
	if l.blocks < 2*least {
		return 0
	}
	return min(max(l.blocks/64, least), most)
}
