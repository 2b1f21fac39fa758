package control

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/disk/advice"
)

func TestASearchThatRunsOutOfTimeEndsItsPageAndTheNextGoesOn(t *testing.T) {
	e, err := engine.Open(t.TempDir(), engine.Options{})
	require.NoError(t, err)
	defer e.Close()
	_, err = e.Create(t.Context(), "work", engine.CreateOptions{})
	require.NoError(t, err)
	files, err := e.OpenFiles(t.Context(), engine.Ref{Disk: "work"}, engine.OpenOptions{})
	require.NoError(t, err)
	file, _, err := files.Create(engine.Root, "file", engine.Spec{Mode: 0o644})
	require.NoError(t, err)
	_, err = file.WriteAt([]byte(strings.Repeat("needle\n", 3)), 0)
	require.NoError(t, err)
	root := advice.NewTree(filesSource{t.Context(), files}).Root()
	after := func(cursor string) *search {
		s, err := newSearch(&coppicev1.SearchFilesRequest{Pattern: "needle", Cursor: cursor})
		require.NoError(t, err)
		return s
	}

	betweenFiles := after("")
	betweenFiles.deadline = time.Time{}
	require.False(t, betweenFiles.visit("file", root.Find("file")))
	require.Empty(t, betweenFiles.GetMatches())

	withinFile := after(betweenFiles.GetNextCursor())
	withinFile.deadline = time.Time{}
	require.False(t, withinFile.searchFile("file", root.Find("file"), 1))
	require.Len(t, withinFile.GetMatches(), 1)

	rest := after(withinFile.GetNextCursor())
	rest.deadline = time.Now().Add(time.Hour)
	require.True(t, rest.visit(".", root))
	require.Len(t, rest.GetMatches(), 2)
	require.EqualValues(t, 2, rest.GetMatches()[0].GetLine())
}
