package engine

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
)

func (f *fixture) withQuota(quota int64) (*Access, *Files) {
	a := f.tenant("acme")
	must(f.SetTenant(f.t.Context(), "acme", TenantOptions{Quota: &quota}))
	must(a.Create(f.t.Context(), "a", CreateOptions{}))
	return a, f.filesAs(a, "a")
}

func TestAQuotaCountsWhatIsStoredAndRefusesNoDelete(t *testing.T) {
	f, ctx := newFixture(t, remote), t.Context()
	a, s := f.withQuota(mebibyte)
	for i := range byte(20) { // overwriting frees as much as it takes
		require.NoError(t, put(s, "file", noise(i, 400_000)).Close())
	}
	must(a.Checkpoint(ctx, "a", CheckpointOptions{Name: "c"}))
	must(a.Branch(ctx, Ref{Disk: "a", Checkpoint: "c"}, "b", "d", "e")) // which store nothing
	file := put(s, "file", noise(30, 400_000))
	require.ErrorIs(t, second(file.WriteAt(make([]byte, 300_000), 400_000)), ErrQuota)
	require.InDelta(t, 800_000, must(a.Status(ctx)).Used, 2000)
	require.InDelta(t, mebibyte-800_000, must(s.Usage()).Free, 2000)
	put(f.create("unlimited"), "file", noise(1, 2*mebibyte))

	require.NoError(t, file.Sync())
	f.makeCold()
	next := f.beside(takeOver)
	require.Empty(t, next.damage())
	a = must(next.In("acme"))
	require.InDelta(t, 800_000, must(a.Status(ctx)).Used, 2000)

	s = next.filesAs(a, "a")
	must(next.SetTenant(ctx, "acme", TenantOptions{Quota: new(int64(100_000))}))
	require.ErrorIs(t, second(s.Make(Root, "more", Spec{})), ErrQuota)
	require.ErrorIs(t, second(a.Checkpoint(ctx, "a", CheckpointOptions{})), ErrQuota)
	require.NoError(t, s.Unlink(Root, "file"))
	for _, ref := range []string{"a@c", "b", "d", "e"} {
		require.NoError(t, a.Remove(ctx, must(ParseRef(ref)), RemoveOptions{}))
	}
	put(s, "again", noise(1, 90_000))
}

func TestEmptyFilesFillAQuotaToo(t *testing.T) {
	f := newFixture(t)
	a, s := f.withQuota(100_000)
	var err error
	for i := 0; err == nil; i++ {
		_, err = s.Make(Root, fmt.Sprint(i), Spec{})
	}
	require.ErrorIs(t, err, ErrQuota)
	require.InDelta(t, 100_000, must(a.Status(t.Context())).Used, 2000)

	before := f.store.Position()
	require.ErrorIs(t, second(s.Make(Root, "refused", Spec{})), ErrQuota)
	require.Equal(t, before, f.store.Position())
}

func TestATenantLeavesLittleUnsyncedOnlyWhileAnotherIsSyncing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		_, s := f.withQuota(0)
		bulk, small := put(s, "file", ""), put(f.create("a"), "file", "x")
		write := func() error { return second(bulk.WriteAt(make([]byte, 6*store.BurstBytes), 0)) }
		require.NoError(t, errors.Join(small.Sync(), write()))
		require.Less(t, f.store.Probe().Journal().Unsynced(), int64(2*store.BurstBytes))

		time.Sleep(store.YieldPeriod)
		require.NoError(t, errors.Join(bulk.Sync(), bulk.Sync(), write()))
		require.Greater(t, f.store.Probe().Journal().Unsynced(), int64(5*store.BurstBytes))
	})
}
