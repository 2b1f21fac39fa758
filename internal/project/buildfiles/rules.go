// Package buildfiles reads makefiles and ninja files as text, to learn which files a build writes. It runs nothing and
// lists no directory, so some rules are beyond it, and it says when it has met one.
package buildfiles

import (
	"path"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

const (
	// maxPatterns bounds the pattern rules, and the patterns of inputs, that each file is compared with.
	maxPatterns = 256
	// maxSteps bounds the prerequisites that are looked up for one file.
	maxSteps = 64
)

// Rules are what one build file says. Their paths start at its directory.
type Rules struct {
	// Incomplete is set if the build may write files that the rules do not name.
	Incomplete bool

	targets       map[string]*rule
	patterns      []patternRule
	inputs        map[string]bool
	inputPatterns []string
}

type rule struct {
	prerequisites []string
	recipe        *recipe // nil if it has none
}

type patternRule struct {
	target string
	*rule
}

// recipe is what matters about a rule's commands.
type recipe struct {
	namesTarget bool
	// conditional is set if the commands may leave the target as it is.
	conditional bool
}

// PartOf returns the part that a file has in the build. The function exists tells whether there is a file at a path.
func (r *Rules) PartOf(name string, exists func(string) bool) advice.Part {
	search := ruleSearch{Rules: r, exists: exists}
	maker := search.ruleFor(name)
	switch {
	case maker != nil && maker.alwaysRewrites():
		return advice.Remade
	case maker != nil:
		return advice.Generated
	case !r.Incomplete && r.isInput(name):
		return advice.Input
	}
	return advice.NoPart
}

// templateSuffixes end the names of files that people copy once and then edit, such as .env.example.
var templateSuffixes = []string{".example", ".sample", ".template", ".dist", ".default", ".def.h"}

// alwaysRewrites reports whether an old target is sure to be written again, and to hold nobody's own work.
func (r *rule) alwaysRewrites() bool {
	isTemplate := func(name string) bool {
		return slices.ContainsFunc(templateSuffixes, func(end string) bool { return strings.HasSuffix(name, end) })
	}
	return r.recipe.namesTarget && !r.recipe.conditional && len(r.prerequisites) > 0 && !isTemplate(r.prerequisites[0])
}

func (r *Rules) isInput(name string) bool {
	return r.inputs[name] || slices.ContainsFunc(r.inputPatterns, func(pattern string) bool {
		_, hasStem := stemOf(pattern, name)
		matched, _ := path.Match(pattern, name) // A bad pattern matches nothing.
		return hasStem || matched
	})
}

// ruleSearch finds the rule that makes one file.
type ruleSearch struct {
	*Rules
	exists func(string) bool
	steps  int
	inUse  []*rule // As in make, a chain of pattern rules has each of them at most once.
}

func (s *ruleSearch) ruleFor(name string) *rule {
	if explicit := s.targets[name]; explicit != nil && explicit.recipe != nil {
		return explicit
	}
	for _, p := range s.patterns {
		if s.applies(p, name) {
			return p.rule
		}
	}
	return nil
}

// applies reports whether a pattern rule matches a name, with a prerequisite that exists or can be made.
func (s *ruleSearch) applies(p patternRule, name string) bool {
	dir := ""
	if !strings.Contains(p.target, "/") {
		dir, name = path.Split(name)
	}
	stem, matches := stemOf(p.target, name)
	first := slices.IndexFunc(p.prerequisites, func(word string) bool { return strings.Contains(word, "%") })
	isLink := len(s.inUse) > 0
	if !matches || first < 0 || p.recipe == nil || slices.Contains(s.inUse, p.rule) || isLink && p.target == "%" {
		return false
	}
	s.steps++
	if s.steps > maxSteps {
		return false
	}
	prerequisite := path.Join(dir, strings.Replace(p.prerequisites[first], "%", stem, 1))
	if s.exists(prerequisite) {
		return true
	}
	if p.target == "%" { // Such a rule matches every source file, and so would be followed for each.
		return false
	}
	s.inUse = append(s.inUse, p.rule)
	canBeMade := s.ruleFor(prerequisite) != nil
	s.inUse = s.inUse[:len(s.inUse)-1]
	return canBeMade
}

// stemOf returns the part of a word that a pattern's % stands for.
func stemOf(pattern, word string) (stem string, matches bool) {
	prefix, suffix, isPattern := strings.Cut(pattern, "%")
	stem, hasPrefix := strings.CutPrefix(word, prefix)
	stem, hasSuffix := strings.CutSuffix(stem, suffix)
	return stem, isPattern && hasPrefix && hasSuffix
}
