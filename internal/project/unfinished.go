package project

import (
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

// This file finds installs that were cut off, or that are still running, by what they have left behind.

// The search for projects visits at most searchDirs directories, down to searchDepth, and looks at no more than
// searchNames names in all.
const (
	searchDepth = 3
	searchDirs  = 256
	searchNames = 4096
)

// Unfinished is an install that has not run to its end.
type Unfinished struct {
	Manager, Dir string
	// Sign is what shows that.
	Sign string
}

// UnfinishedInstalls looks at the system's packages, and at those of the projects near a state's root.
func UnfinishedInstalls(root advice.Node) (found []Unfinished) {
	check := func(manager, dir string, signOf func(advice.Node) string) {
		if sign := signOf(root.Find(dir)); sign != "" {
			found = append(found, Unfinished{manager, dir, sign})
		}
	}
	check(Dpkg, dpkgDir, dpkgSign)
	prefixes, modules := findInstalls(root)
	for _, prefix := range append(prefixes, "usr/local") {
		for _, site := range pipSitesIn(root.Find(prefix)) {
			check(Pip, path.Join(prefix, site), pipSign)
		}
	}
	for _, dir := range modules {
		check(NPM, dir, npmSign)
	}
	return found
}

// findInstalls returns the paths of virtual environments and of node_modules directories, going breadth first.
func findInstalls(root advice.Node) (environments, modules []string) {
	queue, names := []string{"."}, 0
	for i := 0; i < min(len(queue), searchDirs); i++ {
		at, dir := queue[i], root.Find(queue[i])
		if dir.Has("pyvenv.cfg") {
			environments = append(environments, at)
			continue
		}
		if dir.Has(nodeModules) {
			modules = append(modules, path.Join(at, nodeModules))
		}
		const ownLinks = 2 // Each directory in a directory adds one more.
		if strings.Count(at, "/")+1 >= searchDepth || dir.Links == ownLinks {
			continue
		}
		for _, name := range dir.FirstNames(searchNames - names) {
			names++
			if name != nodeModules && name != gitDirName && dir.Find(name).IsDir() {
				queue = append(queue, path.Join(at, name))
			}
		}
	}
	return environments, modules
}

func dpkgSign(dir advice.Node) string {
	for _, p := range dpkgPackages(dir) {
		if !slices.Contains([]string{"installed", "not-installed", "config-files"}, p.state) {
			return fmt.Sprintf("%s is %s", p.name, p.state)
		}
	}
	if len(dir.Find("updates").Names()) > 0 {
		return "dpkg was interrupted"
	}
	return ""
}

// pipSign relies on the order in which pip and uv work: they set the old version aside, unpack the files and then the
// metadata, and write INSTALLER last.
func pipSign(site advice.Node) string {
	names, listed := site.Names(), map[string]bool{"__pycache__": true}
	for _, name := range names {
		switch {
		case strings.HasPrefix(name, "~"):
			return name + " was set aside, and not removed"
		case path.Ext(name) == ".egg-info" || path.Ext(name) == ".egg":
			listed = nil // Such a package does not always list its files.
		case path.Ext(name) != ".dist-info":
		case !hasAll(site.Find(name), "RECORD", "INSTALLER"):
			return name + " is incomplete"
		case listed != nil:
			addListed(listed, site.Find(name+"/RECORD"))
		}
	}
	for _, name := range names {
		if listed != nil && !listed[name] && site.Find(name).IsDir() {
			return name + " belongs to no installed package"
		}
	}
	return ""
}

// addListed adds the first name of each path in a package's RECORD.
func addListed(listed map[string]bool, record advice.Node) {
	for line := range strings.Lines(record.Text(maxListBytes)) {
		top, _, _ := strings.Cut(strings.TrimPrefix(line, `"`), "/")
		if !listed[top] {
			listed[strings.Clone(top)] = true
		}
	}
}

// isRetired matches the name under which npm keeps a package that it is replacing.
var isRetired = regexp.MustCompile(`^\..+-[0-9A-Za-z]{8}$`).MatchString

// npmSign relies on npm writing its list of packages last.
func npmSign(site advice.Node) string {
	if slices.ContainsFunc([]string{".pnpm", ".yarn-integrity", ".yarn-state.yml", ".bun"}, site.Has) {
		return ""
	}
	for _, name := range site.Names() {
		if isRetired(name) && site.Find(name).Has("package.json") {
			return name + " was set aside, and not removed"
		}
	}
	var lock struct{ Packages map[string]struct{} }
	_ = json.Unmarshal([]byte(site.Find(npmLock).Text(maxListBytes)), &lock) // It then lists no package.
	for _, name := range npmNames(site) {
		if _, isListed := lock.Packages[nodeModules+"/"+name]; !isListed && site.Find(name).IsDir() {
			return name + " is not in " + npmLock
		}
	}
	return ""
}
