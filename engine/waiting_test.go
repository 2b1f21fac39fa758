package engine

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// These tests are of a tenant whose own bucket is down, and whose data may not wait in the server's.

var waitingContent = noise(9, 300_000)

func noGrace(o *Options) { o.Grace = -1 }

// writeAs syncs a file on a tenant's disk.
func (f *fixture) writeAs(tenant, disk, name, content string) {
	s := f.filesAs(must(f.In(tenant)), disk)
	defer s.Close()
	require.NoError(f.t, put(s, name, content).Sync())
}

// startOutage gives the tenant "acme" a disk "a", whose "file" is in its bucket and whose "waiting" cannot get there.
func (f *fixture) startOutage(w *world) *Access {
	a := f.housed("acme", "flushed")
	require.NoError(f.t, a.Flush(f.t.Context()))
	w.link("acme").fail(errUnplugged)
	f.writeAs("acme", "a", "waiting", waitingContent)
	return a
}

// churn has the default tenant write enough to move the journal on by several segments, and gives back all the space
// that it can.
func (f *fixture) churn() {
	name := fmt.Sprint("churn", f.catalog.LastID())
	require.NoError(f.t, f.create(name).Close())
	f.writeAs("", name, "file", noise(2, 600_000))
	must(f.GC(f.t.Context(), GCOptions{}))
	f.store.DropCaches()
}

func (f *fixture) waitingBytes() int64 {
	return must(f.In("acme")).caller.Tenant().WaitingBytes()
}

func (f *fixture) hasFile(tenant, ref, name string) bool {
	s := f.filesAs(must(f.In(tenant)), ref)
	defer s.Close()
	return second(s.Resolve(name)) == nil
}

func TestATenantsDataWaitsInTheJournalAndNeverInTheServersBucket(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable), t.Context()
	a := f.startOutage(&w)
	require.ErrorContains(t, a.Flush(ctx), `writes wait on the server's disk, because of the bucket of tenant "acme"`)
	require.False(t, must(a.Disk(ctx, "a")).InBucket)
	require.InDelta(t, len(waitingContent), must(f.Tenants(ctx))[0].Waiting, 40_000)

	for _, restart := range []func(){func() {}, f.crash, func() {
		f.halt(0)
		require.NoError(t, f.mem.RemoveAll("data/index"))
		f.start()
	}} {
		restart()
		f.writeAs("acme", "a", "more", fmt.Sprint(f.catalog.LastID()))
		require.NoError(t, f.Flush(ctx), "other tenants flush as usual")
		f.churn()
		require.Less(t, f.store.Probe().Journal().KeptBytes(), int64(1<<20))
		require.True(t, f.readAs("acme", "a", "waiting") == waitingContent)
	}
	require.False(t, f.link.holds(waitingContent[:100]))

	w.link("acme").mend()
	require.Empty(t, f.damage())
	require.NoError(t, must(f.In("acme")).Flush(ctx))
	f.churn()
	require.Zero(t, f.waitingBytes()+f.store.Probe().Journal().KeptBytes())
	require.True(t, w.alone(t, "acme", readOnly).readAs("acme", "a", "waiting") == waitingContent)
}

func TestTheFallbackCanBeChosenAndWithdrawnDuringAnOutage(t *testing.T) {
	var w world
	f, ctx, later := newFixture(t, remote, w.reachable, noGrace), t.Context(), noise(3, 200_000)
	f.startOutage(&w)
	f.churn()
	must(f.SetTenant(ctx, "acme", TenantOptions{ServerBucketFallback: new(true)}))
	f.churn()
	require.True(t, f.link.holds(waitingContent[:100]))
	require.Zero(t, f.waitingBytes())

	must(f.SetTenant(ctx, "acme", TenantOptions{ServerBucketFallback: new(false)}))
	f.writeAs("acme", "a", "later", later)
	f.writeAs("acme", "a", "waiting", noise(4, len(waitingContent))) // What the server's bucket has is now dead.
	f.churn()
	require.False(t, f.link.holds(later[:100]))

	w.link("acme").mend()
	reader := f.beside(readOnly, w.reachable)
	require.True(t, reader.readAs("acme", "a", "waiting") == waitingContent)
	require.False(t, reader.hasFile("acme", "a", "later"))
	require.Empty(t, reader.damage())

	require.NoError(t, must(f.In("acme")).Flush(ctx))
	f.churn()
	require.False(t, f.link.holds(waitingContent[:100]))
	require.True(t, w.alone(t, "acme", readOnly).readAs("acme", "a", "later") == later)
}

func TestATakeOverRewindsAWaitingTenantAndRevivesNothing(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable, noGrace), t.Context()
	a := f.housed("acme", "flushed")
	for _, name := range []string{"first", "second"} {
		must(a.Checkpoint(ctx, "a", CheckpointOptions{Name: name}))
	}
	must(a.Branch(ctx, Ref{Disk: "a", Checkpoint: "first"}, "purged", "deleted"))
	revoked, revokedSecret, err := a.CreateToken(ctx, TokenOptions{})
	require.NoError(t, err)
	_, endedSecret := f.grant(a, TokenOptions{Ref: Ref{Disk: "deleted"}})
	require.NoError(t, a.Flush(ctx))

	w.link("acme").fail(errUnplugged)
	f.writeAs("acme", "a", "waiting", waitingContent)
	must(a.Checkpoint(ctx, "a", CheckpointOptions{Name: "late"}))
	must(a.Create(ctx, "new", CreateOptions{}))
	require.NoError(t, a.RevokeToken(ctx, revoked.ID))
	require.NoError(t, a.Remove(ctx, Ref{Disk: "deleted"}, RemoveOptions{}))
	require.NoError(t, a.Remove(ctx, Ref{Disk: "purged"}, RemoveOptions{Purge: true}))
	require.NoError(t, a.Remove(ctx, Ref{Disk: "a", Checkpoint: "second"}, RemoveOptions{Purge: true}))
	_, lateSecret := f.grant(a, TokenOptions{})
	put(f.create("others"), "file", "after the outage began")
	f.churn()
	w.link("acme").mend()

	requireRewound := func(next *fixture) {
		var refs []string
		isTenants := func(info *record.Entry) bool { return info.GetTenant() == a.caller.Tenant().ID() }
		for _, e := range next.entries(isTenants) {
			refs = append(refs, fmt.Sprint(next.catalog.RefOf(e.ID()), "<", next.catalog.RefOf(e.Info().GetParent())))
		}
		require.Equal(t, []string{"a<a@first", "a@first<", "deleted<a@first"}, refs)
		require.Equal(t, "flushed", next.readAs("acme", "a", "file"))
		require.False(t, next.hasFile("acme", "a", "waiting"))
		require.Equal(t, "after the outage began", next.readAs("", "others", "file"))
		require.ErrorIs(t, second(next.Authenticate(revokedSecret, "")), ErrBadToken)
		if ended, err := next.Authenticate(endedSecret, ""); err == nil {
			require.Error(t, second(ended.Disk(ctx, "deleted")))
		}
		require.NoError(t, second(next.Authenticate(lateSecret, "")))
		require.Empty(t, next.damage())
	}
	requireRewound(f.beside(readOnly, w.reachable))
	next := f.beside(takeOver, w.reachable)
	next.halt(0) // The bucket does not record the rewind yet.
	require.NoError(t, next.mem.RemoveAll("data/index"))
	next.link.fail(errUnplugged)
	next.start() // It goes by its copy of the manifest, and reads the bucket's later.
	next.link.mend()
	requireRewound(next)
	require.NoError(t, must(next.In("acme")).Flush(ctx))
	requireRewound(next.beside(readOnly, w.reachable))

	require.ErrorIs(t, f.Flush(ctx), ErrFenced)
	f.store.DropCaches()
	f.adjust = append(f.adjust, readOnly)
	f.crash()
	require.True(t, f.readAs("acme", "a", "waiting") == waitingContent, "the old directory keeps it for export")
	require.Equal(t, "after the outage began", f.readAs("", "others", "file"))
}

func TestAnImageThatARewoundDiskSharesIsNotCleanedAway(t *testing.T) {
	for _, branches := range []bool{true, false} {
		var w world
		f, ctx, image := newFixture(t, remote, w.reachable, noGrace), t.Context(), noise(1, 400_000)
		put(f.create("base"), "shared", image)
		f.checkpoint("base@v1")
		require.NoError(t, f.Share(ctx, Ref{Disk: "base", Checkpoint: "v1"}, true))
		a := f.housed("acme", "flushed")
		if branches {
			must(a.BranchWith(ctx, Ref{Disk: "base", Checkpoint: "v1"}, BranchOptions{Image: true}, "b"))
		} else {
			must(a.Create(ctx, "b", CreateOptions{}))
		}
		f.crash()
		require.NoError(t, must(f.In("acme")).Flush(ctx))

		w.link("acme").fail(errUnplugged)
		f.writeAs("acme", "b", "shared", noise(3, len(image)))
		require.NoError(t, f.Remove(ctx, Ref{Disk: "base"}, RemoveOptions{Force: true, Purge: true}))
		f.churn()
		require.Equal(t, branches, f.link.holds(image[:100]), "only a tenant that has branched an image holds any back")
		w.link("acme").mend()
		reader := f.beside(readOnly, w.reachable)
		require.True(t, !branches || reader.readAs("acme", "b", "shared") == image)
		require.Empty(t, reader.damage())

		require.NoError(t, must(f.In("acme")).Flush(ctx))
		require.NoError(t, f.store.Clean(ctx))
		require.False(t, f.link.holds(image[:100]))
	}
}

func TestAStoreIsNotHandedOverOrReleasedWhileATenantsDataWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		f := newFixture(t, remote, inBackground, w.reachable)
		f.startOutage(&w)
		heir := newHost(t, f.link.memoryBucket, remote, takeOver, asking, w.reachable)
		require.ErrorContains(t, second(Open("data", heir.options())), `the latest writes of tenant "acme"`)
		time.Sleep(time.Minute)
		f.writeAs("acme", "a", "more", "after the refusal")

		require.ErrorIs(t, f.Close(), ErrBucket)
		head, _ := f.store.Probe().Packs().Head()
		require.False(t, head.Released)

		f.start()
		time.Sleep(10 * time.Minute)
		w.link("acme").mend()
		heir.start()
		require.True(t, heir.readAs("acme", "a", "waiting") == waitingContent)
		require.Equal(t, "after the refusal", heir.readAs("acme", "a", "more"))
	})
}

func TestABackupThatIsBehindIsRefusedOnlyIfItHasWritesThatNoBucketHas(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable), t.Context()
	require.NoError(t, f.housed("acme", "flushed").Flush(ctx))
	before := f.cloneTo(f.place.copied(), takeOver, w.reachable)
	w.link("acme").fail(errUnplugged)
	f.writeAs("acme", "a", "waiting", waitingContent)
	during := f.cloneTo(f.place.copied(), takeOver, w.reachable)
	f.churn()
	f.halt(0)
	w.link("acme").mend()

	require.ErrorContains(t, second(Open("data", during.options())), "has diverged")
	before.start()
	require.Equal(t, "flushed", before.readAs("acme", "a", "file"))
	require.False(t, before.hasFile("acme", "a", "waiting"))
	require.Empty(t, before.damage())

	before.halt(0)
	for _, old := range []*fixture{during, f.cloneTo(f.place.copied(), takeOver, w.reachable)} {
		require.ErrorContains(t, second(Open("data", old.options())), "has diverged", "its writes were given up")
	}
}

func TestALostSegmentOfWaitingDataLeavesTheTenantsBucketAsItWas(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable), t.Context()
	f.startOutage(&w)
	f.churn()
	f.halt(100)
	lost := fmt.Sprintf("data/journal/%016x.seg", 128<<10)
	require.NoError(t, f.mem.Rename(lost, "aside"))
	w.link("acme").mend()
	f.start()
	require.ErrorContains(t, must(f.In("acme")).Flush(ctx), lost+" is missing")
	require.Equal(t, "waiting", f.damage()[0].Path)
	require.Empty(t, w.alone(t, "acme", readOnly).damage())

	f.halt(100)
	require.NoError(t, f.mem.Rename("aside", lost))
	f.start()
	require.NoError(t, must(f.In("acme")).Flush(ctx))
	require.Empty(t, f.damage())
}

func TestAStoreDoesNotMoveToABucketWithATenantsWaitingData(t *testing.T) {
	var w world
	f, ctx, bucket := newFixture(t, w.reachable), t.Context(), newMemoryBucket()
	require.Error(t, f.startOutage(&w).Flush(ctx))
	require.Positive(t, f.waitingBytes())
	require.NoError(t, f.Close())

	f.adjust = append(f.adjust, inBackground, func(o *Options) { o.Bucket = &link{memoryBucket: bucket} })
	require.ErrorContains(t, second(Open("data", f.options())), `data of tenant "acme" waits for its own bucket`)
	w.link("acme").mend()
	f.start()
	require.True(t, f.readAs("acme", "a", "waiting") == waitingContent)
	require.False(t, bucket.holds(waitingContent[:100]))
}

func TestAStopWithNoBucketSaysThatATenantsDataWaits(t *testing.T) {
	var w world
	f := newFixture(t, w.reachable, inBackground)
	f.startOutage(&w)
	require.ErrorContains(t, f.Close(), `no bucket has the latest writes of tenant "acme"`)

	w.link("acme").mend()
	f.start()
	require.True(t, f.readAs("acme", "a", "waiting") == waitingContent)
	require.NoError(t, f.Close())
}

func TestARemovedTenantsWaitingDataGoesNowhere(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable, noGrace), t.Context()
	f.startOutage(&w)
	f.churn()
	require.NoError(t, f.RemoveTenant(ctx, "acme", RemoveOptions{Force: true}))
	require.ErrorContains(t, second(f.GC(ctx, GCOptions{})), `tenant "acme"`)
	require.False(t, f.link.holds(waitingContent[:100]))
	w.link("acme").mend()
	f.churn()
	require.Zero(t, f.store.Probe().Journal().KeptBytes())
	require.Empty(t, w.link("acme").list(""))
	require.Empty(t, f.damage())
}

func TestOtherTenantsWritesTakeNoneOfAWaitingTenantsSpace(t *testing.T) {
	var w world
	dir, opts := t.TempDir(), simulated(nil, &link{memoryBucket: newMemoryBucket()})
	remote(&opts)
	w.reachable(&opts)
	opts.segmentSize = mebibyte
	f := &fixture{t: t, Engine: must(Open(dir, opts))}
	t.Cleanup(func() { _ = f.Close() })
	f.startOutage(&w)
	require.NoError(t, f.create("bulk").Close())
	const rounds = 24
	for i := range byte(rounds) {
		f.writeAs("acme", "a", fmt.Sprint(i), noise(i, 5000))
		f.writeAs("", "bulk", fmt.Sprint(i), noise(100+i, mebibyte))
	}
	f.churn()

	require.Less(t, f.waitingBytes(), int64(mebibyte))
	var allocated int64
	for _, path := range must(filepath.Glob(dir + "/journal/*.seg"))[:rounds] {
		allocated += must(os.Stat(path)).Sys().(*syscall.Stat_t).Blocks * 512
	}
	require.Less(t, allocated, int64(mebibyte), "the first %d segments", rounds)
	require.NoError(t, f.Close())
	f.Engine = must(Open(dir, opts))
	w.link("acme").mend()
	for i := range byte(rounds) {
		require.True(t, f.readAs("acme", "a", fmt.Sprint(i)) == noise(i, 5000))
		require.True(t, f.readAs("", "bulk", fmt.Sprint(i)) == noise(100+i, mebibyte))
	}
	require.Empty(t, f.damage())
}
