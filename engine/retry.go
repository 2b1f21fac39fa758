package engine

import (
	"errors"

	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// This file runs an operation again when the bucket got in its way. Nothing waits for a bucket while it holds Engine.mu,
// and hardly anything with a disk's lock, so a slow bucket holds up only those who need it.

// maxFetches is how often an operation starts again before it waits with its disk locked. One that
// reads more nodes than the caches hold could otherwise never finish.
const maxFetches = 32

// warming runs an operation that takes locks. Whenever it meets a node that is only in the bucket,
// that is fetched with no lock held, and the operation starts again.
func (e *Engine) warming(operate func(wait bool) error) error {
	var failed tree.Cold
	var failure error
	for fetches := 0; ; fetches++ {
		err := operate(fetches >= maxFetches)
		if behind, ok := errors.AsType[deferredError](err); ok {
			if err := e.applyDeferred(behind.d); err != nil {
				return err
			}
			continue
		}
		cold, ok := errors.AsType[tree.Cold](err)
		if !ok {
			return err
		} else if failure != nil && cold == failed {
			return failure
		}
		// If it fails, the node may have died meanwhile. Then the next try does not ask for it.
		failed, failure = cold, e.trees.Fetch(cold.Node)
	}
}

// rereading runs a read that finds addresses under a lock, and reads them with none. If they were
// overwritten and cleaned away in between, or their object was written back, it starts again.
func rereading(read func() error) error {
	const tries = 3
	err := read()
	for try := 1; try < tries && err != nil && (errors.Is(err, packs.ErrAbsent) || errors.Is(err, linked.ErrGone)); try++ {
		err = read()
	}
	return err
}
