package engine

import (
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/history"
)

func modified(s *Files, name string) time.Time { return must(s.Resolve(name)).Modified }

func setModified(s *Files, name string, unix int64) {
	must(s.SetAttr(must(s.Resolve(name)).Ino, AttrChange{Modified: new(time.Unix(unix, 0))}))
}

// eitherWay runs a test with merges that are planned, and with merges so large that they fast-forward.
func eitherWay(t *testing.T, test func(t *testing.T, f *fixture, merge func(source, disk string))) {
	for _, forward := range []bool{false, true} {
		t.Run(fmt.Sprint("fast-forward=", forward), func(t *testing.T) {
			f := newFixture(t)
			test(t, f, func(source, disk string) {
				budget := f.history.ComparisonBytes
				if forward {
					f.history.ComparisonBytes = 1
				}
				done := f.merge(source, disk, MergeOptions{})
				f.history.ComparisonBytes = budget
				require.Equal(t, []bool{true, forward}, []bool{done.Merged, done.FastForward})
			})
			require.Empty(t, f.damage())
		})
	}
}

func TestMergedFilesHaveTheMergesTimeAndKeepTheirOrder(t *testing.T) {
	eitherWay(t, func(t *testing.T, f *fixture, merge func(source, disk string)) {
		a := f.create("a")
		for _, name := range []string{"same", "edited", "moved", "touched", "src/main", "next/main"} {
			if dir, _, below := strings.Cut(name, "/"); below {
				mkdir(a, dir)
			}
			save(a, name, name)
			setModified(a, name, 100)
		}
		b := f.branch("a", "b")
		save(b, "edited", "new")
		save(b, "built-before-the-edit", "x")
		setModified(b, "built-before-the-edit", 200)
		setModified(b, "touched", 50)
		require.NoError(t, rename(b, "moved", "renamed"))
		require.NoError(t, rename(b, "src", "old"))
		require.NoError(t, rename(b, "next", "src"))
		for i := range history.StampsPerOp {
			save(b, fmt.Sprint("many-", i), "x")
		}

		began := time.Now()
		merge("b", "a")
		f.crash()
		a = f.files("a")
		for _, name := range strings.Fields("edited built-before-the-edit renamed touched src/main many-0 many-255") {
			require.WithinRange(t, modified(a, name), began, time.Now(), name)
		}
		require.EqualValues(t, 100, modified(a, "same").Unix())
		require.True(t, modified(a, "edited").After(modified(a, "built-before-the-edit")))
		require.EqualValues(t, 200, modified(f.files("b"), "built-before-the-edit").Unix())
	})
}

func TestWhatABranchBuiltIsNotMadeToLookUpToDate(t *testing.T) {
	eitherWay(t, func(t *testing.T, f *fixture, merge func(source, disk string)) {
		a := f.create("a")
		b := f.branch("a", "b")
		mkdir(b, "target")
		mkdir(b, "target/debug")
		products := []string{"main.o", "target/CACHEDIR.TAG", "target/debug/program"}
		for _, name := range products {
			save(b, name, "x")
			setModified(b, name, 100)
		}
		merge("b", "a")
		for _, name := range products {
			require.EqualValues(t, 100, modified(a, name).Unix(), name)
		}
	})
}

// saveProgram writes a file that looks like a linker's output.
func saveProgram(s *Files, name string) {
	save(s, name, "\x7fELF"+name)
	must(s.SetAttr(must(s.Resolve(name)).Ino, AttrChange{Mode: new(uint32(0o755))}))
}

func TestOutputOfEitherSideIsOlderThanTheOthersEdits(t *testing.T) {
	for _, output := range []string{"program", "b.o", "lib.a"} {
		t.Run(output, func(t *testing.T) {
			f := newFixture(t)
			a := f.create("a")
			for _, name := range []string{"a.c", "b.c", "same.c"} {
				save(a, name, "old")
				setModified(a, name, 100)
			}
			b := f.branch("a", "b")
			save(a, "our-stale-text", "x")
			setModified(a, "our-stale-text", 150)
			save(a, "b.c", "new")
			setModified(a, "b.c", 200)
			save(a, "our-text", "x")
			saveProgram(a, "our-program")
			save(b, "a.c", "new")
			saveProgram(b, output)

			done := f.merge("b", "a", MergeOptions{})
			require.Len(t, done.Changes, 2)
			f.crash()
			a = f.files("a")
			for _, pair := range [][2]string{
				{output, "b.c"}, {"our-stale-text", "b.c"}, {"our-text", "a.c"}, {"our-program", "a.c"},
			} {
				require.True(
					t,
					modified(a, pair[0]).Before(modified(a, pair[1])),
					"%s is not older than %s",
					pair[0],
					pair[1],
				)
			}
			if output == "lib.a" {
				require.True(t, modified(a, "our-program").Before(modified(a, output)), "a library may be an input")
			}
			require.EqualValues(t, 100, modified(a, "same.c").Unix())
			require.Equal(t, summary(done.Changes), summary(f.diff(done.Saved.String(), "a", DiffOptions{})))
			require.Empty(t, f.damage())
		})
	}
}

func TestMergedOutputIsOlderThanALinkedDisksUnwrittenEdits(t *testing.T) {
	o := newMemoryOrigin(map[string]string{"edited.c": "old", "dir/read.c": "x"})
	f := newLinked(t, o)
	a, b := f.files("a"), f.branch("a", "b")
	save(a, "edited.c", "new")
	imported := modified(a, "dir/read.c")
	saveProgram(b, "program")
	f.merge("b", "a", MergeOptions{})
	f.writeBack()
	require.True(t, modified(a, "program").Before(modified(a, "edited.c")))
	require.Equal(t, imported, modified(a, "dir/read.c"))
	require.Equal(t, "new", o.contents()["edited.c"])
	require.Empty(t, f.damage())
}

func TestMergedOutputIsOlderThanALinkedDisksEditsThatAreInItsBucket(t *testing.T) {
	o := newMemoryOrigin(map[string]string{"edited.c": "old", "earlier.c": "old", ".gitignore": "*.txt"})
	f := newLinked(t, o)
	a := f.files("a")
	save(a, "earlier.c", "new")
	f.writeBack()
	earlier := modified(a, "earlier.c")
	b := f.branch("a", "b")
	save(a, "edited.c", "new")
	save(a, "added.c", "new")
	f.writeBack()
	save(b, "generated.txt", "from the old sources")
	f.merge("b", "a", MergeOptions{})
	f.writeBack()
	for _, name := range []string{"edited.c", "added.c"} {
		require.True(t, modified(a, "generated.txt").Before(modified(a, name)), name)
		require.Equal(t, "new", o.contents()[name])
	}
	require.Equal(t, earlier, modified(a, "earlier.c"))
	require.Empty(t, f.damage())
}

func TestWhatGitIgnoresIsOlderThanEveryMergedSource(t *testing.T) {
	eitherWay(t, func(t *testing.T, f *fixture, merge func(source, disk string)) {
		f.create("a")
		b := f.branch("a", "b")
		for _, dir := range strings.Fields(".git .git/info .git/out out sub sub/deep nested nested/.git") {
			mkdir(b, dir)
		}
		save(b, ".gitignore", "out/\n*.gen\n")
		save(b, ".git/info/exclude", "/private\n")
		save(b, "sub/.gitignore", "!kept.gen\n/deep/*.txt\n")
		sources := strings.Fields("main.c sub/kept.gen sub/private nested/a.gen .git/out/object")
		outputs := strings.Fields("out/kept.gen a.gen sub/deep/a.gen sub/deep/a.txt private")
		for i, name := range slices.Concat(sources, outputs) {
			save(b, name, "x")
			setModified(b, name, int64(100+i))
		}
		merge("b", "a")
		a := f.files("a")
		for _, output := range outputs {
			for _, source := range sources {
				require.True(
					t,
					modified(a, output).Before(modified(a, source)),
					"%s is not older than %s",
					output,
					source,
				)
			}
		}
	})
}

func TestAMergeWithoutOutputLeavesTheTimesOfWhatTheDiskAdded(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	save(f.branch("a", "b"), "theirs", "x")
	save(a, "ours", "x")
	setModified(a, "ours", 100)
	f.merge("b", "a", MergeOptions{})
	require.EqualValues(t, 100, modified(a, "ours").Unix())
}

// Two branches edit sources and run builds, of outputs that only a build file names. Any output that does not match its
// inputs once both are merged must be older than one of them.
func TestRandomBuildsAndMergesLeaveNoStaleOutputLookingFresh(t *testing.T) {
	sources := strings.Fields("s0 s1 s2 s3 s4 s5")
	for seed := range uint64(*mergeSeeds / 3) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, f := rand.New(rand.NewPCG(seed, 10)), newFixture(t)
			parent := f.create("a")
			for _, i := range r.Perm(len(sources)) {
				save(parent, sources[i], "base")
			}
			inputs := map[string][]string{}
			wanted := func(s *Files, output string) string {
				return get(s, inputs[output][0]) + get(s, inputs[output][1])
			}
			outputs := strings.Fields("o0 o1 o2 o3")
			buildFile, rules := []string{"Makefile", "Makefile", "build.ninja"}[seed%3], ""
			rule := []string{"%s: %s\n\tcat $^ > $@\n", "%s: %s\n\t./generate\n", "build %s: cat %s\n"}[seed%3]
			for _, output := range outputs {
				inputs[output] = []string{sources[r.IntN(6)], sources[r.IntN(6)]}
				rules += fmt.Sprintf(rule, output, strings.Join(inputs[output], " "))
				save(parent, buildFile, rules)
				if r.IntN(2) == 0 {
					save(parent, output, wanted(parent, output))
				}
			}
			for side, name := range []string{"b", "c"} {
				branch := f.branch("a", name)
				for step := range 1 + r.IntN(6) {
					if output := outputs[r.IntN(4)]; r.IntN(2) == 0 {
						save(branch, output, wanted(branch, output))
					} else {
						save(branch, sources[side+2*r.IntN(3)], fmt.Sprint(name, step))
					}
				}
			}
			for _, name := range []string{"b", "c"} {
				require.True(t, f.merge(name, "a", MergeOptions{Prefer: []Side{Ours, Theirs}[r.IntN(2)]}).Merged)
			}
			for _, output := range namesIn(parent, ".") {
				if inputs[output] != nil && get(parent, output) != wanted(parent, output) {
					require.True(t, slices.ContainsFunc(inputs[output], func(input string) bool {
						return modified(parent, input).After(modified(parent, output))
					}), "%s, from %s", output, inputs[output])
				}
			}
		})
	}
}

func TestAMergesTimeIsNoChangeToDiffsOrLaterMerges(t *testing.T) {
	eitherWay(t, func(t *testing.T, f *fixture, merge func(source, disk string)) {
		a := f.create("a")
		b := f.branch("a", "b")
		save(b, "file", "one")
		merge("b", "a")
		require.Empty(t, f.diff("a", "b", DiffOptions{}))
		require.Empty(t, f.merge("a", "b", MergeOptions{DryRun: true}).Changes)

		first := modified(a, "file")
		setModified(b, "file", 100)
		merge("b", "a")
		require.True(t, modified(a, "file").After(first))

		setModified(a, "file", 200)
		require.Equal(t, []string{"mtime"}, f.diff("a", "b", DiffOptions{})[0].Differs)
		save(b, "file", "two")
		f.history.ComparisonBytes = 1
		_, err := f.Merge(t.Context(), Ref{Disk: "b"}, "a", MergeOptions{})
		require.ErrorIs(t, err, ErrTooLarge, "the disk has changed, so it cannot fast-forward")
		require.ErrorContains(t, err, "--memory")
	})
}

func TestAMergedObjectKeepsItsETag(t *testing.T) {
	eitherWay(t, func(t *testing.T, f *fixture, merge func(source, disk string)) {
		f.create("a")
		f.branch("a", "b")
		objects := must(f.OpenObjects(t.Context(), Ref{Disk: "b"}))
		content := must(objects.Stage(strings.NewReader("x"), 1, io.Discard))
		must(objects.Put(NewObject{Key: "k", Sums: Sums{ETag: "its-md5"}}, content))
		began := time.Now()
		merge("b", "a")
		got := must(must(f.OpenObjects(t.Context(), Ref{Disk: "a"})).Describe(ObjectRef{Key: "k"}))
		require.Equal(t, "its-md5", got.ETag)
		require.False(t, got.Modified.Before(began))
	})
}

func TestAFastForwardWithinATrySetsTimesToo(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	save(f.branch("a", "b"), "file", "x")
	try, _ := f.try(t.Context())
	f.history.ComparisonBytes = 1
	began := time.Now()
	require.True(t, must(f.Merge(WithinTries(t.Context(), try.Key), Ref{Disk: "b"}, "a", MergeOptions{})).FastForward)
	require.False(t, modified(a, "file").Before(began))
}
