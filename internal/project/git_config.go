package project

import (
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

// This file merges .git/config by setting. git adds sections at the end, so a merge by line would usually conflict.

const maxConfigBytes = 256 << 10

// setting is a line of a config file, as git wrote it, with the line that heads its section.
type setting struct{ section, line string }

func (s setting) key() setting {
	name, _, _ := strings.Cut(s.line, "=")
	return setting{s.section, strings.ToLower(strings.TrimSpace(name))}
}

// readSettings reports false unless the file has one header or setting on each line, as git writes them.
func readSettings(text string) (settings []setting, isPlain bool) {
	section := ""
	for line := range strings.Lines(text) {
		switch line = strings.TrimSpace(line); {
		case strings.HasSuffix(line, `\`), strings.HasPrefix(line, "[") && !strings.HasSuffix(line, "]"):
			return nil, false
		case strings.HasPrefix(line, "["):
			section = line
		case line != "":
			settings = append(settings, setting{section, line})
		}
	}
	return settings, text != ""
}

// mergeConfig returns the rule for a git directory's config, and adds the config to files if it is neither side's.
func mergeConfig(at advice.Place, files map[string]string) advice.Rule {
	read := func(dir advice.Node) string { return dir.Find("config").Text(maxConfigBytes) }
	baseText, ourText, theirText := read(at.Base), read(at.Ours), read(at.Theirs)
	if baseText == ourText || baseText == theirText || ourText == theirText {
		return advice.Usual
	}
	base, _ := readSettings(baseText)
	ours, oursIsPlain := readSettings(ourText)
	theirs, theirsIsPlain := readSettings(theirText)
	added := without(without(theirs, base), ours)
	if !oursIsPlain || !theirsIsPlain || shareKey(added, without(without(ours, base), theirs)) {
		return advice.Whole
	}
	var text strings.Builder
	section := ""
	for _, s := range slices.Concat(without(ours, without(base, theirs)), added) {
		if s.section != section {
			section = s.section
			text.WriteString(section + "\n")
		}
		text.WriteString("\t" + s.line + "\n")
	}
	files["config"] = text.String() + "\n"
	return advice.KeepOurs
}

func without(settings, unwanted []setting) []setting {
	isUnwanted := map[setting]bool{}
	for _, s := range unwanted {
		isUnwanted[s] = true
	}
	return slices.DeleteFunc(slices.Clone(settings), func(s setting) bool { return isUnwanted[s] })
}

func shareKey(some, others []setting) bool {
	keys := map[setting]bool{}
	for _, s := range some {
		keys[s.key()] = true
	}
	return slices.ContainsFunc(others, func(s setting) bool { return keys[s.key()] })
}
