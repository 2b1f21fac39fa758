package store

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/hot"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// A follower serves no reads, so it asks the leader what is hot. It copies that from its own journal as segments go,
// and fetches the rest from the bucket. If it is elected, it then has what the last leader read most.

// maxWarmingFetches is how many chunks a follower fetches in each FlushInterval, one at a time.
const maxWarmingFetches = 64

// followHotRanges keeps a follower's hot ranges like the leader's until ctx ends, and has the store share its own
// should it lead.
func (s *Store) followHotRanges(ctx context.Context) {
	set := s.hotSet()
	if set == nil {
		return
	}
	s.group.ShareHotPages(func(cursor []byte) []byte { return set.Page(cursor, s.isFlushed) })
	tick := time.NewTicker(FlushInterval)
	defer tick.Stop()
	var cursor []byte
	for {
		select {
		case <-tick.C:
		case <-ctx.Done():
			return
		}
		if next, err := s.learnHotPage(ctx, set, cursor); err == nil { // Otherwise the next tick asks again.
			cursor = next
		}
		s.fetchHotRanges(ctx, set)
	}
}

func (s *Store) learnHotPage(ctx context.Context, set *hot.Set, cursor []byte) (next []byte, err error) {
	page, err := s.group.FetchHotPage(ctx, cursor, hot.MaxPage)
	if err != nil {
		return nil, err
	}
	return set.Learn(page)
}

// fetchHotRanges copies hot ranges that only the bucket has. They come in order of address, so that each chunk is
// fetched once.
func (s *Store) fetchHotRanges(ctx context.Context, set *hot.Set) {
	limit := s.cache.Misses.Load() + maxWarmingFetches
	for _, r := range set.Uncopied(s.journal.Floor()) {
		if ctx.Err() != nil || s.cache.Misses.Load() >= limit {
			return
		}
		if s.journal.Holds(r.Addr) || !s.isFlushed(r) {
			continue
		}
		err := copyHotRange(set, r, func(p []byte, addr journal.Addr) error {
			return s.readPacked(r.Lane, p, addr, WaitForBucket)
		})
		switch {
		case errors.Is(err, errs.ErrDamaged): // It has died, or is in a tenant's bucket, which only a leader opens.
			set.Forget(r)
		case err != nil:
			return
		}
	}
}
