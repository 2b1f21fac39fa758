package s3gw

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// budget bounds the memory of large XML requests and responses. A slow client can hold that memory for long, so no
// tenant gets more than a share.
type budget struct {
	all    *semaphore.Weighted
	mu     sync.Mutex
	shares map[string]*share // by tenant, for those that are using or waiting for their share
}

const messageBytes, shareBytes = 32 << 20, 8 << 20

type share struct {
	*semaphore.Weighted
	users int
}

func newBudget() *budget {
	return &budget{all: semaphore.NewWeighted(messageBytes), shares: map[string]*share{}}
}

// addUsers returns a tenant's share, after adding users, which may be negative, to its count of users.
func (b *budget) addUsers(tenant string, users int) *share {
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

// reserve takes memory from the budget for the rest of a request, and reports whether it could. It blocks only if wait
// is set.
func (r *request) reserve(size int64, wait bool) bool {
	size = min(size, shareBytes)
	if size <= smallBuffer {
		return true
	}
	ctx, cancel := context.WithTimeout(r.Context(), r.g.stallTimeout)
	defer cancel()
	take := func(s *semaphore.Weighted) bool {
		if wait {
			return s.Acquire(ctx, size) == nil
		}
		return s.TryAcquire(size)
	}
	b, tenant := r.g.messages, r.caller.Tenant()
	if s := b.addUsers(tenant, 1); take(s.Weighted) {
		if take(b.all) {
			r.release = func() {
				b.all.Release(size)
				b.addUsers(tenant, -1).Release(size)
			}
			return true
		}
		s.Release(size)
	}
	b.addUsers(tenant, -1)
	return false
}

var errTooManyMessages = failf(codeSlowDown, "too many large XML bodies and listings are in progress; try again")
