package filesys

import (
	"encoding/binary"
	"time"

	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/engine/internal/wire"
)

// A merge gives the files that it changes its own time, so that build tools see them as new. Each also keeps the
// time that it had in the source, by which diffs and later merges know that nobody has touched it since:
//
//	stamp original          each as signed seconds, then nanoseconds
//
// Whatever sets the modification time afterwards outdates that item, since the stamp then no longer matches.

// Stamp gives a file a merge's time in place of its original one. It keeps its ETag, since its bytes stay.
func (t *Txn) Stamp(ino Ino, stamp, original time.Time) error {
	n, err := t.edit(ino)
	if err != nil {
		return err
	}
	n.Modified = stamp
	t.batch.Put(tree.Item{Key: key(ino, kindStamp), Value: appendTime(appendTime(nil, stamp), original)})
	return nil
}

// OriginalTime returns the modification time that a file would have if no merge had stamped it.
func (v View) OriginalTime(file Attr) (time.Time, error) {
	item, found, err := v.Tree.Get(key(file.Ino, kindStamp))
	if !found {
		return file.Modified, err
	}
	in := wire.NewReader(item.Value)
	stamp, original := readTime(&in), readTime(&in)
	if !stamp.Equal(file.Modified) {
		original = file.Modified
	}
	return original, in.Finish("a merge's stamp")
}

// OnlyStamped reports whether a key that differs from an older tree's does so only because of Stamp.
func (v View) OnlyStamped(older View, k []byte) (bool, error) {
	if kindOf(k) != kindInode {
		return kindOf(k) == kindStamp, nil
	}
	var was, is inode
	for _, side := range []struct {
		View
		*inode
	}{{older, &was}, {v, &is}} {
		if has, err := side.Has(Owner(k)); !has {
			return false, err
		}
		err := side.load(Owner(k), side.inode)
		if err == nil {
			side.Modified, err = side.OriginalTime(side.Attr)
		}
		if err != nil {
			return false, err
		}
	}
	is.Changed, is.changes = was.Changed, was.changes
	return is == was, nil
}

func appendTime(buf []byte, t time.Time) []byte {
	return wire.AppendSize(binary.AppendVarint(buf, t.Unix()), t.Nanosecond())
}

func readTime(in *wire.Reader) time.Time { return time.Unix(in.Int(), in.Size(int64(time.Second-1))) }
