package fleet

import (
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

func TestANewTenantGoesToTheLightestClusterInItsRegions(t *testing.T) {
	fleet := newFleet(t, "a/us", "b/eu", "c/eu")
	a, b := fleet[0], fleet[1]
	var placed []string
	for i := range 4 {
		placed = append(placed, must(b.create(fmt.Sprint("eu-", i), "", "eu")))
	}
	require.ElementsMatch(t, []string{"b", "b", "c", "c"}, placed)
	require.Equal(t, "a", must(b.create("anywhere", "")))

	_, err := b.create("x", "a", "eu")
	require.ErrorContains(t, err, "may be only in the region eu, and cluster a is in us")
	_, err = b.create("x", "", "mars")
	require.ErrorContains(t, err, "is in the region mars")
	_, err = b.create("x", "d")
	require.ErrorContains(t, err, `the fleet has no cluster "d"`)
	_, err = b.create(recordsTenant, "")
	require.ErrorContains(t, err, "belongs to the server")
	require.ErrorContains(t, b.removeTenant(recordsTenant), "belongs to the server")

	allow := func(regions ...string) error {
		settings := &coppicev1.TenantSettings{Regions: &coppicev1.Regions{Names: regions}}
		_, err := b.SetTenant(t.Context(), &coppicev1.SetTenantRequest{Name: "anywhere", Settings: settings})
		return err
	}
	require.Empty(t, must(b.fleet().RouteTenant(t.Context(), "anywhere", "")).Regions)
	require.ErrorContains(t, allow("eu"), "allow both regions")
	require.NoError(t, allow("us"))
	require.Equal(t, []string{"us"}, must(b.fleet().RouteTenant(t.Context(), "anywhere", "")).Regions)
	_, err = a.beginMove("anywhere", "b")
	require.ErrorContains(t, err, "may be only in the region us")
	require.Empty(t, b.engine().Moves())
}

func TestOneOfSeveralClustersGetsAName(t *testing.T) {
	var made atomic.Int32
	var racing sync.WaitGroup
	fleet := newFleet(t, "a", "b", "c")
	for _, s := range fleet {
		racing.Go(func() {
			if _, err := s.create("acme", s.name); err == nil {
				made.Add(1)
			}
		})
	}
	racing.Wait()
	require.EqualValues(t, 1, made.Load())

	require.NoError(t, fleet[1].removeTenant("acme"))
	require.Empty(t, must(fleet[0].fleet().records.list(placementsDir)))
	require.Equal(t, connect.CodeNotFound, connect.CodeOf(fleet[1].removeTenant("acme")))
}

func TestARepeatedRequestMakesOneTenant(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	var clusters []string
	for _, s := range []*server{fleet[0], fleet[1], fleet[0]} {
		ctx, call := connect.NewClientContext(t.Context())
		call.RequestHeader().Set(coppicev1.RequestIDHeader, "once")
		made := must(s.CreateTenant(ctx, &coppicev1.CreateTenantRequest{Name: "acme", Cluster: "b"}))
		clusters = append(clusters, made.GetTenant().GetCluster())
	}
	require.Equal(t, []string{"b", "b", "b"}, clusters)
}

func TestTenantsComeInPagesAcrossClusters(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	for _, placed := range []string{"ant@b", "bee@b", "eel@b", "fox@a", "gnu@b"} {
		name, cluster, _ := strings.Cut(placed, "@")
		must(fleet[0].create(name, cluster))
	}
	for limit := range int32(4) {
		var names []string
		for request := (&coppicev1.ListTenantsRequest{Limit: limit}); request.Cursor != "" || names == nil; {
			page := must(fleet[0].ListTenants(t.Context(), request))
			for _, tenant := range page.GetTenants() {
				names = append(names, tenant.GetName())
			}
			request.Cursor = page.GetNextCursor()
		}
		require.Equal(t, []string{"ant", "bee", "default", "eel", "fox", "gnu"}, names, "limit %d", limit)
	}
}

func TestRoutesAreCachedAndUnknownTokensAreNotAskedAboutAgain(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	a, b := fleet[0], fleet[1]
	must(a.create("acme", "b"))
	token := b.token("acme")
	accessKey, _ := engine.KeyPair(token)
	const unknown, repeats = "coppice_aaaaaaaaaaaaaaaa_x", 500
	before := a.w.dials.Load()
	for range repeats {
		require.Equal(t, "b", must(a.fleet().RouteToken(t.Context(), accessKey, "")).Cluster.Name)
		for _, bad := range []string{unknown, "", "no token"} {
			_, err := a.fleet().RouteToken(t.Context(), bad, "")
			require.ErrorIs(t, err, engine.ErrBadToken)
		}
	}
	require.Less(t, a.w.dials.Load()-before, int64(repeats/10))

	a.move("acme", "a")
	require.True(t, must(a.fleet().RouteToken(t.Context(), token, "")).Local)
	require.Equal(t, "a", must(b.fleet().RouteToken(t.Context(), token, "b")).Cluster.Name)
}

func TestSuggestedMovesEvenOutTheLoadWithinRegions(t *testing.T) {
	view, measured := &message.View{}, loads{}
	for id, name := range []string{"a", "b", "c"} {
		region := map[string]string{"a": "eu", "b": "us", "c": "eu"}[name]
		view.Members = append(view.Members,
			&message.Member{Id: uint64(id), Name: name, Region: region, State: message.State_STATE_ACTIVE})
		measured[uint64(id)] = &message.Load{RoomBytes: 100, Cluster: &coppicev1.FleetCluster{}}
	}
	for _, tenant := range []*message.TenantLoad{
		{Name: "pinned", Load: 10, Regions: []string{"eu"}},
		{Name: "huge", Load: 9, UsedBytes: 101},
		{Name: "free", Load: 8},
	} {
		measured[0].Tenants = append(measured[0].Tenants, tenant)
		measured[0].Cluster.Load += tenant.GetLoad()
	}
	var moves []string
	for _, move := range measured.suggest(view) {
		moves = append(moves, move.GetTenant()+" to "+move.GetTo())
	}
	require.Equal(t, []string{"pinned to c", "free to b"}, moves)
	require.Empty(t, measured.suggest(view))

	err := checkRoom(view.Member(1), measured[1], &message.TenantLoad{Name: "huge", UsedBytes: 101})
	require.ErrorIs(t, err, engine.ErrNoSpace)
	require.ErrorContains(t, err, `cluster b is too full for tenant "huge"`)
}

// older is a connection to a release that has an earlier protocol: to that, the request's is a later one.
type older struct {
	net.Conn
	read int
}

func (c *older) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	const protocolAt = 5 // after the length and the field's tag
	if i := protocolAt - c.read; 0 <= i && i < n {
		p[i]++
	}
	c.read += n
	return n, err
}

func TestAMoveToAnOlderClusterIsRefused(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	a, b := fleet[0], fleet[1]
	must(a.create("acme", "a"))
	b.tamper.Store(new(func(conn net.Conn) net.Conn { return &older{Conn: conn} }))
	_, err := a.beginMove("acme", "b")
	require.ErrorContains(t, err, "cannot move to cluster b: the other cluster runs an older release")
	require.Empty(t, a.status().GetMoves())
}
