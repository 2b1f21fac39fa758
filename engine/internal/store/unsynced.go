package store

import (
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
)

// A sync must write whatever anyone has appended. So the unsynced bytes are bounded by the time that they would take to
// sync, at the speed that the last syncs have shown.

// syncBudget says after how much of that time a background sync starts, and after how much writers wait for it.
type syncBudget struct{ start, wait time.Duration }

var (
	// tightBudget holds while callers are syncing.
	tightBudget = syncBudget{start: time.Millisecond, wait: 8 * time.Millisecond}
	looseBudget = syncBudget{start: 16 * time.Millisecond, wait: 128 * time.Millisecond}
)

const (
	// syncingPeriod is how long after a caller's sync another is expected.
	syncingPeriod = 250 * time.Millisecond
	// Writers may always run ahead by waitLatencies times a sync's fixed cost. A distant disk or replica would
	// otherwise spend most of its time on that cost.
	waitLatencies = 24
	// A sync of fewer bytes than this shows the fixed cost, and a larger one shows the speed.
	minSyncBytes = 256 << 10
	// These keep the bounds sensible after a wild measurement.
	minWaitBytes, maxWaitBytes = 4 << 20, 256 << 20
	// assumedSyncSpeed is in bytes a second, and holds until there are measurements.
	assumedSyncSpeed = 512 << 20
)

// syncMeter measures syncs, and remembers when a caller last waited for one.
type syncMeter struct {
	speed    atomic.Int64 // in bytes a second
	latency  atomic.Int64 // the fixed cost, as a time.Duration
	lastSync atomic.Pointer[time.Time]
}

func (m *syncMeter) init() { m.speed.Store(assumedSyncSpeed) }

// observe moves an estimate an eighth of the way to what one sync has shown, or to twice its value if that is less. A
// sync that joins another near its end looks far faster than the disk is.
func (m *syncMeter) observe(bytes int64, took time.Duration) {
	approach := func(estimate *atomic.Int64, seen int64) {
		was := estimate.Load()
		estimate.Store(was + (min(seen, 2*was)-was)/8)
	}
	switch {
	case bytes <= 0 || took <= 0:
	case bytes >= minSyncBytes:
		approach(&m.speed, int64(float64(bytes)/took.Seconds()))
	case m.latency.Load() == 0:
		m.latency.Store(int64(took))
	default:
		approach(&m.latency, int64(took))
	}
}

func (m *syncMeter) noteCallersSync() { m.lastSync.Store(new(time.Now())) }

func (m *syncMeter) callersAreSyncing() bool {
	last := m.lastSync.Load()
	return last != nil && time.Since(*last) < syncingPeriod
}

// limits returns the unsynced bytes at which a background sync starts, and those at which writers wait.
func (m *syncMeter) limits() (start, wait int64) {
	budget := looseBudget
	if m.callersAreSyncing() {
		budget = tightBudget
	}
	bytesIn := func(d time.Duration) int64 { return int64(float64(m.speed.Load()) * d.Seconds()) }
	wait = bytesIn(budget.wait + waitLatencies*time.Duration(m.latency.Load()))
	wait = min(max(wait, minWaitBytes), maxWaitBytes)
	return min(max(bytesIn(budget.start), minSyncBytes), wait/2), wait
}

// limitUnsynced starts a sync if one is due, and waits for it if it is overdue.
func (s *Store) limitUnsynced() error {
	unsynced := s.journal.Unsynced()
	if unsynced < minSyncBytes {
		return nil
	}
	start, wait := s.syncs.limits()
	if unsynced > wait {
		return s.journal.SyncAll()
	}
	if unsynced > start {
		lifetime.Wake(s.backlog.wantSync)
	}
	return nil
}

// synced returns the place up to which the journal is durable, or about that while it is being written.
func (s *Store) synced() int64 { return s.journal.Written() - s.journal.Unsynced() }

// awaitSync returns when a background sync is due, or false once the store is closing. It ignores wake-ups that the
// last sync has already answered.
func (s *Store) awaitSync(tick <-chan time.Time) bool {
	for {
		select {
		case <-tick:
			return true
		case <-s.backlog.wantSync:
			if start, _ := s.syncs.limits(); s.journal.Unsynced() > start {
				return true
			}
		case <-s.life.Done():
			return false
		}
	}
}

// measureSync runs a sync, and learns from it if it wrote anything.
func (s *Store) measureSync(sync func() error) error {
	before, began := s.synced(), time.Now()
	err := sync()
	s.syncs.observe(s.synced()-before, time.Since(began))
	return err
}
