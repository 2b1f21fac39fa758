package cluster

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/errs"
)

func others(name string) []string {
	return slices.DeleteFunc(slices.Clone(nodeNames), func(other string) bool { return other == name })
}

func TestEveryNodeNamesTheLeaderAndOnlyItHasAService(t *testing.T) {
	withCluster(t, func(t *testing.T, c *testCluster) {
		name, s := c.leader()
		time.Sleep(time.Second)
		for _, follower := range others(name) {
			require.Equal(t, name, c.node(follower).Leader().Name)
			require.Nil(t, c.node(follower).Leader().Service)
		}
		status, err := s.leadership.Status()
		require.NoError(t, err)
		require.Equal(t, name, status.Leader)
		require.Len(t, status.Members, len(nodeNames))
	})
}

func TestAFailoverKeepsWhatWasSyncedAndEndsTheOldService(t *testing.T) {
	withCluster(t, func(t *testing.T, c *testCluster) {
		name, old := c.leader()
		view := c.node(name).Leader()
		require.NoError(t, old.PutAndSync("key", "synced"))
		c.isolate(name)
		require.ErrorIs(t, old.PutAndSync("key", "never acknowledged"), errs.ErrUnavailable)

		_, s := c.leader()
		requireValue(t, s.Table, "synced")
		<-view.Current.Done()
		require.Empty(t, c.drained, "only a planned transfer drains")
	})
}

func TestATransferDrainsTheLeaderAndGoesToTheNamedNode(t *testing.T) {
	withCluster(t, func(t *testing.T, c *testCluster) {
		name, old := c.leader()
		time.Sleep(time.Second) // The followers confirm their buckets.
		require.NoError(t, old.Put("key", "not even synced"))
		_, err := old.leadership.Transfer(t.Context(), "nobody")
		require.ErrorIs(t, err, errs.ErrNotFound)

		wanted := others(name)[0]
		_, err = old.leadership.Transfer(t.Context(), wanted)
		require.NoError(t, err)
		<-old.Lifetime().Done()
		successor, s := c.leader()
		require.Equal(t, wanted, successor)
		require.Equal(t, []string{name}, c.drained)
		requireValue(t, s.Table, "not even synced")
	})
}

func TestALeaderThatStopsFlushesAndHandsTheLeadOver(t *testing.T) {
	withCluster(t, func(t *testing.T, c *testCluster) {
		name, old := c.leader()
		time.Sleep(time.Second)
		require.NoError(t, old.PutAndSync("key", "value"))
		c.stop(name)
		require.Zero(t, old.LocalBytes())
		require.Equal(t, []string{name}, c.drained)
		_, s := c.leader()
		requireValue(t, s.Table, "value")
	})
}

func TestAClusterThatWasStoppedStartsAgainAndClearsItsRelease(t *testing.T) {
	withCluster(t, func(t *testing.T, c *testCluster) {
		_, s := c.leader()
		require.NoError(t, s.PutAndSync("key", "before"))
		c.stop(nodeNames...)
		for _, name := range nodeNames {
			c.start(name)
		}
		_, s = c.leader()
		requireValue(t, s.Table, "before")
		require.NoError(t, s.PutAndSync("key", "after"))

		successor, asked := c.takeOver()
		require.True(t, asked)
		requireValue(t, successor, "after")
		for _, name := range nodeNames {
			<-c.node(name).Done()
			require.ErrorIs(t, c.close(name), errs.ErrFenced)
		}
	})
}

func TestAClusterThatCannotFlushStopsWithoutReleasingItsStore(t *testing.T) {
	withCluster(t, func(t *testing.T, c *testCluster) {
		_, s := c.leader()
		for _, host := range c.hosts {
			host.Link.Down.Store(true)
		}
		require.NoError(t, s.PutAndSync("key", "only on the nodes"))
		c.stop(nodeNames...)
		_, asked := c.takeOver()
		require.True(t, asked)
	})
}

func TestANodeThatWasTakenOverWhileStoppedDoesNotStart(t *testing.T) {
	withCluster(t, func(t *testing.T, c *testCluster) {
		_, s := c.leader()
		require.NoError(t, s.PutAndSync("key", "value"))
		c.stop(nodeNames...)
		successor, asked := c.takeOver()
		require.False(t, asked)
		requireValue(t, successor, "value")

		c.start("a")
		<-c.node("a").Done()
		require.ErrorContains(t, c.close("a"), "has taken over")
	})
}
