package engine

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/dir"
)

// refusal is why an empty data directory cannot start on the fixture's bucket.
func (f *fixture) refusal(adjust ...func(*Options)) error {
	other := newHost(f.t, f.link.memoryBucket, append([]func(*Options){remote}, adjust...)...)
	return second(Open("data", other.options()))
}

func TestATakeOverFencesTheOldOwnerWhichKeepsItsJournal(t *testing.T) {
	old := newFixture(t, remote)
	s := old.create("a")
	put(s, "flushed", "both")
	old.makeCold()
	file := put(s, "unflushed", "old")
	require.NoError(t, file.Sync())
	require.ErrorContains(t, old.refusal(), "pass --take-over")

	heir := old.beside(takeOver)
	put(heir.files("a"), "later", noise(1, 300_000))
	heir.gc()
	keys := old.keys()
	require.ErrorIs(t, second(old.GC(t.Context(), GCOptions{})), ErrFenced)
	require.ErrorIs(t, file.Sync(), ErrFenced)
	require.ErrorIs(t, old.status().Fault, ErrFenced)
	require.Equal(t, "old", get(s, "unflushed"))
	require.ErrorIs(t, old.Close(), ErrFenced)

	old.adjust = append(old.adjust, takeOver)
	require.ErrorContains(t, second(Open("data", old.options())), "pass --read-only to copy out")
	old.adjust[1] = readOnly
	old.start()
	require.Equal(t, "old both", get(old.files("a"), "unflushed")+" "+get(old.files("a"), "flushed"))
	require.Equal(t, keys, old.keys())

	heir.restart() // with TakeOver still set, as a service's command line would have it
	require.Len(t, must(heir.files("a").ReadDir(Root, 0, 10)), 2)
	require.Empty(t, heir.damage())
}

func TestAnOwnerWhoseFlushesFailStillNoticesATakeOver(t *testing.T) {
	old := newFixture(t, remote)
	old.create("a")
	old.link.intercept(func(verb, _ string, do func() error) error {
		if verb == "put" {
			return backends.ErrDenied
		}
		return do()
	})
	old.beside(takeOver)
	require.ErrorIs(t, old.Flush(t.Context()), ErrFenced)
}

func TestAReadOnlyServerWritesNothingAndOutlastsACleaning(t *testing.T) {
	f := newFixture(t, remote)
	content := f.halfDead()
	reader := f.beside(readOnly)
	f.gc()
	s := reader.files("a")
	require.True(t, content == get(s, "file"))
	require.Empty(t, reader.damage())
	require.ErrorIs(t, second(s.Make(Root, "new", Spec{})), ErrReadOnly)
	require.ErrorIs(t, second(reader.Branch(t.Context(), Ref{Disk: "a"}, "b")), ErrReadOnly)
	require.ErrorIs(t, reader.Flush(t.Context()), ErrReadOnly)
	require.NoError(t, must(reader.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{Frozen: true})).Close())
	require.NoError(t, reader.store.Maintain())
	require.Empty(t, reader.catalog.Volumes.TakeChanged())

	put(f.files("a"), "later", "content")
	f.mustFlush()
	reader.restart()
	require.Equal(t, "content", get(reader.files("a"), "later"))
	require.Zero(t, reader.link.writes.Load())
}

func TestAWrongBucketIsRefusedAndLeftAsItWas(t *testing.T) {
	for key, message := range map[string]string{
		"photos/cat.jpg": `holds other data, such as "photos/cat.jpg"`, "HEAD": "somebody else's",
	} {
		f := newHost(t, newMemoryBucket(), remote)
		must(f.link.put(key, []byte("ref: refs/heads/main"), backends.Condition{}))
		require.ErrorContains(t, second(Open("data", f.options())), message)
		require.Error(t, f.refusal(takeOver))
		require.Equal(t, 1, f.link.puts)
	}
	require.ErrorContains(t, newHost(t, newMemoryBucket()).refusal(takeOver), "holds no store")

	f, other := newFixture(t, remote, func(o *Options) { o.BucketName = "s3://right" }), newFixture(t, remote)
	require.NoError(t, f.Close())
	for message, bucket := range map[string]*memoryBucket{
		"holds no store": newMemoryBucket(), "holds another store": other.link.memoryBucket,
	} {
		_, err := Open("data", Options{fs: f.mem, Bucket: &link{memoryBucket: bucket}})
		require.ErrorContains(t, err, message)
		require.ErrorContains(t, err, "s3://right")
	}
	require.ErrorContains(
		t,
		second(Open("data", simulated(f.mem, &link{memoryBucket: newMemoryBucket()}))),
		"is in s3://right",
	)
}

func TestABucketThatWasPutBackToAnOlderCopyIsRefused(t *testing.T) {
	f := newFixture(t, remote)
	older, _ := f.link.get("HEAD")
	put(f.create("a"), "file", "content")
	f.makeCold()
	must(f.link.put("HEAD", older.content, backends.Condition{}))
	require.ErrorContains(t, f.Flush(t.Context()), "not as this server left it")
	require.NoError(t, f.Close())
	require.ErrorContains(t, second(Open("data", f.options())), "starts later than the bucket ends")
}

func withKeys(key, old string) func(*Options) {
	return func(o *Options) {
		if o.Key, o.OldKey = []byte(fmt.Sprintf("%32s", key)), nil; old != "" {
			o.OldKey = []byte(fmt.Sprintf("%32s", old))
		}
	}
}

func TestAKeyHidesEverythingAndCanBeAddedAndChanged(t *testing.T) {
	f := newFixture(t, remote)
	secret := noise(1, 5000)
	exposed := func() bool {
		for _, o := range f.link.list("") {
			if strings.Contains(string(o.content), secret[:32]) ||
				strings.Contains(string(o.content), "q7-secret-name") {
				return true
			}
		}
		return false
	}
	put(f.create("q7-secret-name"), "file", secret)
	f.mustFlush()
	require.True(t, exposed())
	require.ErrorContains(t, f.refusal(takeOver, withKeys("first", "")), "is not encrypted")

	f.adjust = append(f.adjust, withKeys("first", ""))
	f.restart()
	f.gc()
	require.False(t, exposed())
	require.ErrorContains(t, f.refusal(takeOver), "pass its key with --key-file")
	require.ErrorIs(t, f.refusal(takeOver, withKeys("second", "")), ErrWrongKey)

	f.adjust[1] = withKeys("second", "first")
	f.restart()
	require.ErrorIs(t, f.refusal(readOnly, withKeys("first", "")), ErrWrongKey)
	require.True(t, secret == get(f.beside(takeOver, withKeys("second", "")).files("q7-secret-name"), "file"))
}

func TestAStoreMovesFromItsFolderToABucketEvenOneInsideIt(t *testing.T) {
	data := t.TempDir()
	f := &fixture{t: t, Engine: must(Open(data, Options{segmentSize: 128 << 10}))}
	put(f.create("a"), "flushed", "one")
	f.makeCold()
	put(f.files("a"), "unflushed", "two")
	require.NoError(t, f.Close())

	require.NoError(t, os.Mkdir(data+"/bucket/new", 0o700))
	bucket := must(dir.Open(data + "/bucket/new"))
	require.NoError(t, must(Open(data, Options{Bucket: bucket})).Close())
	require.Empty(t, must(os.ReadDir(data+"/bucket/packs")))
	f.Engine = must(Open(t.TempDir(), Options{Bucket: bucket, TakeOver: true}))
	defer f.Close()
	require.Equal(t, "one two", get(f.files("a"), "flushed")+" "+get(f.files("a"), "unflushed"))
}

func TestAMoveWithAKeySendsNothingInTheClearAndCanBeInterrupted(t *testing.T) {
	f, secret := newFixture(t), noise(1, 5000)
	put(f.create("a"), "file", secret)
	f.makeCold()
	require.NoError(t, f.Close())
	bucket := &link{memoryBucket: newMemoryBucket()}
	moving := f.options()
	withKeys("key", "")(&moving)
	moving.Bucket = bucket

	bucket.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && key == "HEAD" {
			return errUnplugged
		}
		return do()
	})
	require.ErrorIs(t, second(Open("data", moving)), ErrBucket)
	f.adjust = append(f.adjust, withKeys("key", ""))
	f.start()
	put(f.files("a"), "later", "content")
	f.makeCold()
	require.NoError(t, f.Close())

	bucket.mend()
	f.Engine = must(Open("data", moving))
	require.Equal(t, "content", get(f.files("a"), "later"))
	require.True(t, f.status().Encrypted)
	for _, o := range bucket.list("") {
		require.NotContains(t, string(o.content), secret[:32])
	}
}

func TestACopyOfABucketMustBeWhole(t *testing.T) {
	f := newFixture(t, remote)
	put(f.create("a"), "file", "content")
	f.makeCold()
	require.NoError(t, f.Close())
	copied := &link{memoryBucket: newMemoryBucket()}
	opts := f.options()
	opts.Bucket, opts.BucketName = copied, "the copy"
	objects := f.link.list("")
	for _, o := range objects[:len(objects)-1] {
		must(copied.put(o.Key, o.content, backends.Condition{}))
	}
	require.ErrorContains(t, second(Open("data", opts)), "not a whole copy")
	must(copied.put(objects[len(objects)-1].Key, objects[len(objects)-1].content, backends.Condition{}))
	require.NoError(t, must(Open("data", opts)).Close())
	require.ErrorContains(t, second(Open("data", f.options())), "is an old copy")
}

func TestACopyOfADataDirectoryThatLosesARaceWithAFlushDoesNotStart(t *testing.T) {
	f := newFixture(t, remote)
	s := f.create("a")
	f.mustFlush()
	twin := newHost(t, f.link.memoryBucket, remote)
	twin.mem = smallHost(f.mem.CrashClone(vfs.CrashCloneCfg{}))
	twin.link.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && key == "HEAD" {
			twin.link.mend()
			put(s, "file", "content")
			f.mustFlush()
		}
		return do()
	})
	require.ErrorIs(t, second(Open("data", twin.options())), ErrFenced)
	f.mustFlush()
}

func TestAFirstClaimThatArrivesDuringTheNextStartIsRecognized(t *testing.T) {
	f := newHost(t, newMemoryBucket(), remote)
	var late func() error
	f.link.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && key == "HEAD" && late == nil {
			late = do
			return errUnplugged
		} else if verb == "list" && key == "" && late != nil {
			require.NoError(t, late())
		}
		return do()
	})
	require.ErrorIs(t, second(Open("data", f.options())), ErrBucket)
	f.start()
	f.mustFlush()
}

func TestAnEncryptedStoreCannotBeSwappedForAPlainOne(t *testing.T) {
	f := newFixture(t, remote)
	require.ErrorIs(t, f.refusal(readOnly, withKeys("key", "")), ErrWrongKey)
	plain, _ := f.link.get("HEAD")
	f.adjust = append(f.adjust, withKeys("key", ""))
	f.restart()
	require.NoError(t, f.Close())
	must(f.link.put("HEAD", plain.content, backends.Condition{}))
	require.ErrorIs(t, second(Open("data", f.options())), ErrWrongKey)
}

func TestCheckDoesNotMistakeAnothersCleaningOrAMissingHead(t *testing.T) {
	f := newFixture(t, remote)
	f.halfDead()
	reader := f.beside(readOnly)
	f.gc()
	require.ErrorIs(t, second(reader.Check(t.Context(), CheckOptions{})), ErrStale)
	f.link.remove("HEAD")
	require.ErrorContains(t, second(f.Check(t.Context(), CheckOptions{})), "HEAD is missing")
}
