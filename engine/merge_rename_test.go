package engine

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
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

const tenLines = "1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n"

// tenLinesWith replaces some lines, each given before its new text.
func tenLinesWith(replacements ...string) string {
	return strings.NewReplacer(replacements...).Replace(tenLines)
}

// perform runs commands: "mv FROM TO", "rm PATH", "write PATH TEXT" in place, and "replace PATH TEXT" as sed -i does.
func perform(s *Files, commands ...string) {
	for _, command := range commands {
		switch words := strings.SplitN(command, " ", 3); words[0] {
		case "mv":
			must(0, rename(s, words[1], words[2]))
		case "rm":
			for _, name := range slices.Backward(slices.Sorted(maps.Keys(pictureOf(s).under(words[1])))) {
				saveAll(s, name, "")
			}
		case "write":
			saveAll(s, words[1], words[2])
		case "replace":
			saveAll(s, "temporary", words[2])
			must(0, rename(s, "temporary", words[1]))
		}
	}
}

func textsOf(s *Files) map[string]string {
	files := map[string]string{}
	for name, n := range pictureOf(s) {
		if !n.isDir() {
			files[name] = n.data
		}
	}
	return files
}

// divergeBy has one of a and b run the first commands, and the other the second. It returns the disks in that order.
func divergeBy(t *testing.T, firstSide Side, base, first, second []string) (f *fixture, one, other *Files) {
	f, one, other = diverge(t, base, nil, nil)
	if firstSide == Theirs {
		one, other = other, one
	}
	perform(one, first...)
	perform(other, second...)
	return f, one, other
}

func TestTheWinnerOfAConflictOverARenameHasItsWay(t *testing.T) {
	const sqlite = "SQLite format 3\x00"
	edited := tenLinesWith("2", "two")
	base := []string{
		"f", tenLines, "d/f", "f", "d/k", "k", "db/a.db", sqlite, "db/a.db-wal", "log",
		"in/pg/PG_VERSION", "17", "in/pg/global/c", "c", "in/__pycache__/x.pyc", "x",
	}
	for _, c := range []struct {
		one, other    []string
		conflict, why string
	}{
		{[]string{"mv f g"}, []string{"rm f"}, "f", `"g"`},
		{[]string{"mv f g", "write g " + edited}, []string{"rm f"}, "f", `"g"`},
		{[]string{"mv f g", "replace g " + edited}, []string{"rm f"}, "f", `"g"`},
		{[]string{"mv f g"}, []string{"mv f h", "write h " + edited}, "f", `"g"`},
		{[]string{"mv f g"}, []string{"mv f h", "replace h " + edited}, "f", `"h"`},
		{[]string{"mv d/k d/l"}, []string{"rm d/k"}, "d/k", `"d/l"`},
		{[]string{"mv d/k top", "rm d"}, []string{"rm d"}, "d/k", `"top"`},
		{[]string{"mv d e"}, []string{"mv d e", "rm e/k"}, "d/k", `"e/k"`},
		{[]string{"mv db moved", "write moved/a.db-shm index"}, []string{"rm db"}, "db/a.db", `"moved/a.db"`},
		{[]string{"mv in/pg pg"}, []string{"rm in/pg"}, "in/pg", `"pg"`},
		{[]string{"mv in/pg pg1"}, []string{"mv in/pg pg2"}, "in/pg", `"pg2"`},
	} {
		for _, side := range []Side{Ours, Theirs} {
			for _, winner := range []Side{Ours, Theirs} {
				name := fmt.Sprintf("%q by %s against %q, won by %s", c.one, side, c.other, winner)
				f, one, other := divergeBy(t, side, base, c.one, c.other)
				want := pictureOf(map[bool]*Files{true: one, false: other}[winner == side]).under(".")
				blocked := f.merge("b", "a", MergeOptions{Markers: true})
				require.False(t, blocked.Merged, name)
				require.Equal(t, []string{c.conflict}, conflictsOf(blocked), name)
				require.Contains(t, blocked.Conflicts[0].Why, "has it at "+c.why, name)
				require.Equal(t, blocked.Conflicts, f.merge("b", "a", MergeOptions{WholeFiles: true}).Conflicts, name)
				require.True(t, f.merge("b", "a", MergeOptions{At: map[string]Side{c.conflict: winner}}).Merged, name)
				require.Equal(t, want, pictureOf(f.files("a")).under("."), name)
				require.Empty(t, f.merge("b", "a", MergeOptions{}).Conflicts, name)
				require.Empty(t, f.damage(), name)
			}
		}
	}
}

func TestAConflictOverARenameDecidesOnlyItsOwnFile(t *testing.T) {
	base := []string{"d/f", tenLines, "d/k", "k"}
	first, second := tenLinesWith("2", "first"), tenLinesWith("2", "second")
	for _, c := range []struct {
		one, other         []string
		conflict           string
		oneWins, otherWins map[string]string
	}{
		{
			[]string{"mv d e"}, []string{"rm d/k"}, "d/k",
			map[string]string{"e/f": tenLines, "e/k": "k"}, map[string]string{"e/f": tenLines},
		},
		{
			[]string{"mv d e"}, []string{"mv d/f top"}, "d/f",
			map[string]string{"e/f": tenLines, "e/k": "k"}, map[string]string{"top": tenLines, "e/k": "k"},
		},
		{
			[]string{"mv d/f g", "write g " + first}, []string{"write d/f " + second}, "d/f",
			map[string]string{"g": first, "d/k": "k"}, map[string]string{"g": second, "d/k": "k"},
		},
		{
			[]string{"mv d e", "replace e/f " + first}, []string{"replace d/f " + second}, "d/f",
			map[string]string{"e/f": first, "e/k": "k"}, map[string]string{"e/f": second, "e/k": "k"},
		},
	} {
		for _, side := range []Side{Ours, Theirs} {
			for _, winner := range []Side{Ours, Theirs} {
				name := fmt.Sprintf("%q by %s against %q, won by %s", c.one, side, c.other, winner)
				f, _, _ := divergeBy(t, side, base, c.one, c.other)
				require.False(t, f.merge("b", "a", MergeOptions{}).Merged, name)
				done := f.merge("b", "a", MergeOptions{Prefer: winner})
				require.Equal(t, []string{c.conflict}, conflictsOf(done), name)
				want := map[bool]map[string]string{true: c.oneWins, false: c.otherWins}[winner == side]
				require.Equal(t, want, textsOf(f.files("a")), name)
				require.Empty(t, f.damage(), name)
			}
		}
	}
}

func TestAFileStaysIfItsNewPathLosesAConflict(t *testing.T) {
	base := []string{
		"f", tenLines, "g", "g", "d/x", "x", "e/y", "y", "db/a.db", "SQLite format 3\x00", "db/a.db-wal", "log",
	}
	for _, c := range []struct{ winner, loser []string }{
		{[]string{"rm e"}, []string{"mv f e/f"}},
		{[]string{"rm e"}, []string{"mv f e/f", "replace e/f " + tenLinesWith("2", "two")}},
		{[]string{"rm e"}, []string{"mv d e/d"}},
		{[]string{"rm e", "write d/x edited"}, []string{"write e/new/z z", "mv g e/new/g"}},
		{[]string{"mv f new"}, []string{"mv g new"}},
		{[]string{"write g edited"}, []string{"mv d/x g"}},
		{[]string{"write g edited"}, []string{"write g " + tenLines, "rm f"}},
		{[]string{"mv f new", "write new " + tenLinesWith("2", "two")}, []string{"mv g f"}},
		{[]string{"mv d e/d"}, []string{"mv e d/e"}},
		{[]string{"write new other"}, []string{"mv db/a.db new", "rm db/a.db-wal"}},
		{[]string{"write new other"}, []string{"mv db new", "rm new/a.db-wal"}},
	} {
		for _, side := range []Side{Ours, Theirs} {
			name := fmt.Sprintf("%q by %s against %q", c.winner, side, c.loser)
			f, winner, _ := divergeBy(t, side, base, c.winner, c.loser)
			want := textsOf(winner)
			require.NotEmpty(t, f.merge("b", "a", MergeOptions{Prefer: side}).Notes, name)
			require.Equal(t, want, textsOf(f.files("a")), name)
			require.Empty(t, f.damage(), name)
		}
	}
}

// No two lines are the same. Whichever side wins, the result has each line of the base that both sides have anywhere.
func TestRandomRenamesAndMergesLoseNoFileThatBothSidesKept(t *testing.T) {
	for seed := range uint64(*mergeSeeds / 3) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, f := rand.New(rand.NewPCG(seed, 13)), newFixture(t)
			a, names := f.create("a"), []string{"f", "g", "d/f", "d/k", "d/sub/f", "e/k"}
			for _, name := range names {
				saveAll(a, name, strings.Join(randomLines(r, 12), ""))
			}
			base, b := textsOf(a), f.branch("a", "b")
			history := slices.Concat(rearrange(r, a), []string{"against"}, rearrange(r, b))
			ours, theirs, winner := textsOf(a), textsOf(b), []Side{Ours, Theirs}[r.IntN(2)]
			require.True(t, f.merge("b", "a", MergeOptions{Prefer: winner}).Merged)
			all := [3]string{fmt.Sprint(ours), fmt.Sprint(theirs), fmt.Sprint(textsOf(a))}
			for name, text := range base {
				for line := range strings.Lines(text) {
					if strings.Contains(all[0], line) && strings.Contains(all[1], line) {
						require.True(t, strings.Contains(all[2], line), "%s, won by %s: %.30q", name, winner, history)
					}
				}
			}
			require.Empty(t, f.damage())
		})
	}
}

func TestAnEditDoesNotFollowARenameOutOfGitsSight(t *testing.T) {
	for _, side := range []Side{Ours, Theirs} {
		f, _, _ := divergeBy(t, side, []string{".gitignore", "*.bak\n", "f", "f", "old.bak", "old"},
			[]string{"mv f f.bak", "mv old.bak new.bak"}, []string{"write f edited", "write old.bak edited"})
		require.Equal(t, []string{"f"}, conflictsOf(f.merge("b", "a", MergeOptions{})), side)
	}
}

func TestAnEditNeverReachesALinkThatHasADatabasesLog(t *testing.T) {
	const sqlite = "SQLite format 3\x00"
	for _, side := range []Side{Ours, Theirs} {
		f, linker, _ := divergeBy(t, side, []string{"a.db", sqlite}, []string{"write link.db-wal log"},
			[]string{"write a.db " + sqlite + "edited"})
		must(linker.Link(must(linker.Resolve("a.db")).Ino, Root, "link.db"))
		require.True(t, f.merge("b", "a", MergeOptions{}).Merged)
		want := map[string]string{"a.db": sqlite + "edited", "link.db": sqlite, "link.db-wal": "log"}
		require.Equal(t, want, textsOf(f.files("a")), side)
	}
}

func TestAnEditNeverFollowsARenameIntoWhatIsOnlyValidAsAWhole(t *testing.T) {
	const sqlite = "SQLite format 3\x00"
	base, edit := []string{"d/a.db", sqlite + "base"}, []string{"write d/a.db " + sqlite + "edited"}
	log := []string{"write d/a.db-wal log"}
	for _, c := range []struct{ renamer, editor []string }{
		{[]string{"mv d e", "write e/a.db-wal log"}, edit},
		{[]string{"mv d/a.db d/b.db", "write d/b.db-wal log"}, edit},
		{[]string{"mv d e", "replace e/a.db " + sqlite + "base", "write e/a.db-journal log"}, edit},
		{[]string{"mv d e"}, log},
		{[]string{"mv d e"}, slices.Concat(edit, log)},
		{[]string{"mv d/a.db d/b.db"}, slices.Concat(edit, log)},
		{[]string{"mv d e", "write e/data.mdb pages"}, edit},
		{[]string{"mv d node_modules"}, edit},
		{[]string{"mv d e", "write e/CACHEDIR.TAG tag"}, edit},
		{[]string{"mv d .git", "write .git/HEAD head", "write .git/objects/o o", "write .git/refs/r r"}, edit},
	} {
		for _, side := range []Side{Ours, Theirs} {
			for _, winner := range []Side{Ours, Theirs} {
				name := fmt.Sprintf("%q by %s against %q, won by %s", c.renamer, side, c.editor, winner)
				f, renamer, editor := divergeBy(t, side, base, c.renamer, c.editor)
				want := textsOf(renamer)
				if winner != side {
					maps.Copy(want, textsOf(editor))
				}
				blocked := f.merge("b", "a", MergeOptions{})
				require.Equal(t, []string{"d/a.db"}, conflictsOf(blocked), name)
				require.Contains(t, blocked.Conflicts[0].Why, "has it at", name)
				require.True(t, f.merge("b", "a", MergeOptions{Prefer: winner}).Merged, name)
				require.Equal(t, want, textsOf(f.files("a")), name)
				require.False(t, pictureOf(f.files("a")).isLinked("d/a.db"), name)
			}
		}
	}
}

func TestDatabasesOfOneNameInTwoRemovedDirectoriesAreTwoConflicts(t *testing.T) {
	for _, side := range []Side{Ours, Theirs} {
		f, _, _ := divergeBy(t, side, []string{"d/a.db", "SQLite format 3\x00", "e/a.db", "SQLite format 3\x00"},
			[]string{"rm d", "rm e"}, []string{"write d/a.db-wal log", "write e/a.db-wal log"})
		require.Equal(t, []string{"d/a.db", "e/a.db"}, conflictsOf(f.merge("b", "a", MergeOptions{})), side)
	}
}

func TestEditsFollowARenameInEveryLaterMerge(t *testing.T) {
	f, a, b := divergeBy(t, Ours, []string{"f", tenLines}, []string{"mv f g"},
		[]string{"replace f " + tenLinesWith("2", "B")})
	require.True(t, f.merge("b", "a", MergeOptions{}).Merged)
	perform(a, "replace g "+tenLinesWith("2", "B", "5", "A"))
	perform(b, "replace f "+tenLinesWith("2", "B", "8", "BB"))
	require.True(t, f.merge("b", "a", MergeOptions{}).Merged)
	require.Equal(t, map[string]string{"g": tenLinesWith("2", "B", "5", "A", "8", "BB")}, textsOf(a))

	perform(b, "replace f "+tenLinesWith("2", "BBB", "8", "BB"))
	require.True(t, f.merge("a", "b", MergeOptions{}).Merged)
	require.Equal(t, map[string]string{"g": tenLinesWith("2", "BBB", "5", "A", "8", "BB")}, textsOf(b))
}

func TestAnEditDoesNotFollowAGuessBetweenSimilarFiles(t *testing.T) {
	for _, side := range []Side{Ours, Theirs} {
		f, _, _ := divergeBy(t, side, []string{"f", tenLines},
			[]string{"write g " + tenLines, "write h " + tenLines, "rm f"},
			[]string{"write f " + tenLinesWith("2", "B")})
		blocked := f.merge("b", "a", MergeOptions{})
		require.Equal(t, []string{"f"}, conflictsOf(blocked))
		require.Contains(t, blocked.Conflicts[0].Why, `has it at "g"`)
	}
}

func TestBothSidesMayMakeTheSameRenameAndReplaceTheSameOutput(t *testing.T) {
	f, a, _ := divergeBy(t, Ours, []string{"f", tenLines, ".gitignore", "dist\n", "dist/1.js", tenLines},
		[]string{"mv f g", "write g " + tenLinesWith("2", "A"), "rm dist/1.js", "write dist/2.js " + tenLines},
		[]string{"mv f g", "replace g " + tenLinesWith("8", "B"), "rm dist/1.js", "write dist/3.js " + tenLines})
	require.Empty(t, f.merge("b", "a", MergeOptions{}).Conflicts)
	require.Equal(t, tenLinesWith("2", "A", "8", "B"), get(a, "g"))
}
