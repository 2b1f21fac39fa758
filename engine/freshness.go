package engine

import (
	"cmp"
	"errors"
)

// In a cluster, an engine may have lost the lead without knowing it, and holds changes in memory that a
// majority does not have yet. This file keeps both from callers. On a single node it costs nothing.
// Its functions wait for the network, so the caller holds no lock.

// confirm returns once this node is known to have led at some moment since the call. So what was read
// before it, for a request that came before it, was not stale.
func (e *Engine) confirm() error { return e.store.Confirm() }

// settle is confirm, but also waits until the changes before a place would survive a failover.
func (e *Engine) settle(place int64) error {
	if !e.store.InCluster() {
		return nil
	}
	return e.store.Sync(place)
}

// settleCatalog is deferred by a call whose answer comes from the catalog.
func (e *Engine) settleCatalog(err *error) {
	if !errors.Is(*err, ErrUnavailable) {
		*err = cmp.Or(e.settle(e.catalogWritten.Load()), *err)
	}
}
