//go:build lockorder

package lockorder

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestALockOutOfOrderPanicsThoughNothingElseWantsIt(t *testing.T) {
	var volume, otherVolume RWMutex[Volume]
	var quota Mutex[Quota]
	var catalog Mutex[Catalog]
	writer := NewLongMutex[Writer]()

	volume.RLock()
	require.PanicsWithValue(t, "lockorder.Quota is locked while lockorder.Volume is held", quota.Lock)
	require.Panics(t, writer.Lock)
	require.Panics(t, otherVolume.Lock)
	require.Panics(t, volume.RLock, "a second read lock deadlocks as soon as a writer waits between the two")

	catalog.Lock()
	volume.RUnlock()
	require.Panics(t, volume.Lock, "locks may be released in any order, and the rest still count")
	catalog.Unlock()

	require.NotPanics(t, quota.Lock)
	quota.Unlock()
}

func TestEachGoroutineHasItsOwnLocks(t *testing.T) {
	var barrier RWMutex[Barrier]
	var quota Mutex[Quota]
	barrier.Lock()
	defer barrier.Unlock()
	require.NotPanics(t, AssertHeld[Barrier])

	var other sync.WaitGroup
	var failure any
	other.Go(func() {
		quota.Lock()
		defer quota.Unlock()
		defer func() { failure = recover() }()
		AssertHeld[Barrier]()
	})
	other.Wait()
	require.Equal(t, "lockorder.Barrier is not held", failure)
}
