package engine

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
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A flush goes to tenants' own buckets first. Whatever one of them does not take in time goes to the
// server's bucket with the rest, so that the journal drains. That bucket is then behind, and no flush
// waits for it again until it has caught up in the background.
const (
	// homeStall is how long a flush waits for a tenant's bucket that stores nothing.
	homeStall = 10 * time.Second
	// homePatience is how long it waits for all of them.
	homePatience = 30 * time.Second
	// catchUpStall is longer than homeStall, since nobody else is waiting.
	catchUpStall = 2 * time.Minute
	maxCatchUps  = 4
)

// flushHomes takes the tenants' buckets to the next commit, and notes in it how far each got. It
// returns the homes whose new bytes the server's bucket must take.
func (e *Engine) flushHomes(ctx context.Context, commit *index.Snapshot, last, next packs.Contents) ([]journal.Home, error) {
	due, err := e.dueHomes(commit, last, next)
	if err != nil || len(due) == 0 {
		return []journal.Home{0}, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, homePatience, errs.New(ErrBucket, "it is too slow to keep up"))
	defer cancel()
	states, outcomes := e.statesOf(due, next), make([]*packs.Home, len(due))
	buffers := semaphore.NewWeighted(e.opts.Memory / 8)
	var flushes sync.WaitGroup
	for i, h := range due {
		flushes.Go(func() {
			if h.trouble() != nil || h.settings().GetLeaving() || !h.turn.TryAcquire(1) {
				return
			}
			defer h.turn.Release(1)
			if need := h.bufferBytes(last); buffers.Acquire(ctx, need) == nil {
				defer buffers.Release(need)
				outcomes[i], _ = h.flush(ctx, homeStall, commit, last.Reach(h.id.Home()), next, states[h.id.Tenant()])
			}
		})
	}
	flushes.Wait()

	kept := []journal.Home{0}
	for i, h := range due {
		id := h.id.Home()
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

// dueHomes returns those whose bucket lacks something of the next commit.
func (e *Engine) dueHomes(commit *index.Snapshot, last, next packs.Contents) ([]*home, error) {
	homes := e.allHomes()
	if len(homes) == 0 {
		return nil, nil
	}
	changed, err := commit.Homes(last.Limit(record.Nodes))
	for _, pair := range [][2]packs.Contents{{last, next}, {next, last}} {
		for id, encoded := range pair[0].States {
			if encoded != pair[1].States[id] {
				if info := decodeState(encoded).GetEntry(); travels(info) {
					changed[journal.Home(info.TenantID())] = true
				}
			}
		}
	}
	return slices.DeleteFunc(homes, func(h *home) bool {
		id := h.id.Home()
		return next.States[uint64(id)] == "" || !changed[id] && !last.Homes[id].Behind && !h.outdated.Load()
	}), err
}

// travels reports whether an entry goes to its tenant's bucket. Tokens do not, since they are for this server.
func travels(info *record.Entry) bool {
	return info.GetName() != "" && info.GetKind() != record.Kind_KIND_TOKEN
}

// decodeState is for those of a commit, which were checked when they were read.
func decodeState(encoded string) *record.State {
	state := &record.State{}
	_ = record.Decode([]byte(encoded), state)
	return state
}

// statesOf returns the catalog that each tenant's bucket holds.
func (e *Engine) statesOf(homes []*home, all packs.Contents) map[uint64]map[uint64]string {
	states, unknown := map[uint64]map[uint64]string{}, map[uint64]string{}
	for _, h := range homes {
		states[h.id.Tenant()] = map[uint64]string{}
	}
	add := func(info *record.Entry, encoded string) {
		if own := states[info.TenantID()]; own != nil && travels(info) {
			own[info.GetId()] = encoded
		}
	}
	e.mu.RLock()
	for id, encoded := range all.States {
		if d := e.catalog.byID[id]; d == nil || states[d.info.Load().TenantID()] != nil { // only these are worth decoding
			unknown[id] = encoded
		}
	}
	e.mu.RUnlock()

	for _, encoded := range unknown {
		state := decodeState(encoded)
		if settings := state.GetEntry().GetSettings(); settings != nil || state.GetLeases() != nil {
			if settings != nil {
				settings.Bucket = nil // a server on that bucket has it for its own
			}
			state.Leases, state.Receipts = nil, nil // they are for this server, as tokens are
			stripped, _ := proto.Marshal(state)     // it was just decoded
			encoded = string(stripped)
		}
		add(state.GetEntry(), encoded)
	}
	return states
}

// bufferBytes is about the memory that the home's next flush takes.
func (h *home) bufferBytes(last packs.Contents) int64 {
	most := 4 * h.e.opts.homePackBytes()
	if last.Homes[h.id.Home()].Behind {
		return most
	}
	return min(most, 1<<20+h.written.Load()-h.flushed.Load())
}

// flush makes the tenant's bucket hold its part of a commit, given how far it is known to reach. It needs
// the home's turn, and gives up if nothing is stored for the given time.
func (h *home) flush(
	ctx context.Context, stall time.Duration, commit *index.Snapshot, reach packs.Mark, to packs.Contents, states map[uint64]string,
) (outcome *packs.Home, err error) {
	limited, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(stall, func() { cancel(errs.New(ErrBucket, "it has taken nothing for %v", stall)) })
	defer timer.Stop()
	to.States, to.Homes, to.Basis = states, nil, h.basis()
	f := packs.Flush{Commit: commit, From: reach, To: to, Homes: []journal.Home{h.id.Home()}, Progress: func(int64) {
		timer.Reset(stall)
		h.e.flusher.update(func() {
			if !h.e.flusher.moved.IsZero() && stall == homeStall { // the flush that waits for this one is not stuck
				h.e.flusher.moved = h.e.opts.now()
			}
		})
		h.e.activity.Add(1)
	}}
	if outcome, err = h.tryFlush(limited, f); errors.Is(err, ErrFenced) { // connecting again shows by whom
		_ = h.note(err)
		outcome, err = h.tryFlush(limited, f)
	}
	if err != nil && errors.Is(context.Cause(ctx), context.Canceled) {
		return nil, err // which says nothing about the bucket
	} else if err != nil {
		err = cmp.Or(causeOf(limited), err)
	}
	return outcome, h.note(err)
}

func (h *home) tryFlush(ctx context.Context, f packs.Flush) (*packs.Home, error) {
	c, err := h.connect(ctx, true)
	if err != nil {
		return nil, err
	}
	held, err := c.Settled(ctx)
	if err != nil {
		return nil, err
	} else if held.Position != c.found && held.Position.Byte > f.From.Position.Byte {
		f.From = held.Mark
	}
	if f.Commit.Applied.GetUncounted().Journal().Compare(f.From.Limit(record.Nodes)) > 0 {
		return nil, errs.New(ErrBusy, "what waits for it is still being counted")
	}
	done, err := c.Flush(ctx, f)
	if err != nil {
		return nil, err
	}
	h.outdated.Store(false)
	h.e.noteDamage(done.Damage)
	return &packs.Home{Flushed: f.To.Position, Encrypted: c.HasKey()}, nil
}

// catchUp brings a bucket that has failed up to the last flush, so that the next can use it again.
func (h *home) catchUp(ctx context.Context) error {
	if err := h.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer h.turn.Release(1)
	if h.trouble() == nil {
		return nil
	} else if err := h.probe(ctx); err != nil {
		return h.note(err)
	}
	e, id := h.e, h.id.Home()
	defer e.packs.Hold(id)() // a cleaning by a later commit would drop what this one needs
	if err := e.countDownTo(ctx, e.flushed().Reach(id).Limit(record.Nodes)); err != nil {
		return h.note(err)
	}
	commit, err := e.flush(ctx)
	if err != nil {
		return err
	}
	held := e.flushed()
	to, err := held.Next(commit, held.Time)
	if err == nil {
		_, err = h.flush(ctx, catchUpStall, commit, held.Reach(id), to, e.statesOf([]*home{h}, to)[h.id.Tenant()])
	}
	wake(e.flusher.wanted)
	return errors.Join(err, commit.Close())
}

func (h *home) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startPatience)
	defer cancel()
	c, err := h.connect(ctx, true)
	if err != nil {
		return err
	}
	return c.Verify(ctx)
}

func (e *Engine) catchUpInBackground() {
	running := semaphore.NewWeighted(maxCatchUps)
	var busy sync.Map
	for again := (<-chan time.Time)(nil); e.await(again, e.homesAiling); {
		again = nil
		for _, h := range e.allHomes() {
			failed, _ := h.setbacks()
			if failed.cause == nil || h.settings().GetLeaving() {
				continue
			}
			if _, already := busy.Load(h); !already && failed.due() && running.TryAcquire(1) {
				busy.Store(h, true)
				e.background.Go(func() {
					defer running.Release(1)
					defer busy.Delete(h)
					_ = h.catchUp(e.closing) // Status shows it
				})
			}
			again = time.After(firstHomePause)
		}
	}
}

// awaitRoom holds a tenant to its bucket's pace, so that a flush need never wait long for that.
func (h *home) awaitRoom() error {
	if h == nil {
		return nil
	}
	e := h.e
	for limit := e.opts.JournalSize / 16; h.written.Load()-h.flushed.Load() > limit/4; {
		wake(e.flusher.wanted)
		flush := e.flusher.state()
		if h.written.Load()-h.flushed.Load() < limit || e.opts.manual || h.trouble() != nil || flush.trouble(e.opts.now()) != nil {
			break
		} else if err := e.awaitFlusher(flush); err != nil {
			return err
		}
	}
	return h.lost()
}

// coveredByCommit returns how much of each home's writing the last commit covers.
func (e *Engine) coveredByCommit() map[*home]int64 {
	covered := map[*home]int64{}
	for _, h := range e.allHomes() {
		covered[h] = h.committed.Load()
	}
	return covered
}

// awayBytes is about how many live bytes only tenants' own buckets hold.
func (e *Engine) awayBytes() (total int64) {
	for id := range e.flushed().Homes {
		total += max(0, e.index.Usage(journal.NewAccount(uint64(id), true))-e.packs.PackedBytesOf(id))
	}
	return total
}
