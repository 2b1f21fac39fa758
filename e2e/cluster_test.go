//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// upsetLeaders kills one leader, cuts the next off from everyone, and the third from the other nodes alone.
func (c *clusterSite) upsetLeaders() {
	leader := c.await(founders...)
	c.kill(leader)
	c.await(without(leader)...)
	c.startNodes(leader)
	for _, fromPeersOnly := range []bool{false, true} {
		time.Sleep(time.Second)
		leader = c.await(founders...)
		if fromPeersOnly {
			c.cut(leader, without(leader)...)
		} else {
			c.cut(leader)
		}
		c.await(without(leader)...)
		time.Sleep(2 * time.Second)
		c.heal(leader)
	}
	c.await(founders...)
}

func TestGitAndSQLiteWorkOnARemoteMountWhileLeadersAreKilledAndIsolated(t *testing.T) {
	need(t, "git", "sqlite3")
	c := startCluster(t)
	c.mount("m")
	c.sh("git init -q m/repo; sqlite3 m/db 'create table t(round, body)'")
	held := c.open("m/held", os.O_RDWR|os.O_CREATE)
	must(held.WriteString("opened before, "))
	require.NoError(t, os.Remove(c.path("m/held")))

	rounds := c.meanwhile(
		`cd m/repo; head -c 50000 /dev/urandom > file-$round; git add .
			git -c gc.auto=20 -c gc.autoDetach=false commit -qm $round
		sqlite3 ../db "insert into t values($round, randomblob(20000))"`, c.upsetLeaders)
	must(held.WriteString("and written after"))
	require.NoError(t, held.Sync())
	require.Equal(t, "opened before, and written after",
		string(must(os.ReadFile(fmt.Sprint("/proc/self/fd/", held.Fd())))))
	require.NoError(t, held.Close())

	c.sh("coppice unmount m")
	c.mount("n")
	require.Equal(t, rounds+"\nok\n"+rounds,
		c.sh(`cd n/repo; git fsck --strict --no-dangling; git diff --exit-code HEAD; git rev-list --count HEAD
		sqlite3 ../db 'pragma integrity_check; select count(distinct round) from t'`))
	c.sh("coppice unmount n; for node in a b c; do coppice --data a cluster transfer $node; " +
		"coppice --data a check --deep; done")
}

func TestTwoMountsCountToTwoThousandUnderFlockThroughFailovers(t *testing.T) {
	need(t, "python3")
	c := startCluster(t)
	c.mount("m")
	c.mount("n", "c", "b")
	c.sh("echo 0 > m/counter")
	count := c.command(`for mount in m n; do python3 -c '
import fcntl, sys, time
for _ in range(1000):
    with open(sys.argv[1], "r+") as f:
        fcntl.flock(f, fcntl.LOCK_EX)
        n = int(f.read())
        f.seek(0)
        f.write(str(n + 1))
    time.sleep(0.005)
' $mount/counter & done; wait -n; wait -n`)
	var output strings.Builder
	count.Stderr = &output
	require.NoError(t, count.Start())
	time.Sleep(500 * time.Millisecond)
	c.upsetLeaders()
	require.NoError(t, count.Wait(), "%s", &output)
	require.Equal(t, "2000 2000", c.sh("echo $(cat m/counter) $(cat n/counter)"))
}

func (c *clusterSite) s3Environment() string {
	var keys keyPair
	require.NoError(c.t, json.Unmarshal([]byte(c.sh("coppice --data a token create --json")), &keys))
	return fmt.Sprintf(
		`export HOME=$PWD AWS_EC2_METADATA_DISABLED=true AWS_DEFAULT_REGION=us-east-1 AWS_CA_BUNDLE=$PWD/pki/ca-cert.pem
		export AWS_ACCESS_KEY_ID=%s AWS_SECRET_ACCESS_KEY=%s AWS_MAX_ATTEMPTS=1
		`, keys.Access, keys.Secret)
}

func TestAFollowerTakesEveryKindOfTraffic(t *testing.T) {
	need(t, "aws", "nbdcopy", "curl")
	c := startCluster(t)
	follower := without(c.await(founders...))[0]
	ip, remote := ipOf(follower), c.client("m", follower)
	c.sh("head -c 20M /dev/urandom > image; %[1]s create vm --from image; %[1]s export vm back; cmp image back", remote)
	c.sh(`%s curl --fail --cacert pki/ca-cert.pem -H 'Authorization: Bearer %s' --json '{"disk": "vm", "name": "c"}' \
		https://%s:7070/coppice.v1.DiskService/CreateCheckpoint`, c.on("m"), c.token, ip)
	c.fails(strings.Replace(remote, c.token, "coppice_a_b", 1)+" ls", "the token is wrong")
	c.fails(remote+" cluster transfer", "only an administrator")
	require.Contains(t, c.sh("coppice --data %s status", follower), c.path(follower))

	c.sh(`head -c 20M /dev/urandom > other; %s nbdcopy --flush other 'nbds://%s/%s/vm?tls-certificates=pki'
		nbdcopy '%s' - | cmp - other`, c.on("m"), ip, c.token, c.nodes[follower].NBD("vm"))

	c.mount("m", follower)
	c.sh("coppice --data %s mount work own", follower)
	defer c.sh("coppice --data %s unmount own", follower)
	aws := fmt.Sprintf("%s aws --endpoint-url https://%s:9000", c.on("n"), ip)
	require.Equal(t, "blue",
		c.sh(`%s%[2]s s3 cp --quiet image 's3://work/a dir/x+y%%41' --metadata colour=blue; cmp image 'm/a dir/x+y%%41'
		cp other own/new; sync own/new; %[2]s s3 cp s3://work/new - | cmp - other
		%[2]s s3api head-object --bucket work --key 'a dir/x+y%%41' --query Metadata.colour --output text`,
			c.s3Environment(), aws))
}

func TestRestartingNodesOneAtATimeFailsNoClient(t *testing.T) {
	c := startCluster(t)
	c.mount("m")
	rounds := c.meanwhile(
		fmt.Sprintf("echo $round >> m/log; sync m/log; %s branch work b$round > /dev/null", c.client("n")), func() {
			for range 2 {
				for _, name := range founders {
					require.NoError(t, c.nodes[name].Stop())
					c.startNodes(name)
					c.await(founders...)
				}
			}
		})
	require.Equal(t, c.sh("seq %s", rounds), c.sh("cat m/log"))
	require.Equal(t, rounds, c.sh("coppice --data a log work --json | grep -o '\"automatic\": *true' | wc -l"))
}

func TestAClientThatNeverRetriesOutlastsTransfers(t *testing.T) {
	need(t, "curl")
	c := startCluster(t)
	var keys keyPair
	require.NoError(t, json.Unmarshal([]byte(c.sh("coppice --data a token create --json")), &keys))
	curl := c.on("m") + " curl --fail-with-body -sS --cacert pki/ca-cert.pem"
	s3 := fmt.Sprintf("%s --aws-sigv4 aws:amz:us-east-1:s3 -u %s:%s -H 'x-amz-content-sha256: "+
		"UNSIGNED-PAYLOAD' https://10.77.0.1:9000/work/key",
		curl, keys.Access, keys.Secret)
	c.meanwhile(
		fmt.Sprintf(
			`%s -H 'Authorization: Bearer %s' \
				--json '{"disk": "work"}' https://10.77.0.2:7070/coppice.v1.DiskService/CreateCheckpoint >&2
		%[3]s -X PUT --data-binary $round >&2; [ "$(%[3]s)" = $round ]`, curl, c.token, s3), func() {
			for _, name := range strings.Fields("a b c a c b a") {
				c.sh("coppice --data c cluster transfer %s; sleep 0.3", name)
			}
		})
}

func TestARequestThatALeaderCannotFinishGoesToTheNext(t *testing.T) {
	c := startCluster(t)
	leader := c.await(founders...)
	c.cut(leader, without(leader)...)
	var commands []*exec.Cmd
	for _, command := range []string{"checkpoint work once", "ls"} {
		commands = append(commands, c.command(fmt.Sprintf("coppice --data %s %s >&2", leader, command)))
		require.NoError(t, commands[len(commands)-1].Start())
	}
	c.await(without(leader)...)
	c.heal(leader)
	for _, command := range commands {
		require.NoError(t, command.Wait())
	}
	require.Contains(t, c.sh("coppice --data a log work"), "once")
}

func TestAPausedLeaderServesNothingStaleAndALoneNodeSaysWhy(t *testing.T) {
	need(t, "qemu-io")
	c := startCluster(t)
	c.sh("coppice --data a create vm --block 1M")
	leader := c.await(founders...)
	stale := c.command(
		fmt.Sprintf(
			`(echo 'read -P 0 0 512'; until [ -e go ]; do sleep 0.05; done; echo 'read -P 0 0 512') |
				qemu-io -f raw '%s' > reads 2>&1`,
			c.nodes[leader].NBD("vm")))
	require.NoError(t, stale.Start())
	c.sh(`timeout 30 sh -c "until grep -qs 'read 512/512' reads; do sleep 0.05; done"`)
	require.NoError(t, c.nodes[leader].Freeze())
	next := c.await(without(leader)...)
	c.sh("qemu-io -f raw -c 'write -P 7 0 512' -c flush '%s'; touch go; sleep 0.5", c.nodes[next].NBD("vm"))
	c.cut(leader)
	require.NoError(t, c.nodes[leader].Thaw())
	require.Error(t, stale.Wait())
	require.Equal(t, "1 1", c.sh("echo $(grep -c 'read 512/512' reads) $(grep -c 'read failed' reads)"))

	c.fails("coppice checkpoint vm lonely --data "+leader, "most of its nodes must be up")
	require.Contains(t, c.sh("coppice cluster status --data %s", leader), "knows of no leader")
	c.heal(leader)
	c.await(founders...)
	require.NotContains(t, c.sh("coppice --data a log vm"), "lonely")
}

func TestASingleNodeGrowsAndItsNodesAreReplaced(t *testing.T) {
	c := newClusterSite(t)
	c.data = c.path("b")
	c.start() // This cluster has no bucket.
	c.sh("mkdir tree; head -c 30M /dev/urandom > tree/file; coppice create work --from tree; coppice mount work own")
	c.stop()
	c.startNodes(founders...)
	c.sh("cmp tree/file own/file; coppice unmount own")

	c.kill("a")
	c.sh("rm -r a")
	c.startNodes("a")
	c.await(founders...)
	c.fails("coppice cluster remove c", "add node c's successor first")
	c.spawn("d")
	require.Contains(t, c.sh("sleep 1; coppice cluster add d=10.77.0.4:7070"), "spare")
	c.sh("coppice cluster transfer b; coppice cluster remove b")
	c.kill("b")
	c.await("a", "c", "d")
	c.kill("c")
	c.sh("coppice --data d export work back; cmp tree/file back/file; coppice --data d check --deep")

	serve := func(data string, flags ...string) string {
		return fmt.Sprintf("timeout 20 %s coppice serve --data %s %s",
			c.on("c"), data, strings.Join(append(c.serveFlags("c"), flags...), " "))
	}
	c.sh("openssl rand -hex 32 > other.key")
	c.fails(serve("c", "--cluster-key-file", "other.key"), "nodes a and d refuse the cluster key of node c")
	c.fails(serve("new", "--node", "a", "--zone", "zone-a"), `another node named "a" is running at 10.77.0.1:7070`)
	c.fails(serve("b"), "is that of node b in zone zone-b")
}

func TestARequestAgesWhileItWaitsForALeader(t *testing.T) {
	c := startCluster(t)
	leader := c.await(founders...)
	checkpoint := func(node string, age time.Duration) string {
		return fmt.Sprintf(
			`curl -s --unix-socket %s/control.sock -H 'Content-Type: application/json' -H '%s: %d' \
				-d '{"disk": "work"}' http://localhost%s`,
			node, coppicev1.RequestAgeHeader, age.Milliseconds(), coppicev1.DiskServiceCreateCheckpointProcedure)
	}
	followers := without(leader)
	require.Contains(t, c.sh("%s", checkpoint(followers[0], time.Minute)), `"checkpoint"`)

	c.cut(followers[0])
	c.kill(leader)
	const almostForgotten = time.Hour - time.Second
	// Once the firewall's rules are flushed, one of the two followers leads, and the other forwards to it.
	answers := c.sh("%s & %s & sleep 2; %s nft flush ruleset; wait",
		checkpoint(followers[0], almostForgotten), checkpoint(followers[1], almostForgotten), c.on(followers[0]))
	require.Equal(t, 2, strings.Count(answers, `"aborted"`), answers)
}
