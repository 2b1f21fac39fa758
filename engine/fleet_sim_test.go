package engine_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

var (
	fleetSeeds     = flag.Int("fleet-seeds", 12, "how many histories of a fleet to try")
	firstFleetSeed = flag.Int("first-fleet-seed", 0, "the first of those")
)

const (
	// One tenant is written to while it moves. Another is made and removed on any cluster meanwhile.
	simTenant, contestedTenant = "acme", "contested"
	// A move takes about this long from its request to its end in the directory, and this many of its steps.
	timeOfAMove, stepsOfAMove = 60 * time.Millisecond, 160
	// simTimeout is far longer than the faults of one move can last.
	simTimeout = 5 * time.Minute
)

// fleetSim is three clusters with real engines and fleets, on simulated disks, buckets and networks, with a fake clock.
// The seed chooses the moves and the faults. It does not choose how goroutines interleave.
type fleetSim struct {
	ctx      context.Context
	rng      *rand.Rand
	clusters []*simCluster // The first holds the directory.
	network  *simNetwork
	token    string
	ledger   ledger

	steps   atomic.Int64
	fault   atomic.Pointer[simFault]
	mending atomic.Int64 // counts the faults that have struck and have not passed

	writing              context.Context
	moving, mountMayFail atomic.Bool
	draining             atomic.Pointer[simLife] // the server whose drain began, until it has joined again
	mountAcks            atomic.Int64
	background           sync.WaitGroup

	log      *slog.Logger
	mu       sync.Mutex
	story    strings.Builder
	failures []error
	events   map[string]int
}

// Each history moves a tenant a few times under writes, with faults at random steps. No acknowledged write may be lost,
// no tenant may have two servers, every move must end, and nothing may be left behind.
func TestFleetHistories(t *testing.T) {
	var mu sync.Mutex
	events := map[string]int{}
	t.Cleanup(func() { t.Log(events) })
	for seed := *firstFleetSeed; seed < *firstFleetSeed+*fleetSeeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			s := simulateFleet(t, uint64(seed), nil, (*fleetSim).randomHistory)
			require.NoError(t, errors.Join(s.failures...), s.story.String())
			mu.Lock()
			defer mu.Unlock()
			for event, n := range s.events {
				events[event] += n
			}
		})
	}
}

func TestAMountWritesThroughAMoveThereAndBack(t *testing.T) {
	s := simulateFleet(t, 0, nil, func(s *fleetSim) {
		for _, to := range []string{"b", "c", "a"} {
			s.move(to, 0)
			before := s.mountAcks.Load()
			s.until("the mount does not write on "+to, func() bool { return s.mountAcks.Load() > before })
		}
	})
	require.NoError(t, errors.Join(s.failures...), s.story.String())
}

func TestTheFleetsSimulationNoticesALostWrite(t *testing.T) {
	lying := func(site *engine.Site) { site.IgnoresSyncs = true }
	s := simulateFleet(t, 0, lying, func(s *fleetSim) {
		s.mountMayFail.Store(true)
		time.Sleep(100 * time.Millisecond)
		s.clusters[0].site.SetOffline(true)
		time.Sleep(100 * time.Millisecond)
		s.losePower(s.clusters[0], 0, 0, time.Second, func() { s.clusters[0].site.SetOffline(false) })
	})
	require.ErrorContains(t, errors.Join(s.failures...), "which a acknowledged, is lost")
}

func TestTheFleetsSimulationNoticesTwoWriters(t *testing.T) {
	s := simulateFleet(t, 0, nil, func(s *fleetSim) {
		source := s.clusters[0]
		rewind := source.site.BackUpBucket()
		s.move("b", 0)
		s.awaitCalm()
		s.losePower(source, 0, 0, time.Second, func() {
			rewind()
			source.site.LoseDisk()
		})
	})
	require.ErrorContains(t, errors.Join(s.failures...), "a and b both serve acme")
}

// simulateFleet runs a history under writes, and then checks its outcome. Adjust may be nil.
func simulateFleet(t *testing.T, seed uint64, adjust func(*engine.Site), history func(*fleetSim)) *fleetSim {
	s := &fleetSim{rng: rand.New(rand.NewPCG(seed, 25)), events: map[string]int{}}
	s.log = slog.New(slog.NewTextHandler(s, nil))
	s.network = &simNetwork{step: s.step, blocked: map[[2]string]bool{}}
	synctest.Test(t, func(*testing.T) {
		var stop, stopWriting context.CancelFunc
		s.ctx, stop = context.WithCancel(context.Background())
		defer stop()
		s.writing, stopWriting = context.WithCancel(s.ctx)
		for _, name := range []string{"a", "b", "c"} {
			s.clusters = append(s.clusters, &simCluster{name: name, site: engine.NewSite()})
		}
		for _, c := range s.clusters {
			if adjust != nil {
				adjust(c.site)
			}
			s.start(c)
		}
		s.setUp()
		var writers sync.WaitGroup
		writers.Go((&simWriter{fleetSim: s, rng: rand.New(rand.NewPCG(seed, 1)), disk: "direct"}).writeDirectly)
		writers.Go((&simWriter{fleetSim: s, rng: rand.New(rand.NewPCG(seed, 2)), disk: "mounted"}).writeThroughMount)

		history(s)

		s.awaitCalm()
		stopWriting()
		writers.Wait()
		s.verify()
		stop()
		for _, c := range s.clusters {
			c.life.Load().close()
		}
		s.background.Wait()
		s.network.serving.Wait()
		time.Sleep(simTimeout) // This outlasts the timers of calls that were given up.
	})
	return s
}

// setUp makes the tenant on the first cluster, with one disk that grew from an image, and then joins the clusters.
func (s *fleetSim) setUp() {
	first := s.clusters[0].up()
	e, image := first.engine, engine.Ref{Disk: "base", Checkpoint: "1"}
	withFile := engine.CreateOptions{Fill: func(files *engine.Files) error {
		file, _, err := files.Create(engine.Root, simFile, engine.Spec{Mode: 0o644})
		if err != nil {
			return err
		}
		return file.Write(slotContent("base", 0), 0, engine.WriteOptions{})
	}}
	must(e.Create(s.ctx, image.Disk, withFile))
	must(e.Checkpoint(s.ctx, image.Disk, engine.CheckpointOptions{Name: image.Checkpoint}))
	must(0, e.Share(s.ctx, image, true))
	must(e.CreateTenant(s.ctx, simTenant, engine.TenantOptions{}))
	tenant := must(e.In(simTenant))
	must(tenant.BranchWith(s.ctx, image, engine.BranchOptions{Image: true}, "direct"))
	must(tenant.Create(s.ctx, "mounted", withFile))
	_, token, err := tenant.CreateToken(s.ctx, engine.TokenOptions{})
	s.token = must(token, err)
	for _, c := range s.clusters {
		must(first.fleet.AddCluster(s.ctx, addRequest(c)))
	}
	s.until("the clusters have not joined", func() bool {
		return !slices.ContainsFunc(s.clusters, func(c *simCluster) bool { return len(c.up().fleet.Others()) < 2 })
	})
}

func addRequest(c *simCluster) *coppicev1.AddClusterRequest {
	return &coppicev1.AddClusterRequest{Name: c.name, Urls: []string{"http://" + c.name}}
}

func (s *fleetSim) randomHistory() {
	for range 2 + s.rng.IntN(2) {
		from := s.server()
		if from == nil {
			return
		}
		others := slices.DeleteFunc(slices.Clone(s.clusters), func(c *simCluster) bool { return c == from.cluster })
		s.armFaults(s.rng.IntN(4), stepsOfAMove)
		switch kind := s.rng.IntN(10); {
		case kind == 0 && from.cluster != s.clusters[0]:
			s.drain(from.cluster)
		case kind == 1:
			s.contestName()
		case kind < 4:
			s.move(others[s.rng.IntN(2)].name, 1+time.Duration(s.rng.Int64N(int64(timeOfAMove))))
		default:
			s.move(others[s.rng.IntN(2)].name, 0)
		}
		s.awaitCalm()
	}
}

// ask repeats a request to any running cluster while it fails for a reason that passes, and returns its last error.
func (s *fleetSim) ask(request func(*simLife) error) (err error) {
	s.until("a request is not answered", func() bool {
		l := s.clusters[s.rng.IntN(len(s.clusters))].up()
		if l == nil {
			return false
		}
		if _, isMember := l.fleet.Self(); !isMember {
			return false
		}
		err = request(l)
		passing := []error{engine.ErrUnavailable, engine.ErrBucket, engine.ErrBusy, context.DeadlineExceeded}
		return l.isAlive() && !slices.ContainsFunc(passing, func(kind error) bool { return errors.Is(err, kind) })
	})
	return err
}

// move begins a move, and tries to abandon it after a while unless that is zero.
func (s *fleetSim) move(to string, abandonAfter time.Duration) {
	s.logf("move to %s", to)
	s.moving.Store(true)
	s.expect(s.ask(func(l *simLife) error {
		_, err := l.fleet.MoveTenant(s.ctx, &coppicev1.MoveTenantRequest{Tenant: simTenant, Cluster: to})
		return err
	}))
	if abandonAfter > 0 {
		time.Sleep(abandonAfter)
		s.logf("abandon it: %v", s.ask(func(l *simLife) error {
			_, err := l.fleet.AbandonMove(s.ctx, &coppicev1.AbandonMoveRequest{Tenant: simTenant})
			return err
		}))
	}
	var move *coppicev1.TenantMove
	s.until("the move does not end", func() bool {
		s.expect(s.ask(func(l *simLife) error {
			response, err := l.fleet.GetMove(s.ctx, &coppicev1.GetMoveRequest{Tenant: simTenant})
			move = response.GetMove()
			return err
		}))
		return move.GetStage() == "done" || move.GetStage() == "abandoned"
	})
	s.logf("the move has ended: %v", move)
	s.count("move " + move.GetStage())
	s.awaitCalm()
	wanted := map[string]string{"done": to, "abandoned": move.GetFrom()}[move.GetStage()]
	if l := s.server(); l != nil && (l.cluster.name != wanted || abandonAfter == 0 && wanted != to) {
		s.fail(fmt.Errorf("the tenant is on %s after the move %v", l.cluster.name, move))
	}
}

// drain removes the tenant's cluster from the fleet, and adds it again.
func (s *fleetSim) drain(c *simCluster) {
	s.logf("drain %s", c.name)
	s.count("drain")
	s.moving.Store(true)
	s.draining.Store(c.life.Load())
	defer s.draining.Store(nil)
	err := s.ask(func(l *simLife) error {
		_, err := l.fleet.RemoveCluster(s.ctx, &coppicev1.RemoveClusterRequest{Name: c.name})
		return err
	})
	if !errors.Is(err, engine.ErrNotFound) { // An attempt that seemed to fail may have done it.
		s.expect(err)
	}
	s.until("the drain does not end", func() bool {
		l := c.up()
		if l == nil {
			return false
		}
		_, isMember := l.fleet.Self()
		return !isMember
	})
	if l := c.up(); l != nil && l.engine.WhereIsTenant(simTenant).Tenant != "" {
		s.fail(fmt.Errorf("%s has left with the tenant", c.name))
	}
	s.armFaults(s.rng.IntN(2), stepsOfAMove/4)
	s.until("the cluster cannot join again", func() bool {
		return s.ask(func(l *simLife) error {
			_, err := l.fleet.AddCluster(s.ctx, addRequest(c))
			return err
		}) == nil
	})
	s.awaitCalm()
}

// contestName has every cluster make and remove one tenant at once. Each step checks that no two have it.
func (s *fleetSim) contestName() {
	s.logf("contest a name")
	s.count("contest")
	var contestants sync.WaitGroup
	for _, c := range s.clusters {
		contestants.Go(func() {
			for round := range 3 {
				l := c.up()
				if l == nil {
					time.Sleep(time.Second)
					continue
				}
				_, err := l.fleet.CreateTenant(s.ctx,
					&coppicev1.CreateTenantRequest{Name: contestedTenant, Cluster: c.name})
				s.logf("%s makes it: %v", c.name, err)
				if err == nil && round < 2 {
					_, err = l.fleet.RemoveTenant(s.ctx, &coppicev1.RemoveTenantRequest{Name: contestedTenant})
					s.logf("%s removes it: %v", c.name, err)
				}
			}
		})
	}
	contestants.Wait()
}

// awaitCalm lets no more faults strike, and waits until those that have are over.
func (s *fleetSim) awaitCalm() {
	s.until("the faults do not pass", func() bool {
		s.fault.Store(nil)
		synctest.Wait() // A fault may be striking.
		return s.mending.Load() == 0
	})
	s.moving.Store(false)
}

// server returns the running server of the tenant, once there is one.
func (s *fleetSim) server() (found *simLife) {
	s.until("nobody serves the tenant", func() bool {
		for _, c := range s.clusters {
			if l := c.up(); l != nil && l.engine.WhereIsTenant(simTenant).Here {
				found = l
			}
		}
		return found != nil
	})
	return found
}

func (s *fleetSim) verify() {
	s.checkOneServer(simTenant)
	s.checkOneServer(contestedTenant)
	server := s.server()
	if s.hasFailed() {
		return
	}
	s.expect(s.ledger.verify(s.ctx, must(server.engine.Authenticate(s.token, ""))))
	s.events["acknowledged writes"] = s.ledger.count()
	for _, c := range s.clusters {
		l := c.up()
		s.until(c.name+" has something left of a move", func() bool {
			return len(l.engine.Moves()) == 0 && engine.Leftovers(l.engine) == 0 &&
				(l == server || l.engine.WhereIsTenant(simTenant).Tenant == "") &&
				len(must(l.fleet.GetFleet(s.ctx, nil)).GetMoves()) == 0
		})
		if found, _, err := s.authenticateThrough(s.ctx, l); found != server {
			s.fail(fmt.Errorf("%s does not find the tenant: %w", c.name, err))
		}
		if report := must(l.engine.Check(s.ctx, engine.CheckOptions{})); len(report.Damage) > 0 {
			s.fail(fmt.Errorf("%s is damaged: %v", c.name, report.Damage))
		}
	}
}

// until polls for a condition.
func (s *fleetSim) until(problem string, done func() bool) {
	deadline := time.Now().Add(simTimeout)
	for pause := 10 * time.Millisecond; !done(); pause = min(2*pause, 2*time.Second) {
		if time.Now().After(deadline) {
			s.fail(errors.New(problem))
			return
		}
		time.Sleep(pause)
	}
}

func (s *fleetSim) clusterNamed(name string) *simCluster {
	for _, c := range s.clusters {
		if c.name == name {
			return c
		}
	}
	return &simCluster{} // It is never up.
}

func (s *fleetSim) expect(err error) {
	if err != nil {
		s.fail(err)
	}
}

// fail keeps the first few failures.
func (s *fleetSim) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.failures) < 3 {
		s.failures = append(s.failures, err)
		fmt.Fprintln(&s.story, "FAILURE:", err)
	}
}

func (s *fleetSim) hasFailed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.failures) > 0
}

func (s *fleetSim) count(event string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events[event]++
}

func (s *fleetSim) logf(format string, args ...any) {
	s.log.Info(fmt.Sprintf(format, args...), "step", s.steps.Load())
}

// Write adds to the story, which a failure prints.
func (s *fleetSim) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.story.Write(line)
}
