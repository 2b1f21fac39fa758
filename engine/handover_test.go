package engine

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// trySync writes and syncs a file on the disk "a", and reports whether that was acknowledged.
func trySync(e *Engine, name, content string) error {
	s, err := e.OpenFiles(e.store.Lifetime(), Ref{Disk: "a"}, OpenOptions{})
	if err != nil {
		return err
	}
	defer s.Close()
	attr, err := s.Make(Root, name, Spec{Mode: 0o644})
	if err != nil {
		return err
	}
	file, err := s.Open(attr.Ino, true)
	if err != nil {
		return err
	}
	if _, err := file.WriteAt([]byte(content), 0); err != nil {
		return err
	}
	return file.Sync()
}

// keepSyncing writes to whichever engine it is given, until stop returns the files that were acknowledged.
func keepSyncing(current func() *Engine) (stop func() []string) {
	var acknowledged []string
	var writer sync.WaitGroup
	done := make(chan struct{})
	writer.Go(func() {
		for n := 0; ; n++ {
			if e, name := current(), fmt.Sprint("file-", n); e != nil && trySync(e, name, name) == nil {
				acknowledged = append(acknowledged, name)
			}
			select {
			case <-time.After(30 * time.Millisecond):
			case <-done:
				return
			}
		}
	})
	return func() []string {
		close(done)
		writer.Wait()
		return acknowledged
	}
}

func requireAll(f *fixture, names []string) {
	require.NotEmpty(f.t, names)
	for _, name := range names {
		require.Equal(f.t, name, contentOf(f, "a", name))
	}
}

func TestATakeOverOfALiveOwnerLosesNoAcknowledgedSync(t *testing.T) {
	for name, latency := range map[string]time.Duration{
		"a near bucket": 0, "flushes that outlast the wait": 8 * time.Second,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				old := newFixture(t, remote, inBackground)
				require.NoError(t, old.create("a").Close())
				old.link.intercept(func(verb, key string, do func() error) error {
					if verb == "put" && strings.HasPrefix(key, "packs/") {
						time.Sleep(latency)
					}
					return do()
				})
				stop := keepSyncing(func() *Engine { return old.Engine })
				time.Sleep(time.Second)
				heir := old.beside(takeOver, asking)
				time.Sleep(2 * store.FlushInterval)
				requireAll(heir, stop())
				require.ErrorContains(t, trySync(old.Engine, "late", "x"), "has taken over")
				require.NoError(t, old.Close(), "nothing is left in its data directory")
			})
		})
	}
}

func TestAnOwnerThatCannotFlushRefusesToHandOverAndGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := newFixture(t, remote, inBackground)
		old.link.intercept(func(verb, key string, do func() error) error {
			if verb == "put" && strings.HasPrefix(key, "packs/") {
				return backends.ErrDenied
			}
			return do()
		})
		require.NoError(t, old.create("a").Close())
		err := old.refusal(takeOver, asking)
		require.ErrorContains(t, err, "cannot hand the bucket over: the bucket: access denied")
		require.ErrorContains(t, err, "--take-over-wait 0s")
		require.NoError(t, trySync(old.Engine, "file", "content"))
	})
}

func TestAnOwnerGoesOnWhenTheAskerHasGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := newFixture(t, remote, inBackground)
		require.NoError(t, old.create("a").Close())
		require.NoError(
			t,
			old.store.Probe().Packs().Ask(t.Context(), &record.Question{Asker: 1, Number: 1, HandOver: true}),
		)
		for range 100 {
			time.Sleep(100 * time.Millisecond)
			require.False(t, old.store.Probe().HandingOver(), "a question that was left behind starts nothing")
		}

		heir := newHost(t, old.link.memoryBucket, remote, takeOver, asking)
		heir.link.intercept(func(verb, key string, do func() error) error {
			if verb == "put" && key == "HEAD" {
				return errUnplugged
			}
			return do()
		})
		require.ErrorIs(t, heir.startFailure(), ErrBucket)
		require.ErrorIs(t, trySync(old.Engine, "during", "x"), ErrFenced)
		time.Sleep(store.AskerTimeout + time.Second)
		require.NoError(t, trySync(old.Engine, "after", "after"))
		requireAll(old.beside(takeOver, asking), []string{"after"})
	})
}

func TestAnOwnerThatWritesAndCannotAnswerIsNotFenced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := newFixture(t, remote, inBackground)
		old.store.Probe().StopAnswering() // as in release 1
		require.NoError(t, old.create("a").Close())
		stop := keepSyncing(func() *Engine { return old.Engine })
		require.ErrorContains(t, old.refusal(takeOver, asking), "stop it first")
		requireAll(old, stop())
		old.mustFlush()
	})
}

func TestATakeOverOfALiveClusterLosesNoAcknowledgedSync(t *testing.T) {
	for name, trouble := range map[string]func(*simCluster){
		"with one leader": func(*simCluster) {},
		"whose leader dies as it releases the store": func(c *simCluster) {
			leader, f := c.leader()
			c.await("release", f.store.Probe().Released)
			leader.losePower()
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := holding(t, "kept")
				c.bucketDown.Store(false)
				stop := keepSyncing(func() *Engine { _, e := c.leading(); return e })
				heir := newHost(t, c.bucket, remote, takeOver, asking)
				var starting sync.WaitGroup
				starting.Go(heir.start)
				trouble(c)
				starting.Wait()
				time.Sleep(3 * store.FlushInterval)
				requireAll(heir, stop())
				for _, n := range c.nodes {
					if n.running() != nil {
						require.ErrorIs(t, n.failure(), ErrFenced)
					}
				}
			})
		})
	}
}

func TestANodeDoesNotStartAloneBesideItsLiveCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "kept")
		c.bucketDown.Store(false)
		n := c.followers()[0]
		require.NoError(t, n.stop())
		opts := n.options()
		opts.Alone = true
		require.ErrorContains(t, second(Open("data", opts)), "is running on the bucket")
		require.NoError(t, n.start())
		require.Equal(t, "kept", contentOf(c.transferTo(n), "a", "file"))
	})
}
