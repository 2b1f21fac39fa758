package engine

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestARefusedWriteDoesNotCopyInALinkedObject(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"log": "first line"}))
	must(f.Resize(t.Context(), "a", 1<<20, ResizeOptions{}))
	must(f.s.Resolve("log"))
	f.origin.cost()

	require.ErrorIs(t, appendTo(f.s, "log", strings.Repeat("x", 2<<20)), ErrNoSpace)
	_, _, fetched := f.origin.cost()
	require.Zero(t, fetched)

	require.NoError(t, appendTo(f.s, "log", "!"))
	_, _, fetched = f.origin.cost()
	require.Equal(t, len("first line"), fetched, "a write that fits copies the object in")
}
