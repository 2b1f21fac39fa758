package engine

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
)

// briefRun is shorter than a lease, and than the interval of commits and flushes.
const briefRun = 3500 * time.Millisecond

// runBriefly serves for about so long in all, and is down for an hour between runs.
func (f *fixture) runBriefly(total time.Duration) {
	for range total / briefRun {
		time.Sleep(briefRun)
		f.halt(100)
		time.Sleep(time.Hour)
		f.start()
	}
}

func (f *fixture) hasDisk(name string) bool { return exists(f.Access, Ref{Disk: name}) }

func (f *fixture) createExpiring(names ...string) {
	for _, name := range names {
		must(f.Create(f.t.Context(), name, CreateOptions{TTL: time.Second}))
	}
}

func TestDisksExpireThoughNoRunLastsAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, inBackground)
		f.createExpiring("abandoned", "read", "browsed")
		f.checkpoint("browsed@c")
		f.restart()
		f.runBriefly(catalog.ReturnTime)
		require.True(t, f.hasDisk("abandoned"), "the time for which the server was down does not count")

		must(f.OpenFiles(t.Context(), Ref{Disk: "read"}, OpenOptions{ReadOnly: true}))
		f.files("browsed@c")
		f.crash()
		f.runBriefly(catalog.ReturnTime)
		require.False(t, f.hasDisk("abandoned"))
		require.True(t, f.hasDisk("read") && f.hasDisk("browsed"), "a client that came back has a whole minute again")

		f.runBriefly(catalog.ReturnTime)
		require.Empty(t, must(f.Disks(t.Context())))
	})
}

func TestADeadClientsLeaseEndsThoughNoRunLastsForALease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t, inBackground), t.Context()
		f.createExpiring("dead", "alive")
		exclusive := LeaseOptions{ID: 1, OpenOptions: OpenOptions{Exclusive: true}}
		must(f.OpenLease(ctx, Ref{Disk: "dead"}, exclusive))
		must(f.OpenLease(ctx, Ref{Disk: "alive"}, exclusive))
		exclusive.Resume = true
		f.crash()
		for range 6 {
			f.runBriefly(catalog.ReturnTime * 3 / 4)
			require.NoError(t, must(f.OpenLease(ctx, Ref{Disk: "alive"}, exclusive)).Refusal)
			f.crash()
		}
		require.False(t, f.hasDisk("dead"))
	})
}

func TestATakeOverGivesClientsAWholeMinuteAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := newFixture(t, remote, inBackground)
		old.createExpiring("a")
		old.restart()
		time.Sleep(catalog.ReturnTime - 2*history.RecheckTime)
		old.mustFlush()
		old.link.fail(errUnplugged)
		old.files("a")
		f := old.beside(takeOver, inBackground)
		time.Sleep(catalog.ReturnTime - time.Second)
		require.True(t, f.hasDisk("a"))
		time.Sleep(2 * history.RecheckTime)
		require.False(t, f.hasDisk("a"))
	})
}

func TestDisksExpireWhileTheLeaderKeepsChanging(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := startCluster(t)
		_, f := c.leader()
		f.createExpiring("abandoned", "mounted")
		for term := range 12 {
			f.files("mounted")
			f = c.transferTo(c.followers()[term%2])
			time.Sleep(catalog.ReturnTime / 6)
		}
		require.False(t, f.hasDisk("abandoned"))
		require.True(t, f.hasDisk("mounted"))
	})
}

func TestRestartsDoNotPutOffTheFirstPeriodicCheckpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, inBackground)
		save(f.create("a"), "file", "content")
		require.NoError(t, f.Update(t.Context(), Ref{Disk: "a"}, UpdateOptions{Schedule: &Schedule{Every: time.Hour}}))
		for range 4 {
			time.Sleep(20 * time.Minute)
			f.restart()
		}
		require.Equal(t, []string{"periodic"}, f.checkpointNames())
	})
}
