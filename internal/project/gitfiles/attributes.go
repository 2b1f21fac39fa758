package gitfiles

import (
	"slices"
	"strings"
)

// lineDrivers are the merge drivers of git's that work on lines.
var lineDrivers = []string{"merge=text", "merge=union"}

// ParseUnmergeable reads the text of a .gitattributes file. Its patterns match the files that git would not merge by
// line: those that are binary, or have the merge attribute unset or naming some other driver.
func ParseUnmergeable(text string) (patterns Patterns) {
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		fields := strings.Fields(line)
		for _, attribute := range fields[min(1, len(fields)):] {
			switch {
			case attribute == "merge" || attribute == "!merge" || slices.Contains(lineDrivers, attribute):
				patterns = append(patterns, ParsePatterns("!"+fields[0])...)
			case attribute == "binary" || attribute == "-merge" || strings.HasPrefix(attribute, "merge="):
				patterns = append(patterns, ParsePatterns(fields[0])...)
			}
		}
	}
	return patterns
}
