package project

import (
	"maps"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

// adviseOnInstalls recognizes a directory of installed packages. If each side has installed something else there, no
// resolver has checked the two sets together, and their files may even overlap. So the directory is one conflict.
func adviseOnInstalls(at advice.Place, dir advice.Node) (a advice.Advice, recognized bool) {
	installed := installsIn(at.Name, dir)
	if installed == nil && at.Name != "." && at.TheyChanged(isWheelMetadata) { // The root has more than packages.
		installed = pipVersions
	}
	if installed == nil {
		return a, false
	}
	if !at.BothChanged() {
		return a, true
	}
	base, ours, theirs := installed(at.Base), installed(at.Ours), installed(at.Theirs)
	if !maps.Equal(base, ours) && !maps.Equal(base, theirs) && !maps.Equal(ours, theirs) {
		a = advice.Advice{
			Rule: advice.Whole, Why: "each side installed other packages; choose one, and then install again",
		}
	}
	return a, true
}

// installsIn returns the function that lists a directory's packages, or nil if it is not known to have any.
func installsIn(name string, dir advice.Node) func(advice.Node) versions {
	switch {
	case isPipSite(name):
		return pipVersions
	case name == nodeModules:
		return npmContents
	case name == "dpkg" && dir.Has("status"):
		return dpkgVersions
	case isPythonEnvironment(dir):
		return environmentContents
	}
	return nil
}

func environmentContents(environment advice.Node) versions {
	found := versions{}
	for _, site := range pipSitesIn(environment) {
		maps.Copy(found, pipVersions(environment.Find(site)))
	}
	for _, record := range environment.Find("conda-meta").Names() {
		found[record] = "conda"
	}
	return found
}

// npmRecords are the files in which npm, pnpm and yarn say what they have installed, at any depth.
var npmRecords = []string{npmLock, ".pnpm/lock.yaml", ".yarn-integrity", ".yarn-state.yml"}

const npmLock = ".package-lock.json"

// npmContents avoids reading each package if the directory has a record of them all.
func npmContents(site advice.Node) versions {
	found := versions{}
	for _, name := range npmRecords {
		if record := site.Find(name).Text(maxListBytes); record != "" {
			found[name] = record
		}
	}
	hasRecord := len(found) > 0
	for _, name := range npmNames(site) {
		found[name] = ""
		if !hasRecord {
			found[name] = npmVersion(site.Find(name))
		}
	}
	return found
}
