package control

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/project"
)

// diffFilter chooses the changes that a request wants, and sums up the rest.
type diffFilter struct {
	request *coppicev1.DiffRequest
	paths   []string

	older, newer             *advice.Tree    // nil for block disks
	olderFilter, newerFilter *project.Filter // nil unless the request wants them
	packages                 project.PackageDiff
	omitted                  tallies
}

func newDiffFilter(r *coppicev1.DiffRequest) (*diffFilter, error) {
	f := &diffFilter{request: r}
	for _, raw := range r.GetPaths() {
		name, err := cleanPath(raw)
		if err != nil {
			return nil, err
		}
		f.paths = append(f.paths, cmp.Or(name, "."))
	}
	return f, nil
}

func (f *diffFilter) hides() bool { return f.request.GetGitignore() || f.request.GetSourcesOnly() }

func (f *diffFilter) isSelective() bool { return len(f.paths) > 0 || f.request.GetGitignore() }

func (f *diffFilter) useTrees(older, newer *advice.Tree) {
	f.older, f.newer = older, newer
	if f.hides() {
		f.olderFilter = project.NewFilter(older.Root(), f.request.GetSourcesOnly())
		f.newerFilter = project.NewFilter(newer.Root(), f.request.GetSourcesOnly())
	}
}

func isWithin(name, dir string) bool {
	return dir == "." || name == dir || strings.HasPrefix(name, dir+"/")
}

// covers reports whether a path is one of the request's or is under one.
func (f *diffFilter) covers(name string) bool {
	return len(f.paths) == 0 || slices.ContainsFunc(f.paths, func(wanted string) bool { return isWithin(name, wanted) })
}

// apply reports whether a change is wanted. A rename into or out of what is wanted becomes an addition or a removal.
func (f *diffFilter) apply(c *engine.PathChange) (bool, error) {
	oldPath := cmp.Or(c.From, c.Path)
	wantsOld, oldHiddenBy := f.wants(f.olderFilter, oldPath, f.older.Node(c.Old))
	wantsNew, newHiddenBy := f.wants(f.newerFilter, c.Path, f.newer.Node(c.New))
	switch {
	case !wantsOld && !wantsNew:
		if hiddenBy := cmp.Or(newHiddenBy, oldHiddenBy); hiddenBy != "" {
			f.omitted.add(hiddenBy, c)
		}
	case c.From == "":
	case !wantsOld:
		*c = engine.PathChange{Kind: engine.Added, Path: c.Path, New: c.New}
	case !wantsNew:
		*c = engine.PathChange{Kind: engine.Removed, Path: c.From, Old: c.Old}
	}
	return wantsOld || wantsNew, cmp.Or(f.older.Err(), f.newer.Err())
}

// wants judges one side of a change. If a filter hides that side, it also returns the outermost path that is hidden.
func (f *diffFilter) wants(filter *project.Filter, name string, n advice.Node) (wanted bool, hiddenBy string) {
	if !n.Exists() || !f.covers(name) {
		return false, ""
	}
	f.packages.Note(name)
	if filter != nil {
		hiddenBy = filter.Excludes(name, n)
	}
	return hiddenBy == "" && (!f.request.GetPatch() || !project.GitRefuses(name)), hiddenBy
}

// summarize fills in the last part of the diff.
func (f *diffFilter) summarize(last *coppicev1.DiffResponse) error {
	if f.older == nil {
		return nil
	}
	older, newer := f.older.Root(), f.newer.Root()
	for _, p := range f.packages.Changes(older, newer) {
		last.Packages = append(last.Packages, &coppicev1.PackageChange{
			Manager: p.Manager, Name: validText(p.Name), Dir: []byte(p.Dir),
			OldVersion: validText(p.OldVersion), Version: validText(p.Version),
		})
	}
	last.Omitted = f.omitted.messages()
	missing := slices.IndexFunc(f.paths, func(p string) bool {
		return !older.Find(p).Exists() && !newer.Find(p).Exists()
	})
	if err := cmp.Or(f.older.Err(), f.newer.Err()); err != nil || missing < 0 {
		return err
	}
	return fmt.Errorf("%.200q was %w in either state; a path starts at the disk's root", f.paths[missing],
		engine.ErrNotFound)
}

func validText(text string) string { return strings.ToValidUTF8(text, "?") }

// directoryOf returns the directory at a depth that holds a change, or the deepest one that does.
func directoryOf(c *engine.PathChange, depth int) string {
	dir := c.Path
	if !c.New.IsDir() && !c.Old.IsDir() {
		dir = path.Dir(dir)
	}
	names := strings.SplitN(dir, "/", depth+1)
	return path.Join(names[:min(len(names), depth)]...)
}

// maxTallies bounds the paths that are counted separately.
const maxTallies = 1000

// tallies counts changes by path. The zero value is empty.
type tallies struct{ byPath map[string]*engine.Tally }

func (t *tallies) add(name string, c *engine.PathChange) {
	if t.byPath == nil {
		t.byPath = map[string]*engine.Tally{}
	}
	if t.byPath[name] == nil && len(t.byPath) >= maxTallies {
		name = "."
	}
	if t.byPath[name] == nil {
		t.byPath[name] = &engine.Tally{}
	}
	t.byPath[name].Count(*c)
}

func (t *tallies) messages() []*coppicev1.DirectoryTally {
	return messages(slices.Sorted(maps.Keys(t.byPath)), func(name string) *coppicev1.DirectoryTally {
		return &coppicev1.DirectoryTally{Path: []byte(name), Tally: tallyMessage(t.byPath[name])}
	})
}
