package engine_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

func TestAMountDoesNotComeBackWithItsRestoredDisk(t *testing.T) {
	for _, crash := range []bool{false, true} {
		simulate(t, func(t *testing.T, h *host) {
			m := h.mount()
			require.NoError(t, m.create("f", "synced").Sync())
			require.NoError(t, h.Maintain())
			m.apart.Store(true)
			time.Sleep(2 * time.Second)
			require.NoError(t, h.Remove(t.Context(), engine.Ref{Disk: "a"}, engine.RemoveOptions{Force: true}))
			require.NoError(t, h.Restore(t.Context(), engine.Ref{Disk: "a"}, engine.RestoreOptions{}))
			if crash {
				h.crash(0)
			}
			m.apart.Store(false)
			_, err := m.Make(engine.Root, "g", engine.Spec{})
			require.ErrorContains(t, err, "no record of the session")
			require.Empty(t, h.disk().Holders)
			require.Equal(t, "synced", h.read("f"))
		})
	}
}
