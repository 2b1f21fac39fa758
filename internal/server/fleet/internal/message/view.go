// Package message holds the records of a fleet, and the calls between its clusters.
package message

import "slices"

func find[T any](items []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(items, match); i >= 0 {
		return items[i]
	}
	return nil
}

// Follows reports whether this is a later view of the same fleet as another.
func (v *View) Follows(other *View) bool {
	return v.GetFleet() == other.GetFleet() && v.GetRevision() > other.GetRevision()
}

// Member returns the member with an id, or nil.
func (v *View) Member(id uint64) *Member {
	return find(v.GetMembers(), func(m *Member) bool { return m.GetId() == id })
}

// MemberNamed returns the member with a name, or nil.
func (v *View) MemberNamed(name string) *Member {
	return find(v.GetMembers(), func(m *Member) bool { return m.GetName() == name })
}

// Serving returns the members that have finished joining.
func (v *View) Serving() []*Member {
	return slices.DeleteFunc(slices.Clone(v.GetMembers()), (*Member).Joining)
}

// MoveOf returns a tenant's unfinished move, or nil.
func (v *View) MoveOf(tenant string) *Move {
	return find(v.GetMoves(), func(m *Move) bool { return m.GetTenant() == tenant })
}

// MoveInvolving returns an unfinished move from or to a member, or nil.
func (v *View) MoveInvolving(member uint64) *Move {
	return find(v.GetMoves(), func(m *Move) bool { return m.GetFrom() == member || m.GetTo() == member })
}

// DropMember removes a member.
func (v *View) DropMember(id uint64) {
	v.Members = slices.DeleteFunc(v.Members, func(m *Member) bool { return m.GetId() == id })
}

// Joining reports whether there is a member, and it has yet to finish joining.
func (m *Member) Joining() bool { return m != nil && m.GetState() == State_STATE_JOINING }

// Active reports whether there is a member, and it may be given tenants.
func (m *Member) Active() bool { return m.GetState() == State_STATE_ACTIVE }

// Draining reports whether there is a member, and its tenants are being moved away.
func (m *Member) Draining() bool { return m.GetState() == State_STATE_DRAINING }

// Me returns the member that stores this, or nil if it has left the fleet or was never in one.
func (m *Membership) Me() *Member { return m.GetView().Member(m.GetSelf()) }
