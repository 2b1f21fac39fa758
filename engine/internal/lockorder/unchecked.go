//go:build !lockorder

package lockorder

import "sync"

type (
	// Mutex is a sync.Mutex with a rank.
	Mutex[R Rank] = sync.Mutex
	// RWMutex is a sync.RWMutex with a rank.
	RWMutex[R Rank] = sync.RWMutex
)

// Acquire must be called before a goroutine waits for a lock that is not one of this package's, such as a semaphore.
func Acquire[R Rank]() {}

// Release must be called by the same goroutine once it has released that lock, or has given up waiting for it.
func Release[R Rank]() {}

// AssertHeld panics in a test build unless the goroutine holds a lock of the rank, for reading or for writing.
func AssertHeld[R Rank]() {}
