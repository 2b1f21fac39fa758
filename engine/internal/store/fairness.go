package store

import (
	"sync"
	"time"
)

// All tenants share one fdatasync, which writes whatever anyone has appended. So while one tenant is
// making small syncs, the others write in bursts, sync those themselves, and leave gaps between them.
const (
	// BurstBytes is the most that a tenant may then leave unsynced.
	BurstBytes = 1 << 20
	// burstPause is the gap after a burst, as a multiple of the time that its sync took.
	burstPause = 4
	// A sync of less than smallSyncBytes has others give way for YieldPeriod.
	smallSyncBytes = 256 << 10
	YieldPeriod    = 250 * time.Millisecond
)

// fairness shares the journal between tenants.
type fairness struct {
	bursting sync.Mutex

	mu     sync.Mutex
	recent [2]smallSync // the last small sync, and the last one by a different tenant
}

type smallSync struct {
	by *Account
	at time.Time
}

func (f *fairness) noteSync(a *Account) {
	if a.unsynced.Swap(0) >= smallSyncBytes {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.recent[0].by != a {
		f.recent[1] = f.recent[0]
	}
	f.recent[0] = smallSync{a, time.Now()}
}

func (f *fairness) othersAreSyncing(a *Account) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	last := f.recent[0]
	if last.by == a {
		last = f.recent[1]
	}
	return last.by != nil && time.Since(last.at) < YieldPeriod
}

// GiveWay ends a tenant's burst, if it has written one and others are syncing. The caller holds no lock.
func (a *Account) GiveWay() {
	f := &a.store.fairness
	if a.unsynced.Load() < BurstBytes || !f.othersAreSyncing(a) {
		return
	}
	f.bursting.Lock()
	defer f.bursting.Unlock()
	if a.unsynced.Load() >= BurstBytes { // Another of the tenant's writers may have just synced.
		began := time.Now()
		_ = a.store.journal.SyncAll() // A failure is permanent, so the write itself will report it.
		time.Sleep(min(burstPause*time.Since(began), YieldPeriod))
		a.unsynced.Store(0)
	}
}
