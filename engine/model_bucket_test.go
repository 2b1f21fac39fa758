package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/packs"
)

// bucketStep flushes, cleans or empties the caches, sometimes with trouble on the way.
func (h *history) bucketStep() (err error) {
	if h.rng.IntN(3) == 0 {
		h.host.planBucketTrouble(h.rng.IntN(12), h.rng.IntN(3) == 0, nil)
	}
	switch h.rng.IntN(7) {
	case 0, 1, 2:
		h.trail = append(h.trail, "flush")
		err = h.e.Flush(context.Background())
	case 3, 4:
		h.trail = append(h.trail, "gc")
		_, err = h.e.GC(context.Background(), GCOptions{})
	case 5:
		h.trail = append(h.trail, "clean")
		return second(h.e.clean(context.Background(), packs.Routine, 0))
	default:
		h.trail = append(h.trail, "chill")
		chill(h.e)
		return nil
	}
	if err == nil && !h.host.lostPower() {
		h.floor, h.flushFloor, h.flushable = len(h.states)-1, len(h.states)-1, nil
	}
	return err
}

// chill leaves as much as it can only in the bucket.
func chill(e *Engine) {
	if e.cache != nil {
		e.cache.SetLimit(0)
	}
	e.fitHost(false)
	e.trees.Trim(0)
	e.packs.Rest()
}

func (h *history) emptyHost() *faultyHost {
	return newFaultyHost(vfs.NewCrashableMem(), h.rng.Uint64(), h.host.ignoreSyncs)
}

// takeOver starts a new owner in the middle of the old one's cleaning, and lets the old one go on.
func (h *history) takeOver() error {
	h.trail = append(h.trail, "take over")
	ctx, old, oldHost := context.Background(), h.e, h.host
	defer old.Close()
	healthy := !oldHost.lostPower() && old.journal.Err() == nil
	h.e, h.host, h.moved = nil, h.emptyHost(), true
	var failure error
	start := func() {
		if h.e, failure = h.open(h.host); failure == nil {
			_, failure = h.e.GC(ctx, GCOptions{})
		}
	}
	oldHost.cancelTrouble()
	oldHost.planBucketTrouble(h.rng.IntN(15), false, start)
	_, _ = old.GC(ctx, GCOptions{})
	if oldHost.cancelTrouble(); h.e == nil && failure == nil {
		start()
	}
	if failure != nil {
		return fmt.Errorf("take over: %w", failure)
	}

	_, _ = old.Create(ctx, "too-late", CreateOptions{})
	_, collectErr := old.GC(ctx, GCOptions{})
	flushErr := old.Flush(ctx)
	_, createErr := old.Create(ctx, "much-too-late", CreateOptions{})
	if healthy && (collectErr == nil || !errors.Is(flushErr, ErrFenced) || !errors.Is(createErr, ErrFenced)) {
		return fmt.Errorf("the old owner was not fenced: %w", errors.Join(collectErr, flushErr, createErr))
	}
	return nil
}

// requireNoLeftovers has every late request arrive, and then one GC must leave only what is in use.
func (h *history) requireNoLeftovers() error {
	for len(h.net.delayed) > 0 {
		h.net.deliver()
	}
	if _, err := h.e.GC(context.Background(), GCOptions{}); err != nil {
		return err
	} else if held, needed := h.net.bucket.size("packs/")+h.net.bucket.size("manifests/"), h.e.packs.StoredBytes(); held != needed {
		return fmt.Errorf("the bucket holds %d bytes, and needs %d", held, needed)
	}
	chill(h.e)
	return errors.Join(h.findState(), h.check())
}
