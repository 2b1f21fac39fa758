package engine

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/auth"
)

func (f *fixture) tenant(name string) *Access {
	must(f.CreateTenant(f.t.Context(), name, TenantOptions{}))
	return must(f.In(name))
}

func (f *fixture) grant(by *Access, opts TokenOptions) (a *Access, secret string) {
	_, secret, err := by.CreateToken(f.t.Context(), opts)
	require.NoError(f.t, err)
	return must(f.Authenticate(secret, "")), secret
}

func (f *fixture) filesAs(a *Access, ref string) *Files {
	return must(a.OpenFiles(f.t.Context(), must(ParseRef(ref)), OpenOptions{}))
}

func TestTenantsAndTokensSurviveACrashAndATakeOver(t *testing.T) {
	f := newFixture(t, remote)
	secrets := map[string]string{}
	for _, name := range []string{"one", "two"} {
		var a *Access
		a, secrets[name] = f.grant(f.tenant(name), TokenOptions{})
		must(a.Create(t.Context(), "same", CreateOptions{}))
		require.NoError(t, put(f.filesAs(a, "same"), "file", name).Sync())
	}
	must(f.SetTenant(t.Context(), DefaultTenant, TenantOptions{MaxDisks: new(7)}))
	_, revoked := f.grant(f.Access, TokenOptions{Admin: true})
	require.NoError(t, f.RevokeToken(t.Context(), revoked))
	verify := func(f *fixture) {
		for name, secret := range secrets {
			require.Equal(t, name, get(f.filesAs(must(f.Authenticate(secret+"\r\n", "")), "same"), "file"))
		}
		require.ErrorIs(t, second(f.Authenticate(revoked, "")), ErrBadToken)
		var listed []any
		for _, tenant := range must(f.Tenants(t.Context())) {
			listed = append(listed, tenant.Name, tenant.Disks, tenant.MaxDisks)
		}
		require.Equal(t, []any{"default", 0, 7, "one", 1, 0, "two", 1, 0}, listed)
		require.Empty(t, f.damage())
	}
	f.crash()
	verify(f)
	verify(f.beside(takeOver))
}

func TestADiskTokenCoversThatVeryDiskAndItsOwnBranches(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.create("a")
	agent, _ := f.grant(f.Access, TokenOptions{Ref: Ref{Disk: "a"}, Branches: true})
	rival, _ := f.grant(f.Access, TokenOptions{Ref: Ref{Disk: "a"}, Branches: true})
	plain, _ := f.grant(f.Access, TokenOptions{Ref: Ref{Disk: "a"}})
	must(agent.Branch(ctx, Ref{Disk: "a"}, "b"))
	must(agent.Checkpoint(ctx, "b", CheckpointOptions{Name: "c"}))
	must(agent.Branch(ctx, Ref{Disk: "b", Checkpoint: "c"}, "d"))
	require.NoError(t, agent.Remove(ctx, Ref{Disk: "d"}, RemoveOptions{}))
	require.ErrorIs(
		t,
		second(agent.Rollback(ctx, Ref{Disk: "a", Checkpoint: "absent"}, RollbackOptions{})),
		ErrNotFound,
	)
	for _, err := range []error{
		second(rival.Disk(ctx, "b")), second(rival.Disk(ctx, "absent")), second(plain.Branch(ctx, Ref{Disk: "a"}, "e")),
		agent.Remove(ctx, Ref{Disk: "a"}, RemoveOptions{Force: true}),
		second(agent.Resize(ctx, "b", 1<<40, ResizeOptions{})),
	} {
		require.ErrorIs(t, err, ErrDenied)
	}

	require.NoError(t, f.Remove(ctx, Ref{Disk: "a"}, RemoveOptions{Force: true}))
	f.create("a")
	require.ErrorIs(t, second(agent.Disk(ctx, "a")), ErrDenied)
	require.Equal(t, "b", must(agent.Disks(ctx))[0].Name)
}

func TestACheckpointTokenSeesNothingElseOfItsDisk(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	put(f.create("a"), "file", "content")
	f.checkpoint("a@earlier")
	f.checkpoint("a@given")
	a, _ := f.grant(f.Access, TokenOptions{Ref: Ref{Disk: "a", Checkpoint: "given"}})
	require.Equal(t, "content", get(f.filesAs(a, "a@given"), "file"))
	listed := must(a.Checkpoints(ctx, ""))
	require.Len(t, listed, 1)
	require.Zero(t, listed[0].Parent)
	for _, ref := range []Ref{{Disk: "a"}, {Disk: "a", Checkpoint: "earlier"}, {Disk: "a", Checkpoint: "absent"}} {
		require.ErrorIs(t, second(a.OpenFiles(ctx, ref, OpenOptions{})), ErrDenied)
	}
	require.ErrorIs(t, second(a.Rollback(ctx, Ref{Disk: "a", Checkpoint: "given"}, RollbackOptions{})), ErrDenied)
	require.ErrorIs(t, a.Remove(ctx, Ref{Disk: "a", Checkpoint: "given"}, RemoveOptions{Force: true}), ErrDenied)
}

func TestATokenMakesOnlyNarrowerOnesThatEndWithIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		f.create("a")
		parent, _ := f.grant(f.Access, TokenOptions{TTL: time.Hour})
		child, _ := f.grant(parent, TokenOptions{Ref: Ref{Disk: "a"}, TTL: 24 * time.Hour})
		for by, opts := range map[*Access]TokenOptions{parent: {}, child: {Ref: Ref{Disk: "a"}}} {
			_, _, err := by.CreateToken(ctx, opts)
			require.ErrorIs(t, err, ErrDenied)
		}
		_, _, err := parent.CreateToken(ctx, TokenOptions{Ref: Ref{Disk: "a"}, Admin: true})
		require.ErrorIs(t, err, ErrInvalid)

		file := put(f.filesAs(child, "a"), "file", "content")
		time.Sleep(time.Hour + time.Second)
		require.ErrorIs(t, second(file.WriteAt([]byte("late"), 0)), ErrBadToken)
		f.grant(f.Access, TokenOptions{})
		require.Len(t, must(f.Tokens(ctx)), 1)
	})
}

func TestExpiredTokensGoAmongManyThatLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		for range 1000 {
			f.grant(f.Access, TokenOptions{})
		}
		for range 50 {
			f.grant(f.Access, TokenOptions{TTL: time.Millisecond})
			time.Sleep(time.Second)
			require.LessOrEqual(t, len(must(f.Tokens(t.Context()))), 1004)
		}
		require.GreaterOrEqual(t, len(must(f.Tokens(t.Context()))), 1000)
	})
}

func TestOneTenantCannotFillTheCatalogForTheRest(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.catalog.MaxEntries = 1024
	greedy, _ := f.grant(f.tenant("greedy"), TokenOptions{})
	modest, _ := f.grant(f.tenant("modest"), TokenOptions{})
	must(greedy.Create(ctx, "a", CreateOptions{}))
	var err error
	for err == nil {
		_, err = greedy.Checkpoint(ctx, "a", CheckpointOptions{})
	}
	require.ErrorIs(t, err, ErrTooLarge)
	require.NoError(t, greedy.Update(ctx, Ref{Disk: "a"}, UpdateOptions{Schedule: &Schedule{Every: time.Second}}))
	require.ErrorIs(
		t,
		f.history.CheckpointPeriodically(ctx, must(greedy.lookUp(ctx, Ref{Disk: "a"}, auth.MayRead))),
		ErrTooLarge,
	)
	must(modest.Create(ctx, "a", CreateOptions{}))
	must(must(f.In("greedy")).Checkpoint(ctx, "a", CheckpointOptions{}))
}

func TestImagesCrossTenantsAndRemovingATenantRemovesItsData(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	put(f.create("base"), "file", "shared")
	f.checkpoint("base@v1")
	operator := f.tenant("acme")
	a, secret := f.grant(operator, TokenOptions{})
	image := Ref{Disk: "base", Checkpoint: "v1"}
	require.ErrorIs(t, second(a.BranchWith(ctx, image, BranchOptions{Image: true}, "vm")), ErrNotFound)
	require.NoError(t, f.Share(ctx, image, true))
	must(f.SetTenant(ctx, "acme", TenantOptions{MaxDisks: new(1)}))
	require.ErrorIs(t, second(a.BranchWith(ctx, image, BranchOptions{Image: true}, "vm", "too-many")), ErrTooLarge)
	must(a.BranchWith(ctx, must(a.Images(ctx))[0].Ref, BranchOptions{Image: true}, "vm"))
	require.ErrorIs(t, second(a.Create(ctx, "too-many", CreateOptions{})), ErrTooLarge)

	keeper, _ := f.grant(f.Access, TokenOptions{})
	require.ErrorIs(t, keeper.Remove(ctx, Ref{Disk: "base"}, RemoveOptions{Force: true}), ErrDenied)
	require.NoError(t, f.Remove(ctx, Ref{Disk: "base"}, RemoveOptions{Force: true, Purge: true}))
	require.Empty(t, must(a.Images(ctx)))
	s := f.filesAs(operator, "vm")
	require.Equal(t, "shared", get(s, "file"))

	require.ErrorIs(t, f.RemoveTenant(ctx, "acme", RemoveOptions{}), ErrWouldLose)
	require.NoError(t, f.RemoveTenant(ctx, "acme", RemoveOptions{Force: true}))
	require.ErrorIs(t, s.Sync(), ErrStale)
	f.tenant("acme")
	require.ErrorIs(t, second(operator.Create(ctx, "late", CreateOptions{})), ErrNotFound)
	f.crash()
	require.ErrorIs(t, second(f.Authenticate(secret, "")), ErrBadToken)
	require.Zero(t, f.liveBytes())
}

func TestATokenLearnsWhereAnOriginWasMountedButNotWhereItIsNow(t *testing.T) {
	const then, now = "the mount at /then", "the mount at /now"
	f := newFixture(t)
	f.create("a").Close()
	mount := func(holder string) *Files {
		return must(f.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{Holder: holder}))
	}
	first := mount(then)
	f.checkpoint("a@c")
	f.branch("a", "b")
	f.branch("b", "grandchild")
	first.Close()
	f.restart()
	mount(now)
	for _, ref := range []Ref{{Disk: "b"}, {Disk: "grandchild"}, {Disk: "a", Checkpoint: "c"}} {
		limited, _ := f.grant(f.Access, TokenOptions{Ref: ref})
		seen := slices.Concat(must(limited.Holders(t.Context(), ref))...)
		require.Contains(t, seen, then, ref)
		require.NotContains(t, seen, now, ref)
		require.Contains(t, slices.Concat(must(f.Holders(t.Context(), ref))...), now, ref)
	}
}
