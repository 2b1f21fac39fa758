package engine

import (
	"cmp"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/locks"
)

// maxLocksListed is for each session.
const maxLocksListed = 100

// Session describes one that is open.
type Session struct {
	Holder              string
	ReadOnly, Exclusive bool
	// Remote is set if it has a lease. Silent is then the time since that was last renewed.
	Remote bool
	Silent time.Duration
	// Locks are the first 100 of LockCount.
	Locks     []HeldLock
	LockCount int
}

// HeldLock is a Lock, and the file that it is on.
type HeldLock struct {
	Lock
	Ino Ino
	// Path is empty if the file has no name, or if finding one would wait for the bucket.
	Path string
}

func (e *Engine) describeSessions(d *entry) (sessions []Session) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	e.mu.RLock()
	open := d.sessions
	e.mu.RUnlock()
	claims, held := d.locks.All(), map[any][]locks.Claim{}
	slices.SortFunc(claims, func(a, b locks.Claim) int { return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.First, b.First)) })
	for _, c := range claims {
		held[c.Session] = append(held[c.Session], c)
	}
	for _, s := range open {
		session, own := Session{Holder: s.holder, ReadOnly: s.readOnly, Exclusive: s.exclusive}, held[s]
		if s.lease != nil {
			session.Remote, session.Silent, own = true, s.lease.silence(), held[s.lease]
		}
		for _, c := range own[:min(len(own), maxLocksListed)] {
			path, _ := e.view(&d.tree, false).Path(Ino(c.File)) // the inode stands for it
			session.Locks = append(session.Locks, HeldLock{c.Lock, Ino(c.File), path})
		}
		session.LockCount = len(own)
		sessions = append(sessions, session)
	}
	return sessions
}
