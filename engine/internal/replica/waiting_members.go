package replica

// A follower that has the whole log may still lack the waiting data before it. A leader therefore asks each one, and
// neither changes the voters nor hands over the lead while that would rely on a node that lacks any.

// memberWaiting is what a leader knows of one follower's waiting data. Group.mu guards it.
type memberWaiting struct {
	asked bool
	// lacking is the follower's last answer, in bytes. It is nil if the follower did not know.
	lacking *int64
}

// lacksWaiting returns how many bytes of the waiting data a member may lack. The caller holds mu.
func (g *Group) lacksWaiting(m *Member) int64 {
	if m.GetId() == g.id {
		return 0
	}
	if p := g.peers[m.GetId()]; p != nil && p.waiting.lacking != nil {
		return *p.waiting.lacking
	}
	return g.waiting.bytes
}

// hasAskedAboutWaiting matters to a new leader, which may not have read the flush that left data waiting. The caller
// holds mu.
func (g *Group) hasAskedAboutWaiting(m *Member) bool {
	p := g.peers[m.GetId()]
	return p != nil && p.waiting.asked
}

// watchWaiting runs for as long as the term lasts. It asks each follower until that holds everything, and again after
// sending it a snapshot.
func (t *Term) watchWaiting() {
	const roundsPerRepeat = 5
	for round := 0; ; round++ {
		members, records := t.membersToAsk(round%roundsPerRepeat == 0)
		for i, answer := range t.node.greetAll(t.ended, members) {
			if answer.GetId() == members[i].GetId() {
				t.mu.Lock()
				*records[i] = memberWaiting{asked: true, lacking: answer.LacksWaiting}
				t.mu.Unlock()
			}
		}
		if !sleep(t.ended, reconcileInterval) {
			return
		}
	}
}

// membersToAsk also returns the record for each answer. A snapshot replaces the record, so an answer that it has
// overtaken is not seen.
func (t *Term) membersToAsk(repeat bool) (members memberList, records []*memberWaiting) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, m := range t.members {
		p := t.peers[m.GetId()]
		if p == nil || !t.isUp(m) || t.match(m) < t.log.baseIndex() { // A snapshot may be on its way to it.
			continue
		}
		holdsAll := p.waiting.lacking != nil && *p.waiting.lacking == 0
		if !p.waiting.asked || repeat && !holdsAll && t.Settings().StoreFormat() > 1 {
			members, records = append(members, m), append(records, p.waiting)
		}
	}
	return members, records
}
