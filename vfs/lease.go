package vfs

import "time"

// A session in another process holds a lease on its disk. The server and its clients must agree on these limits.
const (
	// LeaseTime is how long a lease lasts after the client's last message, or after the engine's start.
	LeaseTime = 10 * time.Second
	// CacheLease is how long a client may use its cache after it asked for the last renewal that it was granted.
	CacheLease = 2 * time.Second
	// MaxAwaited is the most changes for which a client may be awaiting replies.
	MaxAwaited = 16
	// MaxHolder is the most bytes in the description of a lease's holder.
	MaxHolder = 512
)
