package catalog

import (
	"context"
	"iter"
	"log/slog"

	"github.com/coppicefs/coppice/vfs"
)

// This file purges what nothing needs, before a change would be refused for lack of room. What interrupted pushes have
// left goes first, and then deleted disks and checkpoints, in the order of their deletion. Automatic checkpoints
// follow, oldest first.

// MaxRemovesPerOp bounds the size of an op that removes what has expired.
const MaxRemovesPerOp = 1024

// shortage is a lack of bytes, which purging may end.
type shortage struct {
	// reason is for the log.
	reason string
	// tenant is the one whose entries may be purged, or everyTenant.
	tenant uint64
	// over reports whether there is enough room.
	over func() bool
	// collect makes the room of all that has been purged available. If it cannot, nothing more is purged.
	collect func() error
	// purged, if it is set, is told the names of what has been purged.
	purged func([]vfs.Ref)
}

// Reclaim is auth.Reclaimer's.
func (c *Catalog) Reclaim(tenant uint64, enough func() bool, collect func() error, purged func([]vfs.Ref)) error {
	return c.relieve(shortage{
		reason: "the tenant's quota is used up", tenant: tenant, over: enough, collect: collect, purged: purged,
	})
}

// relieve purges entries until a shortage is over, or nothing more can go. Only collecting tells what a purge has
// freed, so the entries go one at a time at first, and later in batches of a quarter of those so far.
func (c *Catalog) relieve(s shortage) error {
	c.RLock()
	nothingToPurge := len(c.nextToPurge(s.tenant, 1)) == 0
	c.RUnlock()
	if nothingToPurge {
		return nil
	}
	for purged := 0; ; {
		if err := s.collect(); err != nil || s.over() {
			return err
		}
		gone, err := c.purge(s.reason, func() []*Entry { return c.nextToPurge(s.tenant, max(1, purged/4)) })
		if err != nil || len(gone) == 0 {
			return err
		}
		if s.purged != nil {
			s.purged(gone)
		}
		purged += len(gone)
	}
}

// nextToPurge returns up to n entries of a tenant, or of everyTenant to make room on the host.
func (c *Catalog) nextToPurge(tenant uint64, n int) (chosen []*Entry) {
	queues := []iter.Seq[*Entry]{c.idleStaged(tenant), c.deletedEntries(tenant), c.unneededCheckpoints(tenant)}
	for _, queue := range queues {
		for e := range queue {
			if tenant == everyTenant && e.Tenant().Bucket != nil { // Its data is not on the host.
				continue
			}
			chosen = append(chosen, e)
			if len(chosen) == n {
				return chosen
			}
		}
	}
	return chosen
}

// PurgeDeletedBefore purges whatever any tenant deleted up to a time. The reason is for the log.
func (c *Catalog) PurgeDeletedBefore(unixNano int64, reason string) error {
	for {
		purged, err := c.purge(reason, func() (due []*Entry) {
			for e := range c.deletedEntries(everyTenant) {
				if e.Info().GetDeletedUnixNano() > unixNano || len(due) == MaxRemovesPerOp {
					break
				}
				due = append(due, e)
			}
			return due
		})
		if err != nil || len(purged) == 0 {
			return err
		}
	}
}

// purge removes for good the entries that choose returns, and returns their names. Choose runs with the catalog locked,
// and may be run twice.
func (c *Catalog) purge(reason string, choose func() []*Entry) ([]vfs.Ref, error) {
	c.RLock()
	none := len(choose()) == 0
	c.RUnlock()
	if none {
		return nil, nil
	}
	purged, logs, err := c.purgeLocked(reason, choose)
	for _, log := range logs {
		log()
	}
	return purged, err
}

func (c *Catalog) purgeLocked(reason string, choose func() []*Entry) (purged []vfs.Ref, logs []func(), err error) {
	c.Lock()
	defer c.Unlock()
	if err := c.Store.Lifetime().Check(context.Background()); err != nil {
		return nil, nil, err
	}
	var ids []uint64
	for _, e := range choose() {
		ids = append(ids, e.ID())
		purged = append(purged, c.lastRefOf(e.Volume))
		logs = append(logs, c.logOfPurge(e, reason))
		e.Tenant().NoteChange(0)
	}
	if err := c.dropUnsynced(ids); err != nil {
		return nil, nil, err
	}
	return purged, logs, nil
}

// alsoPurge adds an entry's purge to an op that needs its room.
func (ch *Change) alsoPurge(e *Entry, reason string) {
	ch.Drop(e.ID())
	ch.purgeLogs = append(ch.purgeLogs, ch.catalog.logOfPurge(e, reason))
}

// logOfPurge returns a function that logs the purge of an entry. The entry need not exist by then.
func (c *Catalog) logOfPurge(e *Entry, reason string) func() {
	level, message := slog.LevelInfo, "purged what was deleted"
	if e.Info().GetStaging() != nil {
		message = "purged part of an interrupted push"
	} else if !e.Info().IsDeleted() {
		level, message = slog.LevelWarn, "purged an automatic checkpoint to make room"
	}
	target, tenant := c.lastRefOf(e.Volume).String(), e.Tenant().Name()
	return func() {
		c.Log.Log(context.Background(), level, message, "target", target, "tenant", tenant, "reason", reason)
	}
}
