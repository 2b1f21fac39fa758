package lifetime

// LongMutex is a mutex that is held across waits for other nodes. A simulation's clock stands still while any goroutine
// waits for a sync.Mutex.
type LongMutex chan struct{}

// NewLongMutex returns an unlocked mutex. The zero value is not usable.
func NewLongMutex() LongMutex { return make(LongMutex, 1) }

// Lock waits until the mutex is free, and takes it.
func (m LongMutex) Lock() { m <- struct{}{} }

// Unlock frees the mutex.
func (m LongMutex) Unlock() { <-m }
