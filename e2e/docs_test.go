package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheDocsNameOnlyTestsPagesAndHeadingsThatExist(t *testing.T) {
	files := map[string]string{}
	var tests strings.Builder
	require.NoError(t, filepath.WalkDir("..", func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && (path == "../bin" || path == "../work" || path == "../cluster") {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(path, "_test.go") && !strings.HasSuffix(path, ".md") {
			return err
		}
		text, err := os.ReadFile(path)
		files[path] = string(text)
		if strings.HasSuffix(path, ".go") {
			tests.Write(text)
			delete(files, path)
		}
		return err
	}))
	require.Contains(t, files, "../docs/guarantees.md")
	for page, text := range files {
		for _, name := range regexp.MustCompile("`(Test\\w+)`").FindAllStringSubmatch(text, -1) {
			assert.True(t, strings.Contains(tests.String(), "func "+name[1]+"("), "%s names %s", page, name[1])
		}
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)#?([\w-]*)\)`).FindAllStringSubmatch(text, -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			heading := regexp.MustCompile(`(?mi)^#+ ` + strings.ReplaceAll(link[2], "-", "[ ,-]+") + "$")
			hasHeading := heading.MatchString(strings.ReplaceAll(files[target], "'", "")) // Anchors drop apostrophes.
			assert.True(t, err == nil && (link[2] == "" || hasHeading), "%s links to %s#%s", page, link[1], link[2])
		}
	}
}
