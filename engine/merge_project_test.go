package engine

import (
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// saveAll writes files in place, and makes their directories. Empty content removes a file or a directory.
func saveAll(s *Files, files ...string) {
	for i := 0; i < len(files); i += 2 {
		name, content := files[i], files[i+1]
		names := strings.Split(name, "/")
		for depth := 1; depth < len(names); depth++ {
			if _, err := s.Resolve(path.Join(names[:depth]...)); err != nil {
				mkdir(s, path.Join(names[:depth]...))
			}
		}
		switch attr, err := s.Resolve(name); {
		case content == "" && attr.IsDir():
			must(0, s.Rmdir(dirAndName(s, name)))
		case content == "":
			must(0, s.Unlink(dirAndName(s, name)))
		case err != nil:
			save(s, name, content)
		default:
			f := must(s.Open(attr.Ino, true))
			must(f.SetAttr(AttrChange{Size: new(int64)}))
			must(f.WriteAt([]byte(content), 0))
			must(0, f.Close())
		}
	}
}

// diverge makes the disk a, and its branch b, from three lists for saveAll.
func diverge(t *testing.T, base, ours, theirs []string) (f *fixture, a, b *Files) {
	f = newFixture(t)
	a = f.create("a")
	saveAll(a, base...)
	b = f.branch("a", "b")
	saveAll(a, ours...)
	saveAll(b, theirs...)
	return f, a, b
}

func conflictsOf(m Merge) (paths []string) {
	for _, c := range m.Conflicts {
		paths = append(paths, c.Path.String())
	}
	return paths
}

func TestTextMergesByLineAndSurvivesACrashAndAFlush(t *testing.T) {
	middle := strings.Repeat("the same line\n", 100_000)
	f, a, b := diverge(t,
		[]string{"f", "1\n" + middle + "3\n"}, []string{"f", "one\n" + middle + "3\n"},
		[]string{"f", "1\n" + middle + "three\n"})
	must(b.SetAttr(must(b.Resolve("f")).Ino, AttrChange{Mode: new(uint32(0o755))}))
	reader := must(a.Open(must(a.Resolve("f")).Ino, false))
	require.Equal(t, []string{"f"}, conflictsOf(f.merge("b", "a", MergeOptions{WholeFiles: true})))

	done := f.merge("b", "a", MergeOptions{})
	require.True(t, done.Merged && done.Changes[0].Combined)
	require.True(t, must(readAll(reader)) == "one\n"+middle+"3\n")
	f.crash()
	f.gc()
	a = f.files("a")
	require.True(t, get(a, "f") == "one\n"+middle+"three\n")
	require.EqualValues(t, 0o755, must(a.Resolve("f")).Mode&0o777)
	require.Empty(t, f.merge("b", "a", MergeOptions{}).Changes)
	require.Empty(t, f.damage())
}

func TestEachConflictCanBeDecidedByItself(t *testing.T) {
	all := func(text string) []string {
		return []string{"d/kept", text, "d/taken", text, "marked", text, "binary", "\x00" + text}
	}
	f, a, _ := diverge(t, all("base\n"), all("ours\n"), all("theirs\n"))
	opts := MergeOptions{At: map[string]Side{"./d/": Ours, "d/taken": Theirs}, Markers: true}
	require.False(t, f.merge("b", "a", opts).Merged, "a binary file cannot have markers")
	require.Equal(t, "ours\n", get(a, "marked"))

	opts.Prefer, opts.At["typo"] = Theirs, Ours
	require.ErrorContains(t, second(f.Merge(t.Context(), Ref{Disk: "b"}, "a", opts)),
		`no conflict to decide at or under "typo"`)
	delete(opts.At, "typo")
	require.True(t, f.merge("b", "a", opts).Merged)
	require.Equal(t,
		[]string{"ours\n", "theirs\n", "<<<<<<< a\nours\n=======\ntheirs\n>>>>>>> b\n", "\x00theirs\n"},
		[]string{get(a, "d/kept"), get(a, "d/taken"), get(a, "marked"), get(a, "binary")})
}

func TestALinkThatOneSideAddsFollowsTheOthersEdit(t *testing.T) {
	for _, linker := range []string{"a", "b"} {
		for _, linkerEdits := range []bool{false, true} {
			f, a, b := diverge(t, []string{"f", "1\n2\n3\n"}, nil, nil)
			links, edits, want := a, b, "one\n2\n3\n"
			if linker == "b" {
				links, edits = b, a
			}
			must(links.Link(must(links.Resolve("f")).Ino, Root, "link"))
			saveAll(edits, "f", want)
			if linkerEdits {
				saveAll(links, "f", "1\n2\nthree\n")
				want = "one\n2\nthree\n"
			}
			require.True(t, f.merge("b", "a", MergeOptions{}).Merged)
			require.Equal(t, must(a.Resolve("f")).Ino, must(a.Resolve("link")).Ino, "%s %v", linker, linkerEdits)
			require.Equal(t, want, get(a, "link"))
			require.Empty(t, f.damage())
		}
	}
}

func TestWhatIsOnlyValidAsAWholeIsNeverMixed(t *testing.T) {
	const sqlite, site = "SQLite format 3\x00", "env/lib/python3.12/site-packages/"
	const installed = "Package: %\nStatus: install ok installed\nVersion: 1\n\n"
	dpkg := func(names ...string) (status []string) {
		text := ""
		for _, name := range names {
			text += strings.Replace(installed, "%", name, 1)
		}
		return []string{"var/lib/dpkg/status", text}
	}
	for conflict, c := range map[string]struct{ base, ours, theirs []string }{
		"app.db":  {[]string{"app.db", sqlite + "1"}, []string{"app.db-wal", "log"}, []string{"app.db", sqlite + "2"}},
		"my.db":   {[]string{"my.db", sqlite + "1"}, []string{"my.db", sqlite + "2"}, []string{"my.db-wal", "log"}},
		"gone.db": {[]string{"gone.db", sqlite + "1"}, []string{"gone.db", ""}, []string{"gone.db-wal", "log"}},
		"they-removed": {
			[]string{"they-removed/data.mdb", "1", "they-removed/lock.mdb", "1"},
			[]string{"they-removed/lock.mdb", "2"},
			[]string{"they-removed/data.mdb", "", "they-removed/lock.mdb", "", "they-removed", ""},
		},
		"in/we-removed": {
			[]string{"in/we-removed/data.mdb", "1"},
			[]string{"in/we-removed/data.mdb", "", "in/we-removed", "", "in", ""},
			[]string{"in/we-removed/lock.mdb", "2"},
		},
		"in/nested": {
			[]string{"in/nested/data.mdb", "1"}, []string{"in/nested/lock.mdb", "2"},
			[]string{"in/nested/data.mdb", "", "in/nested", "", "in", ""},
		},
		"pg": {
			[]string{"pg/PG_VERSION", "17", "pg/global/c", "1"}, []string{"pg/base/1", "x"}, []string{"pg/base/2", "y"},
		},
		"env": {
			[]string{"env/pyvenv.cfg", "home", "env/CACHEDIR.TAG", "tag", site + "pip-1.dist-info/RECORD", "r"},
			[]string{site + "a-1.dist-info/RECORD", "r"}, []string{site + "b-1.dist-info/RECORD", "r"},
		},
		"new-target": {
			nil, []string{"new-target/a-1.dist-info/RECORD", "r"}, []string{"new-target/b-1.dist-info/RECORD", "r"},
		},
		"target": {
			[]string{"target/x-1.dist-info/RECORD", "r"},
			[]string{"target/a-1.dist-info/RECORD", "r"}, []string{"target/b-1.dist-info/RECORD", "r"},
		},
		"node_modules": {
			[]string{"node_modules/x/package.json", "{}"},
			[]string{"node_modules/a/package.json", "{}"}, []string{"node_modules/@s/b/package.json", "{}"},
		},
		"var/lib/dpkg": {dpkg("m", "n"), dpkg("a", "m", "n"), dpkg("m", "n", "z")},
	} {
		for _, winner := range []Side{Ours, Theirs} {
			f, a, b := diverge(t, c.base, c.ours, c.theirs)
			want := pictureOf(map[Side]*Files{Ours: a, Theirs: b}[winner]).under(".")
			require.Equal(t, []string{conflict}, conflictsOf(f.merge("b", "a", MergeOptions{Markers: true})))
			require.True(t, f.merge("b", "a", MergeOptions{At: map[string]Side{conflict: winner}}).Merged)
			require.Equal(t, want, pictureOf(a).under("."), "%s for %s", conflict, winner)
		}
	}
}

func TestCachesNeverBlockAMerge(t *testing.T) {
	const site = "env/lib/python3.12/site-packages/"
	caches := func(text string) []string {
		return []string{
			"__pycache__/m.pyc", text, ".pytest_cache/v/lastfailed", text, "target/CACHEDIR.TAG", "tag",
			"target/debug/app", text, "node_modules/.vite/deps.json", text, site + "kept/__pycache__/k.pyc", text,
		}
	}
	f, a, _ := diverge(t,
		[]string{"env/pyvenv.cfg", "home", site + "old/o.py", "old", site + "old-1.dist-info/RECORD", "r"},
		append(caches("ours"), site+"old/__pycache__/o.pyc", "ours"),
		append(caches("theirs"), site+"old/o.py", "", site+"old", "", site+"old-1.dist-info/RECORD", "",
			site+"old-1.dist-info", "", site+"new-1.dist-info/RECORD", "r"))
	done := f.merge("b", "a", MergeOptions{})
	require.Empty(t, conflictsOf(done))
	require.Equal(t, "ours", get(a, "target/debug/app"))
	require.ElementsMatch(t, []string{"kept", "new-1.dist-info"}, namesIn(a, site))
}

func TestOnlyAToolsOwnDotCacheIsLeftOutOfAMerge(t *testing.T) {
	f, a, _ := diverge(t, nil,
		[]string{".cache/pip/x", "ours", "node_modules/.cache/x", "ours"},
		[]string{".cache/poetry/x", "theirs", "node_modules/.cache/x", "theirs"})
	require.True(t, f.merge("b", "a", MergeOptions{}).Merged)
	require.Equal(t, []string{"theirs", "ours"}, []string{get(a, ".cache/poetry/x"), get(a, "node_modules/.cache/x")})
}
