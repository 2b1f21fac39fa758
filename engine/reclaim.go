package engine

import (
	"cmp"
	"context"
	"iter"
	"log/slog"

	"github.com/RaduBerinde/btreemap"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file purges what nothing needs, before a change would be refused for lack of room. Deleted disks and checkpoints
// go first, in the order of their deletion. Automatic checkpoints follow, oldest first.

// everyTenant stands for them all in a reclaimKey.
const everyTenant = 0

// reclaimKey orders the entries that may be purged.
type reclaimKey struct {
	tenant          uint64
	queue           reclaimQueue
	deletedUnixNano int64
	id              uint64
}

type reclaimQueue int

const (
	deletedQueue reclaimQueue = iota
	automaticQueue
)

// reclaimOrder holds each such entry twice: under its tenant, and under everyTenant.
type reclaimOrder struct {
	keys *btreemap.BTreeMap[reclaimKey, struct{}]
}

func newReclaimOrder() reclaimOrder {
	const degree = 16
	return reclaimOrder{btreemap.New[reclaimKey, struct{}](degree, func(a, b reclaimKey) int {
		return cmp.Or(cmp.Compare(a.tenant, b.tenant), cmp.Compare(a.queue, b.queue),
			cmp.Compare(a.deletedUnixNano, b.deletedUnixNano), cmp.Compare(a.id, b.id))
	})}
}

func reclaimKeys(info *record.Entry) []reclaimKey {
	key := reclaimKey{tenant: info.GetTenant(), deletedUnixNano: info.GetDeletedUnixNano(), id: info.GetId()}
	switch {
	case isDeleted(info):
		key.queue = deletedQueue
	case info.GetAutomatic():
		key.queue = automaticQueue
	default:
		return nil
	}
	shared := key
	shared.tenant = everyTenant
	return []reclaimKey{key, shared}
}

// update follows a change of an entry's description. Either description may be nil.
func (o reclaimOrder) update(was, is *record.Entry) {
	for _, key := range reclaimKeys(was) {
		o.keys.Delete(key)
	}
	for _, key := range reclaimKeys(is) {
		o.keys.ReplaceOrInsert(key, struct{}{})
	}
}

func (c *catalog) queued(tenant uint64, queue reclaimQueue) iter.Seq[*entry] {
	from, to := reclaimKey{tenant: tenant, queue: queue}, reclaimKey{tenant: tenant, queue: queue + 1}
	return func(yield func(*entry) bool) {
		for key := range c.reclaimOrder.keys.Ascend(btreemap.GE(from), btreemap.LT(to)) {
			if !yield(c.byID[key.id]) {
				return
			}
		}
	}
}

// deletedEntries yields a tenant's deleted disks and checkpoints, in the order of their deletion.
func (c *catalog) deletedEntries(tenant uint64) iter.Seq[*entry] {
	return c.queued(tenant, deletedQueue)
}

// lastDeletion returns the time of the newest of those deletions, or zero.
func (c *catalog) lastDeletion(tenant uint64) int64 {
	end, start := reclaimKey{tenant: tenant, queue: deletedQueue + 1}, reclaimKey{tenant: tenant, queue: deletedQueue}
	for key := range c.reclaimOrder.keys.Descend(btreemap.LT(end), btreemap.GE(start)) {
		return key.deletedUnixNano
	}
	return 0
}

// unneededCheckpoints yields a tenant's automatic checkpoints that nothing needs, oldest first.
func (c *catalog) unneededCheckpoints(tenant uint64) iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		needed, now := c.needs(), c.e.opts.now().UnixNano()
		for d := range c.queued(tenant, automaticQueue) {
			kept := c.isHidden(d) || d.pins.Load() > 0 || c.isKeptBySchedule(d) || c.timetable.awaitsVisitor(d, now)
			if !kept && !needed.has(d) && !yield(d) {
				return
			}
		}
	}
}

// isKeptBySchedule reports whether a checkpoint is periodic, and the user has said how many of those to keep or for
// how long.
func (c *catalog) isKeptBySchedule(d *entry) bool {
	info := d.info.Load()
	schedule := scheduleOf(c.byID[info.GetDisk()].info.Load())
	return info.GetPeriodic() && (schedule.Keep > 0 || schedule.KeepFor > 0 || info.GetExpiresUnixNano() == 0)
}

// pinCheckpoint keeps a checkpoint from being purged for room until release is called. A call that uses a checkpoint
// pins it, since the call itself may need room. It leaves a bad ref for that call to report.
func (a *Access) pinCheckpoint(ctx context.Context, ref Ref) (release func()) {
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	d, err := a.find(ctx, ref, mayRead)
	if err != nil {
		return func() {}
	}
	return d.pin()
}

func (d *entry) pin() (release func()) {
	d.pins.Add(1)
	return func() { d.pins.Add(-1) }
}

// logOfPurge returns a function that logs the purge of an entry. The entry need not exist by then.
func (c *catalog) logOfPurge(d *entry, reason string) func() {
	level, message := slog.LevelInfo, "purged what was deleted"
	if !isDeleted(d.info.Load()) {
		level, message = slog.LevelWarn, "purged an automatic checkpoint to make room"
	}
	target, tenant := c.lastRefOf(d).String(), d.account.tenant.info.Load().GetName()
	return func() {
		c.e.opts.Log.Log(context.Background(), level, message, "target", target, "tenant", tenant, "reason", reason)
	}
}

// purge removes for good the entries that choose returns, and returns their names. Choose may be run twice. The
// op is not synced, since nobody has been promised that the entries are gone.
func (e *Engine) purge(reason string, choose func(*catalog) []*entry) ([]Ref, error) {
	e.mu.RLock()
	none := len(choose(&e.catalog)) == 0
	e.mu.RUnlock()
	if none {
		return nil, nil
	}
	purged, logs, err := e.recordPurge(reason, choose)
	for _, log := range logs {
		log()
	}
	return purged, err
}

func (e *Engine) recordPurge(reason string, choose func(*catalog) []*entry) (purged []Ref, logs []func(), err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.life.Check(context.Background()); err != nil {
		return nil, nil, err
	}
	op := &record.Op{}
	for _, d := range choose(&e.catalog) {
		op.Removes = append(op.Removes, d.id())
		purged = append(purged, e.catalog.lastRefOf(d))
		logs = append(logs, e.catalog.logOfPurge(d, reason))
		d.account.NoteChange(0)
	}
	end, err := e.store.AppendOp(op, journal.Freeing)
	if err != nil {
		return nil, nil, err
	}
	e.catalogWritten.Store(end.Byte)
	return purged, logs, e.catalog.apply(op)
}

// shortage is a lack of bytes, which purging may end.
type shortage struct {
	reason string
	// tenant is the one whose entries may be purged, or everyTenant.
	tenant uint64
	// over reports whether there is enough room.
	over func() bool
	// collect makes the room of all that has been purged available. If it cannot, nothing more is purged.
	collect func() error
	// purged, if it is set, is told the names of what has been purged.
	purged func([]Ref)
}

// oldest returns up to n of the entries that are next to be purged.
func (s shortage) oldest(c *catalog, n int) (chosen []*entry) {
	for _, queue := range []iter.Seq[*entry]{c.deletedEntries(s.tenant), c.unneededCheckpoints(s.tenant)} {
		for d := range queue {
			if s.tenant == everyTenant && d.account.Bucket != nil { // Its data is not on the host.
				continue
			}
			chosen = append(chosen, d)
			if len(chosen) == n {
				return chosen
			}
		}
	}
	return chosen
}

// relieve purges entries until a shortage is over, or nothing more can go. Only collecting tells what a purge has
// freed, so the entries go one at a time at first, and later in batches of a quarter of those so far.
func (e *Engine) relieve(s shortage) error {
	for purged := 0; ; {
		e.mu.RLock()
		exhausted := len(s.oldest(&e.catalog, 1)) == 0
		e.mu.RUnlock()
		if exhausted && purged == 0 {
			return nil
		}
		if err := s.collect(); err != nil || s.over() {
			return err
		}
		gone, err := e.purge(s.reason, func(c *catalog) []*entry { return s.oldest(c, max(1, purged/4)) })
		if len(gone) == 0 || err != nil {
			return err
		}
		if s.purged != nil {
			s.purged(gone)
		}
		purged += len(gone)
	}
}

// alsoPurge adds an entry's purge to the op.
func (c *catalogChange) alsoPurge(d *entry, reason string) {
	c.op.Removes = append(c.op.Removes, d.id())
	c.purgeLogs = append(c.purgeLogs, c.logOfPurge(d, reason))
}

// purgeForDisks has the op purge the tenant's oldest deleted disks, until those that it adds fit within the limit.
func (c *catalogChange) purgeForDisks() {
	added := 0
	for _, put := range c.op.GetPuts() {
		info, old := put.GetEntry(), c.byID[put.GetEntry().GetId()]
		wasUnnamed := old == nil || old.info.Load().GetName() == ""
		if wasUnnamed && holdsFiles(info) && info.GetDisk() == 0 && info.GetName() != "" {
			added++
		}
	}
	account := c.byID[c.tenant].account
	limit := int(account.Settings().GetMaxDisks())
	if added == 0 || limit == 0 {
		return
	}
	excess := len(c.disks[c.tenant]) + account.deletedDisks + added - limit
	for d := range c.deletedEntries(c.tenant) {
		if excess <= 0 {
			return
		}
		if d.info.Load().GetDisk() == 0 {
			c.alsoPurge(d, "the tenant has as many disks as it may")
			excess--
		}
	}
}
