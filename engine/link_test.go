package engine

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linked"
)

// These tests are about reading a linked bucket.

func neverCopyUp(o *Options) { o.linkSizes = linked.Sizes{CopyUp: 1, Release: 1 << 40} }

func manyObjects(format string, n int) map[string]string {
	contents := map[string]string{}
	for i := range n {
		contents[fmt.Sprintf(format, i)] = fmt.Sprint(i)
	}
	return contents
}

func TestAKnownPathTakesAFewRequestsAndThenNone(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(manyObjects("data/part-%05d", 5000)))
	require.Equal(t, "4321", get(f.s, "data/part-04321"))
	requests, _, _ := f.origin.cost()
	require.Equal(t, map[string]int{"list": 3, "head": 2, "get": 1}, requests)

	must(f.Branch(t.Context(), Ref{Disk: "a"}, "b"))
	f.restart()
	require.Equal(t, "4321", get(f.files("b"), "data/part-04321"))
	requests, _, _ = f.origin.cost()
	require.Empty(t, requests)
	require.Len(t, namesIn(f.files("a"), "data"), 5000)
	require.Empty(t, f.damage())
}

func TestWarmReadsOfSmallObjectsCountAsCacheHits(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"file": "content"}))
	get(f.s, "file")
	before := must(f.Status(t.Context()))
	for range 3 {
		require.Equal(t, "content", get(f.s, "file"))
	}
	after := must(f.Status(t.Context()))
	require.Equal(t, before.CacheHits+3, after.CacheHits)
	require.Equal(t, before.CacheMisses, after.CacheMisses)
}

func TestAFolderHidesTheObjectWithItsName(t *testing.T) {
	for _, pageSize := range []int{1, 1000} {
		contents := map[string]string{"a": "hidden", "a.txt": "text", "a/b": "below"}
		f := newLinked(t, newMemoryOrigin(contents))
		f.origin.pageSize = pageSize
		f.checkpoint("a@early")
		require.Equal(t, "below", get(f.files("a@early"), "a/b"))
		require.Equal(t, []string{"a", "a.txt"}, namesIn(f.s, "."))
		require.NoError(t, rename(f.s, "a/b", "a/c"))
		f.writeBack()
		require.Equal(t, map[string]string{"a": "hidden", "a.txt": "text", "a/c": "below"}, f.origin.contents())
		require.Equal(t, []SkippedKey{{Key: "a", Why: "a folder has the same name"}}, f.status().Skipped)
	}
}

func TestStrangeKeysAreSkippedAndReported(t *testing.T) {
	long := "d/" + strings.Repeat("x", 300)
	contents := map[string]string{
		"d/ok": "fine", "d//x": "", "/lead": "", "d/./y": "", "d/../z": "", long: "", "d/nul\x00": "", "d/\xff": "",
	}
	f := newLinked(t, newMemoryOrigin(contents))
	require.Equal(t, []string{"d"}, namesIn(f.s, "."))
	require.Equal(t, []string{"ok"}, namesIn(f.s, "d"))
	require.Len(t, f.status().Skipped, len(contents)-1)

	require.NoError(t, rename(f.s, "d", "e"))
	f.writeBack()
	delete(contents, "d/ok")
	contents["e/ok"] = "fine"
	require.Equal(t, contents, f.origin.contents())
}

func TestOtherToolsMetadataGivesModesAndTimes(t *testing.T) {
	o := newMemoryOrigin(nil)
	for key, metadata := range map[string]map[string]string{
		"s3fs":     {"mode": "33261", "uid": "7", "gid": "8", "mtime": "1700000000"},
		"rclone":   {"mode": "100600", "mtime": "1700000000.25"},
		"nonsense": {"mode": "fast", "uid": "-1", "mtime": "noon"},
		"link":     {"mode": "41471"}, "device": {"mode": "8630"},
	} {
		o.set(key, "target", backends.Properties{Metadata: metadata})
	}
	s := newLinked(t, o).s
	for name, mode := range map[string]uint32{
		"s3fs": 0o100755, "rclone": 0o100600, "nonsense": 0o100644, "link": 0o120777, "device": 0o100644,
	} {
		require.Equal(t, mode, must(s.Resolve(name)).Mode, name)
	}
	require.EqualValues(t, 7, must(s.Resolve("s3fs")).UID)
	require.Equal(t, time.Unix(1700000000, 25e7), must(s.Resolve("rclone")).Modified)
	require.Equal(t, "target", must(s.Readlink(must(s.Resolve("link")).Ino)))
}

func TestOutsideChangesShowWithinTheRefreshTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newLinked(
			t,
			newMemoryOrigin(
				map[string]string{"d/changed": "old", "d/deleted": "old", "gone/deep/x": "old", "turns/x": ""},
			),
		)
		must(describeFiles(f.s, "", Root))
		must(f.Branch(t.Context(), Ref{Disk: "a"}, "b"))
		for _, key := range []string{"d/deleted", "gone/deep/x", "turns/x"} {
			f.origin.unset(key)
		}
		for _, key := range []string{"d/changed", "d/added", "turns"} {
			f.origin.set(key, "new", backends.Properties{})
		}
		require.Equal(t, "old", get(f.s, "d/changed"))

		time.Sleep(DefaultRefresh - f.s.CacheTime())
		require.Equal(t, "new", get(f.s, "d/changed"))
		require.Equal(t, "new", get(f.s, "turns"))
		require.Equal(t, []string{"added", "changed"}, namesIn(f.s, "d"))
		require.Equal(t, []string{"d", "turns"}, namesIn(f.s, "."))
		require.Equal(t, []string{"changed", "deleted"}, namesIn(f.files("b"), "d"))

		f.origin.set("d/changed", "newer", backends.Properties{})
		require.NoError(t, f.Refresh(t.Context(), "a"))
		require.Equal(t, "newer", get(f.s, "d/changed"))
		require.ErrorContains(t, f.Refresh(t.Context(), "b"), "is a branch")

		synctest.Wait() // The last read has started to prefetch its neighbours.
		f.origin.cost()
		time.Sleep(time.Hour)
		requests, _, _ := f.origin.cost()
		require.Empty(t, requests, "a disk that nobody uses asks nothing")
		require.Empty(t, f.damage())
	})
}

func TestAReaderNeverSeesTwoVersions(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"big": strings.Repeat("1", 3<<20)}))
	reader, p := must(f.s.Open(must(f.s.Resolve("big")).Ino, false)), make([]byte, 10)
	must(reader.ReadAt(p, 0))
	f.checkpoint("a@before")
	f.origin.set("big", strings.Repeat("2", 3<<20), backends.Properties{})
	for range 2 {
		_, err := reader.ReadAt(p, 2<<20)
		require.ErrorIs(t, err, ErrStale)
		require.NotContains(t, get(f.s, "big"), "1")
	}
	must(reader.ReadAt(p, 100))
	require.Equal(t, "1111111111", string(p))
	old := f.files("a@before")
	_, err := readWhole(old, must(old.Resolve("big")))
	require.ErrorIs(t, err, ErrStale)
}

func TestDamageInTheCacheIsFetchedAgain(t *testing.T) {
	content := strings.Repeat("0123456789", 20_000)
	f := newLinked(t, newMemoryOrigin(map[string]string{"file": content}))
	require.True(t, content == get(f.s, "file"))
	f.restart()
	name := "data/cache/" + must(f.mem.List("data/cache"))[0]
	cached := must(f.mem.OpenReadWrite(name, ""))
	must(cached.WriteAt([]byte("x"), 100_000))
	require.NoError(t, cached.Close())
	require.True(t, content == get(f.files("a"), "file"))
}

func TestWhileTheBucketIsDownWhatIsKnownGoesOn(t *testing.T) {
	for _, failure := range []error{errHang, backends.ErrDenied} {
		synctest.Test(t, func(t *testing.T) {
			f := newLinked(t, newMemoryOrigin(map[string]string{"warm": "warm", "cold": "cold", "d/x": ""}))
			get(f.s, "warm")
			cold := must(f.s.Resolve("cold"))
			f.origin.fail(failure)
			time.Sleep(time.Minute)

			began := time.Now()
			require.Equal(t, "warm", get(f.s, "warm"))
			require.NoError(t, appendTo(f.s, "cold", " and more"))
			require.NoError(t, put(f.s, "new", "new").Sync())
			_, err := readWhole(f.s, cold)
			require.ErrorIs(t, err, ErrBucket)
			_, err = f.s.Resolve("d/x")
			require.ErrorIs(t, err, ErrBucket)
			require.Less(t, time.Since(began), 15*time.Second)
			require.ErrorContains(t, f.status().Fault, "s3://bucket/prefix")
			require.Error(t, must(f.Status(t.Context())).Fault)

			f.origin.mend()
			f.writeBack()
			require.Equal(
				t,
				map[string]string{"warm": "warm", "cold": "cold and more", "new": "new", "d/x": ""},
				f.origin.contents(),
			)
			require.NoError(t, f.status().Fault)
		})
	}
}

func TestALinkIsTriedFirstAndMayTurnOutReadOnly(t *testing.T) {
	o := newMemoryOrigin(map[string]string{"file": "theirs"})
	f, link := newFixture(t, o.reachable), CreateOptions{Link: &LinkOptions{URL: "s3://bucket"}}
	o.fail(backends.ErrNoBucket)
	_, err := f.Create(t.Context(), "a", link)
	require.ErrorContains(t, err, "s3://bucket: no such bucket")
	require.Empty(t, must(f.Disks(t.Context())))

	o.intercept(func(verb, _ string, do func() error) error {
		if verb == "put" {
			return backends.ErrDenied
		}
		return do()
	})
	require.True(t, must(f.Create(t.Context(), "a", link)).Link.ReadOnly)
	require.True(t, f.files("a").ReadOnly())
	require.ErrorIs(t, must(f.OpenObjects(t.Context(), Ref{Disk: "a"})).Writable(), ErrReadOnly)
	must(f.Branch(t.Context(), Ref{Disk: "a"}, "b"))
	require.NoError(t, appendTo(f.files("b"), "file", " and ours"))
	require.Equal(t, "theirs and ours", get(f.files("b"), "file"))
}

func TestATenantLinksOnlyWithItsOwnCredentials(t *testing.T) {
	var asked atomic.Pointer[LinkedBucket]
	f := newFixture(t, func(o *Options) {
		o.OpenOrigin = func(b LinkedBucket) (backends.Origin, error) {
			asked.Store(&b)
			return newMemoryOrigin(nil), nil
		}
	})
	ctx, link := t.Context(), CreateOptions{Link: &LinkOptions{URL: "s3://bucket"}}
	must(f.CreateTenant(ctx, "acme", TenantOptions{}))
	_, secret, err := must(f.In("acme")).CreateToken(ctx, TokenOptions{})
	require.NoError(t, err)
	tenant := must(f.Authenticate(secret, ""))
	_, err = tenant.Create(ctx, "a", link)
	require.ErrorIs(t, err, ErrDenied)
	require.Nil(t, asked.Load())

	must(f.SetTenant(ctx, "acme", TenantOptions{LinkCredentialsFile: new("/acme.env")}))
	must(tenant.Create(ctx, "a", link))
	require.Equal(t, LinkedBucket{URL: "s3://bucket", CredentialsFile: "/acme.env", Public: true}, *asked.Load())
	require.NoError(t, f.RemoveTenant(ctx, "acme", RemoveOptions{Force: true}))
	f.crash()
	require.Empty(t, f.links())
}

func TestOnlyAMaterializedCheckpointOutlivesTheBucketOrBecomesAnImage(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(manyObjects("d/e%d/file", 50)))
	ctx, ref := t.Context(), Ref{Disk: "a", Checkpoint: "whole"}
	f.checkpoint("a@whole")
	_, err := f.Rollback(ctx, ref, RollbackOptions{})
	require.ErrorContains(t, err, "would rewrite its linked bucket")
	require.ErrorContains(t, f.Share(ctx, ref, true), "materialized")
	require.False(t, must(f.Materialize(ctx, ref)).Linked)
	require.NoError(t, f.Share(ctx, ref, true))
	require.Nil(t, must(f.Branch(ctx, ref, "b"))[0].Link)

	f.origin.fail(errUnplugged)
	require.NoError(t, f.Remove(ctx, Ref{Disk: "a"}, RemoveOptions{Force: true, Purge: true}))
	must(f.GC(ctx, GCOptions{}))
	require.NoError(t, f.store.SyncAll())
	f.crash()
	require.Empty(t, f.links())
	require.Len(t, must(describeFiles(f.files("b"), "", Root)), 102)
	require.Empty(t, f.damage())
}

func TestLinksComeBackFromTheStoresBucketAlone(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"d/old": "old", "d/link": "x"}), remote)
	f.checkpoint("a@first")
	require.NoError(t, f.s.Unlink(dirAndName(f.s, "d/old")))
	f.writeBack()
	save(f.s, "pending", "pending")
	require.NoError(t, f.Flush(t.Context()))

	for _, mode := range []func(*Options){
		func(o *Options) { o.ReadOnly = true }, func(o *Options) { o.TakeOver = true },
	} {
		other := newHost(t, f.link.memoryBucket, remote, f.origin.reachable, mode)
		other.start()
		require.Equal(t, "old", get(other.files("a@first"), "d/old"))
		require.Equal(t, []string{"link"}, namesIn(other.files("a"), "d"))
		require.NoError(t, other.WriteBack(t.Context(), "a"))
		require.Equal(t, !other.opts.ReadOnly, f.origin.contents()["pending"] != "")
	}
}

func TestALinkedDiskIsABucketToo(t *testing.T) {
	o := newMemoryOrigin(map[string]string{"d/e/big": strings.Repeat("b", 200<<10), "top": "top"})
	o.set("d/page", "<p>", backends.Properties{Headers: backends.Headers{ContentType: "text/html"}})
	f := newLinked(t, o)
	objects := must(f.OpenObjects(t.Context(), Ref{Disk: "a"}))
	var keys []string
	for _, object := range must(objects.List(ListOptions{Limit: 10})).Objects {
		keys = append(keys, object.Key)
	}
	require.Equal(t, []string{"d/e/big", "d/page", "top"}, keys)
	page := must(objects.Open(ObjectRef{Key: "d/page"}))
	require.Equal(t, []Pair{{Name: "Content-Type", Value: "text/html"}}, page.Headers)
	require.Equal(t, "<p>", string(must(io.ReadAll(io.NewSectionReader(page, 0, page.Size)))))
	require.NoError(t, page.Close())

	big := must(objects.OpenToShare(ObjectRef{Key: "d/e/big"}))
	must(objects.Put(NewObject{Key: "copy"}, must(big.Content(5, 7))))
	require.NoError(t, big.Close())
	headers := Details{
		Headers: []Pair{{Name: "Content-Type", Value: "text/csv"}, {Name: "x-amz-meta-team", Value: "red"}},
	}
	must(
		objects.Put(
			NewObject{Key: "top", Details: headers},
			must(objects.Stage(bytes.NewReader([]byte("a,b")), 3, io.Discard)),
		),
	)
	require.NoError(t, errors.Join(must(objects.Delete(Deletion{Key: "d/e/big"}))[0].Err))
	require.ErrorIs(t, objects.SetVersioning(t.Context(), true), ErrNotPermitted)
	f.writeBack()
	require.Equal(t, map[string]string{"copy": "bbbbbbb", "d/page": "<p>", "top": "a,b"}, o.contents())
	require.Equal(t, "text/csv", o.all()["top"].Properties.Headers.ContentType)
	require.Equal(t, "red", o.all()["top"].Properties.Metadata["team"])
	require.EqualValues(t, syscall.S_IFREG|0o644, must(f.s.Resolve("top")).Mode)
}
