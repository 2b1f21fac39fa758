// Package diff3 merges two edited versions of a text, line by line, by the rules of git merge-file: changes that
// overlap or touch are a conflict, unless they are the same.
//
// Repeated lines can make a change fit in several places, and different diff programs then choose differently. So a
// text is merged from its start and also from its end, and counts as a conflict if the two give different results.
package diff3

import (
	"slices"
	"strings"
)

// Labels name the two sides in conflict markers.
type Labels struct{ Ours, Theirs string }

// Merge returns the merged text, and whether it is free of conflicts. Conflicts are written between markers.
func Merge(base, ours, theirs string, labels Labels) (merged string, clean bool) {
	b, o, t := linesOf(base), linesOf(ours), linesOf(theirs)
	forward := merge(b, o, t)
	if !isClean(forward) {
		return render(forward, labels), false
	}
	backward := merge(reversed(b), reversed(o), reversed(t))
	if isClean(backward) && !slices.Equal(resolved(forward), reversed(resolved(backward))) {
		return render([]region{{ours: o, theirs: t, conflict: true}}, labels), false
	}
	return render(forward, labels), true
}

func linesOf(text string) []string { return slices.Collect(strings.Lines(text)) }

func reversed(lines []string) []string {
	lines = slices.Clone(lines)
	slices.Reverse(lines)
	return lines
}

// region is a part of the merged text. Unless it is a conflict, it has only ours.
type region struct {
	ours, theirs []string
	conflict     bool
}

func isClean(regions []region) bool {
	return !slices.ContainsFunc(regions, func(r region) bool { return r.conflict })
}

func resolved(regions []region) (lines []string) {
	for _, r := range regions {
		lines = append(lines, r.ours...)
	}
	return lines
}

// side steps through one version of the text, alongside the base.
type side struct {
	lines []string
	hunks []hunk // those that are still to come
	shift int    // what the hunks so far add to a line number of the base
}

func (s *side) nextStart(end int) int {
	if len(s.hunks) == 0 {
		return end
	}
	return s.hunks[0].from
}

// absorb takes the next hunk if it starts by a line of the base, and returns how far the two reach together.
func (s *side) absorb(reach int) (int, bool) {
	if len(s.hunks) == 0 || s.hunks[0].from > reach {
		return reach, false
	}
	h := s.hunks[0]
	s.hunks, s.shift = s.hunks[1:], s.shift+h.added-(h.to-h.from)
	return max(reach, h.to), true
}

func merge(base, ourLines, theirLines []string) (regions []region) {
	ours := side{lines: ourLines, hunks: hunksOf(base, ourLines)}
	theirs := side{lines: theirLines, hunks: hunksOf(base, theirLines)}
	done := 0
	for len(ours.hunks)+len(theirs.hunks) > 0 {
		from := min(ours.nextStart(len(base)), theirs.nextStart(len(base)))
		ourFrom, theirFrom, to := from+ours.shift, from+theirs.shift, from
		for tookOurs, tookTheirs := true, true; tookOurs || tookTheirs; {
			to, tookOurs = ours.absorb(to)
			to, tookTheirs = theirs.absorb(to)
		}
		regions = append(regions, region{ours: base[done:from]},
			choose(base[from:to], ours.lines[ourFrom:to+ours.shift], theirs.lines[theirFrom:to+theirs.shift]))
		done = to
	}
	return append(regions, region{ours: base[done:]})
}

func choose(base, ours, theirs []string) region {
	switch {
	case slices.Equal(theirs, base), slices.Equal(theirs, ours):
		return region{ours: ours}
	case slices.Equal(ours, base):
		return region{ours: theirs}
	}
	return region{ours: ours, theirs: theirs, conflict: true}
}

func render(regions []region, labels Labels) string {
	var text strings.Builder
	for _, r := range regions {
		if r.conflict {
			text.WriteString(withMarkers(r.ours, r.theirs, labels))
		} else {
			text.WriteString(strings.Join(r.ours, ""))
		}
	}
	return text.String()
}

// withMarkers leaves the lines with which both sides start or end outside the markers.
func withMarkers(ours, theirs []string, labels Labels) string {
	newline := "\n"
	if strings.HasSuffix(slices.Concat(ours, theirs)[0], "\r\n") {
		newline = "\r\n"
	}
	head := sharedLines(ours, theirs)
	tail := sharedLines(reversed(ours[head:]), reversed(theirs[head:]))
	middle := func(lines []string) string {
		text := strings.Join(lines[head:len(lines)-tail], "")
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += newline
		}
		return text
	}
	return strings.Join(ours[:head], "") +
		"<<<<<<< " + labels.Ours + newline + middle(ours) +
		"=======" + newline + middle(theirs) +
		">>>>>>> " + labels.Theirs + newline + strings.Join(ours[len(ours)-tail:], "")
}

func sharedLines(a, b []string) (n int) {
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}
