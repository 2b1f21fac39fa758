package engine

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// deleted lists the deleted disks, and then the checkpoints.
func (f *fixture) deleted(a *Access) (refs []string) {
	list := must(a.ListDeleted(f.t.Context()))
	for _, d := range list.Disks {
		refs = append(refs, d.Name)
	}
	for _, c := range list.Checkpoints {
		refs = append(refs, c.Ref.String())
	}
	return refs
}

func (f *fixture) delete(ref string) {
	require.NoError(f.t, f.Remove(f.t.Context(), must(ParseRef(ref)), RemoveOptions{Force: true}))
}

func (f *fixture) restore(ref string) {
	require.NoError(f.t, f.Restore(f.t.Context(), must(ParseRef(ref)), RestoreOptions{}))
}

func TestADeletedDiskComesBackWholeAfterAnything(t *testing.T) {
	for name, meanwhile := range map[string]func(*fixture) *fixture{
		"nothing":   func(f *fixture) *fixture { return f },
		"crash":     func(f *fixture) *fixture { f.crash(); return f },
		"restart":   func(f *fixture) *fixture { f.restart(); return f },
		"gc":        func(f *fixture) *fixture { must(f.GC(f.t.Context(), GCOptions{})); f.makeCold(); return f },
		"take-over": func(f *fixture) *fixture { f.mustFlush(); return f.beside(takeOver) },
	} {
		t.Run(name, func(t *testing.T) {
			f, ctx := newFixture(t, remote), t.Context()
			s, old := f.create("a"), noise(1, 100_000)
			save(s, "file", old)
			must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: "c", Good: true, Message: "note"}))
			schedule := Schedule{Every: time.Hour, Keep: 2}
			require.NoError(
				t,
				f.Update(ctx, Ref{Disk: "a"}, UpdateOptions{Labels: Labels{"k": "v"}, Schedule: &schedule}),
			)
			open := put(s, "unsynced", "x")
			f.delete("a")
			require.Empty(t, must(f.Disks(ctx)))
			require.Empty(t, must(f.Checkpoints(ctx, "")))
			require.Equal(t, Report{Bytes: f.liveBytes()}, must(f.Check(ctx, CheckOptions{})))

			f = meanwhile(f)
			require.Equal(t, []string{"a"}, f.deleted(f.Access))
			require.ErrorContains(
				t,
				f.Restore(ctx, Ref{Disk: "a", Checkpoint: "c"}, RestoreOptions{}),
				"restore the disk",
			)
			f.restore("a")
			require.Error(t, second(open.WriteAt([]byte("late"), 0)))
			f.crash()
			d := must(f.Disk(ctx, "a"))
			require.Equal(t, []any{"c", Labels{"k": "v"}, schedule}, []any{d.LastGood, d.Labels, d.Schedule})
			require.NotEqual(t, EndedClean, f.report("a").LastSession.Ended)
			require.Equal(t, []string{"x", old}, []string{get(f.files("a"), "unsynced"), get(f.files("a@c"), "file")})
			require.Empty(t, f.deleted(f.Access))
			require.Empty(t, f.damage())
		})
	}
}

func TestADeletedDiskComesBackAfterAFailover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := startCluster(t)
		node, f := c.leader()
		c.await("the newest format", f.KeepsDeleted)
		save(f.create("a"), "file", "x")
		f.delete("a")
		node.losePower()
		_, f = c.leader()
		f.restore("a")
		require.Equal(t, "x", get(f.files("a"), "file"))
	})
}

func TestSeveralDeletedDisksCanHaveOneName(t *testing.T) {
	f, ctx, ref := newFixture(t), t.Context(), Ref{Disk: "a"}
	for _, content := range []string{"one", "two", "three", "four"} {
		save(f.create("a"), "file", content)
		f.delete("a")
	}
	listed := must(f.ListDeleted(ctx)).Disks
	require.NoError(t, f.Remove(ctx, ref, RemoveOptions{Purge: true}))
	f.restore("a")
	require.Equal(t, "three", get(f.files("a"), "file"))
	require.ErrorIs(t, f.Restore(ctx, ref, RestoreOptions{}), ErrExists)
	require.ErrorIs(t, f.Restore(ctx, ref, RestoreOptions{Name: "No name"}), ErrInvalid)
	require.ErrorIs(t, f.Purge(ctx, ref, listed[2].ID), ErrNotFound, "that one is no longer deleted")
	require.ErrorIs(t, f.Purge(ctx, Ref{Disk: "b"}, listed[0].ID), ErrNotFound)
	require.NoError(t, f.Restore(ctx, ref, RestoreOptions{ID: listed[0].ID, Name: "b"}))
	require.ErrorIs(t, f.Remove(ctx, ref, RemoveOptions{Purge: true}), ErrBusy, "the name means the disk that has it")
	f.crash()
	require.Equal(t, []string{"three", "one"}, []string{get(f.files("a"), "file"), get(f.files("b"), "file")})
	require.NoError(t, f.Purge(ctx, ref, listed[1].ID))
	require.ErrorIs(t, f.Restore(ctx, ref, RestoreOptions{Name: "c"}), ErrNotFound)
}

func TestWhatHasExpiredCanBeRestoredForADay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		must(f.Create(ctx, "a", CreateOptions{}))
		for _, name := range []string{"wanted", "unwanted"} {
			must(f.Create(ctx, name, CreateOptions{TTL: time.Hour}))
			must(f.Checkpoint(ctx, name, CheckpointOptions{Name: "brief", TTL: time.Hour}))
			must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: name, TTL: time.Hour}))
		}
		require.NoError(
			t,
			f.Update(
				ctx,
				Ref{Disk: "a"},
				UpdateOptions{Schedule: &Schedule{Every: catalog.MaxTTL, KeepFor: time.Hour}},
			),
		)
		require.NoError(t, f.history.CheckpointPeriodically(ctx, must(f.lookUp(ctx, Ref{Disk: "a"}, auth.MayRead))))
		f.pass(time.Hour)
		require.Equal(t, []string{"wanted", "unwanted", "a@wanted", "a@unwanted"}, f.deleted(f.Access))
		require.Equal(t, time.Now().Add(RestoreWindow), must(f.ListDeleted(ctx)).Disks[0].RestorableUntil)

		f.crash()
		f.pass(RestoreWindow - time.Second)
		f.restore("wanted")
		f.restore("a@wanted")
		require.True(t, exists(f.Access, Ref{Disk: "wanted", Checkpoint: "brief"}))
		f.pass(time.Second)
		require.Equal(
			t,
			[]string{"wanted@brief"},
			f.deleted(f.Access),
			"only what was restored by name has its time lifted",
		)
		f.pass(RestoreWindow)
		require.Len(t, must(f.Disks(ctx)), 2)
		require.Equal(t, []string{"wanted"}, f.checkpointNames())
		require.Equal(t, 4, f.catalog.Len())
	})
}

func TestANewTokenCoversADiskThatWasRestoredAfterACrash(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	for range 3 { // Each frozen session takes an id that the journal does not record.
		require.NoError(t, must(f.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{Frozen: true})).Close())
	}
	f.delete("a")
	f.crash()
	f.restore("a")
	_, secret := f.grant(f.Access, TokenOptions{Ref: Ref{Disk: "a"}})
	require.True(t, exists(must(f.Authenticate(secret, "")), Ref{Disk: "a"}))
}

func TestARestoredDisksTokensStayDead(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.create("a")
	f.checkpoint("a@c")
	f.checkpoint("a@d")
	secrets := map[string]string{}
	for _, ref := range []string{"a", "a@c", "a@d"} {
		_, secrets[ref] = f.grant(f.Access, TokenOptions{Ref: must(ParseRef(ref))})
	}
	holder := func(ref string) *Access { return must(f.Authenticate(secrets[ref], "")) }
	require.NoError(t, holder("a").Remove(ctx, Ref{Disk: "a", Checkpoint: "d"}, RemoveOptions{}))
	require.Equal(t, [][]string{{"a@d"}, nil}, [][]string{f.deleted(holder("a")), f.deleted(holder("a@d"))})
	require.NoError(t, holder("a").Restore(ctx, Ref{Disk: "a", Checkpoint: "d"}, RestoreOptions{}))
	require.Equal(
		t,
		[]bool{true, false},
		[]bool{
			exists(holder("a"), Ref{Disk: "a", Checkpoint: "d"}),
			exists(holder("a@d"), Ref{Disk: "a", Checkpoint: "d"}),
		},
	)

	objects := f.objectsAs(holder("a"), "a")
	f.delete("a")
	require.Empty(t, f.deleted(holder("a")))
	require.ErrorIs(t, holder("a").Restore(ctx, Ref{Disk: "a"}, RestoreOptions{}), ErrNotFound)
	require.ErrorIs(t, holder("a").Purge(ctx, Ref{Disk: "a"}, 0), ErrNotFound)
	require.ErrorIs(t, f.tenant("other").Restore(ctx, Ref{Disk: "a"}, RestoreOptions{}), ErrNotFound)
	f.restore("a")
	require.ErrorIs(t, second(putObject(objects, "k", "x")), ErrStale)
	f.crash()
	for ref := range secrets {
		require.ErrorIs(t, second(holder(ref).OpenFiles(ctx, must(ParseRef(ref)), OpenOptions{})), ErrDenied)
	}
	for _, token := range must(f.Tokens(ctx)) {
		require.Zero(t, token.Ref)
	}
	fresh, _ := f.grant(f.Access, TokenOptions{Ref: Ref{Disk: "a", Checkpoint: "c"}})
	require.True(t, exists(fresh, Ref{Disk: "a", Checkpoint: "c"}))
}

func TestARestoredImageIsNotShared(t *testing.T) {
	for _, ref := range []string{"a", "a@v1"} {
		f, ctx := newFixture(t), t.Context()
		f.create("a")
		must(f.objects("a").StartUpload(NewObject{Key: "k"})) // So the image has a copy of the files.
		f.checkpoint("a@v1")
		require.NoError(t, f.Share(ctx, Ref{Disk: "a", Checkpoint: "v1"}, true))
		f.delete(ref)
		require.Empty(t, must(f.Images(ctx)))
		f.restore(ref)
		require.Equal(t, 3, f.catalog.Len())
		f.crash()
		require.Empty(t, must(f.Images(ctx)))
		require.NoError(t, f.Share(ctx, Ref{Disk: "a", Checkpoint: "v1"}, true))
	}
}

func TestARestoredCheckpointTakesItsPlaceInHistoryAgain(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	a := f.create("a")
	f.checkpoint("a@first")
	save(a, "file", "x")
	f.checkpoint("a@base")
	f.checkpoint("a@last")
	save(f.branch("a@base", "b"), "theirs", "x")
	parent := func() string {
		return must(f.DescribeCheckpoint(ctx, Ref{Disk: "a", Checkpoint: "last"})).Parent.Checkpoint
	}
	f.delete("a@base")
	require.Equal(t, "first", parent())
	require.ErrorIs(t, second(f.Merge(ctx, Ref{Disk: "b"}, "a", MergeOptions{})), ErrNoBase)
	f.checkpoint("a@base")
	require.ErrorIs(t, f.Restore(ctx, Ref{Disk: "a", Checkpoint: "base"}, RestoreOptions{}), ErrExists)
	require.NoError(t, f.Restore(ctx, Ref{Disk: "a", Checkpoint: "base"}, RestoreOptions{Name: "old-base"}))
	require.Equal(t, "old-base", parent())
	require.Equal(t, Ref{Disk: "a", Checkpoint: "old-base"}, f.merge("b", "a", MergeOptions{}).Base)
}

func TestARestoredBranchGetsBackTheBaseThatExpiredWithoutIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.create("a")
		save(f.branch("a", "b"), "theirs", "x")
		f.pass(DefaultKeepAutomatic)
		f.delete("b")
		f.pass(history.RecheckTime)
		require.Empty(t, f.checkpointNames())
		f.restore("b")
		f.pass(RestoreWindow)
		require.Equal(t, []string{"added theirs"}, summary(f.merge("b", "a", MergeOptions{}).Changes))
	})
}

func TestADiskThatWasDeletedDuringATryComesBackWithoutThatTrysChanges(t *testing.T) {
	for _, crash := range []bool{false, true} {
		f := newFixture(t)
		s := f.create("a")
		save(s, "before", "x")
		_, ended := f.try(t.Context())
		save(s, "half", "x")
		f.delete("a")
		require.Zero(t, <-ended)
		if crash {
			f.crash()
		}
		f.restore("a")
		require.Equal(t, []string{"before"}, namesIn(f.files("a"), "."))
		require.Equal(t, []string{"before", "half"}, namesIn(f.files(f.report("a").LastTry.After.String()), "."))
	}
}

func TestADeletedLinkedDiskLeavesItsBucketAloneUntilItIsRestored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newLinked(t, newMemoryOrigin(map[string]string{"file": "old"}), inBackground)
		f.checkpoint("a@c")
		save(f.s, "file", "new")
		f.writeBack()
		save(f.s, "pending", "x")
		f.delete("a")
		f.origin.cost()
		time.Sleep(5 * time.Minute)
		f.restart()
		must(f.GC(t.Context(), GCOptions{}))
		time.Sleep(5 * time.Minute)
		requests, _, _ := f.origin.cost()
		require.Empty(t, requests)

		f.origin.set("outside", "y", backends.Properties{})
		f.restore("a")
		time.Sleep(time.Minute)
		require.Equal(t, map[string]string{"file": "new", "pending": "x", "outside": "y"}, f.origin.contents())
		require.Equal(t, []string{"y", "old"}, []string{get(f.files("a"), "outside"), get(f.files("a@c"), "file")})

		f.delete("a")
		require.NoError(t, f.Purge(t.Context(), Ref{Disk: "a"}, 0))
		time.Sleep(time.Minute)
		require.Empty(t, f.links())
	})
}

func TestTheDayEndsEarlyForAPurgeAGCWithNoGraceOrARemovedTenant(t *testing.T) {
	for name, end := range map[string]func(*fixture, *Access) error{
		"purge": func(f *fixture, a *Access) error { return a.Purge(f.t.Context(), Ref{Disk: "a"}, 0) },
		"gc": func(f *fixture, _ *Access) error {
			return second(f.GC(f.t.Context(), GCOptions{Grace: new(time.Duration)}))
		},
		"tenant": func(f *fixture, _ *Access) error { return f.RemoveTenant(f.t.Context(), "acme", RemoveOptions{}) },
	} {
		f := newFixture(t)
		a, s := f.withQuota(0)
		save(s, "file", noise(1, 10_000))
		f.checkpointAs(a, "a@kept")
		f.checkpointAs(a, "a@deleted")
		for _, ref := range []Ref{{Disk: "a", Checkpoint: "deleted"}, {Disk: "a"}} {
			require.NoError(t, a.Remove(t.Context(), ref, RemoveOptions{Force: true}))
		}
		require.Greater(t, f.liveBytes(), int64(10_000))
		require.NoError(t, end(f, a), name)
		f.restart()
		require.Zero(t, f.liveBytes(), name)
		require.Empty(t, f.entries(func(*record.Entry) bool { return true }), name)
	}
}

func TestADeletedDiskCanBeRestoredFromItsTenantsOwnBucket(t *testing.T) {
	var w world
	f := newFixture(t, remote, w.reachable)
	require.NoError(t, f.housed("housed", "x").Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true}))
	f.mustFlush()
	alone := w.alone(t, "housed", takeOver)
	require.NoError(t, must(alone.In("housed")).Restore(t.Context(), Ref{Disk: "a"}, RestoreOptions{}))
	require.Equal(t, "x", alone.readAs("housed", "a", "file"))
}

func TestCheckSaysThatDamageIsInADeletedDisk(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, put(f.create("a"), "file", "needle").Sync())
	f.delete("a")
	f.restart()
	f.flipNeedle()
	require.Contains(t, f.damage()[0].Problem, "deleted under the id 2")
	require.NoError(t, f.Purge(t.Context(), Ref{Disk: "a"}, 2))
	require.Empty(t, f.damage())
}

func TestRemovalIsForGoodUntilTheStoreHasTheSecondFormat(t *testing.T) {
	f := newFixture(t, func(o *Options) { o.newestFormat = 1 })
	f.create("a")
	f.delete("a")
	require.False(t, f.KeepsDeleted())
	require.Equal(t, 1, f.catalog.Len())
}

func TestDeletingADiskWritesAsLittleWhateverItHolds(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	for i := range 200 {
		save(s, fmt.Sprint(i), "x")
		f.checkpoint(fmt.Sprint("a@c", i))
	}
	require.NoError(t, s.Close())
	require.NoError(t, f.store.Commit())
	before := f.store.Position().Byte
	f.delete("a")
	require.Less(t, f.store.Position().Byte-before, int64(200))
	require.Len(t, f.catalog.Volumes.TakeChanged(), 1)
}

func TestTheErrorForAMissingDiskSaysIfItCanBeRestored(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	must(f.Create(ctx, "a", CreateOptions{}))
	require.NoError(t, f.Remove(ctx, Ref{Disk: "a"}, RemoveOptions{}))
	require.ErrorContains(t, second(f.Disk(ctx, "a")), `"coppice restore a" brings it back`)
	require.EqualError(t, second(f.tenant("other").Disk(ctx, "a")), `there is no disk "a"`)
	require.NoError(t, f.Purge(ctx, Ref{Disk: "a"}, 0))
	require.EqualError(t, second(f.Disk(ctx, "a")), `there is no disk "a"`)
}

func TestAScheduleStopsWhileItsDiskIsDeleted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t, inBackground), t.Context()
		s := f.create("a")
		require.NoError(t, f.Update(ctx, Ref{Disk: "a"}, UpdateOptions{Schedule: &Schedule{Every: time.Minute}}))
		save(s, "file", "changed")
		f.delete("a")
		time.Sleep(time.Hour)
		f.restore("a")
		require.Empty(t, must(f.Checkpoints(ctx, "a")))
		time.Sleep(2 * time.Minute)
		require.Len(t, must(f.Checkpoints(ctx, "a")), 1)
	})
}
