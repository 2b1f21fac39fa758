// Package gitfiles reads the files that say what git ignores and what it tracks. Its input may be anything that a user
// has stored, so it skips what it cannot read, and never fails.
package gitfiles

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// maxPatternBytes bounds the time that one match takes. Longer lines are skipped.
const maxPatternBytes = 256

// Patterns are the lines of a .gitignore file, in order. Unlike in git, ? and [...] match a whole character and not one
// byte of it, and named classes such as [[:digit:]] are not known.
type Patterns []pattern

type pattern struct {
	glob     string
	negated  bool
	dirOnly  bool
	anchored bool // The glob is for the whole path, and not only for its last name.
}

// ParsePatterns reads the text of a .gitignore file.
func ParsePatterns(text string) (patterns Patterns) {
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		line = strings.TrimRight(line, "\r\n")
		if strings.HasPrefix(line, "#") || len(line) > maxPatternBytes {
			continue
		}
		p := parsePattern(line)
		if p.glob != "" && doublestar.ValidatePattern(p.glob) {
			patterns = append(patterns, p)
		}
	}
	return patterns
}

// escapeBraces makes braces literal, as they are in git. It leaves escapes as they are.
var escapeBraces = strings.NewReplacer(`\\`, `\\`, `\{`, `\{`, `\}`, `\}`, `{`, `\{`, `}`, `\}`)

func parsePattern(line string) (p pattern) {
	glob := strings.TrimRight(line, " ")
	if strings.HasSuffix(glob, `\`) && glob != line { // The first of the trailing spaces is escaped.
		glob += " "
	}
	glob, p.negated = strings.CutPrefix(glob, "!")
	glob, p.dirOnly = strings.CutSuffix(glob, "/")
	p.anchored = strings.Contains(glob, "/")
	if strings.HasSuffix(glob, "/**") { // In git this matches what is in a directory, but not the directory.
		glob += "/*"
	}
	p.glob = escapeBraces.Replace(strings.TrimPrefix(glob, "/"))
	return p
}

// Match reports whether the last pattern that matches a path ignores it, and whether there is such a pattern. The path
// starts at the directory of the .gitignore file. Git also ignores all that is in an ignored directory, which is for
// the caller to check.
func (patterns Patterns) Match(relative string, isDir bool) (ignored, matched bool) {
	name := path.Base(relative)
	for _, p := range slices.Backward(patterns) {
		subject := name
		if p.anchored {
			subject = relative
		}
		if (isDir || !p.dirOnly) && doublestar.MatchUnvalidated(p.glob, subject) {
			return !p.negated, true
		}
	}
	return false, false
}
