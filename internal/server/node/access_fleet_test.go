package node

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/peer"
)

var testFleet = &Fleet{Key: []byte("the key of a fleet in a test")}

// newFarSite returns a site whose addresses are those of another cluster of its fleet, and that cluster.
func newFarSite(t *testing.T) (far, entry *site) {
	far, entry = startNode(t, testFleet).fill(), startNode(t, testFleet)
	for _, r := range []*coppicev1.AddClusterRequest{
		{Name: "far", Urls: []string{far.control}}, {Name: "entry", Urls: []string{entry.control}},
	} {
		must(far.admin.AddCluster(t.Context(), r))
	}
	far.control, far.nbd, far.s3, far.e2b = entry.control, entry.nbd, entry.s3, entry.e2b
	return far, entry
}

func TestNoRouteThroughAnotherClusterLetsTheWrongTokenAtADisk(t *testing.T) {
	far, _ := newFarSite(t)
	tryWrongTokens(t, far)
}

func TestAnotherClustersAdministratorTakesEveryRoute(t *testing.T) {
	far, entry := newFarSite(t)
	takeEveryRoute(t, far, entry.token("", &coppicev1.CreateTokenRequest{Admin: true}).GetSecret(),
		// These name a cluster or a move that is not found, which the table takes for a refusal.
		"FleetService/RemoveCluster", "FleetService/MoveTenant", "FleetService/GetMove", "FleetService/AbandonMove")
}

func TestOnlyTheFleetKeyOpensTheServicesForOtherClusters(t *testing.T) {
	address := strings.TrimPrefix(startNode(t, testFleet).control, "http://")
	for _, service := range []string{"operator", "control", "s3", "leader", "port"} {
		_, err := peer.Dialer{Key: []byte("another"), Fleet: true}.Dial(t.Context(), address, "fleet/"+service)
		require.ErrorIs(t, err, engine.ErrWrongKey)
		require.ErrorContains(t, err, "--fleet-key-file")
		require.NoError(t, must(peer.Dialer{Key: testFleet.Key}.Dial(t.Context(), address, "fleet/"+service)).Close())
	}
}
