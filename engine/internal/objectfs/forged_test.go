package objectfs_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// A tree from another server has passed an audit, but that does not read this package's messages.

func (b bucket) forge(item tree.Item) {
	b.MustEdit(func(txn *filesys.Txn) error {
		txn.Batch.Put(item)
		return nil
	})
}

func (b bucket) addPart(key, id string, number int) {
	fstest.Must(edit(b, func(t *objectfs.Txn) (objectfs.Part, error) {
		return t.PutPart(key, id, number, objectfs.Sums{ETag: "part"}, b.payload("part"), 0)
	}))
}

func (b bucket) completeWithAllParts(key, id string) error {
	takeAll := func(_ objectfs.Object, parts []objectfs.Part) ([]objectfs.Part, objectfs.Sums, error) {
		return parts, objectfs.Sums{}, nil
	}
	_, err := edit(b, func(t *objectfs.Txn) (objectfs.Object, error) {
		return t.CompleteUpload(objectfs.Completion{Key: key, Upload: id, Choose: takeAll})
	})
	return err
}

func TestAnAuditRefusesAVersionUnderAnImpossibleKey(t *testing.T) {
	const deleteMarker = "\x00\x00\x00"
	for _, key := range [][]byte{
		fskey.Series(fskey.Version, "../key", 1), fskey.Series(fskey.Version, "key\xff", 1),
		fskey.Named(0, fskey.Version, "no zero byte ends this key"), fskey.New(0, fskey.Version),
	} {
		b := newVersionedBucket(t)
		b.forge(tree.Item{Key: key, Value: []byte(deleteMarker)})
		require.ErrorContains(t, b.Audit(), "impossible key")
	}
}

func TestAPartOfAnImpossibleSizeMakesNoObject(t *testing.T) {
	b := newBucket(t)
	id := b.startUpload("key")
	upload := objectfs.Inode(fstest.Must(b.view().Upload("key", id)))
	part := &record.Part{Version: record.Version, Number: 1, Size: -5}
	b.forge(tree.Item{Key: fskey.New(upload, fskey.Part, 1), Value: record.Encode(part)})
	require.ErrorIs(t, b.completeWithAllParts("key", id), errs.ErrDamaged)
}

func TestAVersionGivesNoContentToADirectory(t *testing.T) {
	b := newVersionedBucket(t)
	b.put("file", "text")
	b.MustEdit(func(txn *filesys.Txn) error {
		return txn.Tree.Scan(fskey.New(0, fskey.Version), fskey.End(0, fskey.Version), func(item tree.Item) bool {
			txn.Batch.Delete(item.Key)
			_, sequence := fskey.CutSeries(item.Key)
			txn.Batch.Put(tree.Item{Key: fskey.Series(fskey.Version, "dir/", sequence), Value: item.Value})
			return true
		})
	})
	marker := fstest.Must(b.view().Object("dir/", ""))
	require.NoError(t, b.delete(objectfs.Deletion{Key: "dir/", Version: marker.Version}))
	require.Zero(t, b.Stat("dir").Allocated)
	require.NoError(t, b.Audit())
}

func TestOperationsOnForgedObjectsLeaveTheTreeSound(t *testing.T) {
	sound := newVersionedBucket(t)
	details := objectfs.Details{Headers: []objectfs.Pair{{Name: "a", Value: "b"}}, Tags: []objectfs.Pair{{Name: "c"}}}
	for _, key := range []string{"a", "a", "b.", "b."} {
		fstest.Must(sound.store(objectfs.NewObject{Key: key, Details: details}, "text"))
	}
	sound.put("b/", "")
	for _, key := range []string{"done", "open"} {
		id := sound.startUpload(key)
		sound.addPart(key, id, 1)
		sound.addPart(key, id, 2)
		if key == "done" {
			require.NoError(t, sound.completeWithAllParts(key, id))
		}
	}
	require.NoError(t, sound.Audit())
	var items []tree.Item
	require.NoError(t, sound.Tree.Scan(nil, []byte{0xff}, func(item tree.Item) bool {
		if fskey.KindOf(item.Key) >= fskey.Metadata {
			items = append(items, item)
		}
		return true
	}))

	accepted := 0
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 0))
		b, item := bucket{sound.Branch(), sound.info}, items[r.IntN(len(items))]
		b.MustEdit(func(txn *filesys.Txn) error {
			txn.Batch.Delete(item.Key)
			return nil
		})
		item.Key, item.Value = slices.Clone(item.Key), slices.Clone(item.Value)
		target := item.Value
		if len(target) == 0 || r.IntN(3) == 0 {
			target = fskey.Suffix(item.Key)
		}
		target[r.IntN(len(target))] += []byte{1, 0x7f, 0x80, 0xff}[r.IntN(4)]
		b.forge(item)
		if b.Audit() == nil {
			accepted++
			b.useEverything()
			require.NoError(t, b.Audit(), "seed %d", seed)
		}
	}
	require.Greater(t, accepted, 500)
}

// useEverything reads each upload and version, and then ends it. Any step may fail.
func (b bucket) useEverything() {
	all := objectfs.ListOptions{Limit: 100}
	uploads, _ := b.view().ListUploads(all)
	for _, u := range uploads.Objects {
		_ = b.completeWithAllParts(u.Key, u.Upload)
	}
	versions, _ := b.view().ListVersions(all)
	for _, o := range versions.Objects {
		metadata, _ := b.view().Metadata(o)
		_, _ = metadata.Details(b.Data)
		_, _ = metadata.Parts(b.Data)
		_ = b.delete(objectfs.Deletion{Key: o.Key, Version: o.Version})
		require.NoError(b.T, b.Audit())
	}
}
