package engine

import (
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linked"
)

// These tests are about write-back.

func TestOnlyFilesThatLastReachTheBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newLinked(t, newMemoryOrigin(nil), inBackground)
		save(f.s, "draft", "text")
		time.Sleep(linked.SettleTime - time.Second)
		require.NoError(t, rename(f.s, "draft", "final"))
		save(f.s, "scratch", "text")
		time.Sleep(time.Second)
		require.NoError(t, f.s.Unlink(Root, "scratch"))
		time.Sleep(linked.SettleTime + 2*time.Second)
		requests, _, _ := f.origin.cost()
		require.Equal(t, 1, requests["put"])
		require.Equal(t, map[string]string{"final": "text"}, f.origin.contents())
		require.Zero(t, f.status().Pending)

		for range 70 { // one that never settles gets there too
			require.NoError(t, appendTo(f.s, "final", "."))
			time.Sleep(time.Second)
		}
		require.Contains(t, f.origin.contents()["final"], "text....")
	})
}

func TestRenameChmodAndAppendMoveNoOldBytesAndKeepProperties(t *testing.T) {
	properties := backends.Properties{
		Headers:  backends.Headers{ContentType: "text/csv"},
		Metadata: map[string]string{"team": "red"}, Settings: map[string]string{"key": "kms"},
	}
	o := newMemoryOrigin(nil)
	o.likeGCS = true
	o.set("d/table", "old rows", properties)
	f := newLinked(t, o, neverCopyUp)
	f.checkpoint("a@before")
	for _, change := range []func() error{
		func() error { return rename(f.s, "d", "e") },
		func() error {
			_, err := f.s.SetAttr(must(f.s.Resolve("e/table")).Ino, AttrChange{Mode: new(uint32(0o600))})
			return err
		},
		func() error { return appendTo(f.s, "e/table", "+1") },
		func() error { return appendTo(f.s, "e/table", "+2") },
	} {
		require.NoError(t, change())
		f.writeBack()
	}
	_, sent, fetched := o.cost()
	require.Equal(t, [2]int{4, 0}, [2]int{sent, fetched})
	require.Equal(t, "old rows", get(f.files("a@before"), "d/table"))

	save(f.s, "e/.table.swp", "saved by an editor")
	f.writeBack()
	require.NoError(t, rename(f.s, "e/.table.swp", "e/table"))
	f.writeBack()
	require.Equal(t, map[string]string{"e/table": "saved by an editor"}, o.contents())
	got := *o.all()["e/table"].Properties
	maps.DeleteFunc(got.Metadata, func(name, _ string) bool { return name != "team" })
	require.Equal(t, properties, got)
	require.Equal(t, "old rows", get(f.files("a@before"), "d/table"))
}

func TestASourceIsNeverDeletedBeforeItsDestinationExists(t *testing.T) {
	contents := manyObjects("logs/%d", 6)
	f := newLinked(t, newMemoryOrigin(contents), neverCopyUp)
	for _, move := range [][2]string{{"5", "6"}, {"4", "5"}, {"3", "4"}, {"2", "3"}} { // as a log is rotated
		require.NoError(t, rename(f.s, "logs/"+move[0], "logs/"+move[1]))
	}
	require.NoError(t, rename(f.s, "logs", "kept"))
	require.NoError(t, rename(f.s, "kept", "logs"))
	f.origin.intercept(func(_, _ string, do func() error) error {
		err := do()
		var all string
		for _, content := range f.origin.contents() {
			all += content
		}
		for _, content := range contents {
			if !strings.Contains(all, content) {
				t.Errorf("no object holds %q", content)
			}
		}
		return err
	})
	f.writeBack()
	_, sent, fetched := f.origin.cost()
	require.Zero(t, sent+fetched)
	require.Equal(
		t,
		map[string]string{"logs/0": "0", "logs/1": "1", "logs/3": "2", "logs/4": "3", "logs/5": "4", "logs/6": "5"},
		f.origin.contents(),
	)
}

func TestADeleteWhoseReplyWasLostIsUndoneIfTheNameComesBack(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"file": "content"}))
	require.NoError(t, rename(f.s, "file", "moved"))
	f.origin.intercept(func(verb, _ string, do func() error) error {
		if err := do(); verb != "delete" {
			return err
		}
		return errUnplugged
	})
	require.Error(t, f.WriteBack(t.Context(), "a"))
	require.NoError(t, rename(f.s, "moved", "file"))
	f.losePower()
	f.writeBack()
	require.Equal(t, map[string]string{"file": "content"}, f.origin.contents())
}

func TestAFileThatComesBackToAKeyThatAnOutsiderHasTakenIsKept(t *testing.T) {
	for name, arrives := range map[string]bool{"the delete's reply is lost": true, "the delete is lost": false} {
		t.Run(name, func(t *testing.T) {
			f := newLinked(t, newMemoryOrigin(map[string]string{"file": "ours"}))
			require.NoError(t, rename(f.s, "file", "moved"))
			f.origin.intercept(func(verb, _ string, do func() error) error {
				if verb != "delete" {
					return do()
				} else if arrives {
					_ = do() // the contents below show what it did
				}
				return errUnplugged
			})
			require.Error(t, f.WriteBack(t.Context(), "a"))
			f.origin.mend()
			f.origin.set("file", "theirs", backends.Properties{})
			require.NoError(t, rename(f.s, "moved", "file"))
			f.writeBack()
			require.ElementsMatch(t, []string{"ours", "theirs"}, slices.Collect(maps.Values(f.origin.contents())))
			require.Equal(t, "theirs", f.origin.contents()["file"])
		})
	}
}

func TestAFileThatComesBackBeforeItsDeleteReadsFromItsFirstKeyAgain(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"file": "ours"}))
	f.store.Cache().SetLimit(0)
	require.NoError(t, rename(f.s, "file", "moved"))
	f.origin.loseDeletes()
	require.Error(t, f.WriteBack(t.Context(), "a"))
	f.origin.mend()
	require.NoError(t, rename(f.s, "moved", "file"))
	f.origin.set("moved", "theirs", backends.Properties{})
	f.writeBack()
	f.losePower()
	require.Equal(t, "ours", get(f.s, "file"))

	require.NoError(t, rename(f.s, "file", "last"))
	f.writeBack()
	require.Equal(t, map[string]string{"last": "ours", "moved": "theirs"}, f.origin.contents())
}

func TestAnOpenFileOutlivesItsObject(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"file": "content"}))
	reader := must(f.s.Open(must(f.s.Resolve("file")).Ino, false))
	require.NoError(t, f.s.Unlink(Root, "file"))
	f.store.Cache().SetLimit(0)
	f.writeBack()
	require.Empty(t, f.origin.contents())
	require.Equal(t, "content", must(readAll(reader)))
}

func TestAConflictLosesNeitherVersion(t *testing.T) {
	f := newLinked(
		t,
		newMemoryOrigin(map[string]string{"edited.txt": "old", "deleted": "old", "moved": "old", "vanishes": "old"}),
	)
	require.NoError(t, appendTo(f.s, "edited.txt", " and ours"))
	require.NoError(t, appendTo(f.s, "vanishes", " and ours"))
	require.NoError(t, f.s.Unlink(Root, "deleted"))
	require.NoError(t, rename(f.s, "moved", "elsewhere"))
	save(f.s, "created", "ours")
	for _, key := range []string{"edited.txt", "deleted", "moved", "created"} {
		f.origin.set(key, "theirs", backends.Properties{})
	}
	f.origin.unset("vanishes")
	f.expire()
	require.Equal(t, "old and ours", get(f.s, "edited.txt"))
	f.writeBack()
	f.losePower()

	keptAs := map[string]string{}
	for _, c := range f.status().Conflicts {
		keptAs[c.Key] = c.KeptAs
	}
	require.Len(t, keptAs, 4)
	require.Regexp(t, `^edited\.conflict-\d{8}-\d{6}\.txt$`, keptAs["edited.txt"])
	want := map[string]string{
		"edited.txt": "theirs", "deleted": "theirs", "moved": "theirs", "created": "theirs",
		keptAs["edited.txt"]: "old and ours", keptAs["created"]: "ours", "vanishes": "old and ours",
	}
	require.Equal(t, want, f.origin.contents())
	require.Len(t, namesIn(f.s, "."), len(want))
	for name, content := range want {
		require.Equal(t, content, get(f.s, name))
	}
	require.NoError(t, rename(f.s, keptAs["created"], "created"))
	f.writeBack()
	require.Len(t, f.status().Conflicts, 3)
	require.Equal(t, "ours", f.origin.contents()["created"])
}

func TestAFileThatIsOpenForWritingIsNotReplacedUnderItsWriter(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(nil))
	writer := put(f.s, "db", "ours")
	f.writeBack()
	f.origin.set("db", "theirs", backends.Properties{})
	f.expire()
	namesIn(f.s, ".")
	must(writer.WriteAt([]byte("!"), 4))
	f.writeBack()
	require.Equal(t, map[string]string{"db": "theirs", f.status().Conflicts[0].KeptAs: "ours!"}, f.origin.contents())
}

func TestWhatWasWrittenToALargeObjectThatHasGoneIsKeptAndReported(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"large": "old"}), neverCopyUp)
	require.NoError(t, appendTo(f.s, "large", "ours"))
	f.origin.set("large", "theirs", backends.Properties{})
	require.ErrorContains(t, f.WriteBack(t.Context(), "a"), "save what was written")
	kept, p := must(f.s.Open(must(f.s.Resolve(f.status().Conflicts[0].KeptAs)).Ino, false)), make([]byte, 4)
	must(kept.ReadAt(p, 3))
	require.Equal(t, "ours", string(p))
	require.Equal(t, map[string]string{"large": "theirs"}, f.origin.contents())
}

func TestChangesThatTheBucketRefusesAreReportedKeptAndSentLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newLinked(t, newMemoryOrigin(map[string]string{"theirs": ""}), inBackground)
		for name := range manyObjects("%d", 100) {
			save(f.s, name, name)
		}
		require.NoError(t, f.s.Close())
		f.origin.fail(backends.ErrDenied)
		require.ErrorIs(t, f.WriteBack(t.Context(), ""), backends.ErrDenied)
		require.ErrorIs(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{}), ErrWouldLose)
		require.ErrorContains(t, f.status().Fault, "access denied")
		require.ErrorContains(t, f.Close(), "100 changes are pending")

		f.start()
		time.Sleep(time.Minute)
		f.origin.mend()
		time.Sleep(15 * time.Second)
		require.Len(t, f.origin.contents(), 101)
		require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Purge: true}))
		time.Sleep(time.Minute)
		require.Len(t, f.origin.contents(), 101)
		require.Empty(t, f.links())
	})
}

func TestWhatCannotBeAnObjectStaysOnTheDisk(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(nil))
	must(f.s.Make(Root, "pipe", Spec{Mode: syscall.S_IFIFO | 0o600}))
	save(f.s, "caf\xe9", "latin")
	save(f.s, "fine", "fine")
	require.ErrorContains(t, f.WriteBack(t.Context(), "a"), `"caf\xe9": a key must be UTF-8`)
	require.Equal(t, map[string]string{"fine": "fine"}, f.origin.contents())
	require.NoError(t, rename(f.s, "caf\xe9", "café"))
	f.writeBack()
	f.expire()
	require.Equal(t, []string{"café", "fine", "pipe"}, namesIn(f.s, "."))
	require.NoError(t, f.status().Fault)
}

func TestALargeFileStopsTakingSpaceOnceItIsInTheBucket(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(nil), func(o *Options) {
		o.linkSizes = linked.Sizes{CopyUp: 1, Release: 1 << 20}
	})
	content := strings.Repeat("large", 1<<20)
	f.checkpoint("a@empty")
	save(f.s, "large", content)
	f.writeBack()
	require.Less(t, f.liveBytes(), int64(100<<10))
	require.True(t, content == get(f.s, "large"))
	require.NoError(t, f.s.Unlink(Root, "large"))
	f.writeBack()
	require.Less(t, f.liveBytes(), int64(100<<10), "a checkpoint from before the file keeps nothing of it")
}

func TestTheNextLeaderFinishesWriteBackAndKnowsTheLastOnesObjects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, o := newSimCluster(
			t,
			1,
			"x",
			"y",
			"z",
		), newMemoryOrigin(
			map[string]string{"d/log": "old", "d/other": "other"},
		)
		for _, n := range c.nodes {
			n.adjust = func(opts *Options) { o.reachable(opts); neverCopyUp(opts) }
		}
		c.startAll()
		old, f := c.leader()
		must(f.Create(t.Context(), "a", CreateOptions{Link: &LinkOptions{URL: "s3://bucket"}}))
		f.checkpoint("a@before")
		s := f.files("a")
		require.NoError(t, rename(s, "d", "e"))
		require.NoError(t, appendTo(s, "e/log", " and new"))
		require.NoError(t, s.Sync())
		o.intercept(func(verb, _ string, do func() error) error {
			if err := do(); verb != "put" {
				return err
			}
			return errHang
		})
		c.await("a put", func() bool { return o.contents()["e/log"] != "" })
		old.losePower()
		o.mend()
		c.await("write-back", func() bool { return len(o.contents()) == 2 && o.contents()["e/other"] != "" })
		require.Equal(t, map[string]string{"e/log": "old and new", "e/other": "other"}, o.contents())
		_, f = c.leader()
		require.Empty(t, must(f.Disk(t.Context(), "a")).Link.Conflicts)
		require.Equal(t, "old", contentOf(f, "a@before", "d/log"))
	})
}
