package buildfiles

import (
	"os"
	"path"
	"strings"
)

// ParseNinja reads the outputs of a build.ninja. Ninja keeps its own record of commands and headers, and may leave an
// output as it is. So its outputs count as generated, and never as remade.
func ParseNinja(text string) *Rules {
	r := &Rules{targets: map[string]*rule{}}
	variables, generated := map[string]string{}, &rule{recipe: &recipe{conditional: true}}
	budget := expansionBudget(text)
	expand := func(text string) string {
		return os.Expand(text, func(name string) string {
			budget -= len(variables[name])
			if budget < 0 {
				r.Incomplete = true
				return unknown
			}
			return variables[name]
		})
	}
	for line := range strings.Lines(strings.ReplaceAll(text, "$\n", "")) {
		keyword, rest, _ := strings.Cut(line, " ")
		switch keyword {
		case "": // The line is indented, and belongs to the one before it.
		case "subninja":
			r.Incomplete = true
		case "build":
			outputs, inputs, _ := strings.Cut(rest, ":")
			if strings.HasPrefix(strings.TrimSpace(inputs), "phony") {
				continue
			}
			for output := range strings.FieldsSeq(outputs) {
				r.targets[path.Clean(expand(output))] = generated
			}
		default:
			if name, value, isBinding := strings.Cut(line, "="); isBinding {
				variables[strings.TrimSpace(name)] = expand(strings.TrimSpace(value))
			}
		}
	}
	return r
}
