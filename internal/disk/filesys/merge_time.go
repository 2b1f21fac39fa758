package filesys

import (
	"encoding/binary"
	"time"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/disk/wire"
)

// A merge gives the files that it changes its own time, so that build tools see them as new. Each also keeps the
// time that it had in the source, by which diffs and later merges know that nobody has touched it since:
//
//	stamp original          each as signed seconds, then nanoseconds
//
// Whatever sets the modification time afterwards outdates that item, since the stamp then no longer matches.

// Stamp gives a file a merge's time in place of its original one. It keeps its ETag, since its bytes stay.
func (t *Txn) Stamp(ino Ino, stamp, original time.Time) error {
	n, err := t.Edit(ino)
	if err != nil {
		return err
	}
	n.Modified = stamp
	t.Batch.Put(tree.Item{Key: fskey.New(ino, fskey.Stamp), Value: appendTime(appendTime(nil, stamp), original)})
	return nil
}

// OriginalTime returns the modification time that a file would have if no merge had stamped it.
func (v View) OriginalTime(file Attr) (time.Time, error) {
	item, found, err := v.Tree.Get(fskey.New(file.Ino, fskey.Stamp))
	if !found {
		return file.Modified, err
	}
	stamp, original, err := decodeStamp(item.Value)
	if !stamp.Equal(file.Modified) {
		original = file.Modified
	}
	return original, err
}

func decodeStamp(value []byte) (stamp, original time.Time, err error) {
	in := wire.NewReader(value)
	stamp, original = readTime(&in), readTime(&in)
	return stamp, original, in.Finish("a merge's stamp")
}

// OnlyStamped reports whether a key that differs from an older tree's does so only because of Stamp.
func (v View) OnlyStamped(older View, k []byte) (bool, error) {
	if fskey.KindOf(k) != fskey.Inode {
		return fskey.KindOf(k) == fskey.Stamp, nil
	}
	was, found, err := older.loadUnstamped(Owner(k))
	if err != nil || !found {
		return false, err
	}
	is, found, err := v.loadUnstamped(Owner(k))
	if err != nil || !found {
		return false, err
	}
	is.Changed, is.Changes = was.Changed, was.Changes
	return is == was, nil
}

// loadUnstamped returns an inode with its OriginalTime as its modification time.
func (v View) loadUnstamped(ino Ino) (n Inode, found bool, err error) {
	found, err = v.Has(ino)
	if !found {
		return n, false, err
	}
	if err := v.Load(ino, &n); err != nil {
		return n, false, err
	}
	n.Modified, err = v.OriginalTime(n.Attr)
	return n, true, err
}

func appendTime(buf []byte, t time.Time) []byte {
	return wire.AppendSize(binary.AppendVarint(buf, t.Unix()), t.Nanosecond())
}

func readTime(in *wire.Reader) time.Time { return time.Unix(in.Int(), in.Size(int64(time.Second-1))) }
