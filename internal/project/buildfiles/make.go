package buildfiles

import (
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
)

// builtInRules are those of make's own that ordinary projects use.
const builtInRules = `
%.o: %.c; $@
%.o: %.cc; $@
%.o: %.cpp; $@
%.o: %.s; $@
%.o: %.S; $@
%.c: %.y; $@
%.c: %.l; $@
%: %.o; $@
%: %.c; $@
%: %.cc; $@
%: %.cpp; $@
`

var (
	suffixRule = regexp.MustCompile(`^(\.[^./%]+)(\.[^./%]+)?$`)
	// conditionalWords show that a command may leave its target as it is.
	conditionalWords = []string{"if", "test", "[", "[[", "||", "cmp", "diff", "rsync", "-nc", "-N", "--no-clobber"}
	conditionalCopy  = regexp.MustCompile(`\b(cp|mv|install) +-[a-zA-Z]*[nuiC]|if-change`)
	runsMake         = regexp.MustCompile(`\$[({]MAKE[)}]|(^|[\s;@+&(])make\s`)
)

type makeParser struct {
	*Rules
	expander
	read     func(name string) string
	included map[string]bool
	// current are the rules that a recipe would belong to, and names are their targets, as written and as expanded.
	current  []*rule
	names    []string
	recipe   *recipe
	inDefine bool
}

// ParseMakefile reads a makefile in GNU make's syntax. It takes every branch of each conditional. The function read
// returns the text of a file that it includes.
func ParseMakefile(text string, read func(name string) string) *Rules {
	p := &makeParser{
		Rules:    &Rules{targets: map[string]*rule{}, inputs: map[string]bool{}},
		expander: expander{variables: map[string]string{"CURDIR": "."}},
		read:     read, included: map[string]bool{},
	}
	p.parse(text)
	p.dropPhonyTargets()
	p.noteInputs()
	p.parse(builtInRules)
	p.Incomplete = p.Incomplete || p.variables["VPATH"] != ""
	return p.Rules
}

func (p *makeParser) parse(text string) {
	p.budget += expansionBudget(text)
	for line := range strings.Lines(strings.ReplaceAll(text, "\\\n", " ")) {
		switch {
		case p.inDefine:
			p.inDefine = strings.TrimSpace(line) != "endef"
		case line[0] == '\t' && p.current != nil:
			p.addCommand(line)
		default:
			line, _, _ = strings.Cut(line, "#")
			p.parseLine(strings.TrimSpace(line))
		}
		p.Incomplete = p.Incomplete || p.budget < 0
	}
}

func (p *makeParser) parseLine(line string) {
	keyword, rest, _ := cutOutside(line, " \t(")
	switch keyword {
	case "", "ifeq", "ifneq", "ifdef", "ifndef", "else", "endif":
		return
	}
	p.current = nil
	switch keyword {
	case "export", "override":
		p.parseStatement(rest)
	case "define":
		p.inDefine, p.variables[strings.Trim(rest, " :=")] = true, unknown
	case "include", "-include", "sinclude":
		p.include(rest)
	case "vpath":
		p.Incomplete = true
	default:
		p.parseStatement(line)
	}
}

// include skips the lists of headers that compilers write, since their targets are object files.
func (p *makeParser) include(list string) {
	for _, name := range p.words(list) {
		switch {
		case path.Ext(name) == ".d" || p.included[name]:
		case !isLiteral(name) || len(p.included) == maxPatterns:
			p.Incomplete = true
		default:
			p.included[name] = true
			p.parse(p.read(name))
		}
	}
}

func isLiteral(word string) bool { return !strings.ContainsAny(word, "*?[%"+unknown) }

func (p *makeParser) words(text string) []string {
	words := strings.Fields(p.expand(text))
	for i, word := range words {
		words[i] = path.Clean(word)
	}
	return words
}

// parseStatement takes an assignment, a rule, or a line that only calls functions.
func (p *makeParser) parseStatement(line string) {
	left, right, separator := cutOutside(line, ":=")
	value, isImmediate := strings.CutPrefix(strings.TrimLeft(right, ":"), "=")
	switch {
	case separator == '=':
		p.assign(left, strings.TrimSpace(right))
	case separator == ':' && isImmediate:
		p.variables[strings.TrimSpace(p.expand(left))] = p.expand(strings.TrimSpace(value))
	case separator == ':':
		p.addRule(strings.TrimSuffix(left, "&"), strings.TrimPrefix(right, ":"))
	case strings.Contains(p.expand(line), unknown):
		p.Incomplete = true
	}
}

// assign takes what is before an equals sign, which may end with the rest of the operator.
func (p *makeParser) assign(left, value string) {
	name := strings.TrimSpace(p.expand(strings.TrimRight(left, "+?!")))
	old, isSet := p.variables[name]
	switch {
	case strings.HasSuffix(left, "!"):
		value = unknown
	case strings.HasSuffix(left, "?") && isSet:
		value = old
	case strings.HasSuffix(left, "+") && p.afford(len(old)/8):
		value = strings.TrimSpace(old + " " + value)
	}
	p.variables[name] = value
}

// addRule takes the two sides of a rule's first colon.
func (p *makeParser) addRule(left, right string) {
	right, command, separator := cutOutside(right, ";=")
	if separator == '=' { // The line sets a variable for the targets.
		return
	}
	staticPattern, rest, colon := cutOutside(right, ":")
	if colon != 0 {
		right = rest
	}
	right, _, _ = cutOutside(right, "|")
	targets, prerequisites := p.words(left), p.words(right)
	if !p.afford(len(targets) * len(prerequisites)) {
		return
	}
	p.current, p.recipe, p.names = []*rule{}, &recipe{}, append(strings.Fields(left), targets...)
	for _, target := range targets {
		if colon != 0 && !isLiteral(target) {
			target = path.Clean(strings.TrimSpace(p.expand(staticPattern)))
		}
		p.addTarget(target, prerequisites)
	}
	if strings.TrimSpace(command) != "" {
		p.addCommand(command)
	}
}

func (p *makeParser) addTarget(target string, prerequisites []string) {
	if suffixes := suffixRule.FindStringSubmatch(target); suffixes != nil && len(prerequisites) == 0 {
		p.addTarget("%"+suffixes[2], []string{"%" + suffixes[1]})
	}
	r := p.targets[target]
	switch {
	case isLiteral(target) && r == nil:
		r = &rule{}
		p.targets[target] = r
	case isLiteral(target):
	case isLiteral(strings.Replace(target, "%", "", 1)) && len(p.patterns) < maxPatterns:
		r = &rule{}
		p.patterns = append(p.patterns, patternRule{target, r})
		isFollowed := slices.ContainsFunc(prerequisites, func(word string) bool {
			return strings.Contains(word, "%") && !strings.Contains(word, unknown) && fs.ValidPath(word)
		})
		p.Incomplete = p.Incomplete || !isFollowed
	default:
		p.Incomplete = true
		return
	}
	r.prerequisites, p.current = append(r.prerequisites, prerequisites...), append(p.current, r)
}

func (p *makeParser) addCommand(command string) {
	if !p.afford(len(p.names) * len(command) / 8) {
		p.recipe.conditional = true
		return
	}
	for _, r := range p.current {
		r.recipe = p.recipe
	}
	for word := range strings.FieldsSeq(command) {
		word = strings.TrimRight(strings.TrimLeft(word, `@>"'`), `;"'`)
		isTarget := strings.Contains(word, "$@") || strings.Contains(word, "$(@)") || slices.Contains(p.names, word)
		p.recipe.namesTarget = p.recipe.namesTarget || isTarget
		p.recipe.conditional = p.recipe.conditional || slices.Contains(conditionalWords, word)
	}
	p.recipe.conditional = p.recipe.conditional || conditionalCopy.MatchString(command)
	if runsMake.MatchString(command) {
		p.recipe.conditional, p.Incomplete = true, true
	}
}

func (p *makeParser) dropPhonyTargets() {
	if phony := p.targets[".PHONY"]; phony != nil {
		for _, name := range append(phony.prerequisites, ".PHONY") {
			delete(p.targets, name)
		}
	}
}

// noteInputs records what the rules that write files read.
func (p *makeParser) noteInputs() {
	patterns := map[string]bool{}
	note := func(r *rule) {
		for _, name := range r.prerequisites {
			if isLiteral(name) {
				p.inputs[name] = true
			} else if name != "%" {
				patterns[name] = true
			}
		}
	}
	for name, r := range p.targets {
		if r.recipe != nil || path.Ext(name) == ".o" {
			note(r)
		}
	}
	for _, r := range p.patterns {
		note(r.rule)
	}
	p.inputPatterns = slices.Sorted(maps.Keys(patterns))[:min(len(patterns), maxPatterns)]
}
