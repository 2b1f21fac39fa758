//go:build e2e

package e2e

import (
	"os"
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
