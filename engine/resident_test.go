package engine

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

// segmentsWith returns the paths of the journal's files that hold some text.
func (f *fixture) segmentsWith(text string) (paths []string) {
	f.rewrite("data/journal", func(name string, content []byte) {
		if bytes.Contains(content, []byte(text)) {
			paths = append(paths, "data/journal/"+name)
		}
	})
	slices.Sort(paths)
	return paths
}

func (f *fixture) journalBytes() (total int) {
	f.rewrite("data/journal", func(_ string, content []byte) { total += len(content) })
	return total
}

// withResidentFile returns a server with no bucket, whose disk "a" has a flushed file of 2 MiB. The word "needle" is in
// the middle of it.
func withResidentFile(t *testing.T) (_ *fixture, content string) {
	f := newFixture(t)
	content = noise(1, mebibyte) + "needle" + noise(2, mebibyte)
	save(f.create("a"), "file", content)
	f.makeCold()
	require.True(t, f.store.Probe().Packs().HasResidentPacks())
	return f, content
}

func TestWithNoBucketDataIsWrittenOnceAndReadFromTheJournal(t *testing.T) {
	f, content := withResidentFile(t)
	require.Less(t, f.link.size(""), int64(len(content)/100))
	require.Less(t, f.journalBytes(), len(content)*5/4)
	require.InEpsilon(t, len(content), f.status().StoredBytes, 0.15)
	require.Zero(t, f.status().CacheBytes)

	f.crash()
	require.Equal(t, content, get(f.files("a"), "file"))
	f.halt(0)
	require.NoError(t, f.mem.RemoveAll("data/index"))
	f.start()
	require.Equal(t, content, get(f.files("a"), "file"))
	require.Empty(t, f.damage())
	require.Less(t, f.gc().Rewritten, f.store.Probe().SegmentSize())
}

func TestASlowWritersDataStaysInItsSegmentsToo(t *testing.T) {
	const flushes, piece = 64, 16 << 10
	f := newFixture(t)
	file, content := put(f.create("a"), "file", ""), noise(1, flushes*piece)
	for at := 0; at < len(content); at += piece {
		must(file.WriteAt([]byte(content[at:at+piece]), int64(at)))
		f.mustFlush()
		require.NoError(t, f.store.Clean(t.Context()))
	}
	require.Less(t, f.link.size("packs/"), int64(len(content)/20))
	f.crash()
	f.store.DropCaches()
	require.Equal(t, content, get(f.files("a"), "file"))
	require.Empty(t, f.damage())
}

func TestWithNoBucketDeadSegmentsAreNotKeptAsACache(t *testing.T) {
	f, _ := withResidentFile(t)
	s := f.files("a")
	require.NoError(t, s.Unlink(Root, "file"))
	f.restart()
	f.mustFlush()
	require.NoError(t, f.store.Clean(t.Context()))
	f.mustFlush()
	require.NoError(t, f.store.Maintain())
	require.Less(t, f.journalBytes(), mebibyte)
}

func TestCleaningDeletesDeadSegmentsAndPacksSparseOnes(t *testing.T) {
	const piece = 16 << 10
	f := newFixture(t)
	s := f.create("a")
	save(s, "dense", noise(200, mebibyte))
	save(s, "dead", noise(201, mebibyte))
	for i := range 64 {
		save(s, fmt.Sprint(i), noise(byte(i), piece))
	}
	f.makeCold()
	require.NoError(t, s.Unlink(Root, "dead"))
	for i := range 64 {
		if i%8 != 0 {
			require.NoError(t, s.Unlink(Root, fmt.Sprint(i)))
		}
	}
	f.restart()
	f.mustFlush()
	require.NoError(t, f.store.Clean(t.Context()))
	f.store.DropCaches()
	require.Less(t, f.journalBytes(), mebibyte*3/2)
	require.Less(t, f.link.size("packs/"), int64(2*8*piece))

	f.crash()
	s = f.files("a")
	require.Equal(t, noise(200, mebibyte), get(s, "dense"))
	for i := 0; i < 64; i += 8 {
		require.Equal(t, noise(byte(i), piece), get(s, fmt.Sprint(i)))
	}
	require.Empty(t, f.damage())
}

func TestARemovedTenantsDeadBytesLeaveOthersSegments(t *testing.T) {
	for _, crash := range []bool{false, true} {
		f := newFixture(t)
		own, tenant := f.create("a"), f.tenant("acme")
		must(tenant.Create(t.Context(), "theirs", CreateOptions{}))
		theirs := must(tenant.OpenFiles(t.Context(), Ref{Disk: "theirs"}, OpenOptions{}))
		save(own, "before", noise(1, mebibyte))
		put(theirs, "file", "their secret")
		save(theirs, "file", "overwritten before any flush")
		save(own, "after", noise(2, mebibyte))
		require.NoError(t, own.Sync())
		if crash {
			f.crash()
		}
		f.makeCold()
		require.NotEmpty(t, f.segmentsWith("their secret"))

		require.NoError(t, f.RemoveTenant(t.Context(), "acme", RemoveOptions{Force: true}))
		f.gc()
		require.Empty(t, f.segmentsWith("their secret"))
		require.Equal(t, noise(2, mebibyte), get(f.files("a"), "after"))
	}
}

func TestDamageInAResidentSegmentCostsOneBlockAndIsLeftToBeRestored(t *testing.T) {
	f, content := withResidentFile(t)
	sound := cloneFS(f.mem)
	path := f.segmentsWith("needle")[0]
	f.flipNeedle()
	require.ErrorIs(t, second(readWhole(f.files("a"), must(f.files("a").Resolve("file")))), ErrDamaged)
	damage := f.damage()
	require.Len(t, damage, 1)
	require.Equal(t, "file", damage[0].Path)
	require.LessOrEqual(t, damage[0].Length, int64(4096))
	require.ErrorIs(t, second(f.GC(t.Context(), GCOptions{})), ErrDamaged)

	f.halt(100)
	original := must(sound.Open(path))
	f.rewrite("data/journal", func(name string, content []byte) {
		if strings.HasSuffix(path, name) {
			must(original.ReadAt(content, 0))
		}
	})
	f.start()
	require.Equal(t, content, get(f.files("a"), "file"))
	require.Empty(t, f.damage())
}

func TestAMissingResidentSegmentIsNamedAndCanBePutBack(t *testing.T) {
	f, content := withResidentFile(t)
	path := f.segmentsWith("needle")[0]
	f.halt(100)
	require.NoError(t, f.mem.Rename(path, "aside"))
	f.start()
	_, err := readWhole(f.files("a"), must(f.files("a").Resolve("file")))
	require.ErrorIs(t, err, ErrDamaged)
	require.ErrorContains(t, err, path+" is missing")
	require.ErrorContains(t, f.store.Fault(), path+" is missing")
	require.Equal(t, "file", f.damage()[0].Path)
	require.ErrorIs(t, second(f.GC(t.Context(), GCOptions{})), ErrDamaged)

	f.halt(100)
	require.NoError(t, f.mem.Rename("aside", path))
	f.start()
	require.Equal(t, content, get(f.files("a"), "file"))
	require.Empty(t, f.damage())
}

func TestAnOldFolderThatIsCopiedOverTheNewOneCostsNothing(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	for i := range 64 {
		save(s, fmt.Sprint(i), noise(byte(i), 16<<10))
	}
	f.makeCold()
	old := f.link.clone()
	for i := 1; i < 64; i += 2 {
		require.NoError(t, s.Unlink(Root, fmt.Sprint(i)))
	}
	f.restart()
	f.gc()
	require.NoError(t, f.Close())
	for _, o := range old.list("") {
		must(f.link.put(o.Key, o.content, backends.Condition{}))
	}
	require.ErrorContains(t, f.startFailure(), "delete HEAD and start with --salvage")
	require.ErrorContains(t, f.startFailure(salvage), "delete HEAD and start with --salvage")

	f.link.remove("HEAD")
	f.adjust = append(f.adjust, salvage)
	f.start()
	f.gc()
	for i := 0; i < 64; i += 2 {
		require.True(t, get(f.files("a"), fmt.Sprint(i)) == noise(byte(i), 16<<10))
	}
	require.Empty(t, f.damage())
}

func TestAFolderIsRefusedWithoutItsJournal(t *testing.T) {
	f, content := withResidentFile(t)
	require.NoError(t, f.Close())
	for _, mode := range []func(*Options){takeOver, readOnly} {
		other := newHost(t, f.link.memoryBucket, remote, mode)
		require.ErrorContains(t, second(Open("data", other.options())), "the store's data is in that server's journal")
	}

	require.NoError(t, f.mem.Rename("data/journal", "aside"))
	_, err := Open("data", f.options())
	require.ErrorIs(t, err, ErrDamaged)
	require.ErrorContains(t, err, "the only copy")
	require.NoError(t, f.mem.RemoveAll("data/journal"))
	require.NoError(t, f.mem.Rename("aside", "data/journal"))
	f.start()
	require.Equal(t, content, get(f.files("a"), "file"))
}

func TestAKeyTakesTheDataOutOfTheSegments(t *testing.T) {
	f, content := withResidentFile(t)
	f.adjust = append(f.adjust, func(o *Options) { o.Key = []byte(strings.Repeat("k", MinKey)) })
	f.restart()
	require.False(t, f.status().Encrypted)
	f.gc()
	require.True(t, f.status().Encrypted)
	require.Empty(t, f.segmentsWith("needle"))
	require.Equal(t, content, get(f.files("a"), "file"))
}

func TestResidentDataMovesToABucketAndRemovalsCanStillBeUndone(t *testing.T) {
	f, content := withResidentFile(t)
	f.delete("a")
	bucket := newMemoryBucket()
	f.adjust = append(f.adjust, func(o *Options) { o.Bucket = &link{memoryBucket: bucket} })
	f.restart()
	require.NoError(t, f.Close())

	heir := newHost(t, bucket, remote, takeOver)
	heir.start()
	heir.restore("a")
	require.Equal(t, content, get(heir.files("a"), "file"))
	require.Empty(t, heir.damage())
}

func TestAFlushThatOvertakesTheCleaningOfTheLastSegmentLosesNothing(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	put(s, "old", noise(1, 8000))
	save(s, "old", noise(2, 8000))
	f.mustFlush()
	overtaken := false
	f.link.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && strings.HasPrefix(key, "packs/") && !overtaken {
			overtaken = true
			f.link.mend()
			save(s, "new", noise(3, 8000))
			f.mustFlush()
		}
		return do()
	})
	f.gc()
	require.True(t, overtaken)
	f.makeCold()
	f.crash()
	require.Equal(t, noise(2, 8000)+noise(3, 8000), get(f.files("a"), "old")+get(f.files("a"), "new"))
	require.Empty(t, f.damage())
}

func TestAMoveToABucketSurvivesAPowerCutAtEachRequest(t *testing.T) {
	SkipBulkWork(t)
	f, content := newFixture(t), noise(1, 300_000)
	save(f.create("a"), "file", content)
	f.makeCold()
	save(f.files("a"), "unflushed", "content")
	require.NoError(t, f.Close())
	bucket := &link{memoryBucket: newMemoryBucket()}
	type cut struct {
		disk           *vfs.MemFS
		folder, bucket *memoryBucket
	}
	var mu sync.Mutex
	var cuts []cut
	noteCut := func(verb, _ string, do func() error) error {
		mu.Lock()
		defer mu.Unlock()
		err := do()
		if verb == "put" || verb == "delete" {
			cuts = append(cuts, cut{f.mem.CrashClone(vfs.CrashCloneCfg{}), f.link.clone(), bucket.clone()})
		}
		return err
	}
	f.link.intercept(noteCut)
	bucket.intercept(noteCut)
	f.adjust = append(f.adjust, func(o *Options) { o.Bucket = bucket })
	f.start()
	require.NoError(t, f.Close())

	require.Greater(t, len(cuts), 10)
	for _, c := range cuts {
		again := newHost(t, c.folder, func(o *Options) { o.Bucket = &link{memoryBucket: c.bucket} })
		again.mem, again.place = smallHost(c.disk), f.place
		again.start()
		again.mustFlush()
		require.NoError(t, again.Close())
		heir := newHost(t, c.bucket, remote, takeOver)
		heir.start()
		require.True(t, get(heir.files("a"), "file") == content)
		require.Equal(t, "content", get(heir.files("a"), "unflushed"))
		require.NoError(t, heir.Close())
	}
}
