//go:build lockorder

package lockorder

import (
	"fmt"
	"slices"
	"sync"

	"github.com/petermattis/goid"
)

// heldRanks is the ranks that goroutines hold, in rising order, by goroutine id.
type heldRanks struct {
	mu          sync.Mutex
	byGoroutine map[int64][]Rank
}

// shards spreads the goroutines over many mutexes. With one mutex, the race detector would take every use of a ranked
// lock for synchronization with every other, and miss races.
var shards [1024]heldRanks

// update replaces the ranks of the calling goroutine.
func update(change func(held []Rank) []Rank) {
	id := goid.Get()
	shard := &shards[id%int64(len(shards))]
	shard.mu.Lock()
	defer shard.mu.Unlock()
	held := change(shard.byGoroutine[id])
	if len(held) == 0 {
		delete(shard.byGoroutine, id)
		return
	}
	if shard.byGoroutine == nil {
		shard.byGoroutine = map[int64][]Rank{}
	}
	shard.byGoroutine[id] = held
}

// Acquire must be called before a goroutine waits for a lock that is not one of this package's, such as a semaphore.
func Acquire[R Rank]() {
	var wanted R
	update(func(held []Rank) []Rank {
		if len(held) > 0 && held[len(held)-1].position() >= wanted.position() {
			panic(fmt.Sprintf("%T is locked while %T is held", wanted, held[len(held)-1]))
		}
		return append(held, wanted)
	})
}

// Release must be called by the same goroutine once it has released that lock, or has given up waiting for it.
func Release[R Rank]() {
	update(func(held []Rank) []Rank {
		i := mustFind[R](held)
		return slices.Delete(held, i, i+1)
	})
}

// AssertHeld panics in a test build unless the goroutine holds a lock of the rank, for reading or for writing.
func AssertHeld[R Rank]() {
	update(func(held []Rank) []Rank {
		mustFind[R](held)
		return held
	})
}

func mustFind[R Rank](held []Rank) int {
	var rank R
	i := slices.Index(held, Rank(rank))
	if i < 0 {
		panic(fmt.Sprintf("%T is not held", rank))
	}
	return i
}

// Mutex is a sync.Mutex with a rank.
type Mutex[R Rank] struct{ mu sync.Mutex }

// Lock checks the order, and locks the mutex.
func (m *Mutex[R]) Lock() {
	Acquire[R]()
	m.mu.Lock()
}

// Unlock must be called by the goroutine that locked the mutex.
func (m *Mutex[R]) Unlock() {
	m.mu.Unlock()
	Release[R]()
}

// RWMutex is a sync.RWMutex with a rank.
type RWMutex[R Rank] struct{ mu sync.RWMutex }

// Lock checks the order, and locks the mutex for writing.
func (m *RWMutex[R]) Lock() {
	Acquire[R]()
	m.mu.Lock()
}

// Unlock must be called by the goroutine that locked the mutex.
func (m *RWMutex[R]) Unlock() {
	m.mu.Unlock()
	Release[R]()
}

// RLock checks the order, and locks the mutex for reading.
func (m *RWMutex[R]) RLock() {
	Acquire[R]()
	m.mu.RLock()
}

// RUnlock must be called by the goroutine that locked the mutex.
func (m *RWMutex[R]) RUnlock() {
	m.mu.RUnlock()
	Release[R]()
}
