package project

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/project/gitfiles"
)

// This file merges a git directory that both sides have changed. The result has the objects of both. Its HEAD, index,
// refs and logs only make sense together, so they all come from one side. That is theirs if we have changed none of
// them. Otherwise it is ours, and their commits get refs of their own.

const gitDirName = ".git"

func isGitDir(dir advice.Node) bool {
	return dir.Has("HEAD") && dir.Has("objects") && dir.Has("refs")
}

// checkoutFiles match the parts of a git directory that say what is checked out, or belong to a command in progress.
var checkoutFiles = []string{
	"*HEAD", "*MSG", "AUTO_MERGE", "BISECT_*", "MERGE_*", "fsmonitor*", "gc.*", "gitk.cache", "index",
	"info/refs", "info/sparse-checkout", "logs", "packed-refs", "rebase-*", "refs", "reftable", "sequencer",
	"sharedindex.*",
}

func adviseOnRepository(at advice.Place) advice.Advice {
	if at.Ours.Has("reftable") || at.Theirs.Has("reftable") {
		return adviseOnReftable(at)
	}
	base, ours, theirs := readRefs(at.Base), readRefs(at.Ours), readRefs(at.Theirs)
	if maps.Equal(base, ours) && stagesTheSame(at.Base, at.Ours) {
		return checkingOut(at, advice.TakeTheirs)
	}
	a := checkingOut(at, advice.KeepOurs)
	keepTheirCommits(&a, at, base, ours, theirs)
	return a
}

// adviseOnReftable is for refs in a binary format, to which none can be added here.
func adviseOnReftable(at advice.Place) advice.Advice {
	tables := func(dir advice.Node) string { return dir.Find("reftable/tables.list").Text(maxRefFileBytes) }
	switch {
	case tables(at.Theirs) == tables(at.Base):
		return checkingOut(at, advice.KeepOurs)
	case tables(at.Ours) == tables(at.Base) && stagesTheSame(at.Base, at.Ours):
		return checkingOut(at, advice.TakeTheirs)
	}
	return advice.Advice{
		Rule: advice.Whole,
		Why:  "its refs are in git's reftable format; fetch the other side's commits before you choose a side",
	}
}

// checkingOut returns the advice for a git directory, given the rule for what is checked out in its working trees.
func checkingOut(at advice.Place, checkout advice.Rule) advice.Advice {
	a := advice.Advice{Rule: advice.ByName, Files: map[string]string{}}
	shallow, config := mergeShallow(at, a.Files), mergeConfig(at, a.Files)
	a.Below = func(name string) advice.Rule {
		matches := func(pattern string) bool { return doublestar.MatchUnvalidated(pattern, name) }
		switch {
		case name == "objects": // One side may have pruned an object that the other's commits need.
			return advice.Union
		case name == "info" || name == "worktrees":
			return advice.ByName
		case name == "shallow":
			return shallow
		case name == "config":
			return config
		case matches("*.lock"): // One of theirs would stop every command.
			return advice.KeepOurs
		case slices.ContainsFunc(checkoutFiles, matches),
			matches("worktrees/*") && at.Ours.Find(name).IsDir() && at.Theirs.Find(name).IsDir():
			return checkout
		}
		return advice.Usual
	}
	return a
}

// stagesTheSame reports whether two git directories have the same changes staged, in each working tree of the first.
func stagesTheSame(a, b advice.Node) bool {
	return hasSameIndex(a, b) && !slices.ContainsFunc(a.Find("worktrees").Names(), func(name string) bool {
		return !hasSameIndex(a.Find("worktrees/"+name), b.Find("worktrees/"+name))
	})
}

// hasSameIndex disregards the file times that "git status" stores in an index.
func hasSameIndex(a, b advice.Node) bool {
	x, y := a.Find("index"), b.Find("index")
	if !x.Exists() && !y.Exists() {
		return true
	}
	return gitfiles.ReadIndex(x.Open(), maxTrackedPaths).SameEntries(gitfiles.ReadIndex(y.Open(), maxTrackedPaths))
}

// keepTheirCommits adds a ref for each that they have made or moved. A new branch or tag keeps its name if that is
// free. The rest go under refs/coppice.
func keepTheirCommits(a *advice.Advice, at advice.Place, base, ours, theirs refs) {
	source, taken, reached := at.Source, ours.withFolders(), ours.targets()
	for _, name := range slices.Sorted(maps.Keys(theirs)) {
		target := theirs[name]
		if target == base[name] && ours[name] != "" || !isObjectID(target) || target == ours[name] {
			continue
		}
		isNew := base[name] == "" && strings.HasPrefix(name, "refs/") && name != stashRef && taken.hasRoomFor(name) &&
			!at.Ours.Find(name).IsDir() // git may leave an empty folder behind.
		if !isNew && (reached[target] && !strings.HasPrefix(name, "refs/tags/") || target == base[name]) {
			continue
		}
		kept := name
		if !isNew {
			kept = taken.freeName("refs/coppice/" + source + "/" + shortName(name))
			a.Notes = append(a.Notes, fmt.Sprintf("What %s has at %s is now at %s.", source, name, kept))
		}
		taken.add(kept)
		a.Files[kept], reached[target] = target+"\n", true
	}
}

func shortName(ref string) string {
	ref = strings.TrimPrefix(strings.TrimPrefix(ref, "refs/"), "heads/")
	return strings.NewReplacer("/", "-", "@{", "-", "}", "").Replace(ref)
}

// mergeShallow returns the rule for the list of commits whose parents are missing, and adds the list to files if it is
// neither side's. A commit that either side has taken off the list has its parents in the result.
func mergeShallow(at advice.Place, files map[string]string) advice.Rule {
	read := func(dir advice.Node) []string {
		return slices.Sorted(strings.FieldsSeq(dir.Find("shallow").Text(maxRefFileBytes)))
	}
	has := func(list []string, commit string) bool {
		_, found := slices.BinarySearch(list, commit)
		return found
	}
	base, ours, theirs := read(at.Base), read(at.Ours), read(at.Theirs)
	merged := slices.Compact(slices.Sorted(slices.Values(slices.Concat(ours, theirs))))
	merged = slices.DeleteFunc(merged, func(commit string) bool {
		return has(base, commit) && has(ours, commit) != has(theirs, commit)
	})
	if slices.Equal(merged, theirs) {
		return advice.TakeTheirs
	}
	if len(merged) > 0 && !slices.Equal(merged, ours) {
		files["shallow"] = strings.Join(merged, "\n") + "\n"
	}
	return advice.KeepOurs
}
