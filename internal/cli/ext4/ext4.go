// Package ext4 writes a tree of files as a new ext4 file system.
//
// Unlike mkfs.ext4 -d, it needs neither root nor a copy of the files on the host, so it keeps owners and devices for
// any user. It writes to a destination that starts as zeros, and writes no block that can stay so. The kernel is told
// that the inode tables are zeroed, so it never fills them in.
//
// Blocks are handed out in order and never freed, so the used blocks of a group are always its first ones, and the same
// goes for inodes. Directories have no hash index, as with mkfs.ext4 -d. The kernel's Documentation/filesystems/ext4
// describes the format.
package ext4

import (
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

const (
	blockSize = 4 << 10
	// defaultFreeBytes is about how much is free in a file system whose size was not given.
	defaultFreeBytes = 8 << 30
	// maxSize is what block numbers of 32 bits can address.
	maxSize = (1<<32 - 1) * blockSize
)

// These inodes have fixed numbers.
const rootIno, journalIno, firstFreeIno = 2, 8, 11

// Plan is a file system that is ready to be written.
type Plan struct {
	// Size is the size of the disk for it.
	Size int64

	tree   *transfer.Tree
	inodes []*inode // those of the tree, in order of number
	byNode map[*transfer.Node]*inode
}

// NewPlan plans a file system for a tree, on a disk of size bytes. If that is zero, it chooses a size. It adds
// lost+found to the tree.
func NewPlan(tree *transfer.Tree, size int64) (*Plan, error) {
	if err := addLostAndFound(tree); err != nil {
		return nil, err
	}
	p := &Plan{Size: size, tree: tree, byNode: map[*transfer.Node]*inode{}}
	if err := tree.Walk(p.addName); err != nil {
		return nil, err
	}
	if size == 0 {
		const gib = 1 << 30
		content := p.contentSize()
		p.Size = (content + content/16 + defaultFreeBytes + gib - 1) / gib * gib
	}
	if p.Size > maxSize {
		return nil, fmt.Errorf("an ext4 root disk must be smaller than 16 TiB, and %s was asked for", bytesText(p.Size))
	}
	if _, fits := newLayout(p.Size, p.lastIno()); !fits || tree.DataSize() > p.Size {
		return nil, p.tooSmall()
	}
	return p, nil
}

func bytesText(n int64) string { return humanize.IBytes(uint64(n)) }

// contentSize estimates the space that the files take, with a block of overhead for each.
func (p *Plan) contentSize() int64 { return p.tree.DataSize() + int64(len(p.inodes))*blockSize }

func (p *Plan) tooSmall() error {
	return fmt.Errorf("a disk of %s is too small for an ext4 with these files, which take about %s; give a larger size",
		bytesText(p.Size), bytesText(p.contentSize()))
}

func (p *Plan) lastIno() uint32 { return p.inodes[len(p.inodes)-1].number }

// addLostAndFound adds the directory that e2fsck expects.
func addLostAndFound(tree *transfer.Tree) error {
	const name = "lost+found"
	if existing := tree.Root.Child(name); existing != nil {
		if existing.Type() != syscall.S_IFDIR {
			return fmt.Errorf("%q must be a directory in ext4", name)
		}
		return nil
	}
	entry := &coppicev1.Entry{Path: []byte(name), Mode: syscall.S_IFDIR | 0o700, Modified: timestamppb.Now()}
	return tree.Add(func(put transfer.Sink) error { return put(&coppicev1.Piece{Entry: entry}) })
}

// addName numbers a node when it is first seen, and counts its links.
func (p *Plan) addName(name, first string, n *transfer.Node) error {
	if name == first {
		number := uint32(rootIno)
		if len(p.inodes) > 0 {
			number = max(firstFreeIno, p.lastIno()+1)
		}
		p.byNode[n] = &inode{Node: n, number: number, parent: number, path: name}
		p.inodes = append(p.inodes, p.byNode[n])
	}
	p.byNode[n].links++
	return nil
}

// Write writes the file system to a disk that holds only zeros.
func (p *Plan) Write(disk io.WriterAt) error {
	l, _ := newLayout(p.Size, p.lastIno())
	w := &writer{Plan: p, layout: l, disk: disk, now: time.Now(), uuid: randomID()}
	w.inodeTable = make([]byte, int(p.lastIno())*inodeSize)
	w.buf = make([]byte, 256*blockSize)
	journal, err := w.writeJournal()
	if err != nil {
		return err
	}
	for _, ino := range p.inodes {
		if err := w.writeInode(ino); err != nil {
			return fmt.Errorf("%.500q: %w", ino.path, err)
		}
		if ino.Type() == syscall.S_IFDIR {
			w.groups[(ino.number-1)/w.inodesPerGroup].directories++
		}
	}
	return w.writeGroups(journal)
}

// writer is the state of one Write.
type writer struct {
	*Plan
	*layout
	disk       io.WriterAt
	now        time.Time
	uuid       [16]byte
	inodeTable []byte // every inode that is in use, starting with number 1
	buf        []byte
}

func (w *writer) writeBlocks(block uint32, data []byte) error {
	_, err := w.disk.WriteAt(data, int64(block)*blockSize)
	return err
}

func blocksFor(bytes int64) int64 { return (bytes + blockSize - 1) / blockSize }
