package diff3_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/diff3"
)

var seeds = flag.Int("seeds", 600, "how many random merges to compare with git's")

var labels = diff3.Labels{Ours: "work", Theirs: "attempt"}

func TestTheRulesOfALineMerge(t *testing.T) {
	const conflict = "<<<<<<< work\nX\n=======\nY\n>>>>>>> attempt\n"
	for name, c := range map[string]struct{ base, ours, theirs, want string }{
		"apart":              {"a\nb\nc\n", "A\nb\nc\n", "a\nb\nC\n", "A\nb\nC\n"},
		"alike":              {"a\nb\nc\n", "A\nb\nc\n", "A\nb\nC\n", "A\nb\nC\n"},
		"no last newline":    {"a\nb\nc", "A\nb\nc", "a\nb\nc\nd", "A\nb\nc\nd"},
		"emptied by both":    {"a\n", "", "", ""},
		"one line":           {"a\nb\nc\n", "a\nX\nc\n", "a\nY\nc\n", "a\n" + conflict + "c\n"},
		"both append":        {"a\n", "a\nX", "a\nY", "a\n" + conflict},
		"added by both":      {"", "a\nX\nc\n", "a\nY\nc\n", "a\n" + conflict + "c\n"},
		"Windows's newlines": {"a\r\n", "X\r\n", "Y\r\n", strings.ReplaceAll(conflict, "\n", "\r\n")},
		"neighbours": {
			"a\nb\n", "A\nb\n", "a\nB\n", "<<<<<<< work\nA\nb\n=======\na\nB\n>>>>>>> attempt\n",
		},
	} {
		got, clean := diff3.Merge(c.base, c.ours, c.theirs, labels)
		require.Equal(t, c.want, got, name)
		require.Equal(t, !strings.Contains(c.want, "<<<"), clean, name)
	}
}

func TestManyScatteredChangesMergeCleanly(t *testing.T) {
	var base, ours, theirs, want strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&base, "a%d\n\nb%[1]d\n\n", i)
		fmt.Fprintf(&ours, "A%d\n\nb%[1]d\n\n", i)
		fmt.Fprintf(&theirs, "a%d\n\nB%[1]d\n\n", i)
		fmt.Fprintf(&want, "A%d\n\nB%[1]d\n\n", i)
	}
	got, clean := diff3.Merge(base.String(), ours.String(), theirs.String(), labels)
	require.True(t, clean)
	require.Equal(t, want.String(), got)
}

// randomLines is like source code, in which some lines are very common.
func randomLines(r *rand.Rand, n, distinct int) (lines []string) {
	for range n {
		lines = append(lines, []string{"\n", "}\n", fmt.Sprintln(r.IntN(distinct))}[min(2, r.IntN(6))])
	}
	return lines
}

func edited(r *rand.Rand, lines []string, distinct int) string {
	lines = slices.Clone(lines)
	for range 1 + r.IntN(3) {
		from := r.IntN(len(lines) + 1)
		lines = slices.Replace(lines, from, min(len(lines), from+r.IntN(3)), randomLines(r, r.IntN(4), distinct)...)
	}
	return strings.Join(lines, "")
}

func TestALineMergeAgreesWithGitWhereverBothAreClean(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil && os.Getenv("CI") == "" {
		t.Skip("git is missing")
	}
	dir := t.TempDir()
	cleanForGit, cleanForBoth := 0, 0
	for seed := range uint64(*seeds) {
		r := rand.New(rand.NewPCG(seed, 1))
		distinct := []int{2, 10, 1000}[r.IntN(3)]
		lines := randomLines(r, 5+r.IntN(60), distinct)
		base, ours, theirs := strings.Join(lines, ""), edited(r, lines, distinct), edited(r, lines, distinct)
		for name, text := range map[string]string{"base": base, "ours": ours, "theirs": theirs} {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
		}
		want, err := exec.Command("git", "-C", dir, "merge-file", "-p", "ours", "base", "theirs").Output()
		if err != nil {
			continue
		}
		cleanForGit++
		if got, clean := diff3.Merge(base, ours, theirs, labels); clean {
			cleanForBoth++
			require.Equal(t, string(want), got, "seed %d\nbase %q\nours %q\ntheirs %q", seed, base, ours, theirs)
		}
	}
	t.Logf("of %d merges, git finds %d clean, and both find %d clean", *seeds, cleanForGit, cleanForBoth)
	require.Greater(t, cleanForGit, *seeds/3)
	require.Greater(t, cleanForBoth, cleanForGit*9/10)
}
