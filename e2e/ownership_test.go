//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// syncInALoop writes and syncs files in the mount "work" until one fails or the file "stop" appears. It lists
// those that succeeded in "acknowledged".
func (s *site) syncInALoop() (wait func()) {
	writer := s.command(
		`n=0; while n=$((n + 1)); test ! -e stop && echo $n | dd of=work/file-$n conv=fsync status=none; do
		echo $n >> acknowledged; sleep 0.02; done`)
	require.NoError(s.t, writer.Start())
	s.sh("until test -s acknowledged; do sleep 0.02; done")
	return func() { require.NoError(s.t, writer.Wait()) }
}

func TestALiveOwnerHandsOverWithEverySyncedFile(t *testing.T) {
	url := minIO(t)
	old, heir := serving(t, "--bucket", url), newSite(t)
	wait := old.syncInALoop()
	heir.fails("coppice serve --bucket '"+url+"'", "pass --take-over")
	heir.flags = []string{"--bucket", url, "--take-over", "--mount", "work:" + heir.path("work")}
	heir.start()
	wait()
	heir.sh("while read -r n; do cat work/file-$n; done < %[1]s | cmp - %[1]s; coppice check --deep",
		old.path("acknowledged"))
	old.fails("coppice flush", "has taken over s3://bucket/prefix")
	old.stop()
}

func TestACopyOfARunningServersDirectoryStartsOnlyByTakingOver(t *testing.T) {
	t.Parallel()
	url := "file://" + t.TempDir()
	original, twin := serving(t, "--bucket", url), newSite(t)
	original.sh("coppice flush")
	require.NoError(t, original.Freeze()) // Otherwise a file could vanish while cp runs.
	original.sh("cp -a data %s", twin.data)
	require.NoError(t, original.Thaw())
	wait := original.syncInALoop()
	twin.fails("coppice serve --bucket "+url, "is a copy of a data directory")
	original.sh("coppice flush")

	twin.flags = []string{"--bucket", url, "--take-over", "--mount", "work:" + twin.path("work")}
	twin.start()
	wait()
	twin.sh("while read -r n; do cat work/file-$n; done < %[1]s | cmp - %[1]s", original.path("acknowledged"))
}

func TestSalvageWritesADeletedHeadAgain(t *testing.T) {
	t.Parallel()
	bucket, s := t.TempDir(), newSite(t)
	s.sh("head -c 32 /dev/urandom > key")
	s.flags = []string{"--bucket", "file://" + bucket, "--key-file", s.path("key"), "--mount", "work:" + s.path("work")}
	s.start()
	s.sh("echo flushed > work/file; coppice flush; rm %s/HEAD; echo unflushed >> work/file", bucket)
	require.ErrorContains(t, s.Stop(), "exit status 1")
	s.Server = nil
	s.fails("coppice serve "+strings.Join(s.flags, " "), "start with --salvage")
	s.flags = append(s.flags, "--salvage", "--take-over-wait", "0s")
	for _, alsoLose := range []string{"", "data " + bucket + "/HEAD"} {
		s.sh("rm -rf %s", alsoLose)
		s.start()
		require.Equal(t, "flushed\nunflushed", s.sh("coppice check --deep > /dev/null; cat work/file"))
		s.stop()
	}
}

func TestNodesThatAreRestoredFromCopiesLeaveTheirNewerBucketAlone(t *testing.T) {
	c := startCluster(t)
	for _, name := range founders {
		c.kill(name)
		c.sh("cp -a %[1]s %[1]s.backup", name)
	}
	c.startNodes(founders...)
	c.sh("head -c 1M /dev/urandom > image; coppice --data a create newer --from image; coppice --data a flush")
	for _, name := range founders {
		c.kill(name)
		c.sh("rm -r %[1]s; cp -a %[1]s.backup %[1]s", name)
	}
	c.sh("cp -a bucket bucket.before")
	for _, name := range founders {
		c.spawn(name)
	}
	for _, name := range founders {
		require.ErrorContains(t, c.nodes[name].Await(), "is newer than the journal of every node")
	}
	c.sh("diff -r bucket bucket.before")

	c.data, c.flags = c.path("a"), []string{
		"--alone", "--take-over-wait", "0s", "--bucket", "file://" + c.path("bucket"),
	}
	c.start()
	c.sh("coppice export newer back; cmp image back; coppice check --deep")
}

func TestACopyOfADataDirectoryLeavesTheOriginalsMountPointAlone(t *testing.T) {
	t.Parallel()
	original, twin := serving(t), newSite(t)
	original.sh("echo kept > work/file")
	original.stop()
	original.sh("cp -a data %s", twin.data)
	twin.start()
	require.Empty(t, original.sh("ls work"))
	twin.stop()

	original.data = original.path("moved")
	original.sh("mv data moved")
	original.start()
	require.Equal(t, "kept", original.sh("cat work/file"))
}
