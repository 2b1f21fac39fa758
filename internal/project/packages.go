package project

import (
	"cmp"
	"encoding/json"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

// This file reads which packages pip, npm and dpkg have installed.

// These are the package managers.
const (
	Pip  = "pip"
	NPM  = "npm"
	Dpkg = "dpkg"
)

const (
	sitePackages = "site-packages"
	distPackages = "dist-packages"
	nodeModules  = "node_modules"
	dpkgDir      = "var/lib/dpkg"
	// maxListBytes is the size of the largest list of packages or of their files that is read.
	maxListBytes = 32 << 20
)

// versions maps the names of packages to their versions.
type versions map[string]string

func isPythonEnvironment(dir advice.Node) bool { return dir.Has("pyvenv.cfg") || dir.Has("conda-meta") }

func isPipSite(name string) bool { return name == sitePackages || name == distPackages }

// isWheelMetadata is true of a name that marks an install in any directory, such as one for "pip install --target". An
// .egg-info does not, since a build leaves one among the sources.
func isWheelMetadata(name string) bool { return path.Ext(name) == ".dist-info" }

// pipSitesIn returns the paths, from a prefix such as a virtual environment, of the directories that pip installs to.
func pipSitesIn(prefix advice.Node) (sites []string) {
	for _, python := range prefix.Find("lib").Names() {
		for _, name := range []string{sitePackages, distPackages} {
			site := path.Join("lib", python, name)
			if strings.HasPrefix(python, "py") && prefix.Find(site).IsDir() {
				sites = append(sites, site)
			}
		}
	}
	return sites
}

// pipPackage reads the name of a package's metadata. Pip puts "~" before what it is about to remove.
func pipPackage(metadata string) (name, version string, ok bool) {
	extension := path.Ext(metadata)
	name, rest, _ := strings.Cut(strings.TrimSuffix(metadata, extension), "-")
	version, _, _ = strings.Cut(rest, "-")
	ok = (extension == ".dist-info" || extension == ".egg-info") && !strings.HasPrefix(name, "~")
	return strings.ToLower(strings.ReplaceAll(name, "_", "-")), cmp.Or(version, "unknown"), ok
}

func pipVersions(site advice.Node) versions {
	found := versions{}
	for _, metadata := range site.Names() {
		if name, version, ok := pipPackage(metadata); ok {
			found[name] = version
		}
	}
	return found
}

// npmNames returns the packages that are directly in a node_modules directory.
func npmNames(site advice.Node) (names []string) {
	for _, name := range site.Names() {
		if !strings.HasPrefix(name, "@") {
			names = append(names, name)
			continue
		}
		for _, member := range site.Find(name).Names() {
			names = append(names, name+"/"+member)
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return strings.HasPrefix(lastName(name), ".") })
}

// npmVersion returns "" for a package that is missing. That of a linked one is the link's target.
func npmVersion(dir advice.Node) string {
	if !dir.IsDir() {
		return dir.Text(advice.MaxPath)
	}
	file := dir.Find("package.json")
	if !file.Exists() {
		return ""
	}
	var manifest struct{ Version string }
	_ = json.Unmarshal([]byte(file.Text(maxListBytes)), &manifest) // The version is then unknown.
	return cmp.Or(manifest.Version, "unknown")
}

// linkedNPMVersion is npmVersion, but follows a link, such as a workspace's or pnpm's. The version is "linked" if that
// leads to no package on the disk.
func linkedNPMVersion(root advice.Node, at string) string {
	entry := root.Find(at)
	if entry.Type() != syscall.S_IFLNK {
		return npmVersion(entry)
	}
	target := entry.Text(advice.MaxPath)
	destination := path.Join(path.Dir(at), target)
	if path.IsAbs(target) || !filepath.IsLocal(destination) || !root.Find(destination).IsDir() {
		return "linked"
	}
	return cmp.Or(npmVersion(root.Find(destination)), "linked")
}

// dpkgPackage is one paragraph of dpkg's status file. Its state is a word such as "installed" or "unpacked".
type dpkgPackage struct{ name, version, state string }

func dpkgPackages(dir advice.Node) (packages []dpkgPackage) {
	for paragraph := range strings.SplitSeq(dir.Find("status").Text(maxListBytes), "\n\n") {
		fields := map[string]string{}
		for line := range strings.Lines(paragraph) {
			key, value, _ := strings.Cut(line, ":")
			fields[key] = strings.TrimSpace(value)
		}
		if status := strings.Fields(fields["Status"]); len(status) == 3 {
			packages = append(packages, dpkgPackage{fields["Package"], fields["Version"], status[2]})
		}
	}
	return packages
}

func dpkgVersions(dir advice.Node) versions {
	found := versions{}
	for _, p := range dpkgPackages(dir) {
		if p.state != "not-installed" && p.state != "config-files" {
			found[p.name] = p.version
		}
	}
	return found
}

// PackageChange is a package that was added, removed, or replaced by another version.
type PackageChange struct {
	Manager, Name string
	// Dir is the directory that the package is installed in, or listed in.
	Dir string
	// A version is empty on the side that lacks the package.
	OldVersion, Version string
}

// site is a directory of packages. For npm it has the name of one package too, so that the rest need not be read.
type site struct{ manager, dir, name string }

func (s site) versions(root advice.Node) versions {
	switch dir := root.Find(s.dir); s.manager {
	case Pip:
		return pipVersions(dir)
	case Dpkg:
		return dpkgVersions(dir)
	default:
		return versions{s.name: linkedNPMVersion(root, path.Join(s.dir, s.name))}
	}
}

// PackageDiff finds the packages that differ between two states, from the paths that do. The zero value has none.
type PackageDiff struct{ sites map[site]bool }

// Note takes a path that has changed.
func (d *PackageDiff) Note(changed string) {
	s, ok := siteOf(changed)
	if !ok {
		return
	}
	if d.sites == nil {
		d.sites = map[site]bool{}
	}
	d.sites[s] = true
}

// siteOf reports whether a change of a path can be one of a package's version, and where that package is.
func siteOf(changed string) (site, bool) {
	dir, name := path.Dir(changed), lastName(changed)
	if _, _, isMetadata := pipPackage(name); isMetadata && (isPipSite(lastName(dir)) || isWheelMetadata(name)) {
		return site{manager: Pip, dir: dir}, true
	}
	if strings.HasSuffix("/"+changed, "/"+dpkgDir+"/status") {
		return site{manager: Dpkg, dir: dir}, true
	}
	if name == "package.json" {
		dir, name = path.Dir(dir), lastName(dir)
	}
	if strings.HasPrefix(lastName(dir), "@") {
		dir, name = path.Dir(dir), lastName(dir)+"/"+name
	}
	return site{NPM, dir, name}, lastName(dir) == nodeModules && !strings.HasPrefix(lastName(name), ".")
}

// Changes takes the roots of the two states. The result is in order of directory, and then of name.
func (d *PackageDiff) Changes(before, after advice.Node) (changes []PackageChange) {
	for s := range d.sites {
		was, is := s.versions(before), s.versions(after)
		all := maps.Clone(was)
		maps.Copy(all, is)
		for name := range all {
			if was[name] != is[name] {
				changes = append(changes, PackageChange{s.manager, name, s.dir, was[name], is[name]})
			}
		}
	}
	slices.SortFunc(changes, func(a, b PackageChange) int {
		return cmp.Or(cmp.Compare(a.Dir, b.Dir), cmp.Compare(a.Name, b.Name))
	})
	return changes
}
