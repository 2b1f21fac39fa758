package project

import (
	"fmt"
	"maps"
	"slices"
	"strings"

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

// isWorktreeDir is true of the directory in which a repository keeps the state of one more working tree.
func isWorktreeDir(dir advice.Node) bool { return hasAll(dir, "commondir", "gitdir", "HEAD") }

// independentPaths are the parts of a git directory that do not depend on what is checked out.
var independentPaths = []string{
	"branches", "config", "description", "hooks", "info/attributes", "info/exclude", "lfs", "modules", "rr-cache",
	"worktrees",
}

func adviseOnRepository(at advice.Place) advice.Advice {
	if at.Ours.Has("reftable") || at.Theirs.Has("reftable") {
		return adviseOnReftable(at)
	}
	base, ours, theirs := readRefs(at.Base), readRefs(at.Ours), readRefs(at.Theirs)
	if maps.Equal(base, ours) && stagesTheSame(at.Base, at.Ours) {
		return advice.Advice{Rule: advice.ByName, Below: gitRules(advice.TakeTheirs)}
	}
	a := advice.Advice{Rule: advice.ByName, Below: gitRules(advice.KeepOurs), Files: map[string]string{}}
	keepTheirCommits(&a, at.Source, base, ours, theirs)
	if shallow, grown := shallowOfBoth(at); grown {
		a.Files["shallow"] = shallow
	}
	return a
}

// adviseOnReftable is for refs in a binary format, to which none can be added here.
func adviseOnReftable(at advice.Place) advice.Advice {
	tables := func(dir advice.Node) string { return dir.Find("reftable/tables.list").Text(maxRefFileBytes) }
	switch {
	case tables(at.Theirs) == tables(at.Base):
		return advice.Advice{Rule: advice.ByName, Below: gitRules(advice.KeepOurs)}
	case tables(at.Ours) == tables(at.Base) && stagesTheSame(at.Base, at.Ours):
		return advice.Advice{Rule: advice.ByName, Below: gitRules(advice.TakeTheirs)}
	}
	return advice.Advice{
		Rule: advice.Whole,
		Why:  "its refs are in git's reftable format; fetch the other side's commits before you choose a side",
	}
}

// gitRules returns the rules of a git directory, given that of what is checked out.
func gitRules(checkedOut advice.Rule) func(string) advice.Rule {
	return func(path string) advice.Rule {
		switch {
		case path == "objects": // One side may have pruned an object that the other's commits need.
			return advice.Union
		case path == "info":
			return advice.ByName
		case slices.Contains(independentPaths, path):
			return advice.Usual
		}
		return checkedOut
	}
}

// stagesTheSame reports whether two indexes differ at most in the file times that "git status" stores there.
func stagesTheSame(a, b advice.Node) bool {
	x, y := a.Find("index"), b.Find("index")
	if !x.Exists() && !y.Exists() {
		return true
	}
	return gitfiles.ReadIndex(x.Open(), maxTrackedPaths).SameEntries(gitfiles.ReadIndex(y.Open(), maxTrackedPaths))
}

// keepTheirCommits adds a ref for each that they have made or moved. A new branch or tag keeps its name if that is
// free. The rest go under refs/coppice.
func keepTheirCommits(a *advice.Advice, source string, base, ours, theirs refs) {
	taken, reached := ours.withFolders(), ours.targets()
	for _, name := range slices.Sorted(maps.Keys(theirs)) {
		target := theirs[name]
		if target == base[name] && ours[name] != "" || !isObjectID(target) || target == ours[name] {
			continue
		}
		isNew := base[name] == "" && strings.HasPrefix(name, "refs/") && name != stashRef && taken.hasRoomFor(name)
		if !isNew && (reached[target] || target == base[name]) {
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

// shallowOfBoth lists the commits whose parents either side lacks, and reports whether any are only in their list.
func shallowOfBoth(at advice.Place) (text string, grown bool) {
	commits := strings.Fields(at.Ours.Find("shallow").Text(maxRefFileBytes))
	ours := len(commits)
	commits = append(commits, strings.Fields(at.Theirs.Find("shallow").Text(maxRefFileBytes))...)
	commits = slices.Compact(slices.Sorted(slices.Values(commits)))
	return strings.Join(commits, "\n") + "\n", len(commits) > ours
}
