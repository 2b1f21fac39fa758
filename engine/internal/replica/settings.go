package replica

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"
)

// A cluster's settings are committed together with its members, so each leader has those of the leaders before it.

// Settings returns the latest that are committed.
func (g *Group) Settings() *Settings { return g.settings.Load() }

// SetHandingOver returns once the setting is committed.
func (t *Term) SetHandingOver(ctx context.Context, handingOver bool) error {
	return t.changeSettings(ctx, func(s *Settings) { s.HandingOver = handingOver })
}

// changeSettings first waits for any change of voters to finish. Settings are committed as a change of Raft's
// configuration, and one made meanwhile would end the joint consensus early.
func (t *Term) changeSettings(ctx context.Context, edit func(*Settings)) error {
	return t.request(ctx, func(members memberList, settings *Settings) (memberList, error) {
		before := proto.CloneOf(settings)
		edit(settings)
		if proto.Equal(before, settings) {
			return nil, nil
		}
		return members, nil
	})
}

// raiseFormat has the cluster write the newest format that all of its members can read. All of them must say so at one
// time, since a node may be downgraded for as long as the old format is written.
func (t *Term) raiseFormat() {
	format := t.node.opts.NewestFormat
	if t.Settings().StoreFormat() >= format {
		return
	}
	members := t.latestMembers()
	for i, answer := range t.node.greetAll(t.ended, members) {
		if members[i].GetId() == t.id {
			continue
		}
		if answer.GetId() != members[i].GetId() || answer.newestFormat() < format {
			return
		}
	}
	var raised bool
	err := t.change(t.ended, func(now memberList, settings *Settings) (memberList, error) {
		if now.joint() || now.first(func(m *Member) bool { return members.withID(m.GetId()) == nil }) != nil {
			return nil, nil // The next round tries again.
		}
		settings.Format, raised = format, true
		return now, nil
	})
	if raised && err == nil {
		t.node.opts.Log.Info("every node has been upgraded, so the cluster now writes a newer format", "format", format)
	}
}

// newestFormat returns the latest format that a node can read.
func (h *Hello) newestFormat() uint32 { return cmp.Or(h.GetNewestFormat(), 1) }
