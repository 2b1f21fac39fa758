package engine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func (f *fixture) tryMove(to *fixture, opts MoveOptions, tamper func(int, []byte) bool) error {
	ctx := f.t.Context()
	opts.To, opts.Generation = "there", max(opts.Generation, 1)
	return converse(tamper,
		func(conn net.Conn) error { return f.SendTenant(ctx, "acme", conn, opts) },
		func(conn net.Conn) error { return to.ReceiveTenant(ctx, conn) })
}

func (f *fixture) moveTo(to *fixture, generation uint64) *Access {
	f.t.Helper()
	require.NoError(f.t, f.tryMove(to, MoveOptions{Generation: generation}, nil))
	require.Zero(f.t, f.WhereIsTenant("acme"))
	require.Zero(f.t, f.stagedEntries()+to.stagedEntries())
	return must(to.In("acme"))
}

// summarize lists all that a tenant can see of its disks and its tokens.
func (f *fixture) summarize(a *Access) (lines []string) {
	ctx := f.t.Context()
	for _, d := range must(a.Disks(ctx)) {
		lines = append(lines, fmt.Sprint(d.Name, d.Kind, d.Size, d.Origin, d.Labels, f.itemsOf(a, d.Name)))
	}
	for _, c := range must(a.Checkpoints(ctx, "")) {
		c.InBucket = false
		lines = append(lines, fmt.Sprint(c, f.itemsOf(a, c.Ref.String())))
	}
	return append(lines, fmt.Sprint(must(a.Tokens(ctx))))
}

func TestATenantMovesThereAndBackWithAllThatItHas(t *testing.T) {
	here, there, ctx := newFixture(t, remote), newFixture(t, remote), t.Context()
	for i := range 5 { // The destination's ids are in use.
		there.create(fmt.Sprint("own", i))
	}
	a := here.tenant("acme")
	must(here.SetTenant(ctx, "acme", TenantOptions{Quota: new(int64(1 << 30))}))
	must(a.Create(ctx, "main", CreateOptions{Labels: Labels{"team": "red"}}))
	put(here.filesAs(a, "main"), "big", incompressible(1, 1<<20))
	must(a.Checkpoint(ctx, "main", CheckpointOptions{Name: "v1", Good: true}))
	must(a.Branch(ctx, Ref{Disk: "main"}, "left", "right", "deleted"))
	put(here.filesAs(a, "left"), "left", "l")
	put(here.filesAs(a, "right"), "right", "r")
	_, forLeft := here.grant(a, TokenOptions{Ref: Ref{Disk: "left"}})
	_, forDeleted := here.grant(a, TokenOptions{Ref: Ref{Disk: "deleted"}})
	require.NoError(t, a.Remove(ctx, Ref{Disk: "deleted"}, RemoveOptions{}))
	must(a.Create(ctx, "locked", CreateOptions{ObjectLock: true}))
	locked := here.objectsAs(a, "locked")
	version := must(putObject(locked, "key", "first")).Version
	must(putObject(locked, "key", "second"))
	must(locked.SetRetention(ObjectRef{Key: "key", Version: version}, Compliance, time.Now().Add(time.Hour), false))
	before, size := here.summarize(a), here.liveBytes()

	require.Equal(t, before, there.summarize(here.moveTo(there, 1)))
	require.ErrorIs(t, a.Err(), ErrMoved)
	require.Zero(t, here.liveBytes())
	there.crash()
	a = there.moveTo(here, 2)
	require.Equal(t, before, here.summarize(a))
	require.InEpsilon(t, size, here.liveBytes(), 0.02)
	require.Equal(t, int64(1<<30), must(here.Tenants(ctx))[0].Quota)

	must(a.Merge(ctx, Ref{Disk: "left"}, "right", MergeOptions{}))
	require.Equal(t, "l", get(here.filesAs(a, "right"), "left"))
	locked = here.objectsAs(a, "locked")
	require.Equal(t, "first", getObject(locked, "key", version))
	require.ErrorIs(t, deleteObject(locked, Deletion{Key: "key", Version: version}), ErrRetained)
	require.Len(t, must(must(here.Authenticate(forLeft, "")).Disks(ctx)), 1)
	require.NoError(t, a.Restore(ctx, Ref{Disk: "deleted"}, RestoreOptions{}))
	require.Empty(t, must(must(here.Authenticate(forDeleted, "")).Disks(ctx)), "the deletion ended the token")
}

func TestAMoveSurvivesACrashOfEitherEndAtEveryFrame(t *testing.T) {
	for frame, finished := 0, false; !finished; frame++ {
		here, there := newFixture(t, remote), newFixture(t, remote)
		a := here.tenant("acme")
		must(a.Create(t.Context(), "a", CreateOptions{}))
		s, acknowledged, frames := here.filesAs(a, "a"), 0, 0
		file := put(s, "count", "000")
		require.NoError(t, s.Sync())
		writeOrCut := func(int, []byte) bool {
			if _, err := file.WriteAt(fmt.Appendf(nil, "%03d", acknowledged+1), 0); err == nil && s.Sync() == nil {
				acknowledged++
			}
			frames++
			return frames > frame
		}
		finished = here.tryMove(there, MoveOptions{}, writeOrCut) == nil
		if frame%2 == 0 {
			here.crash()
		} else {
			there.crash()
		}
		require.False(t, here.WhereIsTenant("acme").Here && there.WhereIsTenant("acme").Here)
		if err := here.tryMove(there, MoveOptions{}, nil); !errors.Is(err, ErrNotFound) {
			require.NoError(t, err)
		}
		require.Equal(t, fmt.Sprintf("%03d", acknowledged), get(there.filesAs(must(there.In("acme")), "a"), "count"))
		require.Zero(t, here.liveBytes())
		require.Empty(t, there.damage())
		require.Zero(t, there.stagedEntries())
	}
}

// cutOnceSealed leaves a move just after its seal.
func (f *fixture) cutOnceSealed(int, []byte) bool { return f.WhereIsTenant("acme").MovedTo != "" }

func TestASealEndsEveryCallerOfTheTenantForGood(t *testing.T) {
	here, there, ctx := newFixture(t, remote), newFixture(t, remote), t.Context()
	operator := here.tenant("acme")
	must(operator.Create(ctx, "a", CreateOptions{}))
	holder, secret := here.grant(operator, TokenOptions{})
	admin, _ := here.grant(here.Access, TokenOptions{Admin: true})
	callers := []*Access{operator, holder, must(admin.In("acme"))}
	var files []*File
	for _, a := range callers {
		files = append(files, put(here.filesAs(a, "a"), "file", "x"))
	}
	require.ErrorIs(t, here.tryMove(there, MoveOptions{}, here.cutOnceSealed), ErrUnavailable)
	for i, a := range callers {
		require.ErrorIs(t, a.Err(), ErrMoved)
		require.ErrorIs(t, files[i].Sync(), ErrMoved)
	}
	require.NoError(t, admin.Err())

	here.crash()
	_, err := here.Authenticate(secret, "")
	require.ErrorIs(t, err, ErrMoved)
	require.ErrorIs(t, here.RevokeToken(ctx, secret), ErrMoved)
	require.ErrorIs(t, here.RemoveTenant(ctx, "acme", RemoveOptions{Force: true}), ErrMoved)
	require.ErrorIs(t, here.AbandonMove(ctx, "acme", 1), ErrSealed)
	_, err = there.In("acme")
	require.ErrorIs(t, err, ErrMoved)
	require.Equal(t, []Move{{"acme", "there", 1, MoveSealed}}, here.Moves())
	require.Equal(t, "x", get(there.filesAs(here.moveTo(there, 1), "a"), "file"))
}

func TestTheDestinationServesNothingUntilTheSourcesBucketHasTheSeal(t *testing.T) {
	here, there := newFixture(t, remote), newFixture(t, remote)
	must(here.tenant("acme").Create(t.Context(), "a", CreateOptions{}))
	here.link.intercept(func(_, _ string, do func() error) error {
		if here.WhereIsTenant("acme").MovedTo != "" {
			return errUnplugged
		}
		return do()
	})
	require.Error(t, here.tryMove(there, MoveOptions{}, nil))
	require.False(t, there.WhereIsTenant("acme").Here)

	here.link.mend()
	there.link.intercept(func(_, _ string, do func() error) error { return errUnplugged })
	require.Error(t, here.tryMove(there, MoveOptions{}, nil))
	require.True(t, there.WhereIsTenant("acme").Here)
	require.NotZero(t, here.stagedEntries(), "the source keeps its copy until the destination has flushed")
	there.link.mend()
	here.moveTo(there, 1)
}

func TestAnAbandonedMoveCanNeverBeSealed(t *testing.T) {
	here, there, ctx := newFixture(t), newFixture(t), t.Context()
	a := here.tenant("acme")
	must(a.Create(ctx, "a", CreateOptions{}))
	put(here.filesAs(a, "a"), "file", "x")
	abandon := func(ctx context.Context) error { return here.AbandonMove(ctx, "acme", 1) }
	require.ErrorIs(t, here.tryMove(there, MoveOptions{BeforeSeal: abandon}, nil), ErrStale)
	require.ErrorIs(t, here.tryMove(there, MoveOptions{}, nil), ErrStale)
	require.NoError(t, there.DiscardArrival(ctx, "acme", 1))
	require.Zero(t, there.liveBytes())
	require.Zero(t, here.stagedEntries())
	require.NoError(t, a.Err())

	there.tenant("acme")
	require.ErrorIs(t, here.tryMove(there, MoveOptions{Generation: 2}, nil), ErrExists)
	require.NoError(t, there.RemoveTenant(ctx, "acme", RemoveOptions{}))
	here.moveTo(there, 3)
}

func TestBranchesOfAnImageGoOnSharingItAfterAMove(t *testing.T) {
	here, there, ctx := newFixture(t), newFixture(t), t.Context()
	put(here.create("debian"), "big", incompressible(1, 1<<20))
	image := Ref{Disk: "debian", Checkpoint: "v1"}
	here.checkpoint(image.String())
	require.NoError(t, here.Share(ctx, image, true))
	a := here.tenant("acme")
	must(a.BranchWith(ctx, image, BranchOptions{Image: true}, "left", "right"))
	put(here.filesAs(a, "left"), "left", "l")
	put(here.filesAs(a, "right"), "big", "overwritten")

	a = here.moveTo(there, 1)
	require.Less(t, there.liveBytes(), int64(1<<20+16<<10))
	require.Less(t, must(there.Tenants(ctx))[0].Used, int64(16<<10))
	require.Equal(t, image, must(there.Images(ctx))[0].Ref)
	must(a.Merge(ctx, Ref{Disk: "left"}, "right", MergeOptions{}))
	require.Equal(t, "l", get(there.filesAs(a, "right"), "left"))
}

func TestALinkedDiskWritesBackFromItsNewCluster(t *testing.T) {
	origin, ctx := newMemoryOrigin(map[string]string{"old": "before", "unread": "unread"}), t.Context()
	here, there := newFixture(t, origin.reachable), newFixture(t, origin.reachable)
	a := here.tenant("acme")
	must(a.Create(ctx, "linked", CreateOptions{Link: &LinkOptions{URL: "s3://bucket"}}))
	must(a.Checkpoint(ctx, "linked", CheckpointOptions{Name: "v1"}))
	require.NoError(t, put(here.filesAs(a, "linked"), "old", "after!").Close())

	a = here.moveTo(there, 1)
	require.NoError(t, a.WriteBack(ctx, "linked"))
	require.Equal(t, "after!", origin.contents()["old"])
	require.Equal(t, "before", get(there.filesAs(a, "linked@v1"), "old"))
	require.Equal(t, "unread", get(there.filesAs(a, "linked@v1"), "unread"))
	require.Empty(t, here.links())
	require.Empty(t, there.damage())
}

func TestARequestThatIsRepeatedAfterAMoveTakesEffectOnce(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	operator := here.tenant("acme")
	must(operator.Create(t.Context(), "a", CreateOptions{}))
	holder, secret := here.grant(operator, TokenOptions{})
	checkpoint := func(a *Access) *Receipt {
		return must(a.Once(t.Context(), "id", 0, func(ctx context.Context) error {
			_, err := a.Checkpoint(ctx, "a", CheckpointOptions{})
			return err
		}))
	}
	checkpoint(operator)
	checkpoint(holder)
	made := must(operator.Checkpoints(t.Context(), "a"))
	require.Equal(t, made[0].Ref, checkpoint(here.moveTo(there, 1)).Checkpoint.Ref)
	require.Equal(t, made[1].Ref, checkpoint(must(there.Authenticate(secret, ""))).Checkpoint.Ref)
}

func TestATenantWithItsOwnBucketCanBeRestoredFromOneAtEachStageOfAMove(t *testing.T) {
	var w world
	here, there, content := newFixture(t, remote, w.reachable), newFixture(t, remote, w.reachable), noise(1, 100_000)
	here.housed("acme", content)
	require.ErrorIs(t, here.tryMove(there, MoveOptions{}, nil), ErrInvalid)
	require.Error(t, here.tryMove(there, MoveOptions{BucketURL: "acme"}, nil), "two stores cannot share it")

	opts := MoveOptions{Generation: 2, BucketURL: "new"}
	require.ErrorIs(t, here.tryMove(there, opts, here.cutOnceSealed), ErrUnavailable)
	require.True(t, content == w.alone(t, "acme", readOnly).readAs("acme", "a", "file"))
	require.NoError(t, here.tryMove(there, opts, nil))
	require.True(t, content == w.alone(t, "new", readOnly).readAs("acme", "a", "file"))
	require.False(t, there.link.holds(content[:100]))
	must(here.GC(t.Context(), GCOptions{Grace: new(time.Duration(0))}))
	require.False(t, w.link("acme").holds(content[:100]))
}

func TestASealedTenantMovesOnFromARestoreOfItsSource(t *testing.T) {
	here, there := newFixture(t, remote), newFixture(t, remote)
	a := here.tenant("acme")
	must(a.Create(t.Context(), "a", CreateOptions{}))
	put(here.filesAs(a, "a"), "file", "x")
	require.ErrorIs(t, here.tryMove(there, MoveOptions{}, here.cutOnceSealed), ErrUnavailable)
	restored := restoreFrom(t, here.link.memoryBucket)
	require.False(t, restored.WhereIsTenant("acme").Here)
	require.Equal(t, "x", get(there.filesAs(restored.moveTo(there, 1), "a"), "file"))
}
