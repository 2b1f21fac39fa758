package volume

import (
	"errors"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file runs an operation again when a bucket or a commit got in its way. Nothing waits for a bucket while it holds
// the barrier, and hardly anything while it holds a volume's lock, so a slow bucket holds up only those who need it.

// MaxFetches is how often an operation starts again before it waits for the bucket with its volume locked. An operation
// that reads more nodes than the caches hold could otherwise never finish.
const MaxFetches = 32

// RetryCold runs an operation that takes locks. Whenever the operation fails on a node that is only in the bucket, the
// node is fetched with no lock held, and the operation starts again. Wait is to be passed to Volume.View.
func (g *Group) RetryCold(operate func(wait bool) error) error {
	var lastCold tree.Cold
	var fetchErr error
	for fetches := 0; ; fetches++ {
		err := g.attempt(operate, fetches >= MaxFetches)
		if behind, ok := errors.AsType[deferredError](err); ok {
			if err := behind.volume.applyDeferred(); err != nil {
				return err
			}
			continue
		}
		cold, ok := errors.AsType[tree.Cold](err)
		if !ok {
			return err
		}
		// A fetch may fail because the node has died meanwhile, so the failure counts only if the node is wanted again.
		if fetchErr != nil && cold == lastCold {
			return fetchErr
		}
		lastCold, fetchErr = cold, g.trees.Fetch(cold.Node)
	}
}

func (g *Group) attempt(operate func(wait bool) error, wait bool) error {
	if wait {
		g.waitingLocked.Add(1)
		defer g.waitingLocked.Add(-1)
	}
	return operate(wait)
}

// WaitsWithVolumeLocked reports whether some operation is past MaxFetches, and so may keep its volume locked for as
// long as a bucket takes.
func (g *Group) WaitsWithVolumeLocked() bool { return g.waitingLocked.Load() > 0 }

// A start never waits for a tenant's own bucket, which may be down. Where replay would need a node from there, the
// volume keeps the edits beside its tree instead, and commits store them there. They are applied in the background, or
// when somebody first needs the tree.

// deferredError says that a volume's tree lacks such edits. RetryCold applies them.
type deferredError struct{ volume *Volume }

func (deferredError) Error() string { return errs.ErrCold.Error() }
func (deferredError) Unwrap() error { return errs.ErrCold }

// Ready fails, in a way that RetryCold mends, unless the tree is up to date. It needs the volume's lock or the barrier.
func (v *Volume) Ready() error {
	if len(v.deferred) > 0 {
		return deferredError{v}
	}
	return nil
}

// applyDeferred journals nothing, since it changes nothing that anyone can see.
func (v *Volume) applyDeferred() error {
	for done := false; !done; {
		err := v.group.RetryCold(func(bool) error {
			v.Lock()
			defer v.Unlock()
			v.group.Barrier.Lock()
			defer v.group.Barrier.Unlock()
			done = len(v.deferred) == 0 || v.Removed()
			if done {
				return nil
			}
			if err := v.PrepareBatch(v.deferred[0]); err != nil {
				return err
			}
			v.tree.Apply(v.deferred[0])
			v.deferred = slices.Clip(v.deferred[1:])
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// retryIfMoved runs a read that finds addresses under a lock, and reads them with none. It starts again if the bytes
// were overwritten and cleaned away in between, or if their object in a linked bucket was replaced by write-back.
func retryIfMoved(read func() error) error {
	const attempts = 3
	for attempt := 1; ; attempt++ {
		err := read()
		moved := errors.Is(err, errs.ErrDamaged) || errors.Is(err, linked.ErrGone) // A hole looks like damage.
		if !moved || attempt == attempts {
			return err
		}
	}
}

// errCommitCameFirst refuses an edit whose new data is older than the last commit. That commit found the data dead, so
// its flush leaves the data out, and nothing may refer to it again.
var errCommitCameFirst = errors.New("a commit overtook the write")

// retryIfCommitCameFirst makes an edit. If a commit overtakes the edit, it holds further commits off, calls putAgain to
// append the edit's data once more, and repeats the edit. PutAgain may be nil if the edit appends its own data.
func (g *Group) retryIfCommitCameFirst(putAgain, edit func() error) error {
	if err := edit(); !errors.Is(err, errCommitCameFirst) {
		return err
	}
	g.freezeMu.RLock()
	defer g.freezeMu.RUnlock()
	if putAgain != nil {
		if err := putAgain(); err != nil {
			return err
		}
	}
	return edit()
}
