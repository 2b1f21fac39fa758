package remote

import (
	"sync"

	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// demands combines the server's demands that have not been met, so that taking one in never waits.
type demands struct {
	arrived chan struct{}

	mu     sync.Mutex
	drain  uint64
	recall bool
}

func (d *demands) add(demand *wire.Demand) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.drain, d.recall = max(d.drain, demand.GetDrain()), d.recall || demand.GetRecall()
	signal(d.arrived)
}

func (d *demands) take() *wire.Demand {
	d.mu.Lock()
	defer d.mu.Unlock()
	demand := &wire.Demand{Drain: d.drain, Recall: d.recall}
	d.recall = false
	return demand
}
