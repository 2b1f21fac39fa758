package fleet

import (
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func TestAnUnfinishedMoveHoldsItsTenantAndCanBeAbandoned(t *testing.T) {
	fleet := newFleet(t, "a", "b", "c")
	a, b, c := fleet[0], fleet[1], fleet[2]
	must(a.create("acme", "b"))
	resume := c.stallStreams()
	move := must(a.beginMove("acme", "c"))
	require.Equal(t, move.GetGeneration(), must(c.beginMove("acme", "c")).GetGeneration())
	require.Equal(t, stageCopying, c.status().GetMoves()[0].GetStage())
	require.NoError(t, b.write("acme", "d", "f", "meanwhile"))

	_, err := a.beginMove("acme", "a")
	require.ErrorContains(t, err, `tenant "acme" is moving to cluster c`)
	require.ErrorContains(t, a.removeTenant("acme"), `tenant "acme" is moving to cluster c`)
	require.ErrorContains(t, a.remove("c", true), `tenant "acme" is moving to cluster c`)
	_, err = c.create("acme", "c")
	require.ErrorContains(t, err, "already exists")

	must(c.AbandonMove(t.Context(), &coppicev1.AbandonMoveRequest{Tenant: "acme"}))
	require.Equal(t, stageAbandoned, must(a.AwaitMove(t.Context(), move, nil)).GetStage())
	resume()
	require.Equal(t, "b", c.routeTo("acme"))

	c.move("acme", "c")
	require.Equal(t, "meanwhile", must(c.read("acme", "d", "f")))
	require.Equal(t, stageDone, must(a.beginMove("acme", "c")).GetStage())
	_, err = a.AbandonMove(t.Context(), &coppicev1.AbandonMoveRequest{Tenant: "acme"})
	require.ErrorContains(t, err, "is not moving")
	require.NoError(t, b.removeTenant("acme"))
}

func TestAMoveGoesOnThroughRestartsWithTheDirectoryDown(t *testing.T) {
	fleet := newFleet(t, "a", "b", "c")
	a, b, c := fleet[0], fleet[1], fleet[2]
	must(a.create("acme", "b"))
	resume := c.stallStreams()
	move := must(a.beginMove("acme", "c"))
	require.Len(t, b.status().GetMoves(), 1)
	a.stop()
	b.restart()
	c.restart()
	resume()
	eventually(t, func() bool { return !b.fleet().has("acme") })
	require.Equal(t, "c", b.routeTo("acme"))
	require.ErrorContains(t, c.removeTenant("acme"), "is moving")

	a.start()
	require.Equal(t, stageDone, must(b.AwaitMove(t.Context(), move, nil)).GetStage())
	require.Empty(t, a.status().GetMoves())
}

func TestAMoveThatCannotWorkIsRefused(t *testing.T) {
	fleet := newFleet(t, "a", "b", "c")
	a := fleet[0]
	must(a.create("acme", "a"))
	fleet[2].stop()
	for wanted, request := range map[string]*coppicev1.MoveTenantRequest{
		"has its own tenant":          {Tenant: "default", Cluster: "b"},
		`there is no tenant "other"`:  {Tenant: "other", Cluster: "b"},
		"is not a valid name":         {Tenant: "../membership.json", Cluster: "b"},
		`has no cluster "d"`:          {Tenant: "acme", Cluster: "d"},
		"cluster c cannot be reached": {Tenant: "acme", Cluster: "c"},
		"has no bucket of its own":    {Tenant: "acme", Cluster: "b", Bucket: "s3://bucket"},
	} {
		_, err := a.MoveTenant(t.Context(), request)
		require.ErrorContains(t, err, wanted)
	}
	require.Empty(t, a.status().GetMoves())
}
