package objectfs_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/errs"
)

// bucket is a file system with the catalog entry of its disk.
type bucket struct {
	*fstest.FS
	info *record.Entry
}

func newBucket(t testing.TB) bucket {
	fs := fstest.New(t)
	fs.Rules.HiddenInode = objectfs.HiddenInode
	return bucket{fs, &record.Entry{Id: 7}}
}

func newVersionedBucket(t *testing.T) bucket {
	b := newBucket(t)
	b.info.Versioning, b.info.VersionedUnixNano = record.Versioning_VERSIONING_ENABLED, b.Now.UnixNano()
	return b
}

func (b bucket) view() objectfs.View { return objectfs.NewView(b.View(), b.info) }

func edit[T any](b bucket, operate func(*objectfs.Txn) (T, error)) (result T, err error) {
	err = b.Edit(func(txn *filesys.Txn) (err error) {
		result, err = operate(objectfs.NewTxn(txn, b.info))
		return err
	})
	return result, err
}

func (b bucket) payload(text string) objectfs.Payload {
	p := objectfs.Payload{Size: int64(len(text))}
	if text != "" {
		p.Extents = []filesys.Extent{{To: p.Size, Data: fstest.Must(b.Data.Put([]byte(text)))}}
	}
	return p
}

func (b bucket) store(o objectfs.NewObject, text string) (objectfs.Object, error) {
	return edit(b, func(t *objectfs.Txn) (objectfs.Object, error) { return t.PutObject(o, b.payload(text), 0) })
}

func (b bucket) put(key, text string) objectfs.Object {
	return fstest.Must(b.store(objectfs.NewObject{Key: key}, text))
}

func (b bucket) startUpload(key string) (id string) {
	start := func(t *objectfs.Txn) (string, error) { return t.StartUpload(objectfs.NewObject{Key: key}) }
	return fstest.Must(edit(b, start))
}

func (b bucket) delete(d objectfs.Deletion) error {
	_, err := edit(b, func(t *objectfs.Txn) (objectfs.Object, error) { return t.DeleteObject(d) })
	return err
}

// history returns the text of every version, with "-" for a delete marker. It lists them one to a page.
func (b bucket) history() (texts []string) {
	for opts := (&objectfs.ListOptions{Limit: 1}); opts != nil; {
		page := fstest.Must(b.view().ListVersions(*opts))
		for _, o := range page.Objects {
			if o.DeleteMarker {
				texts = append(texts, "-")
			} else {
				texts = append(texts, b.Text(objectfs.Inode(o)))
			}
		}
		opts = page.Next
	}
	return texts
}

func TestOnlyDirectoriesThatAKeyImpliedGoWithTheirLastObject(t *testing.T) {
	b := newBucket(t)
	b.Mkdir("made")
	b.put("made/implied/deeper/key", "text")
	require.Equal(t, "text", b.ReadFile("made/implied/deeper/key"))

	require.NoError(t, b.delete(objectfs.Deletion{Key: "made/implied/deeper/key"}))
	require.Zero(t, b.Stat("made").Size)
	require.NoError(t, b.Audit())
}

func TestAKeyThatCannotBeAPathIsRefused(t *testing.T) {
	b := newBucket(t)
	b.put("dir/file", "")
	for key, want := range map[string]error{
		"a//b": errs.ErrInvalid, "../a": errs.ErrInvalid, "\xff": errs.ErrInvalid, "folder/": errs.ErrInvalid,
		"dir": errs.ErrIsDir, "dir/file/below": errs.ErrNotDir,
		strings.Repeat("a/", objectfs.MaxKey): errs.ErrNameTooLong,
	} {
		_, err := b.store(objectfs.NewObject{Key: key}, "text")
		require.ErrorIs(t, err, want, "%q", key)
	}
}

func TestAListingIsInOrderOfKeyWhateverThePageSize(t *testing.T) {
	b := newBucket(t)
	keys := []string{"a!", "a.txt", "a/b", "a/b.c/d", "a/c/", "a0", "b-/x", "b/x"}
	for _, key := range keys {
		b.put(key, "")
	}
	for delimiter, want := range map[string][]string{"": keys, "/": {"a!", "a.txt", "a/", "a0", "b-/", "b/"}} {
		for limit := 1; limit <= len(keys); limit++ {
			var got []string
			for opts := (&objectfs.ListOptions{Delimiter: delimiter, Limit: limit}); opts != nil; {
				page := fstest.Must(b.view().ListObjects(*opts))
				names := page.Prefixes
				for _, o := range page.Objects {
					names = append(names, o.Key)
				}
				require.Len(t, names, min(limit, len(want)-len(got)))
				slices.Sort(names)
				got, opts = append(got, names...), page.Next
			}
			require.Equal(t, want, got, "limit %d", limit)
		}
	}
}

func TestAWriteThroughAMountOutdatesTheETagAndHeadersButNotTheTags(t *testing.T) {
	b := newBucket(t)
	pairs := []objectfs.Pair{{Name: "n", Value: "v"}}
	details := objectfs.Details{Headers: pairs, Tags: pairs}
	fstest.Must(b.store(objectfs.NewObject{Key: "k", Sums: objectfs.Sums{ETag: "md5"}, Details: details}, "text"))
	describe := func() (string, objectfs.Details) {
		o := fstest.Must(b.view().Object("k", ""))
		return o.ETag, fstest.Must(fstest.Must(b.view().Metadata(o)).Details(b.Data))
	}
	etag, got := describe()
	require.Equal(t, "md5", etag)
	require.Equal(t, details, got)

	b.WriteFile("k", "next")
	etag, got = describe()
	require.NotEqual(t, "md5", etag)
	require.Equal(t, objectfs.Details{Tags: pairs}, got)
}

func TestAMountCannotChangeAKeptVersion(t *testing.T) {
	b := newVersionedBucket(t)
	b.put("k", "put")
	b.WriteFile("k", "written")
	require.Equal(t, []string{"written", "put"}, b.history())

	b.put("k", "put again")
	require.NoError(t, b.Remove("k"))
	require.Equal(t, []string{"-", "put again", "written", "put"}, b.history())
	require.NoError(t, b.Audit())
}

func TestRemovingTheLatestVersionBringsTheFileBeforeItBack(t *testing.T) {
	b := newVersionedBucket(t)
	b.put("dir/k", "first")
	second := b.put("dir/k", "second")
	require.NoError(t, b.delete(objectfs.Deletion{Key: "dir/k"}))
	marker := fstest.Must(b.view().Object("dir/k", ""))
	require.True(t, marker.DeleteMarker)

	require.NoError(t, b.delete(objectfs.Deletion{Key: "dir/k", Version: marker.Version}))
	require.Equal(t, "second", b.ReadFile("dir/k"))
	require.NoError(t, b.delete(objectfs.Deletion{Key: "dir/k", Version: second.Version}))
	require.Equal(t, "first", b.ReadFile("dir/k"))
	require.NoError(t, b.Audit())
}

func TestALockHoldsOnItsOwnDiskUntilItEnds(t *testing.T) {
	b := newVersionedBucket(t)
	b.info.ObjectLock = &record.ObjectLock{Mode: record.Retention(objectfs.Compliance), Days: 1}
	deletion := objectfs.Deletion{Key: "k", Version: b.put("k", "text").Version, Bypass: true}
	require.ErrorIs(t, b.delete(deletion), errs.ErrRetained)
	require.True(t, fstest.Must(b.view().Locked(b.Now)))

	branch := bucket{b.Branch(), &record.Entry{Id: 8, Versioning: b.info.GetVersioning()}}
	require.False(t, fstest.Must(branch.view().Locked(b.Now)))
	require.NoError(t, branch.delete(deletion))

	b.Now = b.Now.AddDate(0, 0, 1)
	require.False(t, fstest.Must(b.view().Locked(b.Now)))
	require.NoError(t, b.delete(deletion))
}

func TestCompletingAnUploadJoinsTheChosenPartsAndCanBeRepeated(t *testing.T) {
	b := newBucket(t)
	id := b.startUpload("k")
	for number, text := range map[int]string{1: "one ", 2: "two", 9: "left out"} {
		fstest.Must(edit(b, func(t *objectfs.Txn) (objectfs.Part, error) {
			return t.PutPart("k", id, number, objectfs.Sums{}, b.payload(text), 0)
		}))
	}
	require.NoError(t, b.Audit())
	firstTwo := func(_ objectfs.Object, parts []objectfs.Part) ([]objectfs.Part, objectfs.Sums, error) {
		return parts[:2], objectfs.Sums{ETag: "joined"}, nil
	}
	complete := func(t *objectfs.Txn) (objectfs.Object, error) {
		return t.CompleteUpload(objectfs.Completion{Key: "k", Upload: id, Choose: firstTwo})
	}
	for range 2 {
		require.Equal(t, "joined", fstest.Must(edit(b, complete)).ETag)
		require.Equal(t, "one two", b.ReadFile("k"))
		require.EqualValues(t, len("one two"), b.Tree.Mapped())
	}

	b.put("k", "replaced")
	_, err := edit(b, complete)
	require.ErrorIs(t, err, errs.ErrNotFound)
}

func TestDropUnnamedLeavesOnlyTheFiles(t *testing.T) {
	b := newVersionedBucket(t)
	b.put("k", "old")
	b.put("k", "new")
	b.startUpload("k")
	b.Open[b.WriteFile("open", "orphan")] = true
	require.NoError(t, b.Remove("open"))

	for more := true; more; {
		b.MustEdit(func(txn *filesys.Txn) (err error) {
			more, err = objectfs.DropUnnamed(txn, 2)
			return err
		})
	}
	require.False(t, fstest.Must(objectfs.HasUnnamed(b.View())))
	require.Equal(t, []string{"new"}, b.history())
	require.EqualValues(t, len("new"), b.Tree.Mapped())
	require.NoError(t, b.Audit())
}

func BenchmarkPutObject(b *testing.B) {
	bucket := newBucket(b)
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		bucket.put(fmt.Sprintf("dir%d/key%d", i%100, i), "text")
	}
}

func BenchmarkListObjectsPage(b *testing.B) {
	bucket := newBucket(b)
	for i := range 10_000 {
		bucket.put(fmt.Sprintf("dir%d/key%d", i%100, i), "text")
	}
	b.ReportAllocs()
	for b.Loop() {
		fstest.Must(bucket.view().ListObjects(objectfs.ListOptions{After: "dir5", Limit: 1000}))
	}
}
