package engine

import (
	"cmp"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// load builds the catalog from the states of the last commit, and the ops that follow them.
func (e *Engine) load(found *store.Recovered) error {
	sizes := cmp.Or(e.opts.linkSizes, linked.DefaultSizes)
	e.links = linked.NewShared(e.store.Cache(), e.opts.Memory, e.opts.CacheSize, sizes, e.opts.now)
	e.account = e.catalog.start(e.trees)
	if err := e.loadStates(found); err != nil {
		return err
	}
	if err := e.replay(found); err != nil {
		return err
	}
	for _, d := range e.catalog.byID {
		if d.info.Load().GetName() == "" && !e.catalog.isImageCopy(d) {
			e.catalog.remove(d)
		}
		e.catalog.markUnswept(d)
		if d.ready() != nil {
			e.store.WakeCleaner()
		}
	}
	return nil
}

func (e *Engine) loadStates(found *store.Recovered) error {
	flushed, committed := e.store.Flushed(), found.Committed.Byte
	for _, state := range found.States {
		d, err := e.catalog.set(state.GetEntry())
		if err != nil {
			return err
		}
		d.tree, d.totals, d.deferred = e.trees.Open(storedRoot(state)), decodeTotals(state.GetTotals()), state.GetDeferred()
		changedSinceFlush := committed > flushed.Position.Byte && !encodes(flushed.States[d.id()], state)
		if changedSinceFlush || d.account.BucketIsBehind() {
			d.lastWrite.Store(committed)
		}
	}
	e.catalog.lastID = max(e.catalog.lastID, found.LastID)
	return nil
}

// encodes overlooks what is known of an entry's sessions, which is no write to it.
func encodes(encoded string, state *record.State) bool {
	decoded := &record.State{}
	err := record.Decode([]byte(encoded), decoded)
	decoded.Resume = state.GetResume()
	return err == nil && proto.Equal(decoded, state)
}

func storedRoot(state *record.State) tree.Ref {
	return tree.StoredRef(state.GetRoot().Journal(), state.GetMapped())
}
