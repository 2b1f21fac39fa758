package compare

import (
	"syscall"
	"time"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file keeps a merge from changing a file so soon that a program which notes times coarsely would miss it.

// noteTimeStep delays the merge if a program could otherwise take a file's new content for what either side had.
func (m *merger) noteTimeStep(at position) {
	if m.Advisor == nil || at.ours.Type() != syscall.S_IFREG || at.theirs.Type() != syscall.S_IFREG {
		return
	}
	size, mistakable := at.theirs.Size, []node{at.ours}
	if c := m.combined[at.theirs.Ino]; c != nil {
		size, mistakable = int64(len(c.content)), append(mistakable, at.theirs)
	}
	dirOf := func(s *State, n node) advice.Node {
		return s.Tree().Node(filesys.Attr{Ino: n.Dir, Mode: syscall.S_IFDIR})
	}
	dir := advice.Place{Ours: dirOf(m.Ours, at.ours), Theirs: dirOf(m.Theirs, at.theirs)}
	step := m.Advisor.TimeStep(dir, at.path.name)
	for _, old := range mistakable {
		if step > 0 && old.Size == size {
			m.mistakable = append(m.mistakable, timeStep{old.Modified.Truncate(step), step})
		}
	}
}

// timeStep is a span in which some program sees no difference between times.
type timeStep struct {
	start  time.Time
	length time.Duration
}

// Delay returns how long the plan must wait, so that the time which it gives to files is seen to be new.
func (p *Plan) Delay(now time.Time) (delay time.Duration) {
	for _, step := range p.mistakable {
		if !now.Before(step.start) {
			delay = max(delay, step.start.Add(step.length).Sub(now))
		}
	}
	return delay
}
