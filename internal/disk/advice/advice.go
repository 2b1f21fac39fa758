// Package advice is how a merge learns what files mean. The engine knows only paths and bytes. An Advisor knows of git,
// package managers and databases, and reads the three states of a merge through this package's Nodes.
package advice

import "time"

// Advisor is safe for concurrent use.
type Advisor interface {
	// Advise says how to merge a path. It is called for each path that a merge visits, so it must usually be quick.
	Advise(Place) Advice
	// Group returns the names in a directory that are only valid together with a given name, or nil if it stands alone.
	// The first is the one that people know the group by.
	Group(dir Place, name string) []string
	// Classify says what one state has at a name, wherever that may have been moved from.
	Classify(name string, n Node) Class
	// TimeStep returns how coarsely some program in a directory notes a file's time, which with the file's size is all
	// that tells it of a change. It is zero for most files.
	TimeStep(dir Place, name string) time.Duration
	// NewScope returns the scope that lies above a state's root.
	NewScope() Scope
}

// Class says whether a path has rules of its own.
type Class int

const (
	// Ordinary has none.
	Ordinary Class = iota
	// Unit is a directory whose files are only valid together.
	Unit
	// Cache can be made again.
	Cache
)

// Place is what each state of a merge has at one path.
type Place struct {
	// Name is the last of the path, and DirName the one before it.
	Name, DirName      string
	Base, Ours, Theirs Node
	// Source is the name of the disk that theirs is a state of.
	Source string
	// BothChanged reports whether both sides have changed anything at or under the path. It costs what they changed.
	BothChanged func() bool
	// TheyChanged reports whether theirs may have changed a name that matches, in a directory that both sides have.
	TheyChanged func(matches func(name string) bool) bool
	// IsTracked reports whether either side has the path, or anything under it, in version control.
	IsTracked func() bool
}

// Rule is a way to merge a path, with all that is under it.
type Rule int

const (
	// Usual merges directories name by name, and text files line by line.
	Usual Rule = iota
	// KeepOurs changes nothing.
	KeepOurs
	// Either is for what can be made again. It keeps ours, unless theirs is chosen by its path.
	Either
	// TakeTheirs makes ours the same as theirs.
	TakeTheirs
	// Union adds what only theirs has, and never changes or removes anything of ours.
	Union
	// Whole is one conflict, unless the two sides are the same.
	Whole
	// ByName has a rule of its own for each name in a directory.
	ByName
)

// Advice says how to merge a path. The zero Advice is the usual way.
type Advice struct {
	Rule Rule
	// Why explains a Whole's conflict.
	Why string
	// Notes are sentences for whoever asked for the merge.
	Notes []string

	// The rest are for ByName. Below returns the rule of a path that starts at the directory.
	Below func(path string) Rule
	// Files are written after the rest of the merge, by their paths from the directory.
	Files map[string]string
}

// MaxPath is the length of the longest path that a Scope takes.
const MaxPath = 4096

// Part is what a build does with a file. Each part is stronger evidence than those before it.
type Part int

const (
	// NoPart means that nothing is known.
	NoPart Part = iota
	// Input is read by the build, and not written.
	Input
	// Generated is, or may be, written by the build.
	Generated
	// Remade is sure to be written again by the build, if it is older than its inputs.
	Remade
)

// Scope is what version control and build files say about the names in one directory. Paths start at the state's root,
// whose own path is ".". Scopes that come from one NewScope are for one goroutine.
type Scope interface {
	// Enter returns the scope of a directory that is in this one.
	Enter(dir Node, path string) Scope
	// Ignores reports whether a pattern excludes a path. A path that is tracked may match too.
	Ignores(path string, isDir bool) bool
	// Tracks reports whether a file, or anything below a directory, is under version control.
	Tracks(path string) bool
	// IsUnmergeable reports whether a file must not be merged by line, even if it looks like text.
	IsUnmergeable(path string) bool
	// HasBuild reports whether the directory, or one above it, has a build file.
	HasBuild() bool
	// PartOf returns the part that a file has in a build.
	PartOf(file Node, path string) Part
}
