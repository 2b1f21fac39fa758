//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const generatingMakefile = `all: report.txt program
report.txt: $(wildcard *.in) vendor.dat tool
	(cat $(filter-out tool,$^); ./tool; echo) > $@
program: main.c libvendor.a
	cc -o $@ $^
`

// newProject commits a project whose vendor.dat is tracked although it matches .gitignore. Its libvendor.a and tool
// are prebuilt, and ignored.
const newProject = `
export GIT_CONFIG_GLOBAL=/dev/null GIT_{AUTHOR,COMMITTER}_NAME=test GIT_{AUTHOR,COMMITTER}_EMAIL=test@example.com
prebuilt_library() { echo "int v(void) { return $1; }" | cc -xc -c -o ../v.o -
	rm -f libvendor.a; ar rc libvendor.a ../v.o; }
prebuilt_tool() { echo "int puts(); int main(void) { puts(\"tool$1\"); }" | cc -w -std=gnu17 -xc -o tool -; }
new_project() {
	git init -q
	cp ../Makefile .
	printf '%s\n' report.txt program tool '*.a' '*.dat' > .gitignore
	echo a1 > a.in; echo b1 > b.in; echo c1 > c.in; echo d1 > vendor.dat
	printf '#include <stdio.h>\nint v(void);\nint main(void) { printf("m1 v%%d", v()); }\n' > main.c
	prebuilt_library 1; prebuilt_tool 1
	git add .; git add -f vendor.dat; git commit -qm base
}
tick() { sleep 0.02; } # The kernel's times are coarse.
result() { tick; make -s; make -q; (cat report.txt; ./program) | xargs; }
`

func TestABuildAfterAMergeIsAsFreshAsAfterAGitMerge(t *testing.T) {
	for _, program := range []string{"make", "cc", "git"} {
		need(t, program)
	}
	t.Parallel()
	for name, c := range map[string]struct{ theirs, ours, want string }{
		"they built text":      {"echo a2 > a.in; make", "echo b2 > b.in", "a2 b2 c1 d1 tool1 m1 v1"},
		"they only built":      {"make", "echo b2 > b.in", "a1 b2 c1 d1 tool1 m1 v1"},
		"we built text":        {"echo a2 > a.in", "echo b2 > b.in; make", "a2 b2 c1 d1 tool1 m1 v1"},
		"tracked, ignored":     {"echo d2 > vendor.dat", "make", "a1 b1 c1 d2 tool1 m1 v1"},
		"we removed an input":  {"echo a2 > a.in; make", "rm c.in", "a2 b1 d1 tool1 m1 v1"},
		"our new library":      {"make", "prebuilt_library 2; touch -d 2001-01-01 *.a", "a1 b1 c1 d1 tool1 m1 v2"},
		"our new tool":         {"make", "prebuilt_tool 2", "a1 b1 c1 d1 tool2 m1 v1"},
		"their backdated edit": {"make; echo a2 > a.in; touch -d 2001-01-01 a.in", ":", "a2 b1 c1 d1 tool1 m1 v1"},
	} {
		t.Run(name, func(t *testing.T) {
			s := serving(t)
			require.NoError(t, os.WriteFile(s.path("Makefile"), []byte(generatingMakefile), 0o644))
			in := func(dir, script string) string { return s.sh("%s\ncd %s\ntick\n%s", newProject, dir, script) }

			in("work", "new_project")
			s.sh("cp -a work git-ours; cp -a work git-theirs; coppice branch work other; coppice mount other other")
			in("other", c.theirs)
			in("work", c.ours)
			s.sh("coppice merge other work")

			in("git-theirs", c.theirs+"; git commit -qa --allow-empty -m theirs")
			in("git-ours", c.ours+"; git commit -qa --allow-empty -m ours; tick; git pull -q --no-rebase ../git-theirs")

			require.Equal(t, c.want, in("git-ours", "result"), "after git's merge")
			require.Equal(t, c.want, in("work", "result"))
		})
	}
}

func TestMakeRebuildsAnOutputThatNothingMarksInEitherOrderOfMerges(t *testing.T) {
	need(t, "make")
	s := serving(t)
	s.sh(`cd work; printf 'o: a b\n\tcat a b > o\n' > Makefile; echo a1 > a; echo b1 > b
		coppice checkpoint work unbuilt; make; coppice checkpoint work built`)
	for _, base := range []string{"unbuilt", "built"} {
		s.sh(`coppice branch work@%s %[1]s --count 2
			coppice run %[1]s-1 -- sh -c 'echo a2 > a'; coppice run %[1]s-2 -- sh -c 'echo b2 > b; make'`, base)
		for _, order := range []string{"1 2", "2 1"} {
			s.sh("coppice rollback work@%s; for n in %s; do coppice merge %[1]s-$n work; done", base, order)
			require.Equal(t, "a2\nb2", s.sh("cd work; make -s; make -q; cat o"), "%s, merged as %s", base, order)
		}
	}
}

var buildSeeds = flag.Int("build-seeds", 8, "how many random histories of builds and merges to try")

// randomProjectMakefile has objects, a program, a generated header, a pattern rule and wildcards. No rule lists
// unlisted.h or the makefile itself.
const randomProjectMakefile = `GREETING = hello
SOURCES := $(wildcard *.c)
PAGES = $(patsubst pages/%.in,out/%.txt,$(wildcard pages/*.in))
.PHONY: all
all: program report.txt $(PAGES)
program: $(SOURCES:.c=.o)
	$(CC) -o $@ $(sort $^)
main.o: version.h
version.h: version.in
	echo "#define VERSION \"$$(cat $<)\"" > $@
report.txt: $(wildcard parts/*/*.in)
	(echo $(GREETING); cat $(sort $^)) > report.txt
out/%.txt: pages/%.in version.in
	mkdir -p out; cat $^ > $@
`

// randomProject has the steps of a random history. A side changes only files that have its own number.
const randomProject = `
export GIT_CONFIG_GLOBAL=/dev/null GIT_{AUTHOR,COMMITTER}_NAME=test GIT_{AUTHOR,COMMITTER}_EMAIL=test@example.com
tick() { sleep 0.02; } # The kernel's times are coarse.
module() {
	printf '#include "unlisted.h"\n__attribute__((constructor)) static void f(void) { puts("%s" U); }\n' $2 > $1
}
header() { printf 'int puts(const char *);\n#define U "%s"\n' $1 > unlisted.h; }
new_project() {
	cp ../Makefile .; header u; echo v > version.in; mkdir -p pages parts/base
	printf '#include "version.h"\nint puts(const char *);\nint main(void) { puts(VERSION); }\n' > main.c
	for n in 0 1 2; do
		mkdir -p spare/$n; module m$n.c m$n
		for f in pages/$n.in parts/base/$n.in parts/base/old$n.in spare/$n/x.in; do echo $f > $f; done
	done
}
build() { tick; make -s; tick; }
commit() { git add -A; git reset -q -- '*.o' program '*.txt' version.h; git commit -q --allow-empty -m step; }
result() { build; make -q; ./program; cat report.txt; for p in pages/*.in; do cat out/$(basename $p .in).txt; done; }
clean_result() { rm -rf *.o program *.txt version.h out; result; }
`

// randomSteps returns a side's script. It also reports whether make could miss one of the steps with no merge at all.
func randomSteps(r *rand.Rand, side int) (script string, eludesMake bool) {
	seen := []string{
		"build", "build", "build", "build", "module m#.c edited#", "module new#.c new#", "echo edited > pages/#.in",
		"echo new > pages/new#.in", "echo edited > parts/base/#.in", "echo new > parts/base/new#.in",
		[]string{"echo edited > version.in", "build", "build"}[side],
	}
	unseen := []string{
		"rm -f parts/base/old#.in", "[ -d parts/# ] || mv spare/# parts/#",
		[]string{"rm -f m#.c", "header edited", "sed -i s/hello/goodbye/ Makefile"}[side],
	}
	for range r.IntN(4) {
		step := seen[r.IntN(len(seen))]
		if r.IntN(5) == 0 {
			step, eludesMake = unseen[r.IntN(len(unseen))], true
		}
		script += strings.ReplaceAll(step, "#", fmt.Sprint(side)) + "\n"
	}
	return script, eludesMake
}

// A disk and two branches edit and build, and the branches are merged. Make must then give what a clean build gives,
// unless there was a step that make cannot see, and it is wrong after git's merges too.
func TestMakeAfterRandomMergesGivesWhatACleanBuildGives(t *testing.T) {
	for _, program := range []string{"make", "cc", "git"} {
		need(t, program)
	}
	t.Parallel()
	const ignore = `printf '%s\n' '*.o' program '*.txt' version.h > .gitignore;`
	for seed := range uint64(*buildSeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, s := rand.New(rand.NewPCG(seed, 23)), serving(t)
			require.NoError(t, os.WriteFile(s.path("Makefile"), []byte(randomProjectMakefile), 0o644))
			in := func(dir, script string) string { return s.sh("%s\ncd %s\ntick\n%s", randomProject, dir, script) }
			base := "new_project;" + []string{"", ignore}[seed%2] + []string{"", "build;"}[r.IntN(2)]
			in("work", base+[]string{"", "git init -q; commit"}[seed/2%2])
			s.sh("coppice branch work side --count 2; for n in 1 2; do coppice mount side-$n side-$n; done")

			var scripts [3]string
			eludesMake := false
			for side, dir := range []string{"work", "side-1", "side-2"} {
				script, eludes := randomSteps(r, side)
				scripts[side], eludesMake = script, eludesMake || eludes
				in(dir, script)
			}
			order := []string{"1 2", "2 1"}[r.IntN(2)]
			winner := []string{"--ours", "--theirs"}[r.IntN(2)] // Only outputs conflict.
			s.sh("for n in %s; do coppice merge side-$n work %s; done", order, winner)
			got, want := in("work", "result"), in("work", "clean_result")
			history := fmt.Sprintf("%s %q, merged as %s %s", base, scripts, order, winner)
			if got == want || !eludesMake {
				require.Equal(t, want, got, history)
				return
			}

			s.sh("mkdir git-0")
			in("git-0", base+"git init -q; commit; cp -a . ../git-1; cp -a . ../git-2")
			for side, script := range scripts {
				in(fmt.Sprint("git-", side), script+"commit")
			}
			pulls := "for n in " + order + "; do git pull -q --no-rebase --no-edit ../git-$n; done; "
			require.NotEqual(t, want, in("git-0", pulls+"result"), "git is right after %s", history)
			require.Equal(t, want, in("git-0", "clean_result"))
			t.Log("make is wrong after git's merges too:", history)
		})
	}
}
