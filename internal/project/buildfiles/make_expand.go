package buildfiles

import (
	"path"
	"slices"
	"strings"
)

// This file expands make's variables and its functions of text. A wildcard stays a pattern, such as *.c.

// unknown stands for text that only running make would give, such as that of $(shell).
const unknown = "\x00"

// maxNesting bounds how deeply references may nest, since a variable may refer to itself.
const maxNesting = 32

// expansionBudget is how many bytes the expansions of some text may handle, which keeps their cost linear.
func expansionBudget(text string) int { return 1<<16 + 32*len(text) }

type expander struct {
	variables map[string]string
	budget    int
	nesting   int
}

// afford takes some bytes from the budget, and reports whether it had them.
func (e *expander) afford(bytes int) bool {
	e.budget -= bytes
	return e.budget >= 0
}

func (e *expander) expand(text string) string {
	if !e.afford(1+len(text)) || e.nesting == maxNesting {
		return unknown
	}
	e.nesting++
	defer func() { e.nesting-- }()
	var out strings.Builder
	for {
		before, after, _ := strings.Cut(text, "$")
		out.WriteString(before)
		switch {
		case after == "":
			return out.String()
		case after[0] == '(' || after[0] == '{':
			var reference string
			reference, text, _ = cutOutside(after[1:], ")}")
			out.WriteString(e.evaluate(reference))
		case after[0] == '$':
			out.WriteString(unknown)
			text = after[1:]
		default:
			out.WriteString(e.evaluate(after[:1]))
			text = after[1:]
		}
	}
}

// cutOutside cuts text at the first of some separators that is outside all brackets. It returns zero if there is none.
func cutOutside(text, separators string) (before, after string, separator byte) {
	depth := 0
	for i, c := range []byte(text) {
		switch {
		case depth == 0 && strings.IndexByte(separators, c) >= 0:
			return text[:i], text[i+1:], c
		case c == '(' || c == '{':
			depth++
		case c == ')' || c == '}':
			depth--
		}
	}
	return text, "", 0
}

// evaluate takes what is between a reference's brackets.
func (e *expander) evaluate(reference string) string {
	name, rest, separator := cutOutside(reference, " \t:")
	switch separator {
	case 0:
		return e.expand(e.variables[e.expand(name)])
	case ':':
		from, to, _ := strings.Cut(e.expand(rest), "=")
		if !strings.Contains(from, "%") {
			from, to = "%"+from, "%"+to
		}
		return e.patsubst(from, to, e.evaluate(name))
	}
	return e.call(name, rest)
}

func (e *expander) call(function, arguments string) string {
	first, rest, _ := cutOutside(arguments, ",")
	second, third, _ := cutOutside(rest, ",")
	switch function {
	case "wildcard", "sort", "strip":
		return e.expand(arguments)
	case "filter", "filter-out":
		return e.filter(e.expand(first), e.expand(rest), function == "filter")
	case "patsubst":
		return e.patsubst(strings.TrimSpace(e.expand(first)), strings.TrimSpace(e.expand(second)), e.expand(third))
	case "addprefix":
		return e.patsubst("%", strings.TrimSpace(e.expand(first))+"%", e.expand(rest))
	case "addsuffix":
		return e.patsubst("%", "%"+strings.TrimSpace(e.expand(first)), e.expand(rest))
	case "subst":
		from, to, text := e.expand(first), e.expand(second), e.expand(third)
		if e.afford(strings.Count(text, from) * len(to)) {
			return strings.ReplaceAll(text, from, to)
		}
	case "notdir":
		return e.mapWords(e.expand(arguments), path.Base)
	case "basename":
		return e.mapWords(e.expand(arguments), func(word string) string {
			return strings.TrimSuffix(word, path.Ext(word))
		})
	case "foreach":
		return e.foreach(strings.TrimSpace(first), e.expand(second), third)
	case "info", "warning", "error":
		return ""
	}
	return unknown
}

func (e *expander) mapWords(text string, change func(string) string) string {
	words := strings.Fields(text)
	for i, word := range words {
		words[i] = change(word)
		if !e.afford(len(words[i])) {
			return unknown
		}
	}
	return strings.Join(words, " ")
}

func (e *expander) patsubst(from, to, text string) string {
	return e.mapWords(text, func(word string) string {
		if stem, matches := stemOf(from, word); matches {
			return strings.Replace(to, "%", stem, 1)
		}
		if word == from {
			return to
		}
		return word
	})
}

func (e *expander) filter(patterns, text string, keepMatches bool) string {
	each := strings.Fields(patterns)
	if strings.Contains(patterns, unknown) || !e.afford(len(each)*len(text)/8) {
		return unknown
	}
	return e.mapWords(text, func(word string) string {
		matches := slices.ContainsFunc(each, func(pattern string) bool {
			_, hasStem := stemOf(pattern, word)
			return hasStem || pattern == word
		})
		if matches == keepMatches || strings.Contains(word, unknown) {
			return word
		}
		return ""
	})
}

func (e *expander) foreach(variable, list, body string) string {
	outer := e.variables[variable]
	defer func() { e.variables[variable] = outer }()
	return e.mapWords(list, func(word string) string {
		e.variables[variable] = word
		return e.expand(body)
	})
}
