package fleet

import (
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func TestAClusterJoinsWithItsTenantsUnlessTheirNamesClash(t *testing.T) {
	a := newFleet(t, "a")[0]
	b := a.w.newServer("b")
	must(a.create("acme", ""))
	must(b.create("acme", ""))
	must(b.create("blue", ""))

	require.ErrorContains(t, a.add(b), "tenants of the same names as its own: acme")
	require.Equal(t, []string{"a"}, a.members())
	require.False(t, b.engine().WhereIsTenant(recordsTenant).Here)

	require.NoError(t, b.removeTenant("acme"))
	require.NoError(t, a.add(b))
	require.Equal(t, []string{"acme@a", "blue@b", "default@a"}, a.tenants())
	require.Equal(t, []string{"acme@a", "blue@b", "default@b"}, b.tenants())
	_, err := a.create("blue", "a")
	require.ErrorContains(t, err, `tenant "blue" already exists`)
}

func TestAnUnfitClusterIsRefused(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	a, b := fleet[0], fleet[1]
	foreign, locked, spare := a.w.newServer("foreign"), a.w.newServer("locked"), a.w.newServer("spare")
	require.NoError(t, foreign.add(foreign))
	locked.key = "another"
	for wanted, request := range map[string]*coppicev1.AddClusterRequest{
		"member of another fleet":    {Name: "c", Urls: foreign.urls()},
		"has another fleet key":      {Name: "c", Urls: locked.urls()},
		"no such host":               {Name: "c", Urls: []string{"http://nowhere"}},
		"already in the fleet, as a": {Name: "c", Urls: a.urls()},
		"another cluster named b":    {Name: "b", Urls: spare.urls()},
		"is like https://host:7070":  {Name: "c", Urls: []string{"http://user:secret@spare"}},
		"has 1 to 16 URLs":           {Name: "c"},
		"is not a valid name":        {Name: "C", Urls: spare.urls()},
	} {
		_, err := b.AddCluster(t.Context(), request)
		require.ErrorContains(t, err, wanted)
	}
	require.Equal(t, []string{"a", "b"}, b.members())

	require.ErrorContains(t, spare.add(a), "member of another fleet")
	require.Empty(t, spare.members(), "a refusal starts no fleet")
}

func TestTheFirstClusterNamesItselfUntilItIsNamed(t *testing.T) {
	t.Parallel()
	w := &world{t: t}
	a, b := w.newServer("a"), w.newServer("b")
	a.opts.URLs = nil
	a.restart()
	require.ErrorContains(t, a.add(b), "first add this cluster itself")

	a.opts.URLs = a.urls
	a.restart()
	must(a.create("acme", ""))
	require.NoError(t, a.add(b))
	require.Equal(t, []string{"b", "main"}, b.members())
	require.NoError(t, b.add(a))
	require.Equal(t, []string{"acme@a", "default@b"}, b.tenants())
}

func TestRemovingAClusterDrainsItFirst(t *testing.T) {
	fleet := newFleet(t, "a/us", "b/eu", "c/eu")
	a, b, c := fleet[0], fleet[1], fleet[2]
	must(a.create("paris", "b", "eu"))
	must(a.create("roamer", "b"))
	require.NoError(t, b.write("paris", "d", "f", "kept"))

	require.NoError(t, b.remove("b", false))
	require.Equal(t, "c", a.routeTo("paris"))
	require.Equal(t, "kept", must(c.read("paris", "d", "f")))
	require.Equal(t, []string{"default@"}, b.tenants())
	require.Equal(t, "c", b.routeTo("paris"), "its clients may know no other address")
	eventually(t, func() bool { return !b.engine().WhereIsTenant(recordsTenant).Here })

	require.ErrorContains(t, a.remove("c", false), `no cluster that can take tenant "paris" is in the region eu`)
	require.ErrorContains(t, c.remove("a", false), "holds the fleet's directory, so it is the last to leave")
	require.NoError(t, a.removeTenant("paris"))
	require.NoError(t, a.remove("c", false))
	require.NoError(t, a.remove("a", false))
	require.Equal(t, []string{"default@", "roamer@"}, a.tenants())

	require.NoError(t, b.add(a), "they can make a new fleet")
	b.move("roamer", "main")
}

func TestALostClusterOrDirectoryIsLeftByForce(t *testing.T) {
	fleet := newFleet(t, "a", "b", "c")
	a, b, c := fleet[0], fleet[1], fleet[2]
	must(a.create("acme", "c"))
	c.stop()
	require.ErrorContains(t, b.remove("c", false), "if it is lost for good, pass --force")
	_, err := a.create("acme", "a")
	require.ErrorContains(t, err, "was last on cluster c")

	require.NoError(t, b.remove("c", true))
	require.Equal(t, "b", must(a.create("acme", "b")))
	c.start()
	require.Empty(t, c.members())
	require.Equal(t, []string{"acme@", "default@"}, c.tenants())

	a.stop()
	require.ErrorContains(t, b.remove("b", false), "directory is down")
	require.NoError(t, b.remove("b", true))
	require.Equal(t, []string{"acme@", "default@"}, b.tenants())
}

func TestOnlyPlacingAndMovingWaitForTheDirectory(t *testing.T) {
	fleet := newFleet(t, "a", "b", "c")
	a, b, c := fleet[0], fleet[1], fleet[2]
	must(a.create("blue", "b"))
	must(a.create("cyan", "c"))
	token := c.token("cyan")
	a.stop()
	b.restart()
	c.restart()

	require.Equal(t, "c", b.routeTo("cyan"))
	require.Equal(t, "cyan", must(b.fleet().RouteToken(t.Context(), token, "")).Tenant)
	quota := &coppicev1.TenantSettings{Quota: new(int64(1 << 30))}
	set := must(b.SetTenant(t.Context(), &coppicev1.SetTenantRequest{Name: "cyan", Settings: quota}))
	require.EqualValues(t, 1<<30, set.GetTenant().GetQuota())
	require.NoError(t, c.removeTenant("blue"))
	require.Equal(t, []string{"a"},
		must(b.ListTenants(t.Context(), &coppicev1.ListTenantsRequest{})).UnreachableClusters)
	require.False(t, b.status().GetClusters()[0].GetUp())

	_, err := b.create("new", "b")
	require.ErrorContains(t, err, "the fleet's directory is down")
	_, err = b.beginMove("cyan", "b")
	require.ErrorContains(t, err, "the fleet's directory is down")
	_, err = b.fleet().RouteTenant(t.Context(), "unknown", "")
	require.ErrorIs(t, err, engine.ErrUnavailable)

	a.start()
	require.Equal(t, "c", must(b.create("blue", "c")), "the name was freed behind the directory's back")
}
