package engine

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

func TestTwoMembersLeaveAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newSimCluster(t, 0, "x", "x", "y", "y", "z")
		c.startAll()
		f := c.transferTo(c.nodes[4])
		require.NoError(t, f.RemoveNode(t.Context(), "a"))
		require.NoError(t, f.RemoveNode(t.Context(), "c"))
		c.awaitMembers("B D E")
		require.Empty(t, c.transferTo(c.nodes[1]).damage())
	})
}
