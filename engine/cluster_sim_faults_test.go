package engine

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stretchr/testify/require"
)

// injectFaults keeps to a timetable, and gives each fault its own generator. So a fault that takes longer in one run,
// or draws more numbers, does not change the later ones.
func (s *Simulation) injectFaults(ctx context.Context) {
	next := time.Now()
	for round := uint64(0); ctx.Err() == nil; round++ {
		rng := rand.New(rand.NewPCG(s.seed, round))
		next = next.Add(time.Duration(rng.Int64N(int64(2500 * time.Millisecond))))
		s.injectFault(rng)
		time.Sleep(time.Until(next))
	}
}

func (s *Simulation) note(what string, n *simNode) {
	_, _ = fmt.Fprintf(&s.log, "time=%s --- %s %s\n", time.Now().Format(time.RFC3339Nano), what, n.Name)
}

// injectFault picks on the leader two times out of three.
func (s *Simulation) injectFault(rng *rand.Rand) {
	n, other := s.nodes[rng.IntN(len(s.nodes))], s.nodes[rng.IntN(len(s.nodes))]
	if leader, _ := s.leading(); rng.IntN(3) > 0 && leader != nil {
		n = leader
	}
	r := n.running()
	switch kind := rng.IntN(22); {
	case kind < 2:
		s.note("isolate", n)
		s.heal()
		s.isolate([]*simNode{n, other}[:1+kind]...)
	case kind == 2:
		s.note("cut one way from", n)
		s.wires.locked(func() { s.wires.cut[[2]string{n.Address, other.Address}] = true })
	case kind == 3:
		s.note("worsen the network", n)
		s.wires.locked(func() { s.wires.delay, s.wires.losses = time.Millisecond<<rng.IntN(8), rng.IntN(10) })
	case kind == 4:
		s.note("toggle the bucket", n)
		s.bucketDown.Store(!s.bucketDown.Load())
	case kind == 5:
		s.note("cut all power", n)
		for _, n := range s.nodes {
			n.losePower()
		}
		s.startAll()
	case kind > 17:
		s.working.Go(func() { s.changeMembers(rng) })
	case kind > 13 || r == nil || r.dead():
		s.note("mend", n)
		s.mend()
	case kind < 8:
		s.note("pause", n)
		r.pausedUntil.Store(time.Now().Add(time.Duration(rng.Int64N(int64(4 * time.Second)))).UnixNano())
	case kind == 8:
		s.note("cut the power of", n)
		n.losePower()
	case kind == 9:
		s.note("plan to cut the power of", n)
		n.host.planTrouble(rng.IntN(300), true)
	case kind == 10:
		s.note("transfer from", n)
		if e := r.Leader().Engine; e != nil {
			_, _ = e.TransferLead(context.Background(), other.Name)
		}
	case time.Since(s.lastHurt) < 5*time.Second || !s.healthy():
		s.mend() // Only one copy may be lost at a time.
	case kind < 13:
		s.note("wipe", n)
		n.losePower()
		n.wipe()
		require.NoError(s.t, n.start())
		s.lastHurt = time.Now()
	default:
		s.note("restart and damage", n)
		s.restartDamaged(n, rng)
		s.lastHurt = time.Now()
	}
}

// restartDamaged stops a node, damages a byte that it has synced, and starts it again.
func (s *Simulation) restartDamaged(n *simNode, rng *rand.Rand) {
	r := n.running()
	n.host.cancelTrouble()
	if err := n.stop(); !r.dead() {
		require.NoError(s.t, err)
	}
	state := n.storedState()
	if from, to := state.GetBase().GetPoint().GetPlace(), state.GetSynced().GetPlace(); from < to {
		n.scribble(from + rng.Int64N(to-from))
	}
	require.NoError(s.t, n.start())
}

// changeMembers adds the node that is not a member, and then removes a voter for it to replace. The cluster may refuse
// either request, or lose its leader half way.
func (s *Simulation) changeMembers(rng *rand.Rand) {
	_, e := s.leading()
	if e == nil {
		return
	}
	ctx := context.Background()
	cluster, err := e.Cluster(ctx)
	if err != nil {
		return
	}
	var removable []*simNode
	for _, n := range s.nodes {
		member, found := findNode(cluster.Nodes, n.Name)
		if !found {
			s.note("add", n)
			_ = e.AddNode(ctx, n.Peer)
		}
		if member.Votes && (s.voters == 5 || n.zone == s.nodes[len(s.nodes)-1].zone) {
			removable = append(removable, n)
		}
	}
	if len(removable) == 0 || rng.IntN(4) == 0 {
		return
	}
	// With only the usual number of voters left, a removal would shrink five to three for good.
	cluster, err = e.Cluster(ctx)
	leaving := slices.ContainsFunc(cluster.Nodes, func(n Node) bool { return n.Leaving })
	if err != nil || leaving || len(cluster.Nodes) <= s.voters {
		return
	}
	n := removable[rng.IntN(len(removable))]
	s.note("remove", n)
	_ = e.RemoveNode(ctx, n.Name)
}

func findNode(nodes []Node, name string) (Node, bool) {
	i := slices.IndexFunc(nodes, func(n Node) bool { return n.Name == name })
	if i < 0 {
		return Node{}, false
	}
	return nodes[i], true
}

// healthy reports whether every member is up, has caught up and is staying, and as many of them vote as can.
func (s *Simulation) healthy() bool {
	_, e := s.leading()
	if e == nil {
		return false
	}
	cluster, err := e.Cluster(context.Background())
	voters := 0
	for _, n := range cluster.Nodes {
		if n.Leaving || !n.Up || n.Behind > 1<<20 {
			return false
		}
		if n.Votes {
			voters++
		}
	}
	return err == nil && (voters == 5 || voters == 3 && len(cluster.Nodes) < 5)
}

func (s *Simulation) mend() {
	s.heal()
	s.wires.locked(func() { s.wires.delay, s.wires.losses = 0, 0 })
	s.bucketDown.Store(false)
	for _, n := range s.nodes {
		n.host.cancelTrouble()
	}
	s.startAll()
}
