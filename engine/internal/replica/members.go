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

// memberList is a cluster's members. It is replaced, never changed.
type memberList []*Member

func (r memberList) where(match func(*Member) bool) memberList {
	return slices.DeleteFunc(slices.Clone(r), func(m *Member) bool { return !match(m) })
}

func (r memberList) first(match func(*Member) bool) *Member {
	if i := slices.IndexFunc(r, match); i >= 0 {
		return r[i]
	}
	return nil
}

func (r memberList) withID(id uint64) *Member {
	return r.first(func(m *Member) bool { return m.GetId() == id })
}

func (r memberList) staying() memberList {
	return r.where(func(m *Member) bool { return !m.GetLeaving() })
}

// named returns the member with a name. It ignores one that is leaving, whose replacement may have the same name.
func (r memberList) named(name string) *Member {
	return r.staying().first(func(m *Member) bool { return m.GetName() == name })
}

// distinct keeps the first member at each address.
func (r memberList) distinct() memberList {
	return r.where(func(m *Member) bool {
		return m == r.first(func(other *Member) bool { return other.GetAddress() == m.GetAddress() })
	})
}

func (r memberList) joint() bool { return r.first((*Member).GetVoted) != nil }

// edited returns a copy in which each member has been through edit.
func (r memberList) edited(edit func(*Member)) (edited memberList) {
	for _, m := range r {
		m = proto.CloneOf(m)
		edit(m)
		edited = append(edited, m)
	}
	return edited
}

func (r memberList) String() string {
	var names []string
	for _, m := range r {
		names = append(names, fmt.Sprintf("%s in %s", m.GetName(), m.GetZone()))
	}
	return strings.Join(names, ", ")
}

func (r memberList) confState() *pb.ConfState {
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
func (r memberList) checkVoters() error {
	if len(r) != 3 && len(r) != 5 {
		return errs.New(errs.ErrInvalid, "a cluster is 3 or 5 nodes, and this would be %d (%v)", len(r), r)
	}
	for _, m := range r {
		if same := r.where(func(o *Member) bool { return o.GetZone() == m.GetZone() }); len(same) > len(r)/2 {
			return errs.New(errs.ErrInvalid, "zone %q would hold a majority, %d of %d nodes (%v), so losing it could "+
				"lose synced writes",
				m.GetZone(), len(same), len(r), r)
		}
	}
	return nil
}

// bestVoters returns the largest set of members that may vote together, or nil. It prefers members that vote already,
// and then those that are up.
func (r memberList) bestVoters(up func(*Member) bool) (best memberList) {
	compare := func(a, b memberList) int {
		return cmp.Or(len(a)-len(b), len(a.where((*Member).GetVotes))-len(b.where((*Member).GetVotes)),
			len(a.where(up))-len(b.where(up)))
	}
	for set := range uint(1) << len(r) {
		var voters memberList
		for rest := set; rest != 0; rest &= rest - 1 {
			voters = append(voters, r[bits.TrailingZeros(rest)])
		}
		if len(voters)%2 == 1 && compare(voters, best) > 0 && voters.checkVoters() == nil {
			best = voters
		}
	}
	return best
}

// encodeChange returns the configuration change that takes one member list to the next. Voters change only through
// joint consensus. Raft could leave that by itself, but only the journal may add to the log.
func encodeChange(before, after memberList, settings *Settings) ([]byte, error) {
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
	} else if len(change.GetChanges()) == 0 && !before.joint() { // An empty change would mean leaving joint consensus.
		add(pb.ConfChangeUpdateNode, 0)
	}
	var err error
	change.Context, err = proto.Marshal(&Members{Members: after, Settings: settings})
	if err != nil {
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
