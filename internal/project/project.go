// Package project knows what a software project's files mean: git's, build tools', package managers', caches and
// databases. The engine has none of that knowledge. It takes this package's Advisor for its merges, and the control API
// uses the rest to filter and explain diffs.
//
// The input is whatever users have stored. So the package bounds what it reads, and treats what it cannot understand as
// ordinary files.
package project

import (
	"path"
	"slices"
	"strings"
	"time"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

// Advisor is the advice.Advisor of software projects.
type Advisor struct{}

// Advise is part of advice.Advisor.
func (Advisor) Advise(at advice.Place) advice.Advice {
	if a, recognized := adviseOnDirectory(at); recognized {
		return a
	}
	// Elsewhere .cache may hold what is not easily made again, such as poetry's virtual environments.
	isToolCache := at.Name == ".cache" && at.DirName == nodeModules
	if !isToolCache && !isCache(at.Name, at.Ours) || !at.BothChanged() || at.IsTracked() {
		return advice.Advice{}
	}
	if !at.Theirs.Exists() {
		return advice.Advice{Rule: advice.TakeTheirs}
	}
	// Half of each side's cache might be invalid. Ours is safe, since merged sources are newer than all that it holds.
	a := advice.Advice{Rule: advice.Either}
	if !slices.Contains(cacheNames, at.Name) && at.Ours.Has(cacheTag) {
		a.Notes = []string{"Both sides changed this cache, so the changes of " + at.Source + " are left out."}
	}
	return a
}

// adviseOnDirectory also keeps a directory whole if one side has removed it.
func adviseOnDirectory(at advice.Place) (a advice.Advice, recognized bool) {
	dir := at.Ours
	if !dir.IsDir() {
		dir = at.Theirs
	}
	switch {
	case !dir.IsDir():
		return a, false
	case isGitDir(at.Ours) && isGitDir(at.Theirs):
		if at.BothChanged() {
			a = adviseOnRepository(at)
		}
	case isGitDir(dir):
		if at.BothChanged() {
			a = advice.Advice{Rule: advice.Whole, Why: "it is a git repository on one side only"}
		}
	case isDatabaseDir(dir):
		if at.BothChanged() {
			a = advice.Advice{Rule: advice.Whole, Why: "it is a database"}
		}
	default:
		return adviseOnInstalls(at, dir)
	}
	return a, true
}

// Classify is part of advice.Advisor.
func (Advisor) Classify(name string, n advice.Node) advice.Class {
	switch {
	case n.IsDir() && (isGitDir(n) || isDatabaseDir(n) || installsIn(name, n) != nil):
		return advice.Unit
	case isCache(name, n):
		return advice.Cache
	}
	return advice.Ordinary
}

// cacheTag marks a directory of files that can be made again, such as cargo's target. See bford.info/cachedir.
const cacheTag = "CACHEDIR.TAG"

const pythonCache = "__pycache__"

var (
	cacheNames = []string{
		pythonCache, ".pytest_cache", ".mypy_cache", ".ruff_cache", ".coverage", ".eslintcache", ".stylelintcache",
		".vite", ".vite-temp", ".parcel-cache", ".turbo", ".sass-cache",
	}
	cacheExtensions = []string{".pyc", ".tsbuildinfo"}
)

func isCache(name string, n advice.Node) bool {
	// Some tools put the tag in a virtual environment, whose packages are no cache.
	return slices.Contains(cacheNames, name) || slices.Contains(cacheExtensions, path.Ext(name)) ||
		n.Has(cacheTag) && !isPythonEnvironment(n)
}

// TimeStep is part of advice.Advisor. Python trusts a .pyc file that has its source's size, and its time in seconds.
func (Advisor) TimeStep(dir advice.Place, name string) time.Duration {
	if path.Ext(name) == ".py" && (dir.Ours.Has(pythonCache) || dir.Theirs.Has(pythonCache)) {
		return time.Second
	}
	return 0
}

// databaseMarks are names that mark the directory of PostgreSQL, MySQL, MongoDB, LMDB, or LevelDB and its relatives.
var databaseMarks = [][]string{
	{"PG_VERSION", "global"}, {"ibdata1"}, {"WiredTiger"}, {"data.mdb"}, {"CURRENT", "LOCK"},
}

func isDatabaseDir(dir advice.Node) bool {
	return slices.ContainsFunc(databaseMarks, func(names []string) bool { return hasAll(dir, names...) })
}

func hasAll(dir advice.Node, names ...string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return !dir.Has(name) })
}

// logSuffixes end the names of the files that SQLite and DuckDB keep beside a database.
var logSuffixes = []string{"-wal", "-shm", "-journal", ".wal"}

// Group is part of advice.Advisor. A database is only valid together with its logs.
func (Advisor) Group(dir advice.Place, name string) []string {
	database := name
	for _, suffix := range logSuffixes {
		if stem, isLog := strings.CutSuffix(name, suffix); isLog {
			database = stem
		}
	}
	holder := dir.Ours
	if !holder.Has(database) {
		holder = dir.Theirs
	}
	if !holder.Has(database) {
		return nil
	}
	group, hasLog := []string{database}, database != name
	for _, suffix := range logSuffixes {
		group = append(group, database+suffix)
		for _, state := range []advice.Node{dir.Base, dir.Ours, dir.Theirs} {
			hasLog = hasLog || state.Has(database+suffix)
		}
	}
	if !hasLog || !isDatabaseFile(holder.Find(database)) {
		return nil
	}
	return group
}

func isDatabaseFile(file advice.Node) bool {
	header := make([]byte, 16)
	n, _ := file.Open().Read(header) // An empty file may be a database that has only its log so far.
	return file.IsFile() && (n == 0 || string(header) == "SQLite format 3\x00" || string(header[8:12]) == "DUCK")
}
