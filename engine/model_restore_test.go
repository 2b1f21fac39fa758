package engine

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
)

// ancestry is the tree of every state that a history has passed through. A restored backup starts a branch of it.
type ancestry struct {
	states  []modelStore
	parents map[uintptr]modelStore
	flushed modelStore // the last that a flush acknowledged
}

func identityOf(state modelStore) uintptr { return reflect.ValueOf(state).Pointer() }

func (a *ancestry) add(state, parent modelStore) {
	if a.parents == nil {
		a.parents, a.flushed = map[uintptr]modelStore{}, state
	}
	a.states, a.parents[identityOf(state)] = append(a.states, state), parent
}

func (a *ancestry) descends(state, from modelStore) bool {
	for state != nil && identityOf(state) != identityOf(from) {
		state = a.parents[identityOf(state)]
	}
	return state != nil
}

// after returns the states that have all of the given ones in their past, oldest first.
func (a *ancestry) after(past ...modelStore) []modelStore {
	return slices.DeleteFunc(slices.Clone(a.states), func(state modelStore) bool {
		return slices.ContainsFunc(past, func(from modelStore) bool { return !a.descends(state, from) })
	})
}

// backup is a data directory as it once was, and the last state that it had acknowledged.
type backup struct {
	host   *faultyHost
	synced modelStore
	of     *Engine
	key    []byte // the store's, at that time
	// inBucket is set once that engine has flushed all that the backup holds.
	inBucket bool
}

func (h *modelRun) noteFlush() {
	h.floor, h.flushFloor, h.flushable = len(h.states)-1, len(h.states)-1, nil
	h.ancestry.flushed = h.states[h.floor]
	for i, b := range h.backups {
		h.backups[i].inBucket = b.inBucket || b.of == h.e
	}
}

func (h *modelRun) backUp() {
	h.trail = append(h.trail, "back up")
	h.backups = append(h.backups, backup{
		host: h.host.cloneTo(h.host.place), synced: h.states[h.floor], of: h.e, key: h.key,
	})
}

// restore stops the server, and starts a backup in its place: a snapshot, or a copy that is told to take over. Unless
// it is such a copy and merely behind, that may be refused, and must then change nothing. Otherwise it must have all
// that it had acknowledged and all that the bucket had, and use no address again. The directory that it replaces
// becomes a backup itself, which is likely to diverge.
func (h *modelRun) restore() error {
	chosen := pick(h, h.backups)
	h.host.cutPower()
	_ = h.e.Close()
	h.backUp()
	h.host = h.host.reboot(true)
	for len(h.net.delayed) > 0 {
		h.net.deliver()
	}

	h.trail = append(h.trail, "restore")
	isCopy, where := h.rng.IntN(2) == 0, chosen.host.place.rebooted()
	if isCopy {
		where = where.copied()
	}
	restored, before := chosen.host.cloneTo(where), h.net.bucket.head()
	e, err := h.open(restored, func(o *Options) { o.TakeOver, o.OldKey = isCopy, chosen.key })
	if errors.Is(err, ErrFenced) && h.net.bucket.head() == before && (!isCopy || !chosen.inBucket) {
		h.trail = append(h.trail, "refused")
		return nil
	} else if err != nil {
		return fmt.Errorf("restore: %w", err)
	}
	// A run that began in an outage, and has not claimed the bucket since, has left no address in any bucket.
	if h.e.store.Probe().Packs().HasClaimed() && e.store.Position().Epoch <= h.e.store.Position().Epoch {
		return errors.Join(errors.New("a restored backup uses addresses again"), e.Close())
	}
	h.e, h.host, h.floor = e, restored, 0
	h.flushable = append(h.flushable, h.states[h.flushFloor:]...)
	h.states, h.flushFloor = h.ancestry.after(chosen.synced, h.ancestry.flushed), 0
	if len(h.states) == 0 {
		return errors.New("a backup that has diverged from the bucket was let in")
	}
	return nil
}

// startCopy starts a copy of the data directory, or a clone of the machine, beside the running server.
func (h *modelRun) startCopy() error {
	if h.host.cancelTrouble(); h.host.lostPower() {
		return nil
	}
	h.trail = append(h.trail, "start a copy")
	where := pick(h, []place{h.host.place.copied(), h.host.place.rebooted()})
	twin, err := h.open(h.host.cloneTo(where), askingBriefly(h.e))
	if err == nil {
		_ = twin.Close()
		return errors.New("a copy started beside its original")
	} else if !errors.Is(err, ErrFenced) {
		return fmt.Errorf("start a copy: %w", err)
	}
	return nil
}

// handOver has an empty data directory, or a copy, take over from a server that is running. It must get every write.
func (h *modelRun) handOver() error {
	if h.host.cancelTrouble(); h.host.lostPower() || h.e.store.Halted() != nil || h.host.injected() {
		return h.takeOver()
	}
	h.trail = append(h.trail, "hand over")
	old, next := h.e, h.emptyHost()
	defer old.Close()
	if h.rng.IntN(2) == 0 {
		next = h.host.cloneTo(h.host.place.copied())
	}
	e, err := h.open(next, takeOver, askingBriefly(old))
	if err != nil {
		return fmt.Errorf("hand over: %w", err)
	}
	h.noteFlush()
	h.e, h.host = e, next
	return nil
}

// loseHead has the next start salvage the store, with the data directory or from the bucket alone.
func (h *modelRun) loseHead() error {
	h.trail = append(h.trail, "lose HEAD")
	h.net.bucket.remove("HEAD")
	if h.rng.IntN(2) == 0 {
		_ = h.bucketStep() // It fails, and may leave a manifest that no HEAD ever listed.
	}
	h.host.cutPower()
	_ = h.e.Close()
	h.host, h.salvage = h.host.reboot(true), true
	if h.rng.IntN(2) == 0 && !h.folder && len(h.net.bucket.list("manifests/")) > 0 {
		h.trail = append(h.trail, "and the data directory")
		h.host, h.moved = h.emptyHost(), true
	}
	return nil
}
