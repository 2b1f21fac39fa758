package result

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func TestAWrittenMergeHasWholePathsAndTheJSONOfAConvertedOne(t *testing.T) {
	full := &coppicev1.MergeResponse{
		Merged: true, Base: "a@base",
		Folders:   []*coppicev1.MergeFolder{{Name: []byte("top")}, {Parent: 1, Name: []byte("\xff")}},
		Conflicts: []*coppicev1.MergeConflict{{Folder: 2, Path: []byte("both")}},
		Changes: []*coppicev1.Change{
			{Path: []byte(".")},
			{Folder: 1, Path: []byte("new"), FromFolder: 2, From: []byte("old")},
		},
	}
	merge := MergeOf(full)
	require.Equal(t, []byte("top/\xff/both"), merge.Conflicts[0].PathBase64)
	require.Equal(t, []string{".", ""}, []string{merge.Changes[0].Path, merge.Changes[0].From})
	require.Equal(t, []string{"top/new", "top/\xff/old"}, []string{merge.Changes[1].Path, merge.Changes[1].From})

	for _, response := range []*coppicev1.MergeResponse{full, {}} {
		var written strings.Builder
		require.NoError(t, WriteMerge(&written, response))
		want, err := JSON(MergeOf(response))
		require.NoError(t, err)
		require.Equal(t, string(want), written.String())
	}
}
