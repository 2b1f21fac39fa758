package compare

import (
	"fmt"
	"maps"
	"path"
	"slices"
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
	m.Conflicts = append(m.Conflicts, c)
	return c.Winner == Theirs
}

// explain says what keeps a file from being merged, if a user would expect it to be.
func (m *merger) explain(at position) (string, error) {
	switch {
	case at.base.Type() != syscall.S_IFREG:
		return "", nil
	case !at.ours.exists():
		return m.renameOf(at.base, m.Ours, m.OurName)
	case !at.theirs.exists():
		return m.renameOf(at.base, m.Theirs, m.TheirName)
	case max(at.base.Size, at.ours.Size, at.theirs.Size) > MaxMergedSize:
		return fmt.Sprintf("files over %d MiB are not merged by line", MaxMergedSize>>20), nil
	}
	return "", nil
}

// renameOf says what a side has renamed a file of the base to, if it still has that very inode.
func (m *merger) renameOf(file node, side *State, sideName string) (string, error) {
	renamed, err := m.renamedIn(side, file)
	if !renamed.exists() || err != nil {
		return "", err
	}
	return fmt.Sprintf("%s has it at %.200q", sideName, renamed.path), nil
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
