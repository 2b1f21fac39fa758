package lockorder

import (
	"context"
	"math"

	"golang.org/x/sync/semaphore"
)

// LongMutex is a mutex that may be held across waits for other nodes. A sync.Mutex may not, because a simulation's
// clock stands still while any goroutine waits for one.
type LongMutex[R Rank] chan struct{}

// NewLongMutex returns an unlocked mutex. The zero value is not usable.
func NewLongMutex[R Rank]() LongMutex[R] { return make(LongMutex[R], 1) }

// Lock waits until the mutex is free, and takes it.
func (m LongMutex[R]) Lock() {
	Acquire[R]()
	m <- struct{}{}
}

// Unlock frees the mutex. It must be called by the goroutine that locked it.
func (m LongMutex[R]) Unlock() {
	<-m
	Release[R]()
}

// LongRWMutex is to sync.RWMutex as LongMutex is to sync.Mutex.
type LongRWMutex[R Rank] struct{ readers *semaphore.Weighted }

// allReaders is the weight of a writer.
const allReaders = math.MaxInt32

// NewLongRWMutex returns an unlocked mutex. The zero value is not usable.
func NewLongRWMutex[R Rank]() LongRWMutex[R] {
	return LongRWMutex[R]{semaphore.NewWeighted(allReaders)}
}

// Lock locks the mutex for writing.
func (m LongRWMutex[R]) Lock() { m.acquire(allReaders) }

// Unlock undoes Lock, in the same goroutine.
func (m LongRWMutex[R]) Unlock() { m.release(allReaders) }

// RLock locks the mutex for reading.
func (m LongRWMutex[R]) RLock() { m.acquire(1) }

// RUnlock undoes RLock, in the same goroutine.
func (m LongRWMutex[R]) RUnlock() { m.release(1) }

func (m LongRWMutex[R]) acquire(n int64) {
	Acquire[R]()
	_ = m.readers.Acquire(context.Background(), n) // It cannot fail.
}

func (m LongRWMutex[R]) release(n int64) {
	m.readers.Release(n)
	Release[R]()
}
