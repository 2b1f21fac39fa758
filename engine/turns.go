package engine

import (
	"sync"
	"time"
)

// All tenants share one fdatasync, which writes whatever anyone has appended. So while one tenant is
// making small syncs, the others write in bursts, sync those themselves, and leave gaps between them.
const (
	// burstBytes is the most that a tenant may then leave unsynced.
	burstBytes = 1 << 20
	// burstPause is the gap after a burst, as a multiple of the time that its sync took.
	burstPause = 4
	// A sync of less than smallSyncBytes has others give way for givingWay.
	smallSyncBytes = 256 << 10
	givingWay      = 250 * time.Millisecond
)

// turns shares the journal between tenants.
type turns struct {
	bursting sync.Mutex

	mu     sync.Mutex
	recent [2]smallSync // the last, and the last by any other tenant
}

type smallSync struct {
	by *account
	at time.Time
}

func (t *turns) noteSync(a *account) {
	if a.unsynced.Swap(0) >= smallSyncBytes {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.recent[0].by != a {
		t.recent[1] = t.recent[0]
	}
	t.recent[0] = smallSync{a, time.Now()}
}

func (t *turns) othersAreSyncing(a *account) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	last := t.recent[0]
	if last.by == a {
		last = t.recent[1]
	}
	return last.by != nil && time.Since(last.at) < givingWay
}

// giveWay ends a tenant's burst, if it has written one and others are syncing. The caller holds no lock.
func (t *turns) giveWay(a *account) {
	if a.unsynced.Load() < burstBytes || !t.othersAreSyncing(a) {
		return
	}
	t.bursting.Lock()
	defer t.bursting.Unlock()
	if a.unsynced.Load() >= burstBytes { // otherwise another of its writers just has
		began := time.Now()
		_ = a.e.journal.SyncAll() // a failure is final, so the write meets it next
		time.Sleep(min(burstPause*time.Since(began), givingWay))
		a.unsynced.Store(0)
	}
}
