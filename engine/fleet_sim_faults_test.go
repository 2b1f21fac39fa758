package engine_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/internal/server/fleet"
)

// A step is a write between two clusters, or to a bucket. A fault strikes at a step that the seed chooses.
type simFault struct {
	stepsLeft atomic.Int64
	// fromSeal counts only the steps at which the tenant is sealed, since that is where most could go wrong.
	fromSeal bool
	strike   func()
	next     *simFault
}

// step checks that no tenant has two servers, and lets any fault that is due strike.
func (s *fleetSim) step() {
	s.checkOneServer(simTenant)
	s.checkOneServer(contestedTenant)
	s.steps.Add(1)
	fault := s.fault.Load()
	if fault == nil || fault.fromSeal && !s.isSealed() {
		return
	}
	if fault.stepsLeft.Add(-1) == 0 {
		fault.strike()
		s.fault.CompareAndSwap(fault, fault.next)
	}
}

func (s *fleetSim) isSealed() bool {
	return slices.ContainsFunc(s.clusters, func(c *simCluster) bool {
		l := c.up()
		return l != nil && l.engine.WhereIsTenant(simTenant).MovedTo != ""
	})
}

func (s *fleetSim) checkOneServer(tenant string) {
	var first *simLife
	for _, c := range s.clusters {
		l := c.up()
		if l == nil || !l.engine.WhereIsTenant(tenant).Here {
			continue
		}
		// The first is asked again, since the tenant may have moved between the two questions.
		if first != nil && first.engine.WhereIsTenant(tenant).Here && first.isAlive() && l.isAlive() {
			s.fail(fmt.Errorf("%s and %s both serve %s", first.cluster.name, c.name, tenant))
		}
		first = l
	}
}

// armFaults has some faults strike one after another, the first of them within the given number of steps.
func (s *fleetSim) armFaults(count, within int) {
	var first *simFault
	for last := &first; count > 0; count-- {
		fault := &simFault{fromSeal: s.rng.IntN(3) == 0, strike: s.chooseFault()}
		if fault.fromSeal {
			within = stepsOfAMove / 5
		}
		fault.stepsLeft.Store(1 + s.rng.Int64N(int64(within)))
		*last, last, within = fault, &fault.next, stepsOfAMove/2
	}
	s.fault.Store(first)
}

func (s *fleetSim) chooseFault() (strike func()) {
	i := s.rng.IntN(len(s.clusters))
	c, other := s.clusters[i], s.clusters[(i+1+s.rng.IntN(len(s.clusters)-1))%len(s.clusters)]
	duration := time.Duration(1+s.rng.IntN(1<<s.rng.IntN(14))) * time.Millisecond
	unsynced, seed, bothWays := 50*s.rng.IntN(3), s.rng.Uint64(), s.rng.IntN(2) == 0
	switch kind := s.rng.IntN(10); {
	case kind < 4:
		return func() { s.losePower(c, unsynced, seed, duration, nil) }
	case kind < 7:
		return func() { s.losePower(c, 0, seed, duration, func() { s.loseDisk(c) }) }
	case kind < 9:
		return func() {
			s.cutFor(duration, "the way from "+c.name+" to "+other.name, func(cut bool) {
				s.network.block(c.name, other.name, cut)
				s.network.block(other.name, c.name, cut && bothWays)
			})
		}
	}
	return func() { s.cutFor(duration, "the bucket of "+c.name, c.site.SetOffline) }
}

func (s *fleetSim) cutFor(duration time.Duration, what string, cut func(bool)) {
	s.logf("%s is cut for %v", what, duration)
	s.mountMayFail.Store(true) // Its lease may run out while it cannot find its route.
	s.count("partition")
	cut(true)
	s.mending.Add(1)
	s.background.Go(func() {
		defer s.mending.Add(-1)
		time.Sleep(duration)
		cut(false)
	})
}

// losePower stops a cluster at this very step, and starts it again after a while. Meanwhile may be nil.
func (s *fleetSim) losePower(c *simCluster, unsynced int, seed uint64, outage time.Duration, meanwhile func()) {
	l := c.up()
	if l == nil {
		return
	}
	s.logf("%s loses power for %v, with the moves %v", c.name, outage, l.engine.Moves())
	for _, move := range l.engine.Moves() {
		s.count("power loss while " + string(move.Stage))
	}
	if outage > 4*time.Second {
		s.mountMayFail.Store(true)
	}
	l.die()
	c.site.Unplug(unsynced, seed)
	s.mending.Add(1)
	s.background.Go(func() {
		defer s.mending.Add(-1)
		s.background.Go(l.close)
		if meanwhile != nil {
			meanwhile()
		}
		time.Sleep(outage)
		s.start(c)
	})
}

func (s *fleetSim) loseDisk(c *simCluster) {
	s.logf("%s loses its disk", c.name)
	s.count("restore")
	s.mountMayFail.Store(true)
	s.ledger.excuse(c)
	c.site.LoseDisk()
}

func (l *simLife) close() {
	_ = l.engine.Close() // It may have no bucket.
	l.fleet.Close()
}

// start runs a server, once its bucket lets it.
func (s *fleetSim) start(c *simCluster) {
	l := &simLife{cluster: c}
	l.alive, l.die = context.WithCancel(s.ctx)
	for tries := 0; ; tries++ {
		var err error
		if l.engine, err = c.site.Open(s.step); err == nil {
			break
		}
		if tries == 30 {
			s.fail(fmt.Errorf("%s does not start: %w", c.name, err))
			return
		}
		time.Sleep(time.Second)
	}
	l.fleet = must(fleet.Start(l.engine, fleet.Options{
		Log: s.log.With("cluster", c.name),
		Dial: func(_ context.Context, to fleet.Cluster) (net.Conn, error) {
			other := s.clusterNamed(to.Name).up()
			return s.network.connect(l.alive, c.name, other, func(conn net.Conn) { other.fleet.ServeConn(conn) })
		},
	}))
	s.logf("%s is up, with the moves %v", c.name, l.engine.Moves())
	c.life.Store(l)
}
