package result

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func TestAStreamedDiffHasTheJSONOfAWholeOne(t *testing.T) {
	changes := []*coppicev1.Change{
		{Path: []byte("<a>\n\xff"), Change: "added"},
		{Path: []byte("b"), Change: "modified", Differs: []string{"content", "mode"}, Patch: "-x\n+y\n"},
	}
	ranges := []*coppicev1.Range{{Length: 1}, {Offset: 4096, Length: 2}}
	for name, parts := range map[string][]*coppicev1.DiffResponse{
		"empty":  {{Kind: "files"}},
		"files":  {{Kind: "files", Changes: changes}, {Changes: changes}, {}},
		"blocks": {{Kind: "block", OldSize: 1, Size: 2, Ranges: ranges}, {Ranges: ranges}},
	} {
		var whole Diff
		var streamed strings.Builder
		w := NewDiffWriter(&streamed)
		for _, part := range parts {
			before := streamed.Len()
			whole.Add(part)
			require.NoError(t, w.Add(part))
			if len(part.GetChanges())+len(part.GetRanges()) > 0 {
				require.Greater(t, streamed.Len(), before, "%s: a part was held back", name)
			}
		}
		require.NoError(t, w.Finish())
		want, err := JSON(whole)
		require.NoError(t, err)
		require.Equal(t, string(want), streamed.String(), name)
	}
}
