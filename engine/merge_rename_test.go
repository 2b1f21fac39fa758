package engine

import (
	"fmt"
	"math/rand/v2"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// renameAgainstEdit has one side rename d/old and the other change it. The test then merges b into a.
func renameAgainstEdit(t *testing.T, test func(t *testing.T, f *fixture, renamer, editor *Files, renamerSide Side)) {
	for _, side := range []Side{Ours, Theirs} {
		t.Run(fmt.Sprint("renamed by ", side), func(t *testing.T) {
			f, renamer, editor := diverge(t, []string{"d/old", "1\n2\n3\n", "e/other", "x"}, nil, nil)
			if side == Theirs {
				renamer, editor = editor, renamer
			}
			require.NoError(t, rename(renamer, "d/old", "e/new"))
			save(editor, "d/old", "1\n2\nedited\n")
			test(t, f, renamer, editor, side)
			require.Empty(t, f.damage())
		})
	}
}

func TestAnEditFollowsARename(t *testing.T) {
	renameAgainstEdit(t, func(t *testing.T, f *fixture, _, _ *Files, side Side) {
		done := f.merge("b", "a", MergeOptions{})
		require.True(t, done.Merged)
		require.Equal(t, summary(f.diff(done.Saved.String(), "a", DiffOptions{})), summary(done.Changes))
		require.Equal(t, "1\n2\nedited\n", get(f.files("a"), "e/new"))
		require.Empty(t, namesIn(f.files("a"), "d"))
	})
}

func TestARenamedFileWithConflictingLinesSaysWhereItIsAndTakesMarkers(t *testing.T) {
	renameAgainstEdit(t, func(t *testing.T, f *fixture, renamer, _ *Files, _ Side) {
		save(renamer, "e/new", "1\n2\nrenamed\n")
		blocked := f.merge("b", "a", MergeOptions{})
		require.Equal(t, []string{"d/old"}, conflictsOf(blocked))
		require.Contains(t, blocked.Conflicts[0].Why, `has it at "e/new"`)
		require.Equal(t, []string{"e/new"}, conflictsOf(f.merge("b", "a", MergeOptions{Markers: true})))
		require.Subset(t, strings.Fields(get(f.files("a"), "e/new")), []string{"edited", "=======", "renamed"})
	})
}

func TestAnEditDoesNotFollowARenameToAPathThatItsOwnSideHasUsed(t *testing.T) {
	renameAgainstEdit(t, func(t *testing.T, f *fixture, _, editor *Files, _ Side) {
		save(editor, "e/new", "unrelated")
		require.Equal(t, []string{"d/old", "e/new"}, conflictsOf(f.merge("b", "a", MergeOptions{})))
	})
}

func TestAnEditIsNotLostWithARenameThatLosesAConflict(t *testing.T) {
	renameAgainstEdit(t, func(t *testing.T, f *fixture, _, editor *Files, side Side) {
		require.NoError(t, editor.Unlink(dirAndName(editor, "e/other")))
		require.NoError(t, editor.Rmdir(Root, "e"))
		done := f.merge("b", "a", MergeOptions{Prefer: map[Side]Side{Ours: Theirs, Theirs: Ours}[side]})
		require.Equal(t, []string{"d/old", "e/new"}, conflictsOf(done))
		require.Equal(t, "1\n2\nedited\n", get(f.files("a"), "d/old"))
	})
}

// Each side edits its own line of any files. Each directory, with its files, is renamed by at most one side.
func TestRandomRenamesAndMergesKeepBothSidesEdits(t *testing.T) {
	type file struct {
		dir   int
		name  string
		lines [2]int
	}
	text := func(id int, lines [2]int) string { return fmt.Sprintf("%d\nfile %d\n-\n%d\n", lines[0], id, lines[1]) }
	for seed := range uint64(*mergeSeeds / 3) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, f := rand.New(rand.NewPCG(seed, 11)), newFixture(t)
			a, dirs, files := f.create("a"), []string{"d0", "d1", "d2"}, make([]file, 9)
			pathOf := func(id int) string { return path.Join(dirs[files[id].dir], files[id].name) }
			basePaths := make([]string, len(files))
			for id := range files {
				files[id] = file{dir: id % len(dirs), name: fmt.Sprint("f", id)}
				basePaths[id] = pathOf(id)
				saveAll(a, pathOf(id), text(id, [2]int{}))
			}
			sides := []*Files{a, f.branch("a", "b")}
			for id := range files {
				for side, s := range sides {
					var own [2]int
					if own[side] = r.IntN(2); own[side] > 0 {
						files[id].lines[side] = own[side]
						save(s, basePaths[id], text(id, own))
					}
				}
			}
			for dir := range dirs {
				s := sides[r.IntN(2)]
				for id := dir; id < len(files); id += len(dirs) {
					if r.IntN(2) == 0 {
						files[id].name += "-renamed"
						require.NoError(t, rename(s, basePaths[id], pathOf(id)))
					}
				}
				if r.IntN(2) == 0 {
					require.NoError(t, rename(s, dirs[dir], dirs[dir]+"-renamed"))
					dirs[dir] += "-renamed"
				}
			}
			require.Empty(t, f.merge("b", "a", MergeOptions{}).Conflicts)
			f.crash()
			merged := pictureOf(f.files("a"))
			require.Len(t, merged, 1+len(dirs)+len(files))
			for id := range files {
				require.Equal(t, text(id, files[id].lines), merged[pathOf(id)].data)
			}
			require.Empty(t, f.damage())
		})
	}
}
