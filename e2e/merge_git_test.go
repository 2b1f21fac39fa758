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
			"commit t; echo 1 > base; git stash -qm T", "commit o; echo 2 > base; git stash -qm O",
			"O T base o t", "?? t",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := serving(t)
			s.sh(commit + "cd work; git init -qb main; commit base; coppice branch work other")
			s.sh("coppice run other -- sh -ec '%s'; cd work; %s", commit+c.theirs, commit+c.ours)
			s.sh("coppice merge other work; cd work; git fsck --strict; git gc -q --prune=now")
			subjects := s.sh(`git -C work log --all --format=%%s | grep -v '^index on' |
				sed 's/.*: //' | LC_ALL=C sort`)
			require.Equal(t, strings.Fields(c.commits), strings.Fields(subjects))
			require.Equal(t, c.status, s.sh("git -C work status --short | xargs"))
			require.Equal(t, "o t", s.sh("cat work/o work/t | xargs"))
		})
	}
}

func TestAMergeKeepsTheRestOfWhatEachSideDidInAGitDirectory(t *testing.T) {
	need(t, "git")
	t.Parallel()
	const commit = "git commit -q --allow-empty -m"
	for name, c := range map[string]struct{ theirs, ours, check string }{
		"our extension":   {commit + " t", "echo key > .git/crypt", "test -s .git/crypt"},
		"their extension": {commit + " t; echo x > .git/annex", commit + " o", "test -s .git/annex"},
		"we deepened":     {commit + " t", "git fetch -q --unshallow", "git log --format=%s | grep -x first"},
		"they deepened":   {"git fetch -q --unshallow", commit + " o", "git log --format=%s | grep -x first"},
		"an empty folder": {"git branch side", commit + " o; mkdir .git/refs/heads/side", "git status"},
		"a stale lock":    {commit + " t; touch .git/index.lock", "touch .git/ours", commit + " more"},
		"one tag twice":   {commit + " t; git tag v1", commit + " o; git tag v1", "git show coppice/other/tags-v1"},
		"two settings": {
			"git config a.b 1; git config core.filemode false", "git config c.d 2",
			`test "$(git config a.b)$(git config c.d)$(git config core.filemode)" = 12false`,
		},
		"their worktree": {
			"cd ../tree; touch t; git add t; " + commit + " t", "cd ../tree; touch file; git status",
			`cd ../tree; test "$(git log -1 --format=%s)$(git status -s)" = t`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := serving(t)
			s.sh(`git init -q origin; cd origin; touch file; git add file; %[1]s first; %[1]s second; cd ../work
				git clone -q --depth 1 file://$OLDPWD clone; git -C clone worktree add -q --detach ../tree
				coppice branch work other; coppice run other -- sh -ec 'cd clone; %s'; cd clone; %s`,
				commit, c.theirs, c.ours)
			s.sh("coppice merge other work; cd work/clone; git fsck --strict; %s", c.check)
		})
	}
}

func TestAMergeHeedsWhatGitTracksAndWhatItTakesForBinary(t *testing.T) {
	need(t, "git")
	s := serving(t)
	s.sh(`cd work; git init -q; mkdir .turbo; seq 9 | tee .turbo/tracked data.dat; echo '*.dat binary' > .gitattributes
		git add .; coppice branch work other; sed -i s/1/ours/ .turbo/tracked data.dat
		coppice run other -- sed -i s/9/theirs/ .turbo/tracked data.dat`)
	s.fails("coppice merge other work", "conflict  data.dat")
	s.sh("coppice merge other work --ours-at data.dat; grep ours work/.turbo/tracked; grep theirs work/.turbo/tracked")
}

func TestPythonSeesEachOfSeveralMergesWithinASecond(t *testing.T) {
	need(t, "python3")
	s := serving(t)
	require.Equal(t, "211 221 222", s.sh(`cd work; unset PYTHONDONTWRITEBYTECODE; seq -f 'x%%g = 1' 9 > m.py
		for n in 1 5 9; do coppice branch work b$n > /dev/null; coppice run b$n -- sed -i "/x$n/s/1$/2/" m.py; done
		for n in 1 5 9; do
			coppice merge b$n work > /dev/null; python3 -Sc 'import m; print(m.x1, m.x5, m.x9, sep="")'
		done | xargs`))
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
		touch src/a src/b docs/c; venv/bin/pip --disable-pip-version-check install -q --no-index ../%s`,
		s.makeWheel(1, 3))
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
