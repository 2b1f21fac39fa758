//go:build e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// release1 is the program that make builds from the commit of that release.
const release1 = "../bin/release-1/coppice"

func TestARelease1ClusterUpgradesOneNodeAtATime(t *testing.T) {
	need(t, release1)
	c := newClusterSite(t)
	for _, name := range founders {
		c.nodes[name] = must(
			launch.Spawn(strings.Fields(c.on(name)), release1, c.path(name), c.path(name+".log"),
				c.serveFlags(name)...))
	}
	c.await(founders...)
	c.token = c.sh("coppice --data a token create 2> /dev/null")
	c.sh("coppice --data a create work")
	c.mount("m")
	startRelease1 := func(flags ...string) error {
		reader, err := launch.Start(release1, t.TempDir(), c.path("reader.log"),
			append(flags, "--bucket", "file://"+c.path("bucket"))...)
		if err != nil {
			return err
		}
		return reader.Stop()
	}

	rounds := c.meanwhile("echo $round >> m/log; sync m/log", func() {
		for upgraded, name := range founders {
			require.NoError(t, startRelease1("--read-only"), "the bucket must still be of format 1")
			require.NoError(t, c.nodes[name].Stop())
			c.startNodes(name)
			c.await(founders...)
			for _, leader := range founders { // Either release leads the other.
				c.sh(`export COPPICE_DATA=%s; coppice cluster transfer %s; coppice branch work b-%[2]s-%d
					coppice rm b-%[2]s-%[3]d
					coppice flush; coppice check`, name, leader, upgraded)
			}
		}
		c.sh("until grep -q 'now writes a newer format' ?.log; do sleep 0.1; done")
	})
	require.Equal(t, c.sh("seq %s", rounds), c.sh("cat m/log"))
	c.sh("export COPPICE_DATA=a; coppice create last; coppice rm last; coppice restore last; coppice gc --grace 0s; " +
		"coppice check --deep")
	require.ErrorContains(t, startRelease1("--read-only"), "has format version 2")
}

func TestOnlyTheUpgradedOriginalWritesToATenantsBucketOfRelease1(t *testing.T) {
	t.Parallel()
	need(t, release1)
	s := newSite(t)
	s.sh("mkdir bucket tenants")
	s.flags = []string{"--bucket", "file://" + s.path("bucket"), "--take-over-wait", "0s"}
	old := must(launch.Start(release1, s.data, s.path("old.log"), s.flags[:2]...))
	s.sh("coppice tenant create eu --bucket file://$PWD/tenants; export COPPICE_TENANT=eu; coppice create a; " +
		"coppice flush")
	require.NoError(t, old.Stop())
	head := s.sh("cksum tenants/HEAD")
	rehearse := func() {
		copied := newSite(t)
		copied.sh("cp -a %s bucket", s.path("bucket"))
		copied.flags = []string{"--bucket", "file://" + copied.path("bucket"), "--take-over-wait", "0s", "--take-over"}
		copied.start()
		copied.sh("coppice create own; coppice check --deep; coppice flush")
		copied.flags = copied.flags[:2]
		copied.restart()
		copied.fails("export COPPICE_TENANT=eu; coppice rm --purge a; coppice flush", "restart this one with --salvage")
		copied.stop()
		require.Equal(t, head, s.sh("cksum tenants/HEAD"))
	}
	rehearse()

	s.start()
	s.sh("coppice create upgraded; coppice flush")
	s.Kill()
	s.Server = nil
	rehearse()
	heir := serving(t, append(s.flags, "--take-over")...)
	heir.sh("export COPPICE_TENANT=eu; coppice branch a b; coppice flush")
}

func TestWhatRelease1LeftInTheServersBucketMovesToTheTenants(t *testing.T) {
	t.Parallel()
	need(t, release1)
	s := newSite(t)
	s.sh("mkdir bucket eu source; " + secretFile + "; cp secret source")
	s.flags = []string{"--bucket", "file://" + s.path("bucket"), "--take-over-wait", "0s"}
	old := must(launch.Start(release1, s.data, s.path("old.log"), s.flags[:2]...))
	s.sh(`coppice tenant create eu --bucket file://$PWD/eu; touch eu/packs
		coppice --tenant eu create a --from source; coppice flush`)
	require.NoError(t, old.Stop())
	require.NotEmpty(t, s.sh(inServersBucket))

	s.start()
	s.sh("mv secret earlier; " + secretFile + "; cp secret source/later; coppice --tenant eu create b --from source")
	s.sh("coppice flush; coppice gc --grace 0s")
	require.Empty(t, s.sh(inServersBucket))
	s.sh(`mv earlier secret; rm eu/packs; export COPPICE_TENANT=eu; coppice flush; coppice gc --grace 0s
		coppice export a a; cmp a/secret secret; coppice export b b; diff -r b source; coppice check --deep`)
	require.Empty(t, s.sh(inServersBucket))
}

func TestADeviceThatRelease1AttachedWorksOnAndSaysHowToDetachIt(t *testing.T) {
	need(t, release1)
	s := attaching(t).withBlockDisk("8M")
	old := must(filepath.Abs(release1))
	device := s.sh("%s attach a", old)
	attached := s.attachments()[0]
	require.Contains(t, attached.Error, "release 1")
	s.fails("coppice detach --force "+device, fmt.Sprintf("kill %d", attached.PID))

	s.sh("echo kept > %s; %s detach %[1]s", device, old)
	require.Equal(t, "kept", s.sh("d=$(coppice attach a); head -n 1 $d; coppice detach $d > /dev/null"))

	t.Log("ending its process detaches it too, and keeps what was written")
	s.sh("d=$(%s attach a); echo again > $d", old)
	s.sh("kill %d; while [ -e /proc/%[1]d/fd/0 ]; do sleep 0.02; done", s.attachments()[0].PID)
	require.Equal(t, "again", s.sh("d=$(coppice attach a); head -n 1 $d; coppice detach $d > /dev/null"))
}
