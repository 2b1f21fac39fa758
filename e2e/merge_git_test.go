//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAMergeOfTwoGitRepositoriesKeepsEveryCommitAndEveryFile(t *testing.T) {
	need(t, "git")
	t.Parallel()
	const commit = "commit() { echo $1 > $1; git add $1; git commit -qm $1; }\n"
	for name, c := range map[string]struct{ theirs, ours, commits, status string }{
		"only they committed": {"commit t", "git status; echo o > o", "base t", "?? o"},
		"both committed":      {"commit t", "commit o", "base o t", "?? t"},
		"they collected":      {"commit t; git gc -q --prune=now", "commit o", "base o t", "?? t"},
		"we collected":        {"commit t", "commit o; git gc -q --prune=now", "base o t", "?? t"},
		"a new branch":        {"git checkout -qb side; commit t", "commit o", "base o t", "?? t"},
		"a detached head":     {"git checkout -q --detach; commit t", "commit o", "base o t", "?? t"},
		"we staged":           {"commit t", "echo o > o; git add o", "base t", "A o ?? t"},
		"both stashed": {
			"commit t; echo 1 > base; git stash -qm T", "commit o; echo 2 > base; git stash -qm O", "O T base o t", "?? t",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := serving(t)
			s.sh(commit + "cd work; git init -qb main; commit base; coppice branch work other")
			s.sh("coppice run other -- sh -ec '%s'; cd work; %s", commit+c.theirs, commit+c.ours)
			s.sh("coppice merge other work; cd work; git fsck --strict; git gc -q --prune=now")
			subjects := s.sh(`git -C work log --all --format=%%s | grep -v '^index on' | sed 's/.*: //' | LC_ALL=C sort`)
			require.Equal(t, strings.Fields(c.commits), strings.Fields(subjects))
			require.Equal(t, c.status, s.sh("git -C work status --short | xargs"))
			require.Equal(t, "o t", s.sh("cat work/o work/t | xargs"))
		})
	}
}

func TestAPatchAppliesWhateverHasChanged(t *testing.T) {
	need(t, "git")
	s := serving(t)
	s.sh(`cd work; git init -q; seq 9 > text; head -c 3000 /dev/urandom > binary; echo 1 | tee gone moved mode to-link
		printf 'caf\xe9\r\n' > latin; git add .; git commit -qm base; coppice checkpoint work base; cp -a . ../copy
		printf end >> text; head -c 99 /dev/urandom >> binary; rm gone; mv moved 'new name'; chmod +x mode
		ln -sf text to-link; printf 'th\xe9\r\n' >> latin; touch empty; git add .; git commit -qm next
		coppice diff work@base work --patch | git -C ../copy apply
		diff -r --no-dereference -x .git . ../copy; test -x ../copy/mode`)
}

func TestDiffNarrowsToPathsAndNamesPackagesAndStatusFlagsAnUnfinishedInstall(t *testing.T) {
	need(t, "python3")
	s := serving(t)
	s.sh(`cd work; python3 -m venv venv; echo venv > .gitignore; mkdir src docs; coppice checkpoint work base
		touch src/a src/b docs/c; venv/bin/pip --disable-pip-version-check install -q --no-index ../%s`, s.makeWheel(1, 3))
	paths := func(flags string) string {
		return s.sh(`coppice diff work@base work --json %s |
			python3 -c 'import json, sys; print(*(c["path"] for c in json.load(sys.stdin)["changes"]))'`, flags)
	}
	require.Equal(t, "src/a src/b", paths("src"))
	require.Equal(t, "docs/c src/a src/b", paths("--gitignore"))
	require.Regexp(t, `bulky +1\b`, s.sh("coppice diff work@base work --by-dir"))
	require.NotContains(t, s.sh("coppice status work"), "bulky")
	s.sh("rm work/venv/lib/*/site-packages/bulky-1.dist-info/RECORD")
	require.Contains(t, s.sh("coppice status work"), "bulky")
}
