package engine

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
)

func (f *fixture) checkpointNames() (names []string) {
	for _, c := range must(f.Checkpoints(f.t.Context(), "a")) {
		names = append(names, strings.TrimRight(c.Ref.Checkpoint, "-0123456789"))
	}
	return names
}

func (f *fixture) pass(d time.Duration) {
	time.Sleep(d)
	require.NoError(f.t, f.history.KeepHouse(f.t.Context()))
}

func TestWhatHasExpiredGoesUnlessItIsNeeded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		f.create("a")
		for _, opts := range []CheckpointOptions{
			{Name: "plain"}, {Name: "brief", TTL: time.Hour}, {Name: "good", TTL: time.Hour, Good: true},
		} {
			must(f.Checkpoint(ctx, "a", opts))
		}
		must(f.BranchWith(ctx, Ref{Disk: "a"}, BranchOptions{TTL: time.Hour}, "idle", "mounted", "kept"))
		must(f.Rollback(ctx, Ref{Disk: "a"}, RollbackOptions{}))
		require.NoError(t, f.Update(ctx, Ref{Disk: "kept"}, UpdateOptions{TTL: new(time.Duration(0))}))
		f.crash()
		mounted := f.files("mounted")
		f.pass(time.Hour - time.Second)
		require.Len(t, must(f.Disks(ctx)), 4)
		f.pass(time.Second)
		require.Equal(t, []string{"plain", "good", "branch", "before-rollback"}, f.checkpointNames())
		require.Equal(
			t,
			Ref{Disk: "a", Checkpoint: "plain"},
			must(f.DescribeCheckpoint(ctx, Ref{Disk: "a", Checkpoint: "good"})).Parent,
		)
		require.Len(t, must(f.Disks(ctx)), 3)

		require.NoError(t, mounted.Close())
		f.pass(DefaultKeepAutomatic)
		require.Len(t, must(f.Disks(ctx)), 2)
		require.Equal(
			t,
			[]string{"plain", "good", "branch"},
			f.checkpointNames(),
			"the last good one, and a branch's base",
		)
		require.NoError(t, f.Remove(ctx, Ref{Disk: "kept"}, RemoveOptions{}))
		must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: "better", Good: true}))
		f.pass(history.RecheckTime)
		require.Equal(t, []string{"plain", "better"}, f.checkpointNames())
		require.Empty(t, f.damage())
	})
}

func TestPeriodicCheckpointsFollowChangesAndTheirRule(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		s := f.create("a")
		require.ErrorIs(t, f.Update(ctx, Ref{Disk: "a"}, UpdateOptions{Schedule: &Schedule{Keep: 3}}), ErrInvalid)
		require.NoError(
			t,
			f.Update(ctx, Ref{Disk: "a"}, UpdateOptions{Schedule: &Schedule{Every: time.Minute, Keep: 3}}),
		)
		f.pass(0)
		for i := range 6 {
			save(s, "f", fmt.Sprint(i))
			f.pass(time.Minute)
			if i == 0 {
				first := must(f.Checkpoints(ctx, "a"))[0].Ref
				require.NoError(t, f.Update(ctx, first, UpdateOptions{Good: new(true)}))
			}
		}
		f.crash()
		f.pass(2 * DefaultKeepAutomatic)
		var held []string
		for _, c := range must(f.Checkpoints(ctx, "a")) {
			held = append(held, get(f.files(c.Ref.String()), "f"))
		}
		require.Equal(t, []string{"0", "3", "4", "5"}, held)
	})
}

func TestACheckpointOfNoChangeCostsNothing(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	s := f.create("a")
	again := func(opts CheckpointOptions) Checkpoint {
		opts.IfChanged = true
		return must(f.Checkpoint(ctx, "a", opts))
	}
	open := put(s, "f", "x")
	require.NoError(t, s.Unlink(Root, "f"))
	first := again(CheckpointOptions{})
	require.NoError(t, open.Close()) // which changes the tree, and nothing that anyone can see
	f.restart()
	end := f.store.Position()
	require.Equal(
		t,
		[]any{false, first.Ref, true},
		[]any{first.Reused, again(CheckpointOptions{Name: "other"}).Ref, again(CheckpointOptions{}).Reused},
	)
	require.Equal(t, end, f.store.Position())

	save(f.files("a"), "f", "x")
	require.NoError(t, f.store.SyncAll())
	f.crash()
	brief := again(CheckpointOptions{TTL: time.Hour})
	require.False(t, brief.Reused)
	kept := again(CheckpointOptions{Good: true, Labels: Labels{"k": "v"}})
	require.Equal(
		t,
		[]any{brief.Ref, true, Labels{"k": "v"}, time.Time{}},
		[]any{kept.Ref, kept.Good, kept.Labels, kept.Expires},
	)

	must(f.Rollback(ctx, first.Ref, RollbackOptions{}))
	require.Equal(t, first.Ref, again(CheckpointOptions{}).Ref)
	good := again(CheckpointOptions{Good: true})
	require.Equal(
		t,
		good.Ref.Checkpoint,
		must(f.Disk(ctx, "a")).LastGood,
		"marking the older one would not have made it the last",
	)
	require.NoError(t, f.Remove(ctx, good.Ref, RemoveOptions{}))
	require.False(t, again(CheckpointOptions{}).Reused)
}

func TestLabelsAreCheckedAndATokenCannotExpireItsOwnDisk(t *testing.T) {
	f, ctx, ref := newFixture(t), t.Context(), Ref{Disk: "a"}
	must(f.Create(ctx, "a", CreateOptions{Labels: Labels{"task": "42", "draft": ""}}))
	for _, bad := range []Labels{
		{"": "x"}, {"a b": "x"}, {"k": "\xff"}, {"k": strings.Repeat("x", catalog.MaxLabelBytes)},
	} {
		require.ErrorIs(t, f.Update(ctx, ref, UpdateOptions{Labels: bad}), ErrInvalid)
	}
	a, _ := f.grant(f.Access, TokenOptions{Ref: ref})
	require.NoError(
		t,
		a.Update(ctx, ref, UpdateOptions{Labels: Labels{"note": "a=b\n"}, RemoveLabels: []string{"draft"}}),
	)
	require.ErrorIs(t, a.Update(ctx, ref, UpdateOptions{TTL: new(time.Second)}), ErrDenied)
	f.crash()
	labels := must(f.Disk(ctx, "a")).Labels
	require.Equal(t, Labels{"task": "42", "note": "a=b\n"}, labels)
	require.Equal(
		t,
		[]bool{true, true, false, false},
		[]bool{
			labels.Match(),
			labels.Match("task", "note=a=b\n"),
			labels.Match("task=4"),
			labels.Match("task", "draft"),
		},
	)
}

func TestATokenForACheckpointCannotChangeIt(t *testing.T) {
	f, ctx, ref := newFixture(t), t.Context(), Ref{Disk: "a", Checkpoint: "release"}
	f.create("a")
	must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: "release", Good: true}))
	a, _ := f.grant(f.Access, TokenOptions{Ref: ref, Branches: true})
	for _, opts := range []UpdateOptions{
		{Good: new(false)}, {Message: new("mine")}, {Labels: Labels{"k": "v"}}, {TTL: new(time.Second)},
	} {
		require.ErrorIs(t, a.Update(ctx, ref, opts), ErrDenied)
	}
	must(a.Branch(ctx, ref, "b"))
	require.NoError(
		t,
		a.Update(ctx, must(a.Checkpoint(ctx, "b", CheckpointOptions{})).Ref, UpdateOptions{Good: new(true)}),
	)
}

func TestACheckpointThatIsReusedLastsNoLess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx, brief := newFixture(t), t.Context(), CheckpointOptions{IfChanged: true, TTL: time.Second}
		s := f.create("a")
		require.NoError(
			t,
			f.Update(ctx, Ref{Disk: "a"}, UpdateOptions{Schedule: &Schedule{Every: time.Minute, Keep: 3}}),
		)
		f.pass(0)
		save(s, "f", "x")
		f.pass(time.Minute)
		must(f.Checkpoint(ctx, "a", brief))
		must(f.Branch(ctx, Ref{Disk: "a"}, "b"))
		require.True(t, must(f.Checkpoint(ctx, "a", brief)).Reused)
		f.pass(2 * DefaultKeepAutomatic)
		require.Equal(t, []string{"periodic", "branch"}, f.checkpointNames())
	})
}

func TestBriefCheckpointsDoNotHoldOffPeriodicOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		s := f.create("a")
		require.NoError(
			t,
			f.Update(ctx, Ref{Disk: "a"}, UpdateOptions{Schedule: &Schedule{Every: time.Minute, Keep: 9}}),
		)
		for i := range 5 {
			if f.pass(time.Second); i < 3 {
				save(s, "f", fmt.Sprint(i))
			}
			must(f.Checkpoint(ctx, "a", CheckpointOptions{TTL: time.Hour}))
			f.pass(time.Minute)
		}
		f.pass(time.Hour)
		require.Equal(t, []string{"periodic", "periodic", "periodic"}, f.checkpointNames())
	})
}

func TestAStartHoldsBackOnlyTheCheckpointsThatHaveBeenOpen(t *testing.T) {
	for name, interrupt := range map[string]func(*fixture){"crash": (*fixture).crash, "restart": (*fixture).restart} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f, ctx := newFixture(t), t.Context()
				f.create("a")
				for _, name := range []string{"unseen", "opened", "leased"} {
					must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: name, TTL: time.Second}))
				}
				f.files("a@opened")
				interrupt(f)
				must(f.OpenLease(ctx, Ref{Disk: "a", Checkpoint: "leased"}, LeaseOptions{ID: 1}))
				interrupt(f)
				f.history.StartHousekeeping()
				f.pass(catalog.ReturnTime - time.Second)
				require.Equal(t, []string{"opened", "leased"}, f.checkpointNames())
				f.pass(2 * history.RecheckTime)
				require.NotContains(t, f.checkpointNames(), "opened")
			})
		})
	}
}

func TestATakeOverHoldsBackACheckpointThatWasOpenedAfterTheLastFlush(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := newFixture(t, remote)
		old.create("a")
		must(old.Checkpoint(t.Context(), "a", CheckpointOptions{Name: "c", TTL: time.Second}))
		old.mustFlush()
		old.files("a@c")
		f := old.beside(takeOver)
		f.history.StartHousekeeping()
		f.pass(catalog.ReturnTime - time.Second)
		require.Equal(t, []string{"c"}, f.checkpointNames())
		f.pass(2 * history.RecheckTime)
		require.Empty(t, f.checkpointNames())
	})
}

func TestWhatExpiredUnderAMountOutlastsARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t, inBackground), t.Context()
		f.create("a")
		must(f.BranchWith(ctx, Ref{Disk: "a"}, BranchOptions{TTL: time.Second}, "back", "abandoned"))
		f.files("back")
		f.files("abandoned")
		time.Sleep(2 * time.Second)
		f.restart()
		time.Sleep(catalog.ReturnTime - time.Second)
		f.files("back")
		time.Sleep(2 * history.RecheckTime)
		require.NoError(t, second(f.Disk(ctx, "back")))
		require.ErrorIs(t, second(f.Disk(ctx, "abandoned")), ErrNotFound)
	})
}
