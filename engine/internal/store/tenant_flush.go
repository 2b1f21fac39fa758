package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A flush goes to tenants' own buckets first. Whatever one of them does not take in time goes to the
// server's bucket with the rest, so that the journal drains. That bucket is then behind, and no flush
// waits for it again until it has caught up in the background.
const (
	// TenantStallTimeout is how long a flush waits for a tenant's bucket that stores nothing.
	TenantStallTimeout = 10 * time.Second
	// tenantFlushTimeout is how long it waits for all of them.
	tenantFlushTimeout = 30 * time.Second
	// catchUpStallTimeout is longer than TenantStallTimeout, since nobody else is waiting.
	catchUpStallTimeout = 2 * time.Minute
	maxCatchUps         = 4
)

// flushTenants takes the tenants' buckets to the next commit, and notes in it how far each got. It
// returns the buckets whose new bytes the server's bucket must take.
func (s *Store) flushTenants(
	ctx context.Context, commit *index.Snapshot, last, next packs.Contents,
) ([]journal.Home, error) {
	due, err := s.tenantsDue(commit, last, next)
	if err != nil || len(due) == 0 {
		return []journal.Home{0}, err
	}
	tooSlow := errs.New(errs.ErrBucket, "it is too slow to keep up")
	ctx, cancel := context.WithTimeoutCause(ctx, tenantFlushTimeout, tooSlow)
	defer cancel()
	states, outcomes := s.statesOf(due, next), make([]*packs.Home, len(due))
	buffers := semaphore.NewWeighted(s.opts.Memory / 8)
	var flushes sync.WaitGroup
	for i, b := range due {
		flushes.Go(func() {
			if b.Failure() != nil || b.account.Settings().GetLeaving() || !b.flushLock.TryLock() {
				return
			}
			defer b.flushLock.Unlock()
			if need := b.bufferBytes(last); buffers.Acquire(ctx, need) == nil {
				defer buffers.Release(need)
				own := states[uint64(b.home)]
				outcomes[i], _ = b.flush(ctx, TenantStallTimeout, commit, last.Reach(b.home), next, own)
			}
		})
	}
	flushes.Wait()

	kept := []journal.Home{0}
	for i, b := range due {
		id := b.home
		if outcomes[i] != nil {
			next.Homes[id] = *outcomes[i]
			continue
		}
		known := last.Homes[id]
		known.Behind, known.Since = true, last.Reach(id)
		next.Homes[id], kept = known, append(kept, id)
	}
	return kept, nil
}

// tenantsDue returns the tenants' buckets that lack something of the next commit.
func (s *Store) tenantsDue(commit *index.Snapshot, last, next packs.Contents) ([]*TenantBucket, error) {
	buckets := s.tenantBuckets()
	if len(buckets) == 0 {
		return nil, nil
	}
	changed, err := commit.Homes(last.Limit(record.Nodes))
	for _, pair := range [][2]packs.Contents{{last, next}, {next, last}} {
		for id, encoded := range pair[0].States {
			if encoded != pair[1].States[id] {
				if info := decodeState(encoded).GetEntry(); goesToTenantBucket(info) {
					changed[journal.Home(info.TenantID())] = true
				}
			}
		}
	}
	return slices.DeleteFunc(buckets, func(b *TenantBucket) bool {
		id := b.home
		return next.States[uint64(id)] == "" || !changed[id] && !last.Homes[id].Behind && !b.outdated.Load()
	}), err
}

// goesToTenantBucket reports whether an entry goes to its tenant's bucket. Tokens do not, since they are for this
// server.
func goesToTenantBucket(info *record.Entry) bool {
	return info.GetName() != "" && info.GetKind() != record.Kind_KIND_TOKEN
}

// decodeState decodes one of a commit's states. It cannot fail, since those were checked when they were read.
func decodeState(encoded string) *record.State {
	state := &record.State{}
	_ = record.Decode([]byte(encoded), state)
	return state
}

// statesOf returns the catalog that each tenant's bucket holds.
func (s *Store) statesOf(buckets []*TenantBucket, all packs.Contents) map[uint64]map[uint64]string {
	states, unknown := map[uint64]map[uint64]string{}, map[uint64]string{}
	for _, b := range buckets {
		states[uint64(b.home)] = map[uint64]string{}
	}
	add := func(info *record.Entry, encoded string) {
		if own := states[info.TenantID()]; own != nil && goesToTenantBucket(info) {
			own[info.GetId()] = encoded
		}
	}
	for id, encoded := range all.States {
		if tenant, known := s.catalog.TenantOf(id); !known || states[tenant] != nil { // Only these are worth decoding.
			unknown[id] = encoded
		}
	}

	for _, encoded := range unknown {
		state := decodeState(encoded)
		if settings := state.GetEntry().GetSettings(); settings != nil || state.GetLeases() != nil {
			if settings != nil {
				settings.Bucket = nil // To a server that opens the tenant's bucket, it is the server's bucket.
			}
			state.Leases, state.Receipts = nil, nil // Like tokens, these matter only to this server.
			stripped, _ := proto.Marshal(state)     // It has just been decoded, so it is valid.
			encoded = string(stripped)
		}
		add(state.GetEntry(), encoded)
	}
	return states
}

// bufferBytes is about the memory that the home's next flush takes.
func (b *TenantBucket) bufferBytes(last packs.Contents) int64 {
	most := 4 * b.store.opts.tenantPackBytes()
	if last.Homes[b.home].Behind {
		return most
	}
	return min(most, 1<<20+b.account.written.Load()-b.flushed.Load())
}

// flush makes the tenant's bucket hold its part of a commit, given how far it is known to reach. The caller
// holds the bucket's flushLock. It gives up if nothing is stored for the given time.
func (b *TenantBucket) flush(
	ctx context.Context, stall time.Duration, commit *index.Snapshot, reach packs.Mark, to packs.Contents,
	states map[uint64]string,
) (outcome *packs.Home, err error) {
	limited, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(stall, func() { cancel(errs.New(errs.ErrBucket, "it has taken nothing for %v", stall)) })
	defer timer.Stop()
	to.States, to.Homes, to.Basis = states, nil, b.basis()
	f := packs.Flush{Commit: commit, From: reach, To: to, Homes: []journal.Home{b.home}, Progress: func(int64) {
		timer.Reset(stall)
		b.store.flusher.update(func() {
			// The server's flush, which waits for this one, must not count as stalled.
			if !b.store.flusher.progressAt.IsZero() && stall == TenantStallTimeout {
				b.store.flusher.progressAt = b.store.opts.Now()
			}
		})
		b.store.activity.Add(1)
	}}
	outcome, err = b.tryFlush(limited, f)
	if errors.Is(err, errs.ErrFenced) { // Connecting again shows who has claimed the bucket.
		_ = b.noteOutcome(err)
		outcome, err = b.tryFlush(limited, f)
	}
	if err != nil && errors.Is(context.Cause(ctx), context.Canceled) {
		return nil, err // A cancellation says nothing about the bucket.
	}
	if err != nil {
		err = cmp.Or(context.Cause(limited), err)
	}
	return outcome, b.noteOutcome(err)
}

func (b *TenantBucket) tryFlush(ctx context.Context, f packs.Flush) (*packs.Home, error) {
	c, err := b.connect(ctx, true)
	if err != nil {
		return nil, err
	}
	held, err := c.Settled(ctx)
	if err != nil {
		return nil, err
	}
	if held.Position != c.found && held.Position.Byte > f.From.Position.Byte {
		f.From = held.Mark
	}
	if f.Commit.Applied.GetUncounted().Journal().Compare(f.From.Limit(record.Nodes)) > 0 {
		return nil, errs.New(errs.ErrBusy, "what waits for it is still being counted")
	}
	done, err := c.Flush(ctx, f)
	if err != nil {
		return nil, err
	}
	b.outdated.Store(false)
	b.store.noteDamage(done.Damage)
	return &packs.Home{Flushed: f.To.Position, Encrypted: c.HasKey()}, nil
}

// catchUp brings a bucket that has failed up to the last flush, so that the next can use it again.
func (b *TenantBucket) catchUp(ctx context.Context) error {
	if err := b.flushLock.Lock(ctx); err != nil {
		return err
	}
	defer b.flushLock.Unlock()
	if b.Failure() == nil {
		return nil
	}
	if err := b.probe(ctx); err != nil {
		return b.noteOutcome(err)
	}
	s, id := b.store, b.home
	defer s.packs.Hold(id)() // A cleaning as of a later commit would drop what this flush needs.
	if err := s.countDownTo(ctx, s.Flushed().Reach(id).Limit(record.Nodes)); err != nil {
		return b.noteOutcome(err)
	}
	commit, err := s.flush(ctx)
	if err != nil {
		return err
	}
	held := s.Flushed()
	to, err := held.Next(commit, held.Time)
	if err == nil {
		own := s.statesOf([]*TenantBucket{b}, to)[uint64(id)]
		_, err = b.flush(ctx, catchUpStallTimeout, commit, held.Reach(id), to, own)
	}
	lifetime.Wake(s.flusher.wanted)
	return errors.Join(err, commit.Close())
}

func (b *TenantBucket) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	c, err := b.connect(ctx, true)
	if err != nil {
		return err
	}
	return c.Verify(ctx)
}

func (s *Store) catchUpInBackground() {
	running := semaphore.NewWeighted(maxCatchUps)
	var busy sync.Map
	for again := (<-chan time.Time)(nil); s.life.Await(again, s.tenantBucketFailed); {
		again = nil
		for _, b := range s.tenantBuckets() {
			failed, _ := b.retryStates()
			if failed.cause == nil || b.account.Settings().GetLeaving() {
				continue
			}
			if _, already := busy.Load(b); !already && failed.isDue() && running.TryAcquire(1) {
				busy.Store(b, true)
				s.life.Go(func() {
					defer running.Release(1)
					defer busy.Delete(b)
					_ = b.catchUp(s.life) // Status shows any failure.
				})
			}
			again = time.After(firstBackoff)
		}
	}
}

// awaitRoom holds a tenant to its bucket's pace, so that a flush need never wait long for that.
func (b *TenantBucket) awaitRoom() error {
	if b == nil {
		return nil
	}
	s := b.store
	for limit := s.opts.JournalSize / 16; b.account.written.Load()-b.flushed.Load() > limit/4; {
		lifetime.Wake(s.flusher.wanted)
		flush := s.flusher.state()
		if b.account.written.Load()-b.flushed.Load() < limit || b.Failure() != nil ||
			!flush.isWorthAwaiting(s.opts.Now()) {
			break
		}
		if err := s.awaitFlusher(flush); err != nil {
			return err
		}
	}
	return b.AwaitClaim()
}

// coveredByCommit returns how much of each home's writing the last commit covers.
func (s *Store) coveredByCommit() map[*TenantBucket]int64 {
	covered := map[*TenantBucket]int64{}
	for _, b := range s.tenantBuckets() {
		covered[b] = b.account.committed.Load()
	}
	return covered
}

// bytesInTenantBuckets is about how many live bytes only tenants' own buckets hold.
func (s *Store) bytesInTenantBuckets() (total int64) {
	for id := range s.Flushed().Homes {
		total += max(0, s.index.Usage(journal.NewAccount(uint64(id), true))-s.packs.PackedBytesOf(id))
	}
	return total
}
