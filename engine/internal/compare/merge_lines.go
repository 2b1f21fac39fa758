package compare

import (
	"bytes"
	"errors"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/diff3"
	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file combines the changes that both sides have made to one file.

// MaxMergedSize is the largest file that is merged line by line.
const MaxMergedSize = 8 << 20

// combination is a file with the changes of both sides. It stands in for their inode.
type combination struct {
	base    ino
	ours    node
	content []byte
	mode    uint32
	marked  bool
}

// combine plans a text file that both sides have changed, and reports false if it is a conflict after all.
func (m *merger) combine(at position) (bool, error) {
	c, err := m.combinationFor(at, at.path)
	if c == nil || err != nil {
		return false, err
	}
	return true, m.takeCombination(at, c)
}

// combinationFor returns nil unless the merge is to use a combination at a position. Without one, the conflict would be
// at conflictPath.
func (m *merger) combinationFor(at position, conflictPath *Path) (*combination, error) {
	isFile := func(n node) bool { return n.Type() == syscall.S_IFREG && n.Size <= MaxMergedSize }
	if m.WholeFiles || !isFile(at.ours) || !isFile(at.theirs) || at.base.exists() && !isFile(at.base) {
		return nil, nil
	}
	if unmergeable, err := m.eitherSays(at, advice.Scope.IsUnmergeable); unmergeable || err != nil {
		return nil, err
	}
	c := m.combined[at.theirs.Ino]
	if c != nil && (c.base != at.base.Ino || c.ours.Ino != at.ours.Ino) { // Its names were different files before.
		return nil, nil
	}
	if c == nil {
		var err error
		if c, err = m.combinationAt(at); c == nil || err != nil {
			return nil, err
		}
	}
	if c.marked {
		if !m.Markers || m.choiceAt(conflictPath) != "" {
			return nil, nil
		}
		conflict := conflictAt(at)
		conflict.Marked = true
		m.Conflicts = append(m.Conflicts, conflict)
	}
	return c, nil
}

// combinationAt returns nil if the two sides' changes cannot be combined, or if they are the same.
func (m *merger) combinationAt(at position) (_ *combination, err error) {
	if at.base, err = m.Base.withRealAttrs(at.base); err != nil {
		return nil, err
	}
	if at.theirs, err = m.Theirs.withRealAttrs(at.theirs); err != nil {
		return nil, err
	}
	differs, err := m.sides.aspects(at.ours, at.theirs)
	if err != nil || differs&(Owner|Xattrs) != 0 || differs&^(Time|Metadata) == 0 {
		return nil, err
	}
	c := &combination{base: at.base.Ino, ours: at.ours, mode: at.ours.Mode}
	if at.ours.Mode == at.base.Mode {
		c.mode = at.theirs.Mode
	} else if at.theirs.Mode != at.base.Mode && at.theirs.Mode != at.ours.Mode {
		return nil, nil
	}
	var texts [3]string
	for i, version := range []struct {
		state *State
		file  node
	}{{m.Base, at.base}, {m.Ours, at.ours}, {m.Theirs, at.theirs}} {
		text, err := version.state.text(version.file.Attr)
		if err != nil || !hasLines(text) {
			return nil, ignoreStale(err)
		}
		texts[i] = string(text)
	}
	merged, clean := diff3.Merge(texts[0], texts[1], texts[2], diff3.Labels{Ours: m.OurName, Theirs: m.TheirName})
	c.content, c.marked = []byte(merged), !clean
	return c, nil
}

// ignoreStale is for a version that a linked bucket no longer has, which leaves its file a conflict.
func ignoreStale(err error) error {
	if errors.Is(err, errs.ErrStale) {
		return nil
	}
	return err
}

// hasLines is git's test for text, which allows any encoding without zero bytes. A PDF holds offsets into itself.
func hasLines(text []byte) bool {
	return bytes.IndexByte(text, 0) < 0 && !bytes.HasPrefix(text, []byte("%PDF-")) &&
		bytes.Count(text, []byte("\n")) < diff3.MaxLines
}

func (m *merger) takeCombination(at position, c *combination) error {
	ours, err := m.Ours.text(at.ours.Attr)
	if err != nil {
		return err
	}
	if c.mode == at.ours.Mode && bytes.Equal(c.content, ours) {
		m.Agreed = true
		return nil
	}
	if err := m.keepCombination(at.theirs, c); err != nil {
		return err
	}
	return m.take(at)
}

// keepCombination has a combination stand in for a file of theirs.
func (m *merger) keepCombination(theirs node, c *combination) error {
	if m.combined[theirs.Ino] != nil {
		return nil
	}
	m.combined[theirs.Ino], m.NewBytes = c, m.NewBytes+int64(len(c.content))
	return m.Spend(int64(len(c.content)))
}

// inodeToCombineIn returns the inode of ours that a combination can be written into, if there is one.
func (m *merger) inodeToCombineIn(c *combination, theirs node) (node, error) {
	if m.used[c.ours.Ino] || m.IsOpen(c.ours.Ino) {
		return node{}, nil
	}
	if free, err := m.mayRewrite(c.ours, theirs); !free || err != nil {
		return node{}, err
	}
	return c.ours, nil
}

// store adds a combination's bytes to the journal, and returns the pattern that has them.
func (c *combination) store(t *filesys.Txn, like filesys.Pattern) (_ *filesys.Pattern, err error) {
	like.Mode, like.Size, like.Modified = c.mode, int64(len(c.content)), t.Now
	like.Content, like.From, like.To = true, 0, filesys.MaxFileSize
	ranges, err := putData(t, c.content)
	like.Extents = nil
	var offset int64
	for _, r := range ranges {
		like.Extents = append(like.Extents, filesys.Extent{From: offset, To: offset + r.Len, Data: r})
		offset += r.Len
	}
	return &like, err
}
