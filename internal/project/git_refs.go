package project

import (
	"fmt"
	"path"
	"regexp"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

const (
	maxRefFileBytes = 64 << 20
	maxRefDepth     = 32
	stashRef        = "refs/stash"
)

var isObjectID = regexp.MustCompile(`^[0-9a-f]{40}([0-9a-f]{24})?$`).MatchString

// refs maps each name that keeps a commit alive to an object's id, or to "ref: NAME". Besides those under refs/, it has
// each working tree's HEAD and each entry of the stash.
type refs map[string]string

func readRefs(gitDir advice.Node) refs {
	all := refs{}
	for line := range strings.Lines(gitDir.Find("packed-refs").Text(maxRefFileBytes)) {
		target, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		if isObjectID(target) && strings.HasPrefix(name, "refs/") && path.Clean(name) == name {
			all[name] = target
		}
	}
	all.addLoose(gitDir.Find("refs"), "refs")
	all.addLoose(gitDir.Find("HEAD"), "HEAD")
	worktrees := gitDir.Find("worktrees")
	for _, name := range worktrees.Names() {
		all.addLoose(worktrees.Find(name+"/HEAD"), "worktrees/"+name+"/HEAD")
	}
	for line := range strings.Lines(gitDir.Find("logs/" + stashRef).Text(maxRefFileBytes)) {
		if fields := strings.Fields(line); len(fields) > 1 && isObjectID(fields[1]) {
			all["stash@{"+fields[1][:12]+"}"] = fields[1]
		}
	}
	return all
}

func (r refs) addLoose(n advice.Node, name string) {
	const maxLooseRefBytes = 4096
	if n.IsFile() && !strings.HasSuffix(name, ".lock") {
		r[name] = strings.TrimSpace(n.Text(maxLooseRefBytes))
	}
	if strings.Count(name, "/") < maxRefDepth {
		for _, child := range n.Names() {
			r.addLoose(n.Find(child), name+"/"+child)
		}
	}
}

// targets returns the objects that real refs point to. A HEAD does not count, since the next checkout moves it.
func (r refs) targets() map[string]bool {
	targets := map[string]bool{}
	for name, target := range r {
		if strings.HasPrefix(name, "refs/") {
			targets[target] = true
		}
	}
	return targets
}

// refNames is true for each ref, and false for each folder of refs. No name can be both.
type refNames map[string]bool

func (r refs) withFolders() refNames {
	names := refNames{}
	for name := range r {
		names.add(name)
	}
	return names
}

func (n refNames) add(ref string) {
	n[ref] = true
	for dir := path.Dir(ref); dir != "."; dir = path.Dir(dir) {
		n[dir] = false
	}
}

func (n refNames) hasRoomFor(ref string) bool {
	for dir := path.Dir(ref); dir != "."; dir = path.Dir(dir) {
		if n[dir] {
			return false
		}
	}
	_, taken := n[ref]
	return !taken
}

// freeName adds a number to a name if that is taken.
func (n refNames) freeName(wanted string) string {
	name := wanted
	for i := 2; ; i++ {
		if _, taken := n[name]; !taken {
			return name
		}
		name = fmt.Sprintf("%s-%d", wanted, i)
	}
}
