package engine

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

var mergeSeeds = flag.Int("merge-seeds", 150, "how many random histories of diffs and merges to try")

// picture is every path of a file system. The root is ".".
type picture map[string]pictured

type pictured struct {
	modelNode
	// modified is what it would be but for merges, and shown is what stat says.
	modified, shown time.Time
	ino             Ino
}

func pictureOf(s *Files) picture {
	p := picture{}
	var add func(name string, ino Ino)
	add = func(name string, ino Ino) {
		attr := must(s.Stat(ino))
		xattr, _ := s.Xattr(ino, modelXattr)
		original := readTree(s, func(v filesys.View) (time.Time, error) { return v.OriginalTime(attr) })
		n := pictured{modelNode{mode: attr.Mode, xattr: string(xattr)}, original, attr.Modified, ino}
		switch {
		case n.isDir():
			n.modified, n.shown = time.Time{}, time.Time{}
			for _, child := range namesIn(s, name) {
				add(path.Join(name, child), must(s.Lookup(ino, child)).Ino)
			}
		case n.isFile():
			n.data = must(readWhole(s, attr))
		default:
			n.data = must(s.Readlink(ino))
		}
		p[name] = n
	}
	add(".", Root)
	return p
}

// under is the nodes at and below a path.
func (p picture) under(dir string) map[string]modelNode {
	nodes := map[string]modelNode{}
	for name, n := range p {
		if name == dir || dir == "." || below(name, dir) {
			nodes[name] = n.modelNode
		}
	}
	return nodes
}

func scramble(r *rand.Rand, s *Files, steps int) {
	for range steps {
		p := pictureOf(s)
		paths := slices.Sorted(maps.Keys(p))
		dirs := slices.DeleteFunc(slices.Clone(paths), func(name string) bool { return !p[name].isDir() })
		some, dir, name := paths[r.IntN(len(paths))], p[dirs[r.IntN(len(dirs))]].ino, string(rune('a'+r.IntN(4)))
		n, text := p[some], fmt.Sprint(r.Uint64())
		switch r.IntN(16) { // many of these fail, as a program's would
		case 0, 1, 2:
			if f, _, err := s.Create(dir, name, Spec{Mode: 0o644}); err == nil {
				must(f.WriteAt([]byte([]string{text, "common"}[r.IntN(2)]), 0))
				_ = f.Close()
			}
		case 3, 4:
			_, _ = s.Make(dir, name, Spec{Mode: syscall.S_IFDIR | 0o755})
		case 5:
			_, _ = s.Make(dir, name, Spec{Mode: syscall.S_IFLNK | 0o777, Target: strings.Repeat(text, 1+40*r.IntN(2))})
		case 6, 7:
			_, _ = s.Link(n.ino, dir, name)
		case 8, 9:
			_ = s.Rename(
				p[path.Dir(some)].ino,
				path.Base(some),
				dir,
				name,
				[]RenameMode{RenameReplace, RenameExchange}[r.IntN(4)/3],
			)
		case 10:
			for _, gone := range slices.Backward(slices.Sorted(maps.Keys(p.under(some)))) {
				if some != "." && s.Unlink(dirAndName(s, gone)) != nil {
					_ = s.Rmdir(dirAndName(s, gone))
				}
			}
		case 11, 12:
			if f, err := s.Open(n.ino, true); err == nil {
				must(f.WriteAt([]byte([]string{text, n.data}[r.IntN(2)]), int64(r.IntN(2)*r.IntN(40))))
				_ = f.Close()
			}
		case 13:
			_, _ = s.SetAttr(n.ino, AttrChange{Size: new(int64(r.IntN(30)))})
		case 14:
			_, _ = s.SetAttr(n.ino, AttrChange{Mode: new(uint32(0o700 + r.IntN(2)))})
		default:
			_ = s.SetXattr(n.ino, modelXattr, []byte(strings.Repeat(text, 1+40*r.IntN(2))), XattrAny)
		}
	}
}

// requireDiff holds a diff to this: carried out on the old picture it gives the new, and it says nothing needless.
func requireDiff(t *testing.T, before, after picture, changes []PathChange) {
	removed, movedTo := map[string]bool{}, map[string]string{}
	for _, c := range changes {
		if c.Kind == Removed {
			require.Contains(t, before, c.Path)
			removed[c.Path] = true
		} else if c.From != "" {
			movedTo[c.From] = c.Path
		}
	}
	var destination func(string) string
	destination = func(name string) string {
		if to, moved := movedTo[name]; moved || name == "." {
			return path.Clean(to)
		}
		return path.Join(destination(path.Dir(name)), path.Base(name))
	}
	got := picture{}
	for name, n := range before {
		if to := destination(name); !removed[name] {
			got[to] = n
		}
	}
	for _, c := range changes {
		was, is := got[c.Path], after[c.Path]
		if c.Kind == Removed {
			continue
		}
		require.Equal(t, c.Kind == Added, was.mode == 0, "%+v", c)
		if c.Kind != Added {
			require.Equal(
				t,
				was.data != is.data || was.isFile() != is.isFile(),
				slices.Contains(c.Differs, "content"),
				"%+v",
				c,
			)
			require.Equal(
				t,
				was.modelNode != is.modelNode || !was.modified.Equal(is.modified),
				len(c.Differs) > 0,
				"%+v",
				c,
			)
		}
		got[c.Path] = is
	}
	require.Equal(t, after.under("."), got.under("."))
}

// modelMerge is the rules of a merge, with nothing spared.
type modelMerge struct {
	base, ours, theirs picture
	prefer             Side
	result             map[string]modelNode
	conflicts          []string
}

func (m *modelMerge) choose(name string, same func(a, b picture) bool, contested bool) picture {
	switch {
	case same(m.ours, m.theirs) || same(m.base, m.theirs) && !contested:
		return m.ours
	case same(m.base, m.ours) && !contested:
		return m.theirs
	}
	m.conflicts = append(m.conflicts, name)
	return map[bool]picture{true: m.theirs, false: m.ours}[m.prefer == Theirs]
}

func (m *modelMerge) merge(name string, inRemoved bool) {
	b, o, t := m.base[name], m.ours[name], m.theirs[name]
	if entered := o.isDir() && t.isDir() ||
		b.isDir() && (o.isDir() && t.mode == 0 || t.isDir() && o.mode == 0); !entered {
		same := func(x, y picture) bool { return maps.Equal(x.under(name), y.under(name)) }
		maps.Copy(m.result, m.choose(name, same, inRemoved && b.mode == 0).under(name))
		return
	}
	own := m.choose(name, func(x, y picture) bool { return x[name].modelNode == y[name].modelNode }, false)[name]
	all := maps.Clone(m.ours)
	maps.Copy(all, m.theirs)
	for _, child := range slices.Sorted(maps.Keys(all)) {
		if child != "." && path.Dir(child) == name {
			if m.merge(child, o.mode == 0 || t.mode == 0); own.mode == 0 && m.result[child].mode != 0 {
				own = map[bool]pictured{true: o, false: t}[o.mode != 0]
			}
		}
	}
	if own.mode != 0 {
		m.result[name] = own.modelNode
	}
}

// requireLinks holds that names which came from one side, and were one file there, still are.
func requireLinks(t *testing.T, ours, theirs, merged picture) {
	taken := func(name string) bool {
		return merged[name].modelNode != ours[name].modelNode || !merged[name].modified.Equal(ours[name].modified)
	}
	for a := range merged {
		sharesWithKept, linkedToKept := false, false
		for b := range merged {
			linked := merged[a].ino == merged[b].ino
			switch oneOfTheirs := theirs[a].ino == theirs[b].ino; {
			case merged[a].isDir() || merged[b].isDir():
			case taken(a) && taken(b):
				require.Equal(t, oneOfTheirs, linked, "%s and %s", a, b)
			case !taken(a) && !taken(b) && ours[a].ino == ours[b].ino &&
				!merged[a].modified.Equal(theirs[a].modified) && !merged[b].modified.Equal(theirs[b].modified):
				require.True(t, linked, "%s and %s", a, b)
			case taken(a) && oneOfTheirs && merged[a].modelNode == merged[b].modelNode:
				sharesWithKept, linkedToKept = true, linkedToKept || linked
			}
		}
		if sharesWithKept && !linkedToKept {
			t.Logf("%s is a copy of what it is a link to in theirs", a)
		}
	}
}

// requireMergeTimes holds that no file's time goes back, and that each whose content has changed is new.
func requireMergeTimes(t *testing.T, began time.Time, ours, merged picture) {
	for name, is := range merged {
		was := ours[name]
		if is.isDir() || was.isDir() || was.mode == 0 {
			continue
		}
		if was.modelNode != is.modelNode || !was.shown.Equal(is.shown) {
			require.False(t, is.shown.Before(began), name)
		}
	}
}

func (f *fixture) diff(from, to string, opts DiffOptions) (changes []PathChange) {
	require.NoError(
		f.t,
		f.Diff(
			f.t.Context(),
			must(ParseRef(from)),
			must(ParseRef(to)),
			opts,
			DiffVisitor{Change: func(c PathChange) error {
				changes = append(changes, c)
				return nil
			}},
		),
	)
	return changes
}

func TestRandomDiffsAndMergesMatchTheModel(t *testing.T) {
	for seed := range uint64(*mergeSeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, f := rand.New(rand.NewPCG(seed, 7)), newFixture(t)
			scramble(r, f.create("a"), 10+r.IntN(40))
			f.checkpoint("a@base")
			must(f.Branch(t.Context(), Ref{Disk: "a", Checkpoint: "base"}, "b"))
			first := pictureOf(f.files("a"))
			for round, base := 0, first; round < 4; round++ {
				into, from := "a", "b"
				if r.IntN(4) == 0 {
					into, from = from, into
				}
				scramble(r, f.files(into), r.IntN(2)*r.IntN(10))
				scramble(r, f.files(from), r.IntN(12))
				ours, theirs := pictureOf(f.files(into)), pictureOf(f.files(from))
				requireDiff(t, first, theirs, f.diff("a@base", from, DiffOptions{Patch: r.IntN(2) == 0}))
				requireDiff(t, ours, theirs, f.diff(into, from, DiffOptions{}))

				model := &modelMerge{
					base: base, ours: ours, theirs: theirs,
					prefer: []Side{"", Ours, Theirs}[r.IntN(3)], result: map[string]modelNode{},
				}
				model.merge(".", false)
				dry := f.merge(from, into, MergeOptions{Prefer: model.prefer, WholeFiles: true, DryRun: true})
				require.Equal(t, ours, pictureOf(f.files(into)))
				began := time.Now()
				done := must(f.Merge(t.Context(), Ref{Disk: from}, into,
					MergeOptions{Prefer: model.prefer, WholeFiles: true}))
				require.Equal(t, dry.Changes, done.Changes)
				overRenames := Merge{Conflicts: model.unforeseen(done), Notes: done.Notes}
				conflicts := conflictsOf(done)
				require.ElementsMatch(t, append(model.conflicts, conflictsOf(overRenames)...), conflicts)
				if r.IntN(3) == 0 && done.Saved != (Ref{}) {
					f.crash()
				}
				merged := pictureOf(f.files(into))
				if require.Equal(t, len(conflicts) == 0 || model.prefer != "", done.Merged); !done.Merged {
					require.Equal(t, ours, merged)
					continue
				}
				model.leaveOut(merged, pathsOfRenameConflicts(overRenames))
				require.Equal(t, model.result, merged.under("."))
				requireMergeTimes(t, began, ours, merged)
				require.Equal(t, theirs, pictureOf(f.files(from)))
				if requireLinks(t, ours, theirs, merged); done.Saved != (Ref{}) {
					require.Equal(t, ours, pictureOf(f.files(done.Saved.String())))
					base = theirs
				}
			}
			require.Empty(t, f.damage())
		})
	}
}

// The model knows only whole files. So a merge may differ from it where it has a conflict, and at hard links.
func TestRandomMergesByLineDifferFromTheModelOnlyAtConflictsAndLinks(t *testing.T) {
	for seed := range uint64(*mergeSeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, f := rand.New(rand.NewPCG(seed, 9)), newFixture(t)
			a := f.create("a")
			scramble(r, a, 10+r.IntN(40))
			base, b := pictureOf(a), f.branch("a", "b")
			scramble(r, a, r.IntN(16))
			scramble(r, b, r.IntN(16))
			ours, theirs := pictureOf(a), pictureOf(b)
			model := &modelMerge{
				base: base, ours: ours, theirs: theirs, prefer: []Side{Ours, Theirs}[r.IntN(2)],
				result: map[string]modelNode{},
			}
			done := f.merge("b", "a", MergeOptions{Prefer: model.prefer, Markers: r.IntN(2) == 0})
			model.followRenames(ours, theirs, conflictsOf(done))
			model.followRenames(theirs, ours, conflictsOf(done))
			model.merge(".", false)
			require.True(t, done.Merged)
			if done.Saved != (Ref{}) { // A merge that changes nothing syncs nothing.
				f.crash()
			}
			merged := pictureOf(f.files("a"))
			model.leaveOut(merged, pathsOfRenameConflicts(done))
			require.ElementsMatch(t, slices.Collect(maps.Keys(model.result)), slices.Collect(maps.Keys(merged)))
			for name, is := range merged {
				if is.modelNode != model.result[name] && !slices.Contains(model.conflicts, name) {
					require.True(t, ours.isLinked(name) || theirs.isLinked(name), name)
					require.True(t, pictureOf(f.files("a")).isLinked(name), name)
				}
			}
			require.Empty(t, f.damage())
		})
	}
}

// unforeseen returns the conflicts that the model lacks, which knows no renames: those over a path that one side has
// renamed, and that the other has vacated too.
func (m *modelMerge) unforeseen(done Merge) (conflicts []compare.Conflict) {
	foreseen := slices.Clone(m.conflicts)
	for _, c := range done.Conflicts {
		name := c.Path.String()
		hasVacated := func(p picture) bool { return p[name].mode == 0 || p[name].isDir() != m.base[name].isDir() }
		if i := slices.Index(foreseen, name); i >= 0 {
			foreseen = slices.Delete(foreseen, i, i+1)
		} else if hasVacated(m.ours) && hasVacated(m.theirs) && newPathInConflict.MatchString(c.Why) {
			conflicts = append(conflicts, c)
		}
	}
	return conflicts
}

// leaveOut removes some paths, with what is above and below them, from the model's result and from a real one.
func (m *modelMerge) leaveOut(merged picture, paths []string) {
	for _, name := range paths {
		maps.DeleteFunc(merged, func(other string, _ pictured) bool { return inLine(name, other) })
		maps.DeleteFunc(m.result, func(other string, _ modelNode) bool { return inLine(name, other) })
	}
}

var newPathInConflict = regexp.MustCompile(`has it at "([^"]*)"`)

// pathsOfRenameConflicts returns the old and the new paths of each conflict over a rename.
func pathsOfRenameConflicts(done Merge) (paths []string) {
	for _, c := range done.Conflicts {
		for _, match := range newPathInConflict.FindAllStringSubmatch(c.Why, -1) {
			paths = append(paths, c.Path.String(), match[1])
		}
	}
	for _, stranded := range done.Notes {
		paths = append(paths, stranded.Path.String())
	}
	return paths
}

// inLine reports whether two paths are the same, or one is under the other.
func inLine(a, b string) bool { return a == b || below(a, b) || below(b, a) }

// followRenames takes each edit of a file that the other side has renamed, and makes it that side's own edit at the new
// path. It skips the files that a merge has reported as conflicts.
func (m *modelMerge) followRenames(renamer, editor picture, reported []string) {
	for old, was := range m.base {
		edit := editor[old]
		isEdited := was.isFile() && edit.isFile() && edit.modelNode != was.modelNode
		if !isEdited || renamer.blocks(old) || slices.Contains(reported, old) {
			continue
		}
		for name, renamed := range renamer {
			isCopy := renamed.isFile() && renamed.data == was.data && m.base[name].mode == 0 &&
				!renamer.hasInode(was.ino) && !m.base.hasInode(renamed.ino)
			if renamed.ino != was.ino && !isCopy {
				continue
			}
			if renamed.modelNode != was.modelNode {
				m.conflicts = append(m.conflicts, name)
			}
			renamed.modelNode, edit.modelNode = edit.modelNode, was.modelNode
			renamer[name], editor[old] = renamed, edit
		}
	}
}

// blocks reports whether anything is at a path, or anything but a directory is on the way there.
func (p picture) blocks(name string) bool {
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if p[dir].mode != 0 && !p[dir].isDir() {
			return true
		}
	}
	return p[name].mode != 0
}

func (p picture) hasInode(ino Ino) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(p)), func(n pictured) bool { return n.ino == ino })
}

func (p picture) isLinked(name string) bool {
	for other, n := range p {
		if other != name && n.ino == p[name].ino {
			return true
		}
	}
	return false
}

// Each disk changes only a file of its own, so whatever the order of merges, each must give the later of two versions,
// with no conflict.
func TestRandomMergesAmongSeveralDisksKeepEachOnesLatestWork(t *testing.T) {
	type version struct {
		number int
		text   string // empty for no file
	}
	disks := []string{"a", "b", "c", "d"}
	for seed := range uint64(*mergeSeeds / 5) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, f := rand.New(rand.NewPCG(seed, 8)), newFixture(t)
			mkdir(f.create("a"), "dir")
			has := map[string]map[string]version{"a": {}}
			for step := 1; step < 60; step++ {
				into, from := disks[r.IntN(4)], disks[r.IntN(4)]
				switch {
				case has[from] == nil:
					continue
				case has[into] == nil:
					f.branch(from, into)
					has[into] = maps.Clone(has[from])
				case into == from || r.IntN(3) == 0:
					text := []string{"", "one", "two"}[r.IntN(3)]
					if has[into][into] = (version{step, text}); text != "" {
						save(f.files(into), "dir/"+into, text)
					} else {
						_ = f.files(into).Unlink(dirAndName(f.files(into), "dir/"+into))
					}
				default:
					done := f.merge(from, into, MergeOptions{})
					require.Empty(t, done.Conflicts, "step %d", step)
					for owner, theirs := range has[from] {
						if ours := has[into][owner]; theirs.number > ours.number &&
							(done.Saved != Ref{} || theirs.text != ours.text) {
							has[into][owner] = theirs
						}
					}
				}
				got := pictureOf(f.files(into))
				for _, owner := range disks {
					require.Equal(
						t,
						has[into][owner].text,
						got["dir/"+owner].data,
						"%s in %s at step %d",
						owner,
						into,
						step,
					)
				}
			}
			require.Empty(t, f.damage())
		})
	}
}

func TestBasesThatConflictStandInTheWayOnlyWhereTheSidesDiffer(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	b := f.branch("a", "b")
	save(a, "file", "a's")
	save(b, "file", "b's")
	f.checkpoint("a@own")
	f.checkpoint("b@own")
	f.merge("b@own", "a", MergeOptions{Prefer: Ours})
	f.merge("a@own", "b", MergeOptions{Prefer: Ours})
	save(b, "other", "x")
	_, err := f.Merge(t.Context(), Ref{Disk: "b"}, "a", MergeOptions{})
	require.ErrorIs(t, err, ErrNoBase)
	require.ErrorContains(t, err, `(b@own, a@own), which conflict at "file"`)
	save(b, "file", "a's")
	require.Equal(t, []string{"added other"}, summary(f.merge("b", "a", MergeOptions{}).Changes))
}
