package store

import (
	"cmp"
	"context"
	"errors"
	"iter"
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

// A flush goes to tenants' own buckets first. One that does not take its part in time is then behind, and no flush
// waits for it again until it has caught up in the background. Its tenant's bytes wait in the journal meanwhile, or in
// the server's bucket if the tenant has opted in to that; see tenant_waiting.go.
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
// returns the homes whose bytes the server's bucket must take.
func (s *Store) flushTenants(
	ctx context.Context, commit *index.Snapshot, last, next packs.Contents,
) ([]journal.Home, error) {
	due, err := s.tenantsDue(commit, last, next)
	if err != nil {
		return nil, err
	}
	outcomes := s.flushEach(ctx, due, commit, last, next)
	copied := []journal.Home{0}
	for i, b := range due {
		id := b.home
		if outcomes[i] != nil {
			next.Homes[id] = *outcomes[i]
			delete(next.Waiting, id)
			continue
		}
		known := last.Homes[id]
		known.Behind, known.Since = true, last.Reach(id)
		next.Homes[id] = known
		if b.mayUseServerBucket() && packs.IsCounted(commit, last.Stored(id)) {
			copied = append(copied, id)
			delete(next.Waiting, id)
		} else if err := b.leaveInJournal(commit, last, next, b.changed); err != nil {
			return nil, err
		}
	}
	return copied, nil
}

// flushEach flushes tenants' buckets at the same time. The outcome is nil for each that has not taken its part.
func (s *Store) flushEach(
	ctx context.Context, due []dueBucket, commit *index.Snapshot, last, next packs.Contents,
) []*packs.Home {
	if len(due) == 0 {
		return nil
	}
	tooSlow := errs.New(errs.ErrBucket, "it is too slow to keep up")
	ctx, cancel := context.WithTimeoutCause(ctx, tenantFlushTimeout, tooSlow)
	defer cancel()
	var homes []journal.Home
	for _, b := range due {
		homes = append(homes, b.home)
	}
	states, outcomes := s.statesOf(homes, next), make([]*packs.Home, len(due))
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
				own, bytes, began := states[uint64(b.home)], b.account.committed.Load()-b.flushed.Load(), time.Now()
				outcomes[i], _ = b.flush(ctx, TenantStallTimeout, commit, last.Reach(b.home), next, own)
				if outcomes[i] != nil {
					b.noteSpeed(bytes, time.Since(began))
				}
			}
		})
	}
	flushes.Wait()
	return outcomes
}

// dueBucket is a tenant's bucket that lacks something of the next commit.
type dueBucket struct {
	*TenantBucket
	// changed lists the tenant's entries, other than tokens, that differ from the last flush.
	changed []uint64
}

func (s *Store) tenantsDue(commit *index.Snapshot, last, next packs.Contents) (due []dueBucket, err error) {
	buckets := s.tenantBuckets()
	if len(buckets) == 0 {
		return nil, nil
	}
	hasNews, err := commit.Homes(last.Limit(record.Nodes))
	changed := map[journal.Home][]uint64{}
	for info := range changedEntries(last.States, next.States) {
		home := journal.Home(info.TenantID())
		hasNews[home] = hasNews[home] || goesToTenantBucket(info)
		if info.GetKind() != record.Kind_KIND_TOKEN {
			changed[home] = append(changed[home], info.GetId())
		}
	}
	for _, b := range buckets {
		id := b.home
		if next.States[uint64(id)] != "" && (hasNews[id] || last.Homes[id].Behind || b.outdated.Load()) {
			due = append(due, dueBucket{b, changed[id]})
		}
	}
	return due, err
}

// changedEntries yields both versions of each entry that differs between two catalogs, or its only one.
func changedEntries(last, next map[uint64]string) iter.Seq[*record.Entry] {
	return func(yield func(*record.Entry) bool) {
		for _, pair := range [][2]map[uint64]string{{last, next}, {next, last}} {
			for id, encoded := range pair[0] {
				if encoded != pair[1][id] && !yield(packs.DecodeState(encoded).GetEntry()) {
					return
				}
			}
		}
	}
}

// goesToTenantBucket reports whether an entry goes to its tenant's bucket. Tokens do not, since they are for this
// server.
func goesToTenantBucket(info *record.Entry) bool {
	return info.GetName() != "" && info.GetKind() != record.Kind_KIND_TOKEN || info.IsSealed()
}

// statesOf returns the catalog that each tenant's bucket holds.
func (s *Store) statesOf(homes []journal.Home, all packs.Contents) map[uint64]map[uint64]string {
	states, unknown := map[uint64]map[uint64]string{}, map[uint64]string{}
	for _, home := range homes {
		states[uint64(home)] = map[uint64]string{}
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
		state := packs.DecodeState(encoded)
		if sealed := state.GetEntry().GetStaging().GetSealed(); sealed != nil {
			state.Entry = sealed.GetEntry() // Until the move ends, this bucket may be the tenant's only whole copy.
			encoded = string(record.Encode(state))
		}
		if settings := state.GetEntry().GetSettings(); settings != nil || state.GetLeases() != nil {
			if settings != nil {
				// To a server that opens the tenant's bucket, it is the server's bucket.
				settings.Bucket, settings.ServerBucketFallback, settings.Move = nil, false, nil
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
	to = packs.Contents{
		Mark: to.Mark, Nonce: to.Nonce, LastID: to.LastID, Time: to.Time, States: states, Basis: b.basis(),
	}
	f := packs.Flush{Commit: commit, From: reach, To: to, Homes: []journal.Home{b.home}, Progress: func(int64) {
		timer.Reset(stall)
		b.account.share.stuckSince.Store(nil)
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
	if !packs.IsCounted(f.Commit, f.From) {
		return nil, errs.New(errs.ErrBusy, "what waits for it is still being counted")
	}
	done, err := c.Flush(ctx, f)
	if err != nil {
		return nil, err
	}
	b.outdated.Store(false)
	b.account.share.stuckSince.Store(nil)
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
	commit, held, unpin, err := s.flushAndPin(ctx)
	if err != nil {
		return err
	}
	defer unpin()
	to, err := held.Next(commit, held.Time)
	if err == nil {
		own := s.statesOf([]journal.Home{id}, to)[uint64(id)]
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
