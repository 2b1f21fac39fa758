package catalog

import (
	"cmp"
	"iter"

	"github.com/RaduBerinde/btreemap"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// everyTenant stands for all tenants where one tenant's id is expected.
const everyTenant = 0

// purgeOrder is an index of the entries that may be purged to make room, in the order in which they go. It holds each
// entry twice: under its tenant, and under everyTenant.
type purgeOrder struct {
	keys *btreemap.BTreeMap[purgeKey, struct{}]
}

type purgeKey struct {
	tenant          uint64
	queue           purgeQueue
	deletedUnixNano int64
	id              uint64
}

type purgeQueue int

const (
	deletedQueue   purgeQueue = iota // deleted disks and checkpoints, in the order of their deletion
	automaticQueue                   // automatic checkpoints, oldest first
	stagedQueue                      // what interrupted pushes have left, oldest first
)

func newPurgeOrder() purgeOrder {
	const degree = 16
	return purgeOrder{btreemap.New[purgeKey, struct{}](degree, func(a, b purgeKey) int {
		return cmp.Or(cmp.Compare(a.tenant, b.tenant), cmp.Compare(a.queue, b.queue),
			cmp.Compare(a.deletedUnixNano, b.deletedUnixNano), cmp.Compare(a.id, b.id))
	})}
}

func purgeKeys(info *record.Entry) []purgeKey {
	own := purgeKey{tenant: info.GetTenant(), deletedUnixNano: info.GetDeletedUnixNano(), id: info.GetId()}
	switch {
	case info.IsDeleted():
		own.queue = deletedQueue
	case info.GetAutomatic():
		own.queue = automaticQueue
	case info.GetStaging() != nil && info.GetExpiresUnixNano() != 0:
		own.queue = stagedQueue
	default:
		return nil
	}
	shared := own
	shared.tenant = everyTenant
	return []purgeKey{own, shared}
}

// update follows a change of an entry's record. Either record may be nil.
func (o purgeOrder) update(was, is *record.Entry) {
	for _, key := range purgeKeys(was) {
		o.keys.Delete(key)
	}
	for _, key := range purgeKeys(is) {
		o.keys.ReplaceOrInsert(key, struct{}{})
	}
}

// queued yields the entries in one of a tenant's queues.
func (c *Catalog) queued(tenant uint64, queue purgeQueue) iter.Seq[*Entry] {
	from, to := purgeKey{tenant: tenant, queue: queue}, purgeKey{tenant: tenant, queue: queue + 1}
	return func(yield func(*Entry) bool) {
		for key := range c.purgeOrder.keys.Ascend(btreemap.GE(from), btreemap.LT(to)) {
			if !yield(c.entries[key.id]) {
				return
			}
		}
	}
}

// deletedEntries yields a tenant's deleted disks and checkpoints, in the order of their deletion.
func (c *Catalog) deletedEntries(tenant uint64) iter.Seq[*Entry] {
	return c.queued(tenant, deletedQueue)
}

// lastDeletion returns the time of the newest of those deletions, or zero.
func (c *Catalog) lastDeletion(tenant uint64) int64 {
	from, to := purgeKey{tenant: tenant, queue: deletedQueue}, purgeKey{tenant: tenant, queue: deletedQueue + 1}
	for key := range c.purgeOrder.keys.Descend(btreemap.LT(to), btreemap.GE(from)) {
		return key.deletedUnixNano
	}
	return 0
}
