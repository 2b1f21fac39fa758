package volume

import (
	"cmp"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/locks"
	"github.com/coppicefs/coppice/vfs"
)

// maxLocksListed is how many of a session's locks are described.
const maxLocksListed = 100

// SessionInfo describes an open session.
type SessionInfo struct {
	Holder              string
	ReadOnly, Exclusive bool
	// Remote is set if the session has a lease. Silent is then the time since the lease was last renewed.
	Remote bool
	Silent time.Duration
	// Delegated is set while the session's client answers changes before the server has them.
	Delegated bool
	// Locks are the first 100 of the session's LockCount locks.
	Locks     []HeldLock
	LockCount int
}

// HeldLock is a Lock, and the file that it is on.
type HeldLock struct {
	vfs.Lock
	Ino vfs.Ino
	// Path is empty if the file has no name, or if finding one would wait for the bucket.
	Path string
}

// DescribeSessions describes the volume's sessions. The caller holds no lock.
func (v *Volume) DescribeSessions() (described []SessionInfo) {
	v.RLock()
	defer v.RUnlock()
	v.group.Barrier.RLock()
	sessions := v.sessions
	v.group.Barrier.RUnlock()

	claims := v.locks.All()
	slices.SortFunc(claims, func(a, b locks.Claim) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.First, b.First))
	})
	byOwner := map[any][]locks.Claim{}
	for _, c := range claims {
		byOwner[c.Session] = append(byOwner[c.Session], c)
	}
	for _, s := range sessions {
		info, held := SessionInfo{Holder: s.holder, ReadOnly: s.readOnly, Exclusive: s.exclusive}, byOwner[s]
		if s.remote != nil {
			info.Remote, info.Silent, held = true, s.remote.Silence(), byOwner[s.remote]
			info.Delegated = s.delegated.Load()
		}
		info.LockCount = len(held)
		for _, c := range held[:min(len(held), maxLocksListed)] {
			path, _ := v.View(false).Path(vfs.Ino(c.File)) // Without a path, the inode number names the file.
			info.Locks = append(info.Locks, HeldLock{Lock: c.Lock, Ino: vfs.Ino(c.File), Path: path})
		}
		described = append(described, info)
	}
	return described
}
