package engine

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/catalog"
)

// followTime is long enough for a read-only server to have looked at its bucket.
const followTime = catalog.FollowInterval + time.Second

func TestAReadOnlyServerFollowsWithdrawals(t *testing.T) {
	for name, w := range withdrawals {
		if name == "change link credentials" {
			continue
		}
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g := newGranted(t)
				_, lasting := g.grant(g.Access, TokenOptions{})
				g.mustFlush()
				reader := g.beside(readOnly, inBackground)
				session := reader.filesAs(must(reader.Authenticate(g.token, "")), "work")
				time.Sleep(followTime)
				require.True(t, w.works(g, reader))

				require.NoError(t, w.withdraw(t.Context(), g))
				time.Sleep(followTime)
				require.False(t, w.works(g, reader))
				if g.tokenWorks(g.fixture) {
					must(session.Resolve("."))
				} else {
					require.ErrorIs(t, second(session.Resolve(".")), ErrBadToken)
				}
				must(reader.Authenticate(lasting, ""))
			})
		})
	}
}

func TestAReadOnlyServerEndsTheTokensOfADeletedDisk(t *testing.T) {
	for _, purge := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			g := newGranted(t)
			_, forCheckpoint := g.grant(g.Access, TokenOptions{Ref: g.image})
			_, forOther := g.grant(must(g.In("acme")), TokenOptions{Ref: Ref{Disk: "work"}})
			g.mustFlush()
			reader := g.beside(readOnly, inBackground)
			require.NoError(t, g.Remove(t.Context(), Ref{Disk: "base"}, RemoveOptions{Purge: purge}))
			time.Sleep(followTime)
			require.ErrorIs(t, second(reader.Authenticate(forCheckpoint, "")), ErrBadToken)
			must(reader.Authenticate(forOther, ""))
		})
	}
}

func TestAReadOnlyServerCatchesUpWithRevocationsAfterAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGranted(t)
		reader := g.beside(readOnly, inBackground)
		reader.link.fail(errUnplugged)
		require.NoError(t, g.RevokeToken(t.Context(), g.token))
		time.Sleep(time.Minute)
		reader.link.mend()
		time.Sleep(followTime)
		require.False(t, g.tokenWorks(reader))
	})
}

func TestAReadOnlyServerKeepsTokensThatItsOwnBucketHasYetToGet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGranted(t)
		_, unflushed := g.grant(g.Access, TokenOptions{})
		g.adjust = append(g.adjust, readOnly, inBackground)
		g.crash()
		time.Sleep(followTime)
		must(g.Authenticate(unflushed, ""))
	})
}

func TestAReadOnlyServerThatLosesTheKeyRefusesEveryToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		oldKey, newKey := []byte(noise(1, 32)), []byte(noise(2, 32))
		withOldKey := func(o *Options) { o.Key = oldKey }
		g := newGranted(t, withOldKey)
		reader := g.beside(readOnly, inBackground, withOldKey)
		g.adjust = append(g.adjust, func(o *Options) { o.Key, o.OldKey = newKey, oldKey })
		g.restart()
		time.Sleep(followTime)
		require.False(t, g.tokenWorks(reader))
	})
}
