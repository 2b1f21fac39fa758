package catalog

import (
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is the catalog's part in moving a tenant. All of it needs the catalog locked.
//
// A seal replaces each of the tenant's disks, checkpoints and links by a staged entry with the same id and tree, whose
// record holds all that the entry was. Whoever still holds an original finds it removed, so nothing can change the
// tenant after the seal, and no other code need know of seals.

// Seal has the op seal some entries, which are given oldest first. Identify returns the identity of an entry's tree.
func (ch *Change) Seal(entries []*Entry, identify func(*Entry) Identity) {
	c := ch.catalog
	for _, e := range slices.Backward(entries) { // A disk follows its checkpoints, and a link the disks that show it.
		saved, _ := c.save(e.ID())
		state := saved.State
		state.Deferred = nil
		if last := e.LastEnding(); last != nil { // It may come from a break, which stays with this store.
			if state.GetResume() == nil {
				state.Resume = &record.Resume{}
			}
			state.Resume.Last = last
		}
		ch.Put(&record.Entry{
			Id: e.ID(), Tenant: e.Tenant().ID(), Kind: record.Kind_KIND_FILES, CreatedUnixNano: ch.Now,
			Identity: identify(e).Bytes(), Staging: &record.Staging{Sealed: state},
		})
	}
}

// replaceForSeal is part of apply.
func (c *Catalog) replaceForSeal(old *Entry, info *record.Entry) error {
	for _, s := range old.Sessions() {
		s.End(errs.ErrMoved)
	}
	c.remove(old)
	if err := c.set(info); err != nil {
		return err
	}
	c.entries[info.GetId()].CopyFrom(old.Volume)
	return nil
}

// adminRetryTime is how long an administrator's client may go on repeating a request.
const adminRetryTime = 2 * time.Minute

// ReceiptsToMove returns a sealed tenant's receipts, and those of administrators' requests that may have been about it.
func (c *Catalog) ReceiptsToMove(t *auth.Tenant) []*record.Receipt {
	receipts := slices.Clone(c.namespaces[t.ID()].receipts)
	since := c.Now().Add(-adminRetryTime).UnixNano()
	for _, r := range c.namespaces[record.DefaultTenant].receipts {
		subject := c.infoOf(r.GetFirst()) // A removal has none.
		if r.GetUnixNano() >= since && (subject == nil || subject.GetTenant() == t.ID()) {
			receipts = append(receipts, r)
		}
	}
	return receipts
}

// Welcome follows the op that has put an entry from another store. As after a start, its remote sessions await their
// clients, and the others are recorded as ended. It needs the exclusive barrier.
func (c *Catalog) Welcome(e *Entry) {
	e.EndWritersOfLastRun(record.How_HOW_INTERRUPTED, c.Now().UnixNano(), func(w *record.Writer) bool {
		return e.Leases.Holds(w.GetLease())
	})
	e.Leases.AwaitClients(c.Operator(), false)
	e.MarkUnswept() // Any sooner, a sweep could destroy a nameless file that a client has open.
	if e.IsLinkedDisk() {
		e.Link().Wake()
	}
}
