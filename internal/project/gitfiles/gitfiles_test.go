package gitfiles_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/project/gitfiles"
)

// repository makes a repository with empty files, and returns its directory and a function that runs git there.
func repository(t *testing.T, files []string) (dir string, git func(args ...string) string) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	dir = t.TempDir()
	for _, name := range files {
		require.NoError(t, os.MkdirAll(filepath.Join(dir, path.Dir(name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o644))
	}
	git = func(args ...string) string {
		cmd := exec.Command("git", args...)
		cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir, "GIT_CONFIG_NOSYSTEM=1"}
		out, err := cmd.Output()
		require.NoError(t, err, args)
		return string(out)
	}
	git("init", "-q")
	return dir, git
}

func ignores(patterns gitfiles.Patterns, name string, isDir bool) bool {
	if name == "." {
		return false
	}
	ignored, _ := patterns.Match(name, isDir)
	return ignored || ignores(patterns, path.Dir(name), true)
}

func TestPatternsIgnoreWhatGitIgnores(t *testing.T) {
	files := []string{
		"a.c", "a.o", "b.o", "#x", "!x", "x ",
		"{a,b}", "out", "été.o", "src/a.c", "src/a.o", "src/out/x", "src/src/b.o",
		"lib/src/a.c", "lib/src/out/deep/a.c", "lib/.hidden",
	}
	lines := []string{
		"*", "*/", "/*", "*.o", "*.[co]", "[!a].o", "?.c", "out", "out/", "/out", "src", "/src/", "src/*", "src/**",
		"**/src", "**/out/*", "lib/**/a.c", "src/*.o", "*/*/a.c", "**", "**/", "#x", `\#x`, `\!x`, `x\ `, "a.c  ",
		"{a,b}", "a.o\r", "", "/", "[", "a**c", ".*", "lib/**/",
	}
	dir, git := repository(t, files)
	r := rand.New(rand.NewPCG(1, 2))
	for round := range len(lines) + 150 {
		text := lines[round%len(lines)] + "\n"
		for range min(round/len(lines), 4) {
			text += []string{"", "!"}[r.IntN(2)] + lines[r.IntN(len(lines))] + "\n"
		}
		require.NoError(t, os.WriteFile(filepath.Join(dir, ".git/info/exclude"), []byte(text), 0o644))
		want := strings.Split(git("ls-files", "-z", "--others", "--ignored", "--exclude-standard"), "\x00")
		var got []string
		for _, name := range files {
			if ignores(gitfiles.ParsePatterns(text), name, false) {
				got = append(got, name)
			}
		}
		require.ElementsMatch(t, want[:len(want)-1], got, "%q", text)
	}
}

func TestAnIndexOfAnyVersionHasWhatGitTracks(t *testing.T) {
	tracked := []string{"a", "ab", "dir/" + strings.Repeat("long", 50), "dir/sub/é", "later"}
	dir, git := repository(t, append([]string{"untracked"}, tracked...))
	git(append([]string{"add"}, tracked[:4]...)...)
	git("add", "--intent-to-add", "later") // This gives an entry extended flags.
	for _, version := range []string{"3", "4"} {
		git("update-index", "--index-version", version)
		file, err := os.ReadFile(filepath.Join(dir, ".git/index"))
		require.NoError(t, err)
		index := gitfiles.ReadIndex(bytes.NewReader(file), 100)
		require.Equal(t, len(tracked), index.Len())
		for _, name := range tracked {
			require.True(t, index.Has(name), name)
		}
		require.False(t, index.Has("untracked"))
		require.Equal(t, 2, gitfiles.ReadIndex(bytes.NewReader(file), 2).Len())

		for i := range file {
			require.LessOrEqual(t, gitfiles.ReadIndex(bytes.NewReader(file[:i]), 100).Len(), len(tracked))
			damaged := bytes.Clone(file)
			damaged[i] ^= 0xff
			require.LessOrEqual(t, gitfiles.ReadIndex(bytes.NewReader(damaged), 100).Len(), len(tracked))
		}
	}
}
