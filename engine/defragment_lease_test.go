package engine_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

func TestAMountReplaysItsWritesOverADefragmentation(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		f, line := m.create("f", ""), "sixteen letters\n"
		appendLines := func() {
			for range 16 {
				require.NoError(t, f.Write([]byte(line), 0, engine.WriteOptions{Append: true}))
			}
		}
		appendLines()
		require.NoError(t, m.Sync())
		require.Positive(t, h.Defragment())
		appendLines()
		h.crash(0)
		require.NoError(t, m.Sync())
		require.Equal(t, strings.Repeat(line, 32), h.read("f"))
	})
}
