package lease

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/vfs"
)

// This file is the life of one lease: how it starts, changes connections, and ends.

var (
	errForfeited = errs.New(errs.ErrStale,
		"the session was out of contact for too long, and lost its locks or its exclusive use")
	errLapsed   = errs.New(errs.ErrClosed, "the session's lease expired")
	errReplaced = errs.New(errs.ErrClosed, "the session has moved to another connection")
	errReleased = errs.New(errs.ErrClosed, "the session is closed")
)

// lease is one client's lease, and its volume.Remote. It is guarded as its table is.
type lease struct {
	table  *Table
	id     uint64
	stored *record.Lease

	// These are set while the lease is held.
	session *volume.Session // that of its last connection, or after a restart one that stands in until the first
	feed    *volume.CacheFeed
	ended   context.Context
	end     context.CancelCauseFunc
	pauses  chan *pause // where the client of a device offers its next pause
	awaited bool        // its client has not connected since the start

	heard     atomic.Pointer[time.Time]
	lastWrite atomic.Int64 // the end in the journal of its last record that is not an edit
	overdraft atomic.Int64 // how much of the reserves its client's changes may still take
}

func (l *lease) standing() record.Standing { return l.stored.GetTerms().GetStanding() }
func (l *lease) held() bool                { return l.standing() == record.Standing_STANDING_HELD }
func (l *lease) endedAt() int64            { return l.stored.GetTerms().GetEndedUnixNano() }
func (l *lease) hear()                     { l.heard.Store(new(time.Now())) }

func (l *lease) ID() uint64             { return l.id }
func (l *lease) Silence() time.Duration { return time.Since(*l.heard.Load()) }
func (l *lease) Evict() error           { return l.retire(record.Standing_STANDING_EVICTED, volume.ErrEvicted) }

func (l *lease) Sync() error {
	if l.table.manager.ReadOnly {
		return nil
	}
	v := l.table.volume
	return v.Tenant().Sync(max(l.lastWrite.Load(), v.LastRecord()))
}

// record journals and applies a change to the lease. It needs the volume locked for writing, and takes the barrier.
func (l *lease) record(change *record.LeaseChange) error {
	barrier := &l.table.manager.Volumes.Barrier
	barrier.RLock()
	defer barrier.RUnlock()
	place, err := l.table.change(change)
	l.lastWrite.Store(max(place, l.lastWrite.Load()))
	return err
}

// AwaitClients is part of a start. It gives each lease a whole vfs.LeaseTime in which its client may come back. Until
// then a session of the operator's stands in for the client. It needs the exclusive barrier.
//
// If the start may have lost synced changes, as a restore does, the disk's report says already that its clients have
// crashed. Nobody then waits for their delegations, or at all for the mounts that the last server made for itself.
func (t *Table) AwaitClients(operator *auth.Caller, mayHaveLost bool) {
	if t.manager.ReadOnly { // The leases are those of the store's owner.
		t.Load(nil)
	}
	var writers []*lease
	for _, l := range t.byID {
		if !l.held() {
			continue
		}
		if mayHaveLost && machine.IsServer(l.stored.GetTerms().GetMachine()) {
			if _, err := t.change(&record.LeaseChange{Removes: []uint64{l.id}}); err == nil {
				continue
			}
		}
		l.awaited = true
		l.start()
		l.connect(operator)
		l.restoreLocks()
		if l.stored.GetTerms().GetDelegated() && !mayHaveLost && t.recalls.begin(l) {
			l.overdraft.Store(maxCredit)
		}
		if !l.session.ReadOnly() {
			writers = append(writers, l)
		}
	}
	t.openReplayWindow(writers)
}

// The rest of these need the volume locked for writing and the exclusive barrier, but for watch and expire.

// start begins to hold the lease in memory.
func (l *lease) start() {
	m, tenant := l.table.manager, l.table.volume.Tenant()
	l.ended, l.end = context.WithCancelCause(m.Store.Lifetime())
	l.feed, l.pauses = volume.NewRemoteFeed(l.ended, l.end, l), make(chan *pause)
	l.hear()
	m.count(tenant, 1)
	context.AfterFunc(l.ended, func() { m.count(tenant, -1) })
	go l.watch(l.ended)
}

// connect gives the lease a new session. No request of the previous session can change the volume from then on.
func (l *lease) connect(caller *auth.Caller) {
	l.disconnect(errReplaced)
	terms := l.stored.GetTerms()
	opts := volume.OpenOptions{
		ReadOnly: terms.GetReadOnly(), Exclusive: terms.GetExclusive(),
		Holder: terms.GetHolder(), Machine: terms.GetMachine(),
	}
	l.session = l.table.volume.Connect(caller, opts, l, l.feed)
	l.hear()
}

func (l *lease) disconnect(reason error) {
	if l.session != nil {
		l.session.Disconnect(reason)
		l.session = nil
	}
}

// watch ends the lease when its client falls silent, or its token ends. It counts ticks instead of reading the clock,
// so that time for which this process stood still is not held against the client.
func (l *lease) watch(ended context.Context) {
	const ticksPerLease = 10
	tick := time.NewTicker(vfs.LeaseTime / ticksPerLease)
	defer tick.Stop()
	v := l.table.volume
	lastHeard, silentTicks := l.heard.Load(), 0
	silent := func() bool { return silentTicks >= ticksPerLease && l.heard.Load() == lastHeard }
	for {
		select {
		case <-tick.C:
		case <-ended.Done():
			return
		}
		silentTicks++
		if heard := l.heard.Load(); heard != lastHeard {
			lastHeard, silentTicks = heard, 0
		}
		v.RLock()
		due := ended.Err() == nil && (l.isRevoked() || silent() || l.awaited)
		v.RUnlock()
		if due { // If this fails, the next tick tries again.
			_ = l.table.manager.Store.Lifetime().Run(func() error { return l.expire(ended, silent) })
		}
	}
}

// isRevoked reports whether the lease's session has ended for good. One that is only unavailable, such as a guest's
// while its own store is down, may be resumed until the lease expires.
func (l *lease) isRevoked() bool {
	err := l.session.Err()
	return err != nil && !errors.Is(err, errs.ErrUnavailable)
}

// expire ends the lease if its session has ended, or if its client is still silent or is overdue.
func (l *lease) expire(ended context.Context, silent func() bool) error {
	m, v := l.table.manager, l.table.volume
	v.Lock()
	defer v.Unlock()
	m.Volumes.Barrier.Lock()
	defer m.Volumes.Barrier.Unlock()
	switch {
	case ended.Err() != nil:
		return nil
	case v.Removed():
		l.stop(volume.ErrRemoved, nil)
		return nil
	case l.isRevoked():
		return l.remove(l.session.Err())
	case !silent() && !l.awaited:
		return nil
	case !silent() && !l.isOverdue():
		return l.beginAbsence()
	}
	m.Log.Warn("a remote mount or an attachment fell silent, and its lease expired",
		"ref", m.Catalog.NameOf(v), "holder", l.session.Holder())
	if l.session.Exclusive() || len(l.stored.GetLocks()) > 0 {
		return l.retire(record.Standing_STANDING_FORFEITED, errForfeited)
	}
	return l.retire(record.Standing_STANDING_LAPSED, errLapsed)
}

// retire ends the lease, but keeps it in the table, so that its client can learn which of its changes the volume has.
func (l *lease) retire(standing record.Standing, reason error) error {
	terms := &record.Terms{Standing: standing, EndedUnixNano: l.table.manager.Now().UnixNano()}
	return l.finish(&record.LeaseChange{Puts: []*record.Lease{{Id: l.id, Terms: terms}}}, reason)
}

// remove ends the lease, and takes it out of the table.
func (l *lease) remove(reason error) error {
	return l.finish(&record.LeaseChange{Removes: []uint64{l.id}}, reason)
}

// finish frees no lock until the lease's end is in the journal, so that whoever gets a lock next comes after it there.
func (l *lease) finish(change *record.LeaseChange, reason error) error {
	locks := l.stored.GetLocks()
	place, err := l.table.change(change)
	if err != nil {
		return err
	}
	l.lastWrite.Store(place)
	l.session.NoteRemoteEnding(howEnded(reason), l.standing() == record.Standing_STANDING_LAPSED)
	l.stop(reason, locks)
	return nil
}

// stop undoes start, and frees the lease's locks.
func (l *lease) stop(reason error, locks []*record.HeldLock) {
	l.disconnect(reason)
	l.end(reason)
	l.table.window.Load().excuse(l)
	l.overdraft.Store(0)
	if errors.Is(reason, errReleased) {
		l.table.recalls.end(l, nil)
	} else {
		l.table.recalls.end(l, reason)
	}
	for _, lock := range locks {
		l.table.volume.Locks().Set(lock.GetInode(), l, nil)
	}
}

// howEnded returns what the resume report says of a lease that was ended for a reason.
func howEnded(reason error) record.How {
	switch {
	case errors.Is(reason, errReleased):
		return record.How_HOW_CLEAN
	case errors.Is(reason, errLapsed), errors.Is(reason, errForfeited):
		return record.How_HOW_CRASH
	}
	return volume.HowEnded(reason)
}
