package engine

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/store"
)

func TestAStoreOutlivesTheLossOfItsHead(t *testing.T) {
	for name, adjust := range map[string][]func(*Options){
		"in its folder": nil, "in a bucket": {remote}, "with a key": {remote, withKeys("key", "")},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, adjust...)
			put(f.create("a"), "flushed", noise(1, 300_000))
			f.makeCold()
			f.link.remove("HEAD")
			synced(f, "unflushed", "content")
			require.ErrorContains(t, f.Flush(t.Context()), "start this server again with --salvage")
			synced(f, "later", "content")
			f.halt(0)
			require.ErrorContains(t, f.startFailure(), "start with --salvage, which writes it anew")
			require.ErrorContains(t, f.refusal(takeOver), "start with --salvage")

			require.NoError(t, f.startFailure(salvage))
			f.start()
			f.gc()
			require.Equal(t, noise(1, 300_000), contentOf(f, "a", "flushed"))
			require.Equal(t, "content", contentOf(f, "a", "later"))
			require.Empty(t, f.damage())
		})
	}
}

func TestHeadIsWrittenAgainFromTheManifestsAlone(t *testing.T) {
	f := newFixture(t, remote, withKeys("first", ""))
	require.NoError(t, f.create("a").Close())
	for _, content := range []string{"one", "two", "three"} {
		synced(f, "file", content)
		f.mustFlush()
	}
	f.adjust[1] = withKeys("second", "first")
	f.restart()
	f.halt(0)
	f.link.remove("HEAD")

	require.ErrorIs(t, f.refusal(salvage, withKeys("first", "")), ErrWrongKey)
	require.Equal(t, "three", contentOf(f.beside(salvage, readOnly, withKeys("second", "")), "a", "file"))
	require.Empty(t, f.link.head(), "a read-only server writes nothing")
	heir := f.beside(salvage, withKeys("second", ""))
	require.Equal(t, "three", contentOf(heir, "a", "file"))
	require.Empty(t, heir.damage())
}

func TestSalvageNeverGivesTheStoreBackToAFencedOwner(t *testing.T) {
	old := newFixture(t, remote)
	require.NoError(t, old.create("a").Close())
	old.mustFlush()
	heir := old.beside(takeOver)
	synced(heir, "file", "the heir's")
	heir.mustFlush()
	old.link.remove("HEAD")
	synced(old, "file", noise(1, 900_000))
	require.Error(t, old.Flush(t.Context())) // Its manifest is now the youngest, and reaches furthest.
	old.halt(0)
	heir.halt(0)

	require.ErrorContains(t, old.startFailure(salvage), "has taken over")
	require.Equal(t, "the heir's", contentOf(old.beside(salvage), "a", "file"))
}

func TestAnEmptiedBucketIsFilledAgainOnlyFromAWholeJournal(t *testing.T) {
	for _, whole := range []bool{true, false} {
		f := newFixture(t, remote)
		put(f.create("a"), "file", "content")
		if f.mustFlush(); !whole {
			f.makeCold()
		}
		require.NoError(t, f.Close())
		for _, o := range f.link.list("") {
			f.link.remove(o.Key)
		}
		require.ErrorContains(t, f.startFailure(), "or pass --salvage")
		if !whole {
			require.ErrorContains(t, f.startFailure(salvage), "has only the recent part")
			continue
		}
		require.NoError(t, f.startFailure(salvage))
		f.start()
		f.mustFlush()
		require.Equal(t, "content", contentOf(f.beside(takeOver), "a", "file"))
	}
}

func TestADamagedSpareHeadIsFoundAndReplaced(t *testing.T) {
	f := newFixture(t, remote)
	put(f.create("a"), "file", "content")
	f.gc()
	manifest := f.link.list("manifests/")[0]
	manifest.content[len(manifest.content)-10] ^= 1
	must(f.link.put(manifest.Key, manifest.content, backends.Condition{}))
	require.Contains(t, f.damage()[0].Problem, "the spare HEAD")
	f.gc()
	require.Empty(t, f.damage())
}

func TestATenantsBucketOutlivesTheLossOfItsHead(t *testing.T) {
	var w world
	f := newFixture(t, remote, w.reachable)
	require.NoError(t, f.housed("acme", "content").Flush(t.Context()))
	f.makeCold()
	w.link("acme").remove("HEAD")
	f.adjust = append(f.adjust, salvage)
	f.restart()
	require.Equal(t, "content", f.readAs("acme", "a", "file"))
	f.gc()
	require.NotEmpty(t, w.link("acme").head())
}

func TestAClusterOutlivesTheLossOfItsHead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		_, f := c.leader()
		f.mustFlush()
		c.bucket.remove("HEAD")
		synced(f, "later", "later")
		require.ErrorContains(t, f.Flush(t.Context()), "--salvage")

		n := c.followers()[0]
		require.NoError(t, n.stop())
		require.NoError(t, n.start())
		require.ErrorContains(t, n.failure(), "start one node with --salvage")
		n.adjust = salvage
		require.NoError(t, n.start())
		time.Sleep(4 * store.FlushInterval)
		c.awaitMembers("A B C")
		requireAll(newHost(t, c.bucket).beside(readOnly), []string{"later"})
	})
}
