package filesys

import (
	"encoding/binary"
	"math"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/disk/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

// MaxDepth is how deeply directories may nest below the root. No path that a system call takes, of 4,096 bytes,
// can be deeper. An earlier release had no limit, so a tree may be deeper already: it can then be read, moved
// up and removed, but can grow no deeper.
const MaxDepth = 2048

// ErrTooDeep refuses a change that would pass MaxDepth.
var ErrTooDeep = errs.New(errs.ErrNameTooLong,
	"folders can be nested at most %d deep; make the tree flatter", MaxDepth)

// UncheckedDepth is the depth to which AddInode may make directories, without a check or a call of NoteDepth.
// It is as deep as an object's key can reach.
const UncheckedDepth = 512

const (
	// shallowDepth is the depth up to which counting a directory's ancestors is cheaper than keeping a note.
	shallowDepth = 32
	// smallTree is the number of entries up to which a directory that moves down is simply measured.
	smallTree = 256
)

// depthNote caches depths, so that mkdir need not walk up a deep tree, nor rename through a large one. It is stored as
// an item under the root, and most trees never get one. No change is refused on the note's evidence alone, since an
// earlier release may have changed the tree without updating it.
type depthNote struct {
	// No directory is deeper than the greater of deepest and UncheckedDepth.
	deepest int64
	// dir is the parent of the last deep directory that was made, or zero. dirDepth is the depth of dir.
	dir      Ino
	dirDepth int64
}

func (v View) depthNote() (depthNote, error) {
	item, found, err := v.Tree.Get(fskey.New(Root, fskey.Depth))
	if !found {
		return depthNote{}, err
	}
	in := wire.NewReader(item.Value)
	note := depthNote{deepest: in.Size(math.MaxInt32), dir: Ino(in.Uint()), dirDepth: in.Size(MaxDepth)}
	return note, in.Finish("a note of depth")
}

// replaceDepthNote stores a note, unless it is the same as the old one.
func (t *Txn) replaceDepthNote(old, note depthNote) {
	if note.deepest <= UncheckedDepth {
		note.deepest = 0
	}
	if note == old {
		return
	}
	value := binary.AppendUvarint(nil, uint64(note.deepest))
	value = binary.AppendUvarint(value, uint64(note.dir))
	value = binary.AppendUvarint(value, uint64(note.dirDepth))
	t.Batch.Put(tree.Item{Key: fskey.New(Root, fskey.Depth), Value: value})
}

// depth returns the depth of dir. It counts ancestors until it reaches the root or the directory whose depth the note
// has, and stops counting past MaxDepth.
func (v View) depth(dir Ino, note depthNote) (depth int64, err error) {
	for ; dir != Root && dir != 0 && depth <= MaxDepth; depth++ {
		if dir == note.dir {
			return depth + note.dirDepth, nil
		}
		if dir, _, err = v.parent(dir); err != nil {
			return 0, err
		}
	}
	return depth, nil
}

// checkNewDir returns ErrTooDeep if a new directory in parent would be too deep.
func (t *Txn) checkNewDir(parent Ino) error {
	note, err := t.depthNote()
	if err != nil {
		return err
	}
	depth, err := t.depth(parent, note)
	if err == nil && depth >= MaxDepth {
		depth, err = t.depth(parent, depthNote{})
	}
	switch {
	case err != nil:
		return err
	case depth >= MaxDepth:
		return ErrTooDeep
	case depth >= shallowDepth:
		t.replaceDepthNote(note, depthNote{deepest: max(note.deepest, depth+1), dir: parent, dirDepth: depth})
	}
	return nil
}

// DepthChecker finds the directories of one tree that are deeper than MaxDepth. It is quickest when it is given inodes
// in order of number.
type DepthChecker struct {
	View
	last depthNote
}

// Check returns ErrTooDeep if an inode is a directory that is deeper than MaxDepth.
func (c *DepthChecker) Check(ino Ino) error {
	if has, err := c.Has(ino); !has {
		return err
	}
	attr, err := c.Stat(ino)
	if err != nil || !attr.IsDir() {
		return err
	}
	depth, err := c.depth(ino, c.last)
	if err == nil && depth > MaxDepth {
		return ErrTooDeep
	}
	c.last = depthNote{dir: ino, dirDepth: depth}
	return err
}

// move is an entry that goes from one directory to another.
type move struct {
	entry    DirEntry
	from, to Ino
}

// checkMoves refuses to move a directory below itself, or so far down that anything in it would be too deep.
func (t *Txn) checkMoves(moves ...move) error {
	var deepest int64
	movesDir := false
	for _, m := range moves {
		if !m.entry.IsDir() || m.from == m.to {
			continue
		}
		depth, err := t.deepestAfter(m)
		if err != nil {
			return err
		}
		deepest, movesDir = max(deepest, depth), true
	}
	if !movesDir {
		return nil
	}
	return t.NoteDepth(deepest)
}

// deepestAfter returns an upper bound on the depth of the moved directories after a move. It is zero if the move takes
// nothing deeper.
func (v View) deepestAfter(m move) (int64, error) {
	fromDepth, err := v.depthOutside(m.from, m.entry.Ino)
	if err != nil {
		return 0, err
	}
	toDepth, err := v.depthOutside(m.to, m.entry.Ino)
	if err != nil || toDepth <= fromDepth {
		return 0, err
	}
	deepest, whole, err := v.measure(m.entry.Ino, toDepth+1, smallTree)
	if whole || err != nil {
		return deepest, err
	}
	bound, err := v.DepthBound()
	bound += toDepth - fromDepth
	if bound <= MaxDepth || err != nil {
		return bound, err
	}
	deepest, _, err = v.measure(m.entry.Ino, toDepth+1, math.MaxInt)
	return deepest, err
}

// depthOutside returns the depth of dir. It fails if dir is the directory that is moving, or is below that one.
func (v View) depthOutside(dir, moving Ino) (depth int64, err error) {
	for ; dir != Root && dir != 0; depth++ {
		if dir == moving {
			return 0, errs.New(errs.ErrInvalid, "a directory cannot move below itself")
		}
		if dir, _, err = v.parent(dir); err != nil {
			return 0, err
		}
	}
	return depth, nil
}

// measure returns the depth of the deepest directory below dir, given the depth of dir itself. It returns ErrTooDeep if
// that passes MaxDepth. It gives up after the given number of entries, and whole is then false.
func (v View) measure(dir Ino, depth int64, entries int) (deepest int64, whole bool, err error) {
	deepest = depth
	err = v.Walk(dir, func(e DirEntry, below int64) bool {
		if e.IsDir() {
			deepest = max(deepest, depth+below)
		}
		entries--
		return entries > 0 && deepest <= MaxDepth
	})
	if err == nil && deepest > MaxDepth {
		err = ErrTooDeep
	}
	return deepest, entries > 0, err
}

// Walk visits each entry below dir, with its depth relative to dir, until visit returns false. It fetches nothing from
// a linked bucket.
func (v View) Walk(dir Ino, visit func(e DirEntry, depth int64) bool) error {
	type level struct {
		dir   Ino
		depth int64
	}
	more := true
	for pending := []level{{dir, 1}}; len(pending) > 0 && more; {
		at := pending[len(pending)-1]
		pending = pending[:len(pending)-1]
		err := v.ScanNames(at.dir, "", func(e DirEntry) bool {
			if e.IsDir() {
				pending = append(pending, level{e.Ino, at.depth + 1})
			}
			more = visit(e, at.depth)
			return more
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// DepthBound returns a depth that no directory exceeds, unless an earlier release made it.
func (v View) DepthBound() (int64, error) {
	note, err := v.depthNote()
	return max(note.deepest, UncheckedDepth), err
}

// NoteDepth must follow any change that moves directories, or that adds them other than by Make. The argument is an
// upper bound on the depth of those directories.
func (t *Txn) NoteDepth(deepest int64) error {
	note, err := t.depthNote()
	if err == nil {
		t.replaceDepthNote(note, depthNote{deepest: max(note.deepest, deepest)})
	}
	return err
}
