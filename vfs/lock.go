package vfs

import "math"

// LockMode is what a Lock asks for.
type LockMode int

// These are the modes of a Lock. Asking for LockNone releases a lock.
const (
	LockNone LockMode = iota
	LockShared
	LockExclusive
)

// LockToEnd is the Last of a lock that runs to the end of the file, however the file grows.
const LockToEnd = math.MaxInt64

// Lock is an advisory lock on a range of a file, or a request for one.
type Lock struct {
	Mode LockMode
	// First and Last are the offsets of the first and the last byte that the lock covers.
	First, Last int64
	// Owner identifies the holder within one session. An owner's locks never conflict: a new one replaces the old.
	Owner uint64
	// Flock marks a lock from flock(2). Those and the locks from fcntl(2) ignore each other.
	Flock bool
	// PID is reported to whoever tests for the lock, and has no other effect.
	PID uint32
}
