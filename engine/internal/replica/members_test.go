package replica

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/raft/v3"
)

// parseMembers takes a word for each member: a name, which is a capital for a voter, then a zone, and then a minus
// sign if the member is leaving.
func parseMembers(text string) (members memberList) {
	for _, word := range strings.Fields(text) {
		name := strings.ToLower(word[:1])
		members = append(members, &Member{
			Id: uint64(name[0]), Name: name, Zone: word[1:2], Votes: name != word[:1],
			Leaving: strings.HasSuffix(word, "-"),
		})
	}
	return members
}

func namesOf(members memberList) (names string) {
	for _, m := range members {
		names += m.GetName()
	}
	return names
}

func TestVotersAreThreeOrFiveWithNoZoneInTheMajority(t *testing.T) {
	for text, want := range map[string]string{
		"ax by cz":          "abc",
		"ax bx cy":          "",
		"ax Bx Cy Dz":       "bcd", // A voter keeps its vote.
		"Ax By Cz dx ey":    "abcde",
		"Ax By Cz dx ex":    "abc",
		"ax bx cx dy ey fz": "abdef",
	} {
		require.Equal(t, want, namesOf(parseMembers(text).bestVoters(func(*Member) bool { return true })), text)
	}
}

func TestASpareThatIsUpIsPreferredToOneThatIsDown(t *testing.T) {
	voters := parseMembers("ax bx Cy Dz").bestVoters(func(m *Member) bool { return m.GetName() != "a" })
	require.Equal(t, "bcd", namesOf(voters))
}

// requireRaftAgrees gives Raft the change from each member list to the next. Raft must then have those members,
// and no wish to append an entry of its own.
func requireRaftAgrees(t *testing.T, lists ...memberList) {
	l := newLog(&Base{Point: &Point{Index: 1, Term: 1}, Members: lists[0]})
	node, err := raft.NewRawNode(&raft.Config{
		ID: 'a', Storage: l, ElectionTick: 10, HeartbeatTick: 1, MaxInflightMsgs: 1,
	})
	require.NoError(t, err)
	for i, after := range lists[1:] {
		note, err := encodeChange(lists[i], after, nil)
		require.NoError(t, err)
		change, members, err := decodeChange(note)
		require.NoError(t, err)
		require.Equal(t, namesOf(after), namesOf(members.GetMembers()))
		steps := withoutAutoLeave(change)
		for _, step := range steps[:len(steps)-1] {
			node.ApplyConfChange(step)
		}
		require.NoError(t, node.ApplyConfChange(steps[len(steps)-1]).Equivalent(after.confState()), "change %d", i)
	}
}

func TestAVoterIsReplacedThroughJointConsensus(t *testing.T) {
	joint := parseMembers("Ax By cz- Dz")
	for _, m := range joint[:3] {
		m.Voted = true
	}
	requireRaftAgrees(t, parseMembers("Ax By Cz"), parseMembers("Ax By Cz dz"), parseMembers("Ax By Cz- dz"), joint,
		parseMembers("Ax By cz- Dz"), parseMembers("Ax By Dz"))
}

func TestAStoredRemovalOfSeveralLearnersDoesNotStartJointConsensus(t *testing.T) {
	requireRaftAgrees(t, parseMembers("Ax By Cz dx- ey-"), parseMembers("Ax By Cz"))
}

func TestLeavingMembersGoOneAtATime(t *testing.T) {
	members := parseMembers("Ax By Cz dx- ey-")
	require.True(t, slices.Equal(slices.Delete(slices.Clone(members), 3, 4), new(Term).nextStep(members, 0)))
}
