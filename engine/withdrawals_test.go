package engine

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/auth"
)

// granted is a store whose bucket holds an image, a tenant, and a token of that tenant.
type granted struct {
	*fixture
	image Ref
	token string
}

func newGranted(t *testing.T, adjust ...func(*Options)) granted {
	g := granted{fixture: newFixture(t, append(adjust, remote)...), image: Ref{Disk: "base", Checkpoint: "v1"}}
	require.NoError(t, g.create("base").Close())
	g.checkpoint("base@v1")
	require.NoError(t, g.Share(t.Context(), g.image, true))
	acme := g.tenant("acme")
	must(acme.Create(t.Context(), "work", CreateOptions{}))
	must(g.SetTenant(t.Context(), "acme", TenantOptions{LinkCredentialsFile: new("old.env")}))
	_, g.token = g.grant(acme, TokenOptions{})
	g.mustFlush()
	return g
}

func (g granted) tokenWorks(on *fixture) bool { return second(on.Authenticate(g.token, "")) == nil }
func (g granted) imageWorks(on *fixture) bool { return len(must(on.Images(g.t.Context()))) > 0 }
func (g granted) credentialsWork(on *fixture) bool {
	return must(on.Tenants(g.t.Context()))[0].LinkCredentialsFile == "old.env"
}

// withdrawals are all the ways to take access away, each with a way to see whether a server still grants it.
var withdrawals = map[string]struct {
	withdraw func(context.Context, granted) error
	works    func(granted, *fixture) bool
}{
	"revoke": {
		func(ctx context.Context, g granted) error { return g.RevokeToken(ctx, g.token) },
		granted.tokenWorks,
	},
	"reissue": {
		func(ctx context.Context, g granted) error { return second(g.ReissueToken(ctx, auth.TokenID(g.token))) },
		granted.tokenWorks,
	},
	"remove tenant": {
		func(ctx context.Context, g granted) error {
			return g.RemoveTenant(ctx, "acme", RemoveOptions{Force: true})
		},
		granted.tokenWorks,
	},
	"unshare": {
		func(ctx context.Context, g granted) error { return g.Share(ctx, g.image, false) },
		granted.imageWorks,
	},
	"change link credentials": {
		func(ctx context.Context, g granted) error {
			return second(g.SetTenant(ctx, "acme", TenantOptions{LinkCredentialsFile: new("")}))
		},
		granted.credentialsWork,
	},
}

func TestAWithdrawalOfAccessSurvivesAKillAndATakeOver(t *testing.T) {
	for name, w := range withdrawals {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g := newGranted(t)
				require.True(t, w.works(g, g.beside(readOnly)))
				require.NoError(t, w.withdraw(t.Context(), g))
				g.halt(0)
				require.False(t, w.works(g, g.beside(takeOver)))
			})
		})
	}
}

func TestRemovingAnImageIsAWithdrawal(t *testing.T) {
	for _, ref := range []Ref{{Disk: "base"}, {Disk: "base", Checkpoint: "v1"}} {
		g := newGranted(t)
		require.NoError(t, g.Remove(t.Context(), ref, RemoveOptions{}))
		require.False(t, g.imageWorks(g.beside(readOnly)))

		g = newGranted(t)
		g.link.fail(errUnplugged)
		require.ErrorIs(t, g.Remove(t.Context(), ref, RemoveOptions{}), ErrBucket)
		require.False(t, g.imageWorks(g.fixture))
	}
}

func TestARemovalThatPurgesOrEndsATokenSurvivesAKillAndATakeOver(t *testing.T) {
	disk, checkpoint := Ref{Disk: "a"}, Ref{Disk: "a", Checkpoint: "c"}
	for name, test := range map[string]struct {
		tokenFor, remove Ref
		opts             RemoveOptions
		deletedFirst     bool
	}{
		"a token's disk":            {tokenFor: disk, remove: disk},
		"a token's checkpoint":      {tokenFor: checkpoint, remove: checkpoint},
		"that checkpoint's disk":    {tokenFor: checkpoint, remove: disk},
		"a token's disk, hurriedly": {tokenFor: disk, remove: disk, opts: RemoveOptions{Purge: true, NoWait: true}},
		"a purge":                   {remove: disk, opts: RemoveOptions{Purge: true}},
		"a purge after removal":     {remove: disk, opts: RemoveOptions{Purge: true}, deletedFirst: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			f, ctx := newFixture(t, remote), t.Context()
			must(f.Create(ctx, "a", CreateOptions{}))
			f.checkpoint("a@c")
			f.grant(f.Access, TokenOptions{Ref: test.tokenFor, ReadOnly: true})
			f.mustFlush()
			if test.deletedFirst {
				require.NoError(t, f.Remove(ctx, disk, RemoveOptions{}))
			}
			require.NoError(t, f.Remove(ctx, test.remove, test.opts), name)
			f.halt(0)
			heir := f.beside(takeOver)
			require.False(t, exists(heir.Access, test.remove), name)
			require.Equal(t, test.opts.Purge, len(heir.deleted(heir.Access)) == 0, name)
		})
	}
}

func TestOnlyARemovalThatIsAWithdrawalNeedsTheBucket(t *testing.T) {
	f, ctx := newFixture(t, remote), t.Context()
	for _, name := range []string{"plain", "space", "secret"} {
		must(f.Create(ctx, name, CreateOptions{}))
	}
	f.mustFlush()
	f.link.fail(errUnplugged)
	require.NoError(t, f.Remove(ctx, Ref{Disk: "plain"}, RemoveOptions{}))
	require.NoError(t, f.Remove(ctx, Ref{Disk: "space"}, RemoveOptions{Purge: true, NoWait: true}))
	require.ErrorIs(t, f.Purge(ctx, Ref{Disk: "plain"}, 0), ErrBucket)
	for range 2 { // The second call finds nothing left to purge.
		require.ErrorIs(t, f.Remove(ctx, Ref{Disk: "secret"}, RemoveOptions{Purge: true}), ErrBucket)
	}
}

func TestAWithdrawalThatTheBucketLacksSaysSoUntilItHasIt(t *testing.T) {
	for name, w := range withdrawals {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g := newGranted(t)
				g.link.fail(errUnplugged)
				for range 2 { // The second try may find nothing left to withdraw.
					err := w.withdraw(t.Context(), g)
					require.ErrorIs(t, err, ErrBucket)
					require.NotErrorIs(t, err, ErrNotFound)
					require.ErrorContains(t, err, "the bucket does not have that yet")
					require.ErrorContains(t, err, "coppice flush")
					require.False(t, w.works(g, g.fixture))
				}

				g.crash()
				if err := w.withdraw(t.Context(), g); err != nil {
					require.ErrorIs(t, err, ErrNotFound)
				}
				g.halt(0)
				require.False(t, w.works(g, g.beside(takeOver)))
			})
		})
	}
}

func TestARevocationStopsWaitingForASlowBucketButNotFlushing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGranted(t)
		answer := make(chan struct{})
		g.link.intercept(func(_, _ string, do func() error) error {
			<-answer
			return do()
		})
		require.ErrorContains(t, g.RevokeToken(t.Context(), g.token), "no flush has finished")
		close(answer)
		synctest.Wait()
		require.False(t, g.tokenWorks(g.beside(readOnly)))
	})
}

func TestATenantIsToldThatItsRevocationIsUnconfirmedButNotWhy(t *testing.T) {
	g := newGranted(t)
	acme := must(g.Authenticate(g.token, ""))
	_, first := g.grant(acme, TokenOptions{Ref: Ref{Disk: "work"}})
	_, other := g.grant(acme, TokenOptions{Ref: Ref{Disk: "work"}})
	g.mustFlush()
	require.NoError(t, acme.RevokeToken(t.Context(), first))
	require.ErrorIs(t, second(g.beside(readOnly).Authenticate(first, "")), ErrBadToken)

	g.link.fail(errUnplugged)
	err := acme.RevokeToken(t.Context(), other)
	require.ErrorIs(t, err, ErrBucket)
	require.NotContains(t, err.Error(), errUnplugged.Error())
	require.ErrorContains(t, g.RevokeToken(t.Context(), g.token), errUnplugged.Error())
}

func TestATokenThatRevokesItselfWaitsForTheBucket(t *testing.T) {
	f := newFixture(t, remote)
	admin, secret := f.grant(f.Access, TokenOptions{Admin: true})
	f.mustFlush()
	ctx, cancel := context.WithCancel(t.Context())
	admin.OnEnd(cancel) // as the control API does
	require.NoError(t, admin.RevokeToken(ctx, secret))
	require.ErrorIs(t, second(f.beside(readOnly).Authenticate(secret, "")), ErrBadToken)
}

func TestARevocationOnAServerThatWasTakenOverSendsItsCallerOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGranted(t)
		g.beside(takeOver)
		require.ErrorContains(t, g.RevokeToken(t.Context(), g.token), "run the command there")
	})
}

func TestWithNoBucketARevocationNeedsOnlyTheJournal(t *testing.T) {
	f := newFixture(t)
	_, secret := f.grant(f.Access, TokenOptions{})
	f.link.fail(errUnplugged)
	require.NoError(t, f.RevokeToken(t.Context(), secret))
	f.crash()
	require.ErrorIs(t, second(f.Authenticate(secret, "")), ErrBadToken)
}

func TestReissuingATokenEndsTheSessionsOfItsOldSecret(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	old, secret := f.grant(f.Access, TokenOptions{})
	file := put(f.filesAs(old, "a"), "file", "content")
	renewed := must(f.Authenticate(must(f.ReissueToken(t.Context(), auth.TokenID(secret))), ""))
	require.ErrorIs(t, second(file.WriteAt([]byte("late"), 0)), ErrBadToken)
	require.Equal(t, "content", get(f.filesAs(renewed, "a"), "file"))
}

func TestARevocationInAClusterReachesTheBucketThroughAFailover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := startCluster(t)
		first, f := c.leader()
		_, secret := f.grant(f.Access, TokenOptions{})
		f.mustFlush()
		c.bucketDown.Store(true)
		require.ErrorIs(t, f.RevokeToken(t.Context(), secret), ErrBucket)

		first.losePower()
		_, f = c.leader()
		require.ErrorIs(t, second(f.Authenticate(secret, "")), ErrBadToken)
		require.ErrorIs(t, f.RevokeToken(t.Context(), secret), ErrBucket)
		require.ErrorIs(t, f.ConfirmWithdrawal(t.Context()), ErrBucket)
		c.bucketDown.Store(false)
		require.ErrorIs(t, f.RevokeToken(t.Context(), secret), ErrNotFound)

		for _, n := range c.nodes {
			n.losePower()
		}
		heir := newHost(t, c.bucket, remote, takeOver)
		heir.start()
		require.ErrorIs(t, second(heir.Authenticate(secret, "")), ErrBadToken)
	})
}
