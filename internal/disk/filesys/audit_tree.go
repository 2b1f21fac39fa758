package filesys

import (
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file holds the rules for a tree as a whole. Each costs a few lookups, or one for each level of a directory.

// depthOf returns a directory's depth, and requires that its parents lead to the root. No depth is too great, since
// an earlier release had no limit.
func (a *Audit) depthOf(dir Ino) int64 {
	const onTheWay = -1
	var below []Ino
	depth, known := a.depths[dir]
	for at := dir; !known && a.fault == nil; depth, known = a.depths[at] {
		below, a.depths[at] = append(below, at), onTheWay
		above, _, err := a.after.parent(at)
		a.fail(err)
		at = above // Inode 0, which stands for no parent, has none either. So it ends the way as a cycle does.
	}
	if depth == onTheWay {
		a.fail(errs.New(errs.ErrDamaged, "inode %d is a directory that cannot be reached from the root", dir))
	}
	for _, at := range slices.Backward(below) {
		depth++
		a.depths[at] = depth
	}
	return depth
}

func (a *Audit) checkRoot() {
	root := a.load(a.after, Root)
	a.require(root.IsDir() && root.Links > 0, "the tree has no root directory")
}

func (a *Audit) checkTotals() {
	before, after := a.change.BeforeTotals, a.change.AfterTotals
	a.require(after.Inodes == before.Inodes+a.newInodes, "the catalog's count of inodes is wrong")
	a.require(after.Orphans == before.Orphans+a.newOrphans, "the catalog's count of orphans is wrong")
	inRange := after.NextIno <= maxCounter && after.Imported <= importsPerCheckpoint
	a.require(inRange && !a.hasAny(fskey.New(after.NextIno, 0), fskey.New(firstImported, 0)),
		"the catalog's next inode number is wrong")
}

// checkDepthNote refuses a note that would let a directory be made deeper than MaxDepth.
//
// It leaves the note's bound on all depths alone. A tree from an earlier release may pass that bound with or without a
// note, so no reader relies on it.
func (a *Audit) checkDepthNote() {
	note, err := a.after.depthNote()
	a.fail(err)
	if note.dir == 0 || err != nil {
		return
	}
	if dir := a.load(a.after, note.dir); dir.IsDir() && dir.Links > 0 {
		a.require(note.dirDepth >= a.depthOf(note.dir), "the note of depth understates a directory's depth")
	}
	a.require(note.dir < a.change.AfterTotals.NextIno || note.dir >= firstImported,
		"the note of depth is about a directory that has not been made yet")
}

// checkImage requires a block disk to hold its image, and nothing else.
func (a *Audit) checkImage() {
	if !a.change.Fixed {
		return
	}
	entry, err := a.after.Entry(Root, vfs.ImageName)
	a.fail(err)
	image := a.load(a.after, ImageIno)
	a.require(entry.Ino == ImageIno && entry.Type == syscall.S_IFREG, "the block disk has no image")
	a.require(image.Size == a.change.ImageSize, "the block disk's image has the wrong size")
	alone := a.change.AfterTotals.Inodes == 2 && image.Links == 1 && !a.hasAny(fskey.New(0, 0), fskey.New(Root, 0))
	a.require(alone, "the block disk holds more than its image")
}
