package compare

import (
	"bytes"
	"cmp"
	"strings"
	"syscall"
	"unicode/utf8"

	textdiff "github.com/rogpeppe/go-internal/diff"

	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// MaxTextSize is the largest file whose lines are compared.
const MaxTextSize = 1 << 20

// Lines is how the text of a changed path differs.
type Lines struct {
	// Binary is set, and nothing else, if either side is not UTF-8 text or is over MaxTextSize.
	Binary         bool
	Added, Removed int
	// Hunks are those of a unified diff, without its header.
	Hunks string
}

// DiffLines compares the two sides of a change from a to b, line by line. A symbolic link's text is its target.
func DiffLines(a, b *State, c Change) (Lines, error) {
	if c.Aspects&Content == 0 && c.Kind != Added && c.Kind != Removed {
		return Lines{}, nil
	}
	if tooLargeForText(c.Old) || tooLargeForText(c.New) {
		return Lines{Binary: true}, nil
	}
	before, err := a.text(c.Old)
	if err != nil {
		return Lines{}, err
	}
	after, err := b.text(c.New)
	if err != nil {
		return Lines{}, err
	}
	if !isText(before) || !isText(after) {
		return Lines{Binary: true}, nil
	}
	_, hunks, _ := strings.Cut(string(textdiff.Diff("a", before, "b", after)), "+++ b\n")
	return Lines{Added: strings.Count(hunks, "\n+"), Removed: strings.Count(hunks, "\n-"), Hunks: hunks}, nil
}

func tooLargeForText(a filesys.Attr) bool { return a.Type() == syscall.S_IFREG && a.Size > MaxTextSize }

func isText(p []byte) bool { return utf8.Valid(p) && bytes.IndexByte(p, 0) < 0 }

// text returns a file's bytes or a link's target, or nothing for any other inode.
func (s *State) text(of filesys.Attr) ([]byte, error) {
	switch of.Type() {
	case syscall.S_IFLNK:
		return s.value(of.Ino, filesys.View.Readlink)
	case syscall.S_IFREG:
		text := make([]byte, of.Size)
		return text, s.ReadFile(of.Ino, text, 0)
	}
	return nil, nil
}

// DiffForPatch is Diff with only such changes as a patch can express. Each file in a renamed directory is a change of
// its own, and a change of type is a removal and an addition.
func (h Host) DiffForPatch(a, b *State, visit func(Change) error) error {
	splitTypeChange := func(c Change) error {
		if c.Aspects&Type == 0 {
			return visit(c)
		}
		if err := visit(Change{Kind: Removed, Path: cmp.Or(c.From, c.Path), Old: c.Old}); err != nil {
			return err
		}
		return visit(Change{Kind: Added, Path: c.Path, New: c.New})
	}
	return differ{pair: &pair{Host: h, a: a, b: b}, eachFile: true, visit: splitTypeChange}.run()
}
