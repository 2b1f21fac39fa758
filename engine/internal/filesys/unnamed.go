package filesys

import "github.com/coppicefs/coppice/engine/internal/tree"

// Besides its files, a tree may hold things that no path leads to: kept versions, delete markers, uploads, files that
// were deleted while they were open, and what it once knew of a linked bucket. Each of them has an item under inode 0.

// HasUnnamed reports whether the tree holds anything that no path leads to.
func (v View) HasUnnamed() (found bool, err error) {
	err = v.Tree.Scan(key(0, 0), key(Root, 0), func(tree.Item) bool {
		found = true
		return false
	})
	return found, err
}

// DropUnnamed destroys up to limit of the things that no path leads to, even locked versions, and leaves every file as
// it is. It reports whether there may be more.
func (t *Txn) DropUnnamed(limit int) (more bool, err error) {
	var broken error
	err = t.Tree.Scan(key(0, 0), key(Root, 0), func(item tree.Item) bool {
		var ino Ino
		switch kindOf(item.Key) {
		case kindOrphan:
			ino = Ino(number(item.Key, 0))
			t.Totals.Orphans--
		case kindUpload:
			ino = uploadInode(item)
		case kindVersion:
			var ver version
			ver, broken = decodeVersion(item)
			ino = ver.ino
		}
		if ino != 0 {
			t.destroy(&inode{Attr: Attr{Ino: ino}})
		}
		t.batch.Delete(item.Key)
		limit--
		return broken == nil && limit > 0
	})
	if err != nil {
		return false, err
	}
	return limit == 0, broken
}
