package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// bucketStep flushes, cleans or empties the caches, sometimes with trouble on the way.
func (h *modelRun) bucketStep() (err error) {
	if h.rng.IntN(3) == 0 {
		h.host.planBucketTrouble(h.rng.IntN(12), h.rng.IntN(3) == 0, nil)
	}
	if h.home != nil && h.rng.IntN(5) == 0 {
		h.trail = append(h.trail, "outage")
		h.host.toggleOutage(h.home)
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
		return h.e.store.Clean(context.Background())
	default:
		h.trail = append(h.trail, "chill")
		h.e.store.DropCaches()
		return nil
	}
	// A tenant's flush fails while its data waits in the journal, but a GC does not.
	waits := len(h.e.store.Flushed().Waiting) > 0
	if err == nil && waits && h.trail[len(h.trail)-1] == "flush" {
		return errors.New("the tenant's flush succeeded with its data in no bucket")
	}
	if err == nil && !h.host.lostPower() && !waits {
		h.noteFlush()
	}
	return err
}

// endInOutage ends half of a tenant's runs with some of its work waiting for its bucket, and nothing else left in the
// journal.
func (h *modelRun) endInOutage() error {
	if h.home == nil || h.rng.IntN(2) == 0 {
		return nil
	}
	h.trail = append(h.trail, "last outage")
	h.host.cancelTrouble()
	h.host.toggleOutage(h.home)
	for range 1 + h.rng.IntN(3) {
		for range h.rng.IntN(8) {
			if err := h.act(); err != nil || h.host.lostPower() || h.e.store.Halted() != nil {
				return err
			}
		}
		_, _ = h.e.GC(context.Background(), GCOptions{}) // It may fail, and the store must still be sound.
		h.e.store.DropCaches()
	}
	return nil
}

// requireNoLeak relies on the tenant being the only one with any data.
func (h *modelRun) requireNoLeak() error {
	if sent := h.net.packsSent.Load(); h.home != nil && !h.fallback && !h.folder && sent > 0 {
		return fmt.Errorf("%d of the tenant's packs were sent to the server's bucket", sent)
	}
	return nil
}

func (h *modelRun) emptyHost() *faultyHost {
	return newFaultyHost(vfs.NewCrashableMem(), h.rng.Uint64(), h.host.ignoreSyncs)
}

// takeOver starts a new owner in the middle of the old one's cleaning, and lets the old one go on.
func (h *modelRun) takeOver() error {
	h.trail = append(h.trail, "take over")
	ctx, old, oldHost := context.Background(), h.e, h.host
	defer old.Close()
	healthy := !oldHost.lostPower() && old.store.Halted() == nil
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
func (h *modelRun) requireNoLeftovers() error {
	for _, n := range []*network{h.net, h.home} {
		for n != nil && len(n.delayed) > 0 {
			n.deliver()
		}
	}
	if _, err := h.e.GC(context.Background(), GCOptions{}); err != nil {
		return err
	}
	held := h.net.bucket.size("packs/") + h.net.bucket.size("manifests/")
	packs := h.e.store.Probe().Packs()
	if needed := packs.StoredBytes() - packs.ResidentBytes(); held != needed {
		return fmt.Errorf("the bucket holds %d bytes, and needs %d", held, needed)
	}
	h.e.store.DropCaches()
	return errors.Join(h.findState(), h.check())
}

var tenantsKey = []byte("a key that only the tenant has")

func (h *modelRun) createTenant() error {
	e := must(h.open(h.host))
	h.home = &network{bucket: newMemoryBucket(), slow: true}
	must(e.CreateTenant(context.Background(), "tenant", TenantOptions{
		BucketURL: new("its own"), ServerBucketFallback: &h.fallback,
	}))
	return errors.Join(e.Flush(context.Background()), e.Close())
}

// requireTenantsBucketSuffices follows a GC. By then the server's bucket has none of the tenant's packs.
func (h *modelRun) requireTenantsBucketSuffices() error {
	if h.home == nil {
		return nil
	} else if left := h.net.bucket.size("packs/"); left > 0 {
		return fmt.Errorf("the server's bucket still has %d bytes of packs", left)
	}
	opts := simulated(smallHost(vfs.NewCrashableMem()), &link{memoryBucket: h.home.bucket})
	remote(&opts)
	opts.Key, opts.TakeOver = tenantsKey, true
	h.e = must(Open("data", opts))
	defer h.e.Close()
	h.e.Access = must(h.e.In("tenant"))
	return errors.Join(h.findState(), h.check())
}
