package engine

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// halfDead leaves a file of 1 MiB in packs that are half dead, and returns its content.
func (f *fixture) halfDead() string {
	content := []byte(noise(1, mebibyte))
	file := put(f.create("a"), "file", string(content))
	f.mustFlush()
	for at := 0; at < mebibyte; at += 8192 {
		copy(content[at:], noise(byte(at>>13), 4096))
		must(file.WriteAt(content[at:at+4096], int64(at)))
	}
	f.makeCold()
	return string(content)
}

func (f *fixture) keys() (keys []string) {
	for _, o := range f.link.list("") {
		keys = append(keys, o.Key)
	}
	return keys
}

func TestGCGivesBackDeadSpaceAndKeepsWhatCheckpointsHold(t *testing.T) {
	f := newFixture(t, remote)
	content := f.halfDead()
	f.checkpoint("a@kept")
	put(f.files("a"), "file", noise(7, mebibyte))
	collected := must(f.GC(t.Context(), GCOptions{}))
	require.Zero(t, collected.Deleted, "the grace period is not over")
	require.InDelta(t, collected.Waiting, f.gc().Deleted, 2000, "this one also replaces a manifest")
	require.InDelta(t, 2*mebibyte, f.link.size(""), 20_000)
	require.True(t, content == get(f.beside(readOnly).files("a@kept"), "file"))

	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true}))
	f.gc()
	require.Less(t, f.link.size(""), int64(1000))
	require.Less(
		t,
		f.store.Probe().Journal().Written()-f.store.Probe().Journal().Floor(),
		2*f.store.Probe().SegmentSize(),
	)
}

func TestSpaceComesBackAndSmallPacksMergeByThemselves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground)
		put(f.create("junk"), "file", noise(1, mebibyte))
		s := f.create("a")
		for i := range 60 {
			put(s, fmt.Sprint(i), noise(byte(i), 100))
			time.Sleep(store.FlushInterval)
		}
		require.NoError(t, f.Remove(t.Context(), Ref{Disk: "junk"}, RemoveOptions{Force: true, Purge: true}))
		time.Sleep(DefaultGrace + time.Minute)
		require.Less(t, f.link.size(""), int64(50_000))
		require.Less(t, len(f.keys()), 25)
		writes := f.link.writes.Load()
		time.Sleep(time.Minute)
		require.Equal(t, writes, f.link.writes.Load())
	})
}

func TestAFailedReadOrListingWhileCleaningDeletesNothing(t *testing.T) {
	for failing := int32(1); ; failing++ {
		f := newFixture(t, remote)
		f.halfDead()
		before := f.keys()
		var reads atomic.Int32
		f.link.intercept(func(verb, _ string, do func() error) error {
			if (verb == "get" || verb == "list") && reads.Add(1) == failing {
				return errUnplugged
			}
			return do()
		})
		if _, err := f.GC(t.Context(), GCOptions{Grace: new(time.Duration)}); err == nil {
			require.Greater(t, failing, reads.Load())
			require.Greater(t, failing, int32(5))
			return
		}
		require.Subset(t, f.keys(), before, "after read %d failed", failing)
	}
}

func TestAnUploadThatStallsPastTheGracePeriodIsNotCleanedAway(t *testing.T) {
	for name, stalls := range map[string]func(*fixture) error{
		"a compaction": func(f *fixture) error { return second(f.GC(f.t.Context(), GCOptions{})) },
		"a flush":      func(f *fixture) error { put(f.files("a"), "more", "content"); return f.Flush(f.t.Context()) },
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t, remote)
			content := f.halfDead()
			f.link.intercept(func(verb, key string, do func() error) error {
				err := do()
				if verb == "put" && strings.HasPrefix(key, "packs/") {
					time.Sleep(10 * DefaultGrace)
				}
				return err
			})
			done := make(chan error)
			go func() { done <- stalls(f) }()
			for range 3 {
				time.Sleep(2 * DefaultGrace)
				require.NoError(t, f.store.Probe().Packs().FindLeftovers(t.Context(), true))
				must(f.store.Probe().Packs().DeleteGarbage(t.Context(), 0))
			}
			require.NoError(t, <-done)
			f.link.mend()
			f.gc()
			restored := f.beside(takeOver)
			require.True(t, content == get(restored.files("a"), "file"), name)
			require.Empty(t, restored.damage(), name)
		})
	}
}

func TestGCRemovesWhatACrashedUploadLeftAndNothingOfAnybodyElses(t *testing.T) {
	f := newFixture(t, remote)
	require.NoError(t, put(f.create("a"), "file", noise(1, mebibyte)).Sync())
	f.link.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && key == "HEAD" {
			return errUnplugged
		}
		return do()
	})
	require.ErrorIs(t, f.Flush(t.Context()), ErrBucket)
	f.crash()
	others := []string{
		"notes.txt", "packs/mine", "packs/00000000-" + strings.Repeat("0", 32),
		"nested/" + f.link.list("packs/")[0].Key,
	}
	for _, key := range others {
		must(f.link.put(key, []byte("x"), backends.Condition{}))
	}
	require.Greater(t, f.gc().Deleted, int64(mebibyte))
	require.Less(t, f.link.size(""), int64(mebibyte+10_000))
	require.Subset(t, f.keys(), others)
}

// flipInBucket damages the first pack that holds a text, and returns a function that restores it.
func (f *fixture) flipInBucket(text string) (restore func()) {
	for _, o := range f.link.list("packs/") {
		if at := strings.Index(string(o.content), text); at >= 0 {
			o.content[at] ^= 1
			return func() { o.content[at] ^= 1 }
		}
	}
	panic("no pack holds it")
}

func TestADeepCheckNamesDamageInTheBucketAndCleaningLeavesItToBeRestored(t *testing.T) {
	f := newFixture(t, remote)
	content := f.halfDead()
	restore := f.flipInBucket(content[300_000+4096:][:20])
	require.Empty(t, f.damage())
	damage := must(f.Check(t.Context(), CheckOptions{Deep: true})).Damage
	require.Equal(t, "file", damage[0].Path)
	require.Contains(t, damage[0].Problem, "bad checksum near byte")
	s := f.files("a")
	require.ErrorIs(t, second(readWhole(s, must(s.Resolve("file")))), ErrDamaged)

	require.ErrorIs(t, second(f.GC(t.Context(), GCOptions{Grace: new(time.Duration)})), ErrDamaged)
	restore()
	f.gc()
	require.True(t, content == get(s, "file"))
}

func TestEachCopyRepairsTheOther(t *testing.T) {
	f := newFixture(t, remote)
	s, content := f.create("a"), "needle"+noise(1, 10_000)
	put(s, "file", content)
	f.mustFlush()
	f.flipNeedle()
	require.True(t, content == get(s, "file"))

	f.rewrite("data/journal", func(_ string, b []byte) { copy(b, strings.Replace(string(b), "oeedle", "needle", 1)) })
	for _, o := range append(f.link.list("packs/"), f.link.list("manifests/")...) {
		f.link.remove(o.Key)
	}
	for _, d := range f.damage() {
		require.Contains(t, d.Problem, "is missing from the bucket; nothing is lost yet, and gc repairs it")
	}
	f.gc()
	require.True(t, content == get(f.beside(takeOver).files("a"), "file"))
}

func TestNothingIsCleanedWhileARestoredMapCannotBeRead(t *testing.T) {
	f := newFixture(t, remote)
	put(f.create("a"), "file", noise(1, 10_000))
	f.mustFlush()
	nodes := f.link.list("packs/")[0]
	if other := f.link.list("packs/")[1]; other.Size < nodes.Size {
		nodes = other
	}
	f.link.remove(nodes.Key)
	restored := f.beside(takeOver)
	require.ErrorContains(t, second(restored.GC(t.Context(), GCOptions{})), "nothing is cleaned until")
	require.Equal(t, Ref{Disk: "a"}, restored.damage()[0].Ref)

	must(f.link.put(nodes.Key, nodes.content, backends.Condition{}))
	restored.gc()
	require.True(t, noise(1, 10_000) == get(restored.files("a"), "file"))
}
