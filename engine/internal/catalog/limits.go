package catalog

import (
	"iter"

	"github.com/coppicefs/coppice/internal/errs"
)

// This file holds an op to two limits: a tenant's number of disks, and the catalog's number of entries. The last eighth
// of the second is for administrators and for small tenants, so that no tenant can stop the rest by filling the
// catalog.

// CheckRoomForDisks refuses more disks than the tenant's limit allows. Deleted disks count towards that limit too, but
// they are purged to make room.
func (ch *Change) CheckRoomForDisks(more int) error {
	limit, has := int(ch.caller.Tenant().Settings().GetMaxDisks()), len(ch.namespace().disks)
	if limit > 0 && has+more > limit {
		return errs.New(errs.ErrTooLarge, "the tenant may have at most %d disks, and has %d", limit, has)
	}
	return nil
}

// purgeForDisks has the op purge the tenant's oldest deleted disks, until the disks that it adds fit within the limit.
func (ch *Change) purgeForDisks() {
	c, tenant := ch.catalog, ch.caller.Tenant()
	added := 0
	for _, put := range ch.Op.GetPuts() {
		info, old := put.GetEntry(), c.entries[put.GetEntry().GetId()]
		wasNameless := old == nil || old.Name() == ""
		if wasNameless && info.HoldsFiles() && info.GetDisk() == 0 && info.GetName() != "" {
			added++
		}
	}
	limit := int(tenant.Settings().GetMaxDisks())
	if added == 0 || limit == 0 {
		return
	}
	excess := len(ch.namespace().disks) + ch.namespace().deletedDisks + added - limit
	for e := range c.deletedEntries(tenant.ID()) {
		if excess <= 0 {
			return
		}
		if !e.IsCheckpoint() {
			ch.alsoPurge(e, "the tenant has as many disks as it may")
			excess--
		}
	}
}

// entryCount is a number of entries: in the whole catalog, and of the caller's tenant.
type entryCount struct{ total, own int }

// added counts the entries that the op adds.
func (ch *Change) added() int { return int(ch.newestID-ch.catalog.lastID) - ch.skipped }

// countAfter returns how many entries there will be after the op, and after those that are being appended. The default
// tenant does not count.
func (ch *Change) countAfter() entryCount {
	more := ch.added() + ch.catalog.reserved
	count := entryCount{total: ch.catalog.Len() - 1 + more, own: ch.namespace().entries + more}
	for _, id := range ch.Op.GetRemoves() {
		count = ch.without(count, id)
	}
	return count
}

// without takes away from a count an entry that is to be purged, with its checkpoints.
func (ch *Change) without(count entryCount, id uint64) entryCount {
	n := 1
	if e := ch.catalog.entries[id]; e != nil {
		n += len(e.checkpoints)
	}
	count.total -= n
	if ch.catalog.infoOf(id).GetTenant() == ch.caller.Tenant().ID() {
		count.own -= n
	}
	return count
}

// smallTenant is the most entries that a small tenant has.
func (c *Catalog) smallTenant() int { return c.MaxEntries / 256 }

func (ch *Change) checkCount(count entryCount) error {
	switch limit := ch.catalog.MaxEntries; {
	case count.total > limit:
		return errs.New(errs.ErrTooLarge,
			"this memory budget holds at most %d disks, checkpoints, tenants and tokens; remove some, or raise it",
			limit)
	case count.total > limit-limit/8 && count.own > ch.catalog.smallTenant() && !ch.Privileged:
		return errs.New(errs.ErrTooLarge,
			"the server is nearly full of disks, checkpoints and tokens, and this tenant has %d; remove some",
			ch.namespace().entries)
	}
	return nil
}

// fitEntries has the op purge what nothing needs, if the entries that it adds would not fit otherwise. If they still
// would not fit, it refuses the op, which then purges nothing. An op that saves a state may go a little past the limit
// instead.
func (ch *Change) fitEntries() error {
	c, ns, added := ch.catalog, ch.namespace(), ch.added()
	if added <= 0 || ch.PastLimit {
		return nil
	}
	count := ch.countAfter()
	var chosen []*Entry
	if ch.checkCount(count) != nil {
		chosen, count = ch.chooseEntries(count)
	}
	overLimit := 0
	if err := ch.checkCount(count); err != nil {
		chosen = chosen[:min(len(chosen), added)]
		overLimit = ns.overLimit + added - len(chosen)
		if !ch.SavesState || overLimit > c.smallTenant() || c.Len() > c.MaxEntries+c.MaxEntries/8 {
			return err
		}
	}
	ns.overLimit = overLimit
	for _, e := range chosen {
		ch.alsoPurge(e, "the server has as many disks, checkpoints and tokens as it may")
	}
	return nil
}

// chooseEntries returns as few entries to purge as make a count fit, or else all that could be purged, and the count
// without them. One tenant's op never purges another's automatic checkpoints. It purges a small tenant's deleted
// entries only when the catalog is quite full.
func (ch *Change) chooseEntries(count entryCount) (chosen []*Entry, _ entryCount) {
	c, tenant, skip := ch.catalog, ch.caller.Tenant(), ch.entriesUsed()
	queues := []iter.Seq[*Entry]{
		c.idleStaged(everyTenant), c.deletedEntries(tenant.ID()), c.deletedEntries(everyTenant),
		c.unneededCheckpoints(tenant.ID()),
	}
	for _, queue := range queues {
		for e := range queue {
			spared := e.Tenant() != tenant && e.namespace.entries <= c.smallTenant() && count.total <= c.MaxEntries
			if skip[e.ID()] || spared {
				continue
			}
			skip[e.ID()] = true
			chosen, count = append(chosen, e), ch.without(count, e.ID())
			if ch.checkCount(count) == nil {
				return chosen, count
			}
		}
	}
	return chosen, count
}

// entriesUsed returns the ids of the entries that the op refers to.
func (ch *Change) entriesUsed() map[uint64]bool {
	used := map[uint64]bool{ch.Op.GetResume().GetTry().GetBefore(): true}
	for _, id := range ch.Op.GetRemoves() {
		used[id] = true
	}
	for _, put := range ch.Op.GetPuts() {
		info := put.GetEntry()
		used[info.GetId()], used[put.GetCopyOf()], used[info.GetToken().GetTarget()] = true, true, true
		for _, ancestor := range info.GetAncestors() {
			used[ancestor.GetCheckpoint()] = true
		}
	}
	return used
}
