package engine

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestACheckpointOutlivesARenameWhoseCopyArrivesLate(t *testing.T) {
	for delay := range 6 {
		t.Run(fmt.Sprint("by ", delay, " requests"), func(t *testing.T) {
			f := newLinked(t, newMemoryOrigin(map[string]string{"file": "content"}))
			f.cache.SetLimit(0)
			must(f.s.Resolve("file"))
			f.checkpoint("a@before")
			require.NoError(t, rename(f.s, "file", "moved"))
			var late func() error
			f.origin.intercept(func(verb, _ string, do func() error) error {
				if verb != "put" {
					return do()
				}
				late = do
				return errUnplugged
			})
			require.Error(t, f.WriteBack(t.Context(), "a"))
			requests := 0
			f.origin.intercept(func(_, key string, do func() error) error {
				if key == "moved" {
					if requests++; requests == delay+1 {
						_ = late() // its condition fails if the next try has overtaken it
					}
				}
				return do()
			})
			f.writeBack()
			f.origin.mend()
			require.NoError(t, f.s.Unlink(Root, "moved"))
			f.writeBack()
			require.Empty(t, f.origin.contents())
			require.Equal(t, "content", get(f.files("a@before"), "file"))
		})
	}
}

func TestACheckpointFollowsAFileThatIsRenamedInACircle(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"0": "content"}))
	f.cache.SetLimit(0)
	must(f.s.Resolve("0"))
	f.checkpoint("a@first")
	f.origin.loseDeletes()
	for i := range 5 {
		require.NoError(t, rename(f.s, fmt.Sprint(i), fmt.Sprint(i+1)))
		require.Error(t, f.WriteBack(t.Context(), "a"))
	}
	f.checkpoint("a@last")
	require.NoError(t, rename(f.s, "5", "0"))
	f.origin.mend()
	f.writeBack()
	require.Equal(t, map[string]string{"0": "content"}, f.origin.contents())
	require.Equal(t, "content", get(f.files("a@first"), "0"))
	require.Equal(t, "content", get(f.files("a@last"), "5"))
}

func TestADirectoryLeavesTwoFoldersOfWhichOneIsInsideTheOther(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"outer/inner/": ""}))
	require.NoError(t, rename(f.s, "outer/inner", "between"))
	require.NoError(t, rename(f.s, "between", "outer"))
	f.origin.loseDeletes()
	require.Error(t, f.WriteBack(t.Context(), "a"))
	f.origin.mend()
	require.NoError(t, rename(f.s, "outer", "last"))
	f.writeBack()
	require.Equal(t, map[string]string{"last/": ""}, f.origin.contents())
}
