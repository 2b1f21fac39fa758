package engine

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (

	// maxLeaseOpenings may queue for the engine's lock. The rest wait where a client that gives up and calls again leaves nothing behind.
	maxLeaseOpenings = 16
	maxLeases        = 1024               // on one entry, with those that have ended
	leaseMemory      = 7 * 24 * time.Hour // for which an ended lease can tell its client what survived
)

var (
	errForfeited = errs.New(ErrStale, "the session was out of contact for too long, and lost its locks or its exclusive use")
	errEvicted   = errs.New(ErrStale, "another session took exclusive use of the disk by force")
	errLapsed    = errs.New(ErrClosed, "the session's lease expired")
	errReplaced  = errs.New(ErrClosed, "the session has moved to another connection")
	errReleased  = errs.New(ErrClosed, "the session is closed")
)

// lease is a session that outlasts its connections, and the engine. It is guarded as its entry's tree is.
type lease struct {
	d      *entry
	id     uint64
	stored *record.Lease

	// These are set while it is held.
	files *Files // of its last connection, or one that stands for it until the first
	feed  *cacheFeed
	end   context.CancelCauseFunc
	// pauses is where a buffered one's client offers its next.
	pauses chan *pause

	periodic  atomic.Bool // a periodic checkpoint is waiting for a pause
	heard     atomic.Pointer[time.Time]
	lastWrite atomic.Int64 // the end of its last record that is not an edit
}

func (l *lease) held() bool {
	return l.stored.GetTerms().GetStanding() == record.Standing_STANDING_HELD
}

func (l *lease) hear()                  { l.heard.Store(new(time.Now())) }
func (l *lease) silence() time.Duration { return time.Since(*l.heard.Load()) }

// sync returns once everything that the lease has done is durable.
func (l *lease) sync() error {
	e := l.d.account.e
	if e.opts.ReadOnly {
		return nil
	}
	return l.d.account.Sync(max(l.lastWrite.Load(), l.d.lastWrite.Load(), l.d.lastNote.Load()))
}

// record needs entry.mu.
func (l *lease) record(change *record.LeaseChange) error {
	e := l.d.account.e
	e.mu.RLock()
	defer e.mu.RUnlock()
	end, err := e.changeLeases(l.d, change)
	l.lastWrite.Store(max(end, l.lastWrite.Load()))
	return err
}

// awaitClients gives each lease that a start found a whole term, in which its client may come back.
func (e *Engine) awaitClients() {
	e.mu.Lock() // without which no lease ends
	defer e.mu.Unlock()
	for _, d := range e.catalog.byID {
		if e.opts.ReadOnly { // they are the owner's
			d.leases = leaseTable{}
		}
		var writers []*lease
		for _, l := range d.leases.byID {
			if !l.held() {
				continue
			}
			l.start()
			l.connect(e.Access)
			l.restoreLocks()
			if !l.files.readOnly {
				writers = append(writers, l)
			}
		}
		d.startGrace(writers)
	}
}

// start begins a term. It needs entry.mu and Engine.mu held for writing, as do connect, stop and retire.
func (l *lease) start() {
	ended, end := context.WithCancelCause(l.d.account.e.life)
	l.end, l.feed = end, &cacheFeed{ended: ended, end: end, wake: make(chan struct{}, 1), lease: l}
	l.pauses = make(chan *pause)
	l.hear()
	account := l.d.account
	account.countLeases(1)
	context.AfterFunc(ended, func() { account.countLeases(-1) })
	go l.watch(ended)
}

// connect gives the lease a new session. Nothing that the last one still has on its way can change the disk.
func (l *lease) connect(a *Access) {
	l.disconnect(errReplaced)
	terms := l.stored.GetTerms()
	l.files = a.newSession(l.d, OpenOptions{
		ReadOnly: terms.GetReadOnly(), Exclusive: terms.GetExclusive(), Holder: terms.GetHolder(), Machine: terms.GetMachine(),
	})
	l.files.lease, l.files.cache = l, l.feed
	l.d.leases.away[l] = struct{}{}
	l.feed.startOver()
	l.hear()
}

func (l *lease) disconnect(why error) {
	if s := l.files; s != nil {
		s.end(why)
		s.closeFiles()
		s.leave()
	}
	l.files = nil
}

// watch ends the lease when its client falls silent, or its token ends. It counts ticks, so the time for
// which this process stood still is not held against the client.
func (l *lease) watch(term context.Context) {
	const ticks = 10
	tick := time.NewTicker(LeaseTime / ticks)
	defer tick.Stop()
	for last, missed := l.heard.Load(), 0; ; {
		select {
		case <-tick.C:
		case <-term.Done():
			return
		}
		if heard := l.heard.Load(); heard != last {
			last, missed = heard, 0
		} else {
			missed++
		}
		expired := func() bool { return missed >= ticks && l.heard.Load() == last }
		l.d.mu.RLock()
		due := term.Err() == nil && (l.files.err() != nil || expired())
		l.d.mu.RUnlock()
		if due {
			_ = l.d.account.e.life.Run(func() error { return l.expire(term, expired) }) // the next tick tries again
		}
	}
}

// expire ends a term whose session has ended, or whose time is up.
func (l *lease) expire(term context.Context, expired func() bool) error {
	e := l.d.account.e
	l.d.mu.Lock()
	defer l.d.mu.Unlock()
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case term.Err() != nil:
		return nil
	case l.d.removed:
		l.stop(errRemoved, nil)
		return nil
	case l.files.err() != nil:
		return l.remove(l.files.err())
	case !expired():
		return nil
	}
	e.opts.Log.Warn("a remote mount or an attachment fell silent, and its lease expired", "ref", e.catalog.refOf(l.d.id()), "holder", l.files.holder)
	if l.files.exclusive || len(l.stored.GetLocks()) > 0 {
		return l.retire(record.Standing_STANDING_FORFEITED, errForfeited)
	}
	return l.retire(record.Standing_STANDING_LAPSED, errLapsed)
}

// retire ends the lease, but remembers which of its changes the disk has.
func (l *lease) retire(standing record.Standing, why error) error {
	terms := &record.Terms{Standing: standing, EndedUnixNano: l.d.account.e.opts.now().UnixNano()}
	return l.finish(&record.LeaseChange{Puts: []*record.Lease{{Id: l.id, Terms: terms}}}, why)
}

func (l *lease) remove(why error) error {
	return l.finish(&record.LeaseChange{Removes: []uint64{l.id}}, why)
}

// finish frees nothing until its record is in the journal, so whoever gets a lock next comes after it there.
func (l *lease) finish(change *record.LeaseChange, why error) error {
	held := l.stored.GetLocks()
	end, err := l.d.account.e.changeLeases(l.d, change)
	if err == nil {
		l.lastWrite.Store(end)
		l.endWriting(howEnded(why))
		l.stop(why, held)
	}
	return err
}

func (l *lease) stop(why error, held []*record.HeldLock) {
	l.disconnect(why)
	l.end(why)
	delete(l.d.leases.away, l)
	l.d.grace.Load().excuse(l)
	for _, lock := range held {
		l.d.locks.Set(lock.GetInode(), l, nil)
	}
}
