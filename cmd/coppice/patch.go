package main

import (
	"cmp"
	"strings"
	"syscall"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// gitMode returns the mode that git would record, or zero for a kind of file that git does not track.
func gitMode(mode uint32) uint32 {
	switch {
	case mode&syscall.S_IFMT == syscall.S_IFLNK:
		return syscall.S_IFLNK
	case mode&syscall.S_IFMT != syscall.S_IFREG:
		return 0
	case mode&syscall.S_IXUSR != 0:
		return syscall.S_IFREG | 0o755
	}
	return syscall.S_IFREG | 0o644
}

// patch writes a change as git would. It leaves out a change that git cannot represent.
func (p *diffPrinter) patch(c *coppicev1.Change) {
	path, from := string(c.GetPath()), cmp.Or(string(c.GetFrom()), string(c.GetPath()))
	was, is := gitMode(c.GetOldMode()), gitMode(c.GetMode())
	if was == is && (was == 0 || from == path && c.GetPatch() == "" && !c.GetBinary()) {
		return
	}
	before, after := quotePath("a/"+from), quotePath("b/"+path)
	p.printf("diff --git %s %s\n", before, after)
	switch {
	case was == 0:
		p.printf("new file mode %o\n", is)
		before = "/dev/null"
	case is == 0:
		p.printf("deleted file mode %o\n", was)
		after = "/dev/null"
	case was != is:
		p.printf("old mode %o\nnew mode %o\n", was, is)
	}
	if from != path && was != 0 && is != 0 {
		p.printf("rename from %s\nrename to %s\n", quotePath(from), quotePath(path))
	}
	if c.GetBinary() && !p.GetBinary() { // Otherwise the server sends the rest.
		p.printf("Binary files %s and %s differ\n", before, after)
	}
	if c.GetPatch() != "" {
		p.printf("--- %s\n+++ %s\n%s", withTab(before), withTab(after), p.escapeForTerminal(c.GetPatch()))
	}
}

// withTab adds a tab after a name that has a space, so that patch(1) finds its end.
func withTab(name string) string {
	if strings.Contains(name, " ") {
		return name + "\t"
	}
	return name
}

// escapeForTerminal escapes control characters if the output is a terminal. Anywhere else a patch must stay exact.
func (p *diffPrinter) escapeForTerminal(text string) string {
	if !p.terminal {
		return text
	}
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		cells := strings.Split(line, "\t")
		for j, cell := range cells {
			cells[j] = oneLine(cell)
		}
		lines[i] = strings.Join(cells, "\t")
	}
	return strings.Join(lines, "\n")
}
