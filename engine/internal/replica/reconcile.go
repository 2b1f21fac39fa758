package replica

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/tracker"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/internal/errs"
)

// Add and Remove only record the wanted membership in the member list. The leader's reconciler then moves toward it one
// step at a time, so a later leader finishes what an earlier one began.

const (
	reconcileInterval = 100 * time.Millisecond
	// upWindow is how lately a member must have answered to count as up.
	upWindow = electionTicks * tick
)

// Status is what a node knows of its cluster.
type Status struct {
	Leader  string
	Term    uint64
	Members []MemberStatus
}

// MemberStatus describes one member. Only the leader knows Up and Behind.
type MemberStatus struct {
	*Member
	Up bool
	// Behind is the bytes of the journal that it lacks.
	Behind int64
}

func (g *Group) status() Status {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := Status{Leader: g.members.withID(g.leader).GetName(), Term: g.hard.GetTerm()}
	for _, m := range g.members {
		status := MemberStatus{Member: m, Up: g.isUp(m)}
		if g.term != nil {
			status.Behind = g.log.last.End - g.log.at(max(g.match(m), g.log.baseIndex())).End + g.lacksWaiting(m)
		}
		s.Members = append(s.Members, status)
	}
	slices.SortStableFunc(s.Members, func(a, b MemberStatus) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return s
}

// isUp reports whether a member has been heard from lately. The caller holds mu.
func (g *Group) isUp(m *Member) bool {
	p := g.peers[m.GetId()]
	return m.GetId() == g.id || p != nil && time.Since(p.heard) < upWindow
}

// match returns the index of the last batch that a member is known to have stored. The caller holds mu.
func (g *Group) match(m *Member) (index uint64) {
	g.raft.WithProgress(func(id uint64, _ raft.ProgressType, progress tracker.Progress) {
		if id == m.GetId() {
			index = progress.Match
		}
	})
	return index
}

// membersEdit returns the next member list, or nil for no change. It runs under mu, and may also change the settings.
type membersEdit func(memberList, *Settings) (memberList, error)

// change returns once an edit is committed.
func (t *Term) change(ctx context.Context, edit membersEdit) error {
	select {
	case t.changing <- struct{}{}:
		defer func() { <-t.changing }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	t.mu.Lock()
	before, settings := t.members, cmp.Or(proto.CloneOf(t.Settings()), &Settings{})
	after, err := edit(before, settings)
	if t.log.lastNote(t.log.last.Index) > t.applied {
		// Raft would ignore a second change, but followers would apply it.
		err = errs.New(errs.ErrBusy, "the cluster's last change of members has yet to take effect")
	}
	err = cmp.Or(t.err, err)
	t.mu.Unlock()
	if err != nil || after == nil {
		return err
	}
	note, err := encodeChange(before, after, settings)
	if err == nil {
		err = t.journal.SyncNote(note)
	}
	if err == nil && !after.joint() && !slices.Equal(before, after) {
		t.node.opts.Log.Info("the cluster has changed", "voters", after.where((*Member).GetVotes).String(),
			"members", len(after))
	}
	return err
}

// request is like change, but first waits for any joint consensus to end. It is for an administrator's requests.
func (t *Term) request(ctx context.Context, edit membersEdit) error {
	for {
		var joint bool
		err := t.change(ctx, func(members memberList, settings *Settings) (memberList, error) {
			joint = members.joint()
			if joint {
				return nil, nil
			}
			return edit(members, settings)
		})
		if err != nil || !joint || !sleep(ctx, reconcileInterval) {
			return cmp.Or(err, ctx.Err())
		}
	}
}

// Add makes the node at an address a member. It takes the place of any of its name that is down.
func (t *Term) Add(ctx context.Context, name, address string) error {
	hello, err := t.node.greet(ctx, address)
	switch {
	case err != nil:
		return errs.New(errs.ErrInvalid, "node %s must be running at %s first: %v", name, address, err)
	case hello.GetName() != name:
		return errs.New(errs.ErrInvalid, "the node at %s is named %q, not %q", address, hello.GetName(), name)
	case hello.newestFormat() < t.Settings().StoreFormat():
		return errs.New(errs.ErrInvalid, "node %s runs a release that cannot read this cluster's format; upgrade "+
			"it first", name)
	case hello.GetCluster() == nil || hello.GetBase() == nil:
		return errs.New(errs.ErrBusy, "node %s has not found this cluster yet; check its --peers, and its log", name)
	case hello.GetCluster().GetId() != t.cluster.GetId():
		return errs.New(errs.ErrInvalid, "node %s at %s has the data directory of another cluster", name, address)
	}
	joiner := &Member{Id: hello.GetId(), Name: name, Zone: hello.GetZone(), Address: address}
	return t.request(ctx, func(members memberList, _ *Settings) (memberList, error) { return t.admit(members, joiner) })
}

func (t *Term) admit(members memberList, joiner *Member) (memberList, error) {
	known, sameName := members.withID(joiner.GetId()), members.named(joiner.GetName())
	if sameName != nil && sameName.GetAddress() != joiner.GetAddress() && t.isUp(sameName) {
		return nil, errs.New(errs.ErrExists, "a node named %q is already up at %s", joiner.GetName(),
			sameName.GetAddress())
	}
	after := members.edited(func(m *Member) {
		if m.GetId() == joiner.GetId() {
			m.Address, m.Leaving = joiner.GetAddress(), false
		} else if m.GetName() == joiner.GetName() {
			m.Leaving = true
		}
	})
	if known == nil {
		after = append(after, joiner)
	}
	staying := after.staying()
	switch voters := staying.bestVoters(t.isUp); {
	case len(after) > maxMembers:
		return nil, errs.New(errs.ErrTooLarge, "a cluster has at most %d nodes, spares included; remove one first",
			maxMembers)
	case voters == nil || len(staying) == 5 && len(voters) < 5:
		return nil, staying.checkVoters()
	}
	return after, nil
}

// Remove has a member leave, if the rest make a cluster.
func (t *Term) Remove(ctx context.Context, name string) error {
	return t.request(ctx, func(members memberList, _ *Settings) (memberList, error) {
		if members.first(func(m *Member) bool { return m.GetName() == name }) == nil {
			return nil, errs.New(errs.ErrNotFound, "the cluster has no node %.80q", name)
		}
		after := members.edited(func(m *Member) { m.Leaving = m.GetLeaving() || m.GetName() == name })
		voters := after.staying().bestVoters(t.isUp)
		if voters == nil {
			return nil, errs.New(errs.ErrInvalid, "the rest (%v) are not 3 nodes in different zones; add node %s's "+
				"successor first",
				after.staying(), name)
		}
		if len(voters.where(t.isUp)) <= len(voters)/2 {
			return nil, errs.New(errs.ErrBusy, "without node %s, most of the rest (%v) would be down", name, voters)
		}
		return after, nil
	})
}

// reconcileMembers runs for as long as the term lasts.
func (t *Term) reconcileMembers() {
	var target uint64 // A learner that has this batch has caught up.
	for round := 1; sleep(t.ended, reconcileInterval); round++ {
		// After a failure, the next round tries again.
		_ = t.change(t.ended, func(members memberList, _ *Settings) (memberList, error) {
			defer func() { target = t.applied }()
			return t.nextStep(members, max(target, t.opening.Index)), nil
		})
		if round%10 == 0 && !t.isJoint() { // These would wait for joint consensus to end, which only this loop can do.
			t.replaceWiped()
			t.raiseFormat()
		}
	}
}

func (t *Term) isJoint() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.members.joint()
}

// nextStep returns the next member list on the way to the wanted one, or nil if there is nothing to do yet.
func (t *Term) nextStep(members memberList, target uint64) memberList {
	if members.joint() {
		return members.edited(func(m *Member) { m.Voted = false })
	}
	// Members go one at a time. A node of release 1 would take a change of several for the start of joint consensus.
	if gone := members.first(func(m *Member) bool { return m.GetLeaving() && !m.GetVotes() }); gone != nil {
		return members.where(func(m *Member) bool { return m != gone })
	}
	var able memberList
	for _, m := range members.staying() {
		if t.isUp(m) && t.lacksWaiting(m) > 0 {
			return nil // The voters that would go may have the only other copies of what this member is fetching.
		}
		if m.GetVotes() || t.isUp(m) && t.match(m) >= target && t.hasAskedAboutWaiting(m) {
			able = append(able, m)
		} else if t.isUp(m) {
			return nil // This member is catching up, and is worth waiting for.
		}
	}
	voters := able.bestVoters(t.isUp)
	switch {
	case len(voters.where(t.isUp)) <= len(voters)/2, slices.Equal(voters, members.where((*Member).GetVotes)):
		return nil
	case voters.withID(t.id) == nil:
		signal(t.retiring)
		return nil
	}
	return members.edited(func(m *Member) { m.Voted, m.Votes = m.GetVotes(), voters.withID(m.GetId()) != nil })
}

// replaceWiped looks for members that have come back at their own address under a new id. The call itself tells one
// that has lost its way where its cluster is.
func (t *Term) replaceWiped() {
	t.mu.Lock()
	down := t.members.staying().where(func(m *Member) bool { return !t.isUp(m) })
	t.mu.Unlock()
	for i, answer := range t.node.greetAll(t.ended, down) {
		if m := down[i]; answer.GetName() == m.GetName() && answer.GetId() != m.GetId() && answer.GetBase() != nil {
			if err := t.Add(t.ended, m.GetName(), m.GetAddress()); err != nil && t.ended.Err() == nil {
				t.node.warn("a node has come back without its data, and could not be added again", "node", m.GetName(),
					"error", err)
			}
		}
	}
}
