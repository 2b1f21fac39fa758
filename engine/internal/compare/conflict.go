package compare

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/internal/errs"
)

// Side is one of the two sides of a merge. Ours is the one that the merge changes.
type Side string

// The sides.
const (
	Ours   Side = "ours"
	Theirs Side = "theirs"
)

// Conflict is a path that both sides have changed, each in its own way. Removing a directory also conflicts with
// whatever the other side adds to it.
type Conflict struct {
	Path         *Path
	Ours, Theirs Kind
	// Why is set if the paths alone do not explain the conflict.
	Why string
	// Winner is the side that was chosen, if any. Marked is set instead if the file has both, between markers.
	Winner Side
	Marked bool
}

// Choices decide conflicts. Each of these comes before the next.
type Choices struct {
	// At decides the conflicts at or under some clean paths. The longest path counts.
	At map[string]Side
	// Markers writes both sides of each conflict in a text file.
	Markers bool
	// Prefer decides the rest.
	Prefer Side
}

// IsBlocked reports whether some conflict has not been decided.
func (p *Plan) IsBlocked() bool {
	return slices.ContainsFunc(p.Conflicts, func(c Conflict) bool { return c.Winner == "" && !c.Marked })
}

// choiceAt returns the path of the choice that covers a conflict, or "".
func (m *merger) choiceAt(conflict *Path) string {
	if len(m.At) == 0 {
		return ""
	}
	for at := conflict.String(); ; at = path.Dir(at) {
		if m.At[at] != "" {
			return at
		}
		if at == "." {
			return ""
		}
	}
}

// conflict records a conflict, and reports whether theirs wins it.
func (m *merger) conflict(at position, why string) bool {
	c := conflictAt(at)
	c.Why, c.Winner = why, m.Prefer
	if choice := m.choiceAt(at.path); choice != "" {
		c.Winner, m.chosen[choice] = m.At[choice], true
	}
	if at.base.exists() && (!sameKind(at.base, at.ours) || !sameKind(at.base, at.theirs)) {
		m.vacated[len(m.Conflicts)] = at
	}
	m.Conflicts = append(m.Conflicts, c)
	return c.Winner == Theirs
}

// explainSize says so if only its size keeps a file from being merged by line.
func explainSize(at position) string {
	isLarge := max(at.base.Size, at.ours.Size, at.theirs.Size) > MaxMergedSize
	if at.base.Type() != syscall.S_IFREG || !at.ours.exists() || !at.theirs.exists() || !isLarge {
		return ""
	}
	return fmt.Sprintf("files over %d MiB are not merged by line", MaxMergedSize>>20)
}

// explainRenames adds to each conflict where a side has put what the base had at its path.
func (m *merger) explainRenames() error {
	for _, i := range slices.Sorted(maps.Keys(m.vacated)) {
		at, c := m.vacated[i], &m.Conflicts[i]
		for _, side := range []struct {
			name    string
			now     node
			renames *renameFinder
		}{{m.OurName, at.ours, m.ourRenames}, {m.TheirName, at.theirs, m.theirRenames}} {
			if sameKind(at.base, side.now) {
				continue
			}
			to, err := side.renames.find(at.base)
			if err != nil {
				return err
			}
			if to.exists() {
				c.Why = strings.TrimPrefix(fmt.Sprintf("%s; %s has it at %.200q", c.Why, side.name, to.path), "; ")
			}
		}
	}
	return nil
}

func conflictAt(at position) Conflict {
	did := func(n node) Kind {
		switch {
		case !n.exists():
			return Removed
		case !at.base.exists():
			return Added
		}
		return Modified
	}
	return Conflict{Path: at.path, Ours: did(at.ours), Theirs: did(at.theirs)}
}

// requireChoicesUsed catches a mistyped path, whose conflict some other choice would otherwise decide.
func (m *merger) requireChoicesUsed() error {
	for _, at := range slices.Sorted(maps.Keys(m.At)) {
		if !m.chosen[at] {
			return errs.New(errs.ErrInvalid,
				"there is no conflict to decide at or under %.200q, so nothing was merged", at)
		}
	}
	return nil
}
