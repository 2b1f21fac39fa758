package diff3

import (
	"unicode/utf8"

	"github.com/sergi/go-diff/diffmatchpatch"
)

// MaxLines is the most lines that a text may have. The diff library takes each distinct line as one Unicode character.
const MaxLines = 500_000

// hunk replaces the lines of the base from one index up to another.
type hunk struct{ from, to, added int }

// hunksOf returns the changes from one text to another, in order. At least one unchanged line lies between any two.
func hunksOf(base, edited []string) (hunks []hunk) {
	removed, added := changedLines(base, edited)
	slideDown(base, removed)
	slideDown(edited, added)
	for b, e := 0, 0; b < len(base) || e < len(edited); b, e = b+1, e+1 {
		h := hunk{from: b}
		for b < len(base) && removed[b] {
			b++
		}
		for e < len(edited) && added[e] {
			e++
			h.added++
		}
		h.to = b
		if h.to > h.from || h.added > 0 {
			hunks = append(hunks, h)
		}
	}
	return hunks
}

// changedLines marks the lines that only the first text has, and those that only the second has. A comparison that
// takes over a second marks more lines than it must, which can only add conflicts.
func changedLines(base, edited []string) (removed, added []bool) {
	characters := map[string]rune{}
	encode := func(lines []string) []rune {
		text := make([]rune, len(lines))
		for i, line := range lines {
			if characters[line] == 0 {
				characters[line] = 1<<16 + rune(len(characters))
			}
			text[i] = characters[line]
		}
		return text
	}
	for _, d := range diffmatchpatch.New().DiffMainRunes(encode(base), encode(edited), false) {
		for range utf8.RuneCountInString(d.Text) {
			if d.Type != diffmatchpatch.DiffInsert {
				removed = append(removed, d.Type == diffmatchpatch.DiffDelete)
			}
			if d.Type != diffmatchpatch.DiffDelete {
				added = append(added, d.Type == diffmatchpatch.DiffInsert)
			}
		}
	}
	return removed, added
}

// slideDown moves each run of changed lines as far towards the end as repeated lines allow, as git does.
func slideDown(lines []string, changed []bool) {
	for start := 0; start < len(lines); start++ {
		if !changed[start] {
			continue
		}
		end := start
		for {
			for end < len(lines) && changed[end] {
				end++
			}
			if end == len(lines) || lines[start] != lines[end] {
				break
			}
			changed[start], changed[end] = false, true
			start++
		}
		start = end
	}
}
