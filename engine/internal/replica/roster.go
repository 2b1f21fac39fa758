package replica

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/internal/errs"
)

// maxMembers allows for five voters, their spares, and those being replaced.
const maxMembers = 9

// roster is a cluster's members. It is replaced, never changed.
type roster []*Member

func (r roster) where(match func(*Member) bool) roster {
	return slices.DeleteFunc(slices.Clone(r), func(m *Member) bool { return !match(m) })
}

func (r roster) first(match func(*Member) bool) *Member {
	if i := slices.IndexFunc(r, match); i >= 0 {
		return r[i]
	}
	return nil
}

func (r roster) withID(id uint64) *Member {
	return r.first(func(m *Member) bool { return m.GetId() == id })
}

func (r roster) staying() roster { return r.where(func(m *Member) bool { return !m.GetLeaving() }) }

// named leaves out any that is leaving, whose successor may have its name.
func (r roster) named(name string) *Member {
	return r.staying().first(func(m *Member) bool { return m.GetName() == name })
}

// distinct keeps the first member at each address.
func (r roster) distinct() roster {
	return r.where(func(m *Member) bool {
		return m == r.first(func(other *Member) bool { return other.GetAddress() == m.GetAddress() })
	})
}

func (r roster) joint() bool { return r.first((*Member).GetVoted) != nil }

// edited returns a copy in which each member has been through edit.
func (r roster) edited(edit func(*Member)) (edited roster) {
	for _, m := range r {
		m = proto.CloneOf(m)
		edit(m)
		edited = append(edited, m)
	}
	return edited
}

func (r roster) String() string {
	var names []string
	for _, m := range r {
		names = append(names, fmt.Sprintf("%s in %s", m.GetName(), m.GetZone()))
	}
	return strings.Join(names, ", ")
}

func (r roster) confState() *pb.ConfState {
	state := &pb.ConfState{AutoLeave: new(false)}
	for _, m := range r {
		if m.GetVoted() {
			state.VotersOutgoing = append(state.VotersOutgoing, m.GetId())
		}
		switch {
		case m.GetVotes():
			state.Voters = append(state.Voters, m.GetId())
		case m.GetVoted():
			state.LearnersNext = append(state.LearnersNext, m.GetId())
		default:
			state.Learners = append(state.Learners, m.GetId())
		}
	}
	return state
}

// checkVoters refuses any number but 3 or 5, and a zone with a majority. So every majority spans two
// zones, and the loss of any one zone leaves a majority.
func (r roster) checkVoters() error {
	if len(r) != 3 && len(r) != 5 {
		return errs.New(errs.ErrInvalid, "a cluster is 3 or 5 nodes, and this would be %d (%v)", len(r), r)
	}
	for _, m := range r {
		if same := r.where(func(o *Member) bool { return o.GetZone() == m.GetZone() }); len(same) > len(r)/2 {
			return errs.New(errs.ErrInvalid, "zone %q would hold a majority, %d of %d nodes (%v), so losing it could lose synced writes",
				m.GetZone(), len(same), len(r), r)
		}
	}
	return nil
}

// bestVoters returns the most that can vote together, or nil. It prefers those that vote already, then
// those that are up.
func (r roster) bestVoters(up func(*Member) bool) (best roster) {
	compare := func(a, b roster) int {
		return cmp.Or(len(a)-len(b), len(a.where((*Member).GetVotes))-len(b.where((*Member).GetVotes)), len(a.where(up))-len(b.where(up)))
	}
	for set := range uint(1) << len(r) {
		var voters roster
		for rest := set; rest != 0; rest &= rest - 1 {
			voters = append(voters, r[bits.TrailingZeros(rest)])
		}
		if len(voters)%2 == 1 && compare(voters, best) > 0 && voters.checkVoters() == nil {
			best = voters
		}
	}
	return best
}

// encodeChange returns the configuration change that takes one roster to the next. Voters change only
// through joint consensus. Raft could leave that by itself, but only the journal may add to the log.
func encodeChange(before, after roster, settings *Settings) ([]byte, error) {
	change := &pb.ConfChangeV2{}
	add := func(kind pb.ConfChangeType, id uint64) {
		change.Changes = append(change.Changes, &pb.ConfChangeSingle{Type: &kind, NodeId: &id})
	}
	for _, m := range after {
		if was := before.withID(m.GetId()); m.GetVotes() && !was.GetVotes() {
			add(pb.ConfChangeAddNode, m.GetId())
		} else if was == nil || was.GetVotes() && !m.GetVotes() {
			add(pb.ConfChangeAddLearnerNode, m.GetId())
		}
	}
	for _, m := range before {
		if after.withID(m.GetId()) == nil {
			add(pb.ConfChangeRemoveNode, m.GetId())
		}
	}
	if after.joint() {
		change.Transition = pb.ConfChangeTransitionJointExplicit.Enum()
	} else if len(change.GetChanges()) == 0 && !before.joint() { // an empty change means to leave
		add(pb.ConfChangeUpdateNode, 0)
	}
	var err error
	if change.Context, err = proto.Marshal(&Members{Members: after, Settings: settings}); err != nil {
		return nil, err
	}
	return proto.Marshal(change)
}

// withoutAutoLeave returns a change as steps after which Raft adds no entry of its own, which no journal would hold.
// Raft takes any change of several members for joint consensus that it should leave by itself. Release 1 wrote such
// changes, only to remove learners, and they can as safely go one by one.
func withoutAutoLeave(change *pb.ConfChangeV2) []*pb.ConfChangeV2 {
	if autoLeave, _ := change.EnterJoint(); !autoLeave {
		return []*pb.ConfChangeV2{change}
	}
	var steps []*pb.ConfChangeV2
	for _, single := range change.GetChanges() {
		steps = append(steps, &pb.ConfChangeV2{Changes: []*pb.ConfChangeSingle{single}})
	}
	return steps
}

func decodeChange(note []byte) (*pb.ConfChangeV2, *Members, error) {
	change, members := &pb.ConfChangeV2{}, &Members{}
	if proto.Unmarshal(note, change) != nil || proto.Unmarshal(change.GetContext(), members) != nil {
		return nil, nil, errs.New(errs.ErrDamaged, "a change of the cluster's members is malformed")
	}
	return change, members, nil
}
