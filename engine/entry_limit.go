package engine

import (
	"iter"

	"github.com/coppicefs/coppice/internal/errs"
)

// This file bounds the number of entries in the catalog. The last eighth of the limit is for administrators and for
// small tenants, so that no tenant can stop the rest by filling the catalog.

// entryCount is how many entries there will be after an op: in the catalog, and of the caller's tenant.
type entryCount struct{ total, own int }

// smallTenant is the most entries that a small tenant has.
func (c *catalogChange) smallTenant() int { return c.e.opts.maxEntries() / 256 }

func (c *catalogChange) checkCount(n entryCount) error {
	switch limit := c.e.opts.maxEntries(); {
	case n.total > limit:
		return errs.New(ErrTooLarge,
			"this memory budget holds at most %d disks, checkpoints, tenants and tokens; remove some, or raise it", limit)
	case n.total > limit-limit/8 && n.own > c.smallTenant() && !c.admin:
		return errs.New(ErrTooLarge,
			"the server is nearly full of disks, checkpoints and tokens, and this tenant has %d; remove some", c.held[c.tenant])
	}
	return nil
}

// subtract takes away an entry that is to be purged, with its checkpoints.
func (c *catalogChange) subtract(n entryCount, d *entry) entryCount {
	n.total -= 1 + len(d.checkpoints)
	if d.info.Load().GetTenant() == c.tenant {
		n.own -= 1 + len(d.checkpoints)
	}
	return n
}

// fitEntries has the op purge what nothing needs, if the entries that it adds would not fit otherwise. If they still
// would not fit, it refuses the op, which then purges nothing.
func (c *catalogChange) fitEntries() error {
	added := int(c.newestID - c.lastID)
	if added == 0 {
		return nil
	}
	count := entryCount{total: len(c.byID) - 1 + added, own: c.held[c.tenant] + added} // The default tenant is free.
	for _, id := range c.op.GetRemoves() {
		count = c.subtract(count, c.byID[id])
	}
	var chosen []*entry
	if c.checkCount(count) != nil {
		chosen, count = c.chooseEntries(count)
	}
	account := c.byID[c.tenant].account
	if err := c.checkCount(count); err == nil {
		account.entriesOverLimit = 0
	} else {
		chosen = chosen[:min(len(chosen), added)]
		over, limit := account.entriesOverLimit+added-len(chosen), c.e.opts.maxEntries()
		if !c.savesState || over > c.smallTenant() || len(c.byID) > limit+limit/8 {
			return err
		}
		account.entriesOverLimit = over
	}
	for _, d := range chosen {
		c.alsoPurge(d, "the server has as many disks, checkpoints and tokens as it may")
	}
	return nil
}

// chooseEntries returns as few entries to purge as make the count fit, or else all that could be, and the count
// without them. A tenant never costs another its automatic checkpoints. It costs a small one its deleted entries
// only when the catalog is full.
func (c *catalogChange) chooseEntries(count entryCount) (chosen []*entry, _ entryCount) {
	skip := c.entriesUsed()
	queues := []iter.Seq[*entry]{
		c.deletedEntries(c.tenant), c.deletedEntries(everyTenant), c.unneededCheckpoints(c.tenant),
	}
	for _, queue := range queues {
		for d := range queue {
			tenant := d.info.Load().GetTenant()
			spared := tenant != c.tenant && c.held[tenant] <= c.smallTenant() && count.total <= c.e.opts.maxEntries()
			if skip[d.id()] || spared {
				continue
			}
			skip[d.id()] = true
			chosen, count = append(chosen, d), c.subtract(count, d)
			if c.checkCount(count) == nil {
				return chosen, count
			}
		}
	}
	return chosen, count
}

// entriesUsed returns the ids of the entries that the op refers to.
func (c *catalogChange) entriesUsed() map[uint64]bool {
	used := map[uint64]bool{c.op.GetResume().GetTry().GetBefore(): true}
	for _, id := range c.op.GetRemoves() {
		used[id] = true
	}
	for _, put := range c.op.GetPuts() {
		info := put.GetEntry()
		used[info.GetId()], used[put.GetCopyOf()], used[info.GetToken().GetTarget()] = true, true, true
		for _, ancestor := range info.GetAncestors() {
			used[ancestor.GetCheckpoint()] = true
		}
	}
	return used
}
