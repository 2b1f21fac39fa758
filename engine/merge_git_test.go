package engine

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A merge may have a conflict where git has none. But it is never clean with other files than git's, nor where git
// finds that a renamed file was removed, or renamed in two ways.
func TestRandomRenamesAndMergesAgreeWithGit(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	repository := gitRepository(t.TempDir())
	repository.run(t, "", "init", "--bare", "--template=")
	for seed := range uint64(*mergeSeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, f := rand.New(rand.NewPCG(seed, 12)), newFixture(t)
			a := f.create("a")
			for _, name := range []string{"f", "g", "d/f", "d/k", "d/sub/f", "e/k"} {
				saveAll(a, name, strings.Join(randomLines(r, 12), ""))
			}
			base, b := textsOf(a), f.branch("a", "b")
			history := slices.Concat(rearrange(r, a), []string{"against"}, rearrange(r, b))
			want, report := repository.merge(t, base, textsOf(a), textsOf(b))
			if !f.merge("b", "a", MergeOptions{}).Merged {
				return
			}
			require.NotRegexp(t, `rename/(delete|rename)`, report, "%.30q", history)
			if want != nil {
				require.Equal(t, want, textsOf(a), "%.30q", history)
			}
		})
	}
}

func randomLines(r *rand.Rand, count int) (lines []string) {
	for range count {
		lines = append(lines, fmt.Sprintf("%016x\n", r.Uint64()))
	}
	return lines
}

// rearrange makes a few random changes, and returns their commands.
func rearrange(r *rand.Rand, s *Files) (commands []string) {
	for range 1 + r.IntN(3) {
		p := pictureOf(s)
		paths := slices.Sorted(maps.Keys(p))
		if len(paths) == 1 {
			break
		}
		dirs := slices.DeleteFunc(slices.Clone(paths), func(name string) bool { return !p[name].isDir() })
		some := paths[1+r.IntN(len(paths)-1)]
		to := path.Join(dirs[r.IntN(len(dirs))], []string{"f", "x", "y"}[r.IntN(3)])
		canMove := !inLine(some, to) && (p[to].mode == 0 || p[to].isFile() && p[some].isFile())
		lines := slices.Collect(strings.Lines(p[some].data))
		var next []string
		switch choice := r.IntN(10); {
		case choice < 4 && canMove:
			next, some = []string{"mv " + some + " " + to}, to
		case choice == 4 && canMove && len(lines) > 0:
			next, some = []string{"write " + to + " " + p[some].data, "rm " + some}, to
		case choice == 5:
			next, lines = []string{"rm " + some}, nil
		case choice == 6 && p[to].mode == 0:
			next, lines = []string{"write " + to + " " + strings.Join(randomLines(r, 12), "")}, nil
		}
		if len(lines) > 0 && (next == nil || r.IntN(2) == 0) {
			lines[r.IntN(len(lines))] = randomLines(r, 1)[0]
			next = append(next, []string{"write ", "replace "}[r.IntN(2)]+some+" "+strings.Join(lines, ""))
		}
		perform(s, next...)
		commands = append(commands, next...)
	}
	return commands
}

// gitRepository is the path of a bare repository.
type gitRepository string

// run allows the exit status 1, which is that of a merge with conflicts.
func (g gitRepository) run(t *testing.T, input string, args ...string) (output string, succeeded bool) {
	cmd := exec.CommandContext(t.Context(), "git", args...)
	cmd.Stdin = strings.NewReader(input)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "GIT_DIR=" + string(g), "GIT_CONFIG_NOSYSTEM=1"}
	out, err := cmd.CombinedOutput()
	require.Contains(t, []int{0, 1}, cmd.ProcessState.ExitCode(), "git %q: %v: %s", args, err, out)
	return string(out), err == nil
}

// merge returns the files of git's merge, or nil if it has conflicts, and what git says.
func (g gitRepository) merge(t *testing.T, base, ours, theirs map[string]string) (map[string]string, string) {
	var commits strings.Builder
	for i, files := range []map[string]string{base, ours, theirs} {
		fmt.Fprintf(&commits, "commit refs/heads/%s\nmark :%d\ncommitter t <t@example.com> 0 +0000\ndata 1\n%d\n",
			[]string{"base", "ours", "theirs"}[i], i+1, i)
		if i > 0 {
			commits.WriteString("from :1\ndeleteall\n")
		}
		for name, text := range files {
			fmt.Fprintf(&commits, "M 644 inline %s\ndata %d\n%s\n", name, len(text), text)
		}
	}
	output, imported := g.run(t, commits.String(), "fast-import", "--force", "--quiet")
	require.True(t, imported, output)
	report, clean := g.run(t, "", "merge-tree", "--write-tree", "ours", "theirs")
	if !clean {
		return nil, report
	}
	tree := strings.TrimSpace(report)
	lines, _ := g.run(t, "", "grep", "--threads=1", "", tree) // Each is TREE:PATH:TEXT, and no file is empty.
	files := map[string]string{}
	for line := range strings.Lines(lines) {
		fields := strings.SplitN(line, ":", 3)
		files[fields[1]] += fields[2]
	}
	return files, report
}
