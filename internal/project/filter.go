package project

import (
	"path"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

// maxKnownDirs bounds a Filter's memory.
const maxKnownDirs = 1 << 16

// Filter finds the paths of one state that people do not edit: .git, and whatever git ignores.
type Filter struct {
	root advice.Node
	// alsoGenerated adds installed packages and caches, even if no pattern names them.
	alsoGenerated bool
	dirs          map[string]*filteredDir
}

type filteredDir struct {
	node  advice.Node
	scope advice.Scope
	// excludedBy is the outermost excluded directory that this one is, or is in.
	excludedBy string
}

// NewFilter returns a Filter for the state with a root.
func NewFilter(root advice.Node, alsoGenerated bool) *Filter {
	return &Filter{root: root, alsoGenerated: alsoGenerated}
}

// Excludes returns "" for a path that people edit. Otherwise it returns the outermost excluded directory that holds the
// path, or else the path itself. A file that git tracks is never excluded.
func (f *Filter) Excludes(name string, n advice.Node) string {
	if name == "." {
		return ""
	}
	if f.dirs == nil || len(f.dirs) > maxKnownDirs {
		f.dirs = map[string]*filteredDir{}
	}
	dir := f.dir(path.Dir(name))
	excludedBy := dir.excludedBy
	if excludedBy == "" && f.matches(dir, name, n) {
		excludedBy = name
	}
	if excludedBy != "" && len(name) <= advice.MaxPath && dir.scope.Tracks(name) {
		return ""
	}
	return excludedBy
}

func (f *Filter) matches(in *filteredDir, name string, n advice.Node) bool {
	if lastName(name) == gitDirName || len(name) <= advice.MaxPath && in.scope.Ignores(name, n.IsDir()) {
		return true
	}
	return f.alsoGenerated && (LooksGenerated(lastName(name)) || isPythonEnvironment(n) || n.Has(cacheTag))
}

// LooksGenerated reports whether a path's names alone show it to be in .git, an installed package or a cache.
func LooksGenerated(path string) bool {
	return slices.ContainsFunc(strings.Split(path, "/"), func(name string) bool {
		return name == gitDirName || name == nodeModules || name == ".cache" || isPipSite(name) ||
			isCache(name, advice.Node{})
	})
}

func (f *Filter) dir(name string) *filteredDir {
	if known := f.dirs[name]; known != nil {
		return known
	}
	d := &filteredDir{node: f.root, scope: Advisor{}.NewScope()}
	if name != "." {
		parent := f.dir(path.Dir(name))
		d = &filteredDir{node: parent.node.Find(lastName(name)), scope: parent.scope, excludedBy: parent.excludedBy}
		if d.excludedBy == "" && f.matches(parent, name, d.node) {
			d.excludedBy = name
		}
	}
	if len(name) <= advice.MaxPath {
		d.scope = d.scope.Enter(d.node, name)
	}
	f.dirs[name] = d
	return d
}

func lastName(name string) string { return path.Base(name) }
