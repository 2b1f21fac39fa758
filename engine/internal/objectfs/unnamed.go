package objectfs

import (
	"bytes"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Besides its files, a tree may hold things that no path leads to: kept versions, delete markers, uploads, files that
// were deleted while they were open, and what it once knew of a linked bucket. Each has an item under inode 0.

// hiddenInode returns the inode of the version or upload that an item stands for, or zero.
func hiddenInode(item tree.Item) (vfs.Ino, error) {
	switch fskey.KindOf(item.Key) {
	case fskey.Upload:
		return uploadInode(item), nil
	case fskey.Version:
		ver, err := decodeVersion(item)
		return ver.ino, err
	}
	return 0, nil
}

// HiddenInode is for filesys.Change. It refuses a version or an upload whose key would lead a listing astray.
func HiddenInode(item tree.Item) (vfs.Ino, error) {
	objectKey, n := fskey.CutSeries(item.Key)
	if CheckKey(objectKey) != nil || !bytes.Equal(item.Key, fskey.Series(fskey.KindOf(item.Key), objectKey, n)) {
		return 0, errs.New(errs.ErrDamaged, "a version or an upload has the impossible key %.200q", objectKey)
	}
	return hiddenInode(item)
}

// HasUnnamed reports whether a tree holds anything that no path leads to.
func HasUnnamed(v filesys.View) (bool, error) {
	return v.HasAny(fskey.New(0, 0), fskey.New(vfs.Root, 0))
}

// DropUnnamed destroys up to limit of the things that no path leads to, even locked versions, and leaves every file as
// it is. It reports whether there may be more.
func DropUnnamed(t *filesys.Txn, limit int) (more bool, err error) {
	err = t.Scan(fskey.New(0, 0), fskey.New(vfs.Root, 0), func(item tree.Item) (bool, error) {
		ino, err := hiddenInode(item)
		if err != nil {
			return false, err
		}
		if fskey.KindOf(item.Key) == fskey.Orphan {
			ino = vfs.Ino(fskey.Number(item.Key, 0))
			t.Totals.Orphans--
		}
		if ino != 0 {
			t.Destroy(ino)
		}
		t.Batch.Delete(item.Key)
		limit--
		return limit > 0, nil
	})
	return limit == 0, err
}
