package fuse

import (
	"encoding/binary"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

const opWrite, testBudget = 16, 1 << 20

// fakeKernel hands readers requests that last until the test ends them.
type fakeKernel struct {
	readers
	queue          chan job
	alive, started atomic.Int32
	inHand         atomic.Int32
}

type job struct {
	request
	over <-chan struct{}
}

func withKernel(t *testing.T, test func(*testing.T, *fakeKernel)) {
	synctest.Test(t, func(t *testing.T) {
		k := &fakeKernel{queue: make(chan job, 1000)}
		k.budget = testBudget
		k.read = func() {
			k.started.Add(1)
			k.alive.Add(1)
			defer k.alive.Add(-1)
			for j := range k.queue {
				k.took(j.request, len(j.request), k.inHand.Add(1) > 1)
				<-j.over
				k.inHand.Add(-1)
				if !k.done(len(j.request), false) {
					return
				}
			}
		}
		go k.run()
		defer close(k.queue)
		test(t, k)
	})
}

func (k *fakeKernel) send(n, size int) (end func()) {
	over := make(chan struct{})
	for range n {
		q := make(request, size)
		binary.NativeEndian.PutUint32(q[4:], opWrite)
		k.queue <- job{q, over}
	}
	synctest.Wait()
	return func() { close(over); synctest.Wait() }
}

func TestOneProgramNeedsOneReader(t *testing.T) {
	withKernel(t, func(t *testing.T, k *fakeKernel) {
		for range 1000 {
			end := k.send(1, 100)
			time.Sleep(stallTime / 2)
			end()
		}
		require.EqualValues(t, 1, k.started.Load())
		time.Sleep(3 * stallTime)
		k.mu.Lock()
		defer k.mu.Unlock()
		require.False(t, k.watching, "an idle mount has no timer")
	})
}

func TestAnyNumberOfRequestsCanWaitAndTheirReadersLeaveAfterwards(t *testing.T) {
	withKernel(t, func(t *testing.T, k *fakeKernel) {
		end := k.send(500, 100)
		time.Sleep(2 * stallTime)
		synctest.Wait()
		require.EqualValues(t, 500, k.inHand.Load())
		end()
		require.LessOrEqual(t, int(k.alive.Load()), maxIdleReaders)
		for range soloRequests + maxIdleReaders {
			k.send(1, 100)()
		}
		require.EqualValues(t, 1, k.alive.Load())
	})
}

func TestLargeRequestsWaitTheirTurn(t *testing.T) {
	withKernel(t, func(t *testing.T, k *fakeKernel) {
		end := k.send(100, testBudget/16)
		time.Sleep(time.Second)
		require.EqualValues(t, 16, k.inHand.Load())
		end()
		require.Empty(t, k.queue)
	})
}
