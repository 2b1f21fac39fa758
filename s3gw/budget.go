package s3gw

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// budget bounds the bytes of large messages, in requests and in responses. A client can take its time over
// one, so no tenant gets more than a share.
type budget struct {
	all    *semaphore.Weighted
	mu     sync.Mutex
	shares map[string]*share // of the tenants that use or await theirs
}

const messageBytes, shareBytes = 32 << 20, 8 << 20

type share struct {
	*semaphore.Weighted
	users int
}

func newBudget() *budget {
	return &budget{all: semaphore.NewWeighted(messageBytes), shares: map[string]*share{}}
}

// join adds to a share's users, or takes one away.
func (b *budget) join(tenant string, users int) *share {
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.shares[tenant]
	if s == nil {
		s = &share{Weighted: semaphore.NewWeighted(shareBytes)}
		b.shares[tenant] = s
	}
	s.users += users
	if s.users == 0 {
		delete(b.shares, tenant)
	}
	return s
}

// reserve takes bytes for the rest of a request, and reports whether it could. It waits only if it is patient.
func (r *request) reserve(size int64, patient bool) bool {
	size = min(size, shareBytes)
	if size <= smallBuffer {
		return true
	}
	ctx, cancel := context.WithTimeout(r.Context(), r.g.stallTime)
	defer cancel()
	take := func(s *semaphore.Weighted) bool {
		return patient && s.Acquire(ctx, size) == nil || !patient && s.TryAcquire(size)
	}
	b, tenant := r.g.messages, r.caller.Tenant()
	if s := b.join(tenant, 1); take(s.Weighted) {
		if take(b.all) {
			r.release = func() {
				b.all.Release(size)
				b.join(tenant, -1).Release(size)
			}
			return true
		}
		s.Release(size)
	}
	b.join(tenant, -1)
	return false
}

var errTooManyMessages = failf(codeSlowDown, "too many large XML bodies and listings are in progress; try again")
