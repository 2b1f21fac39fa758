//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/protocol/result"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// faultyProxy forwards TCP connections. It can cut the next one, or flip one of its bits, after so many bytes.
type faultyProxy struct {
	url                 string
	cutAfter, flipAfter atomic.Int64
	connections         atomic.Int64
}

func newFaultyProxy(t *testing.T, url string) *faultyProxy {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	p := &faultyProxy{url: "http://" + listener.Addr().String()}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			p.connections.Add(1)
			go p.forward(conn, strings.TrimPrefix(url, "http://"))
		}
	}()
	return p
}

func (p *faultyProxy) forward(from net.Conn, address string) {
	to, err := net.Dial("tcp", address)
	if err != nil {
		_ = from.Close()
		return
	}
	defer to.Close()
	go func() {
		_, _ = io.Copy(from, to)
		_ = from.Close()
	}()
	if n := p.cutAfter.Swap(0); n > 0 {
		_, _ = io.CopyN(to, from, n)
		return
	}
	if n := p.flipAfter.Swap(0); n > 0 {
		_, _ = io.CopyN(to, from, n)
		var next [1]byte
		_, _ = io.ReadFull(from, next[:])
		_, _ = to.Write([]byte{next[0] ^ 1})
	}
	_, _ = io.Copy(to, from)
}

// push runs the command, with the token in the site's file "to-token".
func (s *site) push(format string, args ...any) (pushed result.Pushed) {
	s.t.Helper()
	require.NoError(s.t, json.Unmarshal([]byte(s.sh("%s --json", pushCommand(format, args...))), &pushed))
	return pushed
}

func pushCommand(format string, args ...any) string {
	return "COPPICE_TO_TOKEN=$(cat to-token) coppice push " + fmt.Sprintf(format, args...)
}

// requireCopy requires that two sites have the same files in a ref.
func (s *site) requireCopy(other *site, ref string) {
	s.t.Helper()
	const sum = "coppice export %s - | sha256sum"
	require.Equal(s.t, s.sh(sum, ref), other.sh(sum, ref), ref)
}

func TestAPushSendsOnlyWhatIsMissingAndLeavesNoHalfMadeDisk(t *testing.T) {
	t.Parallel()
	const mib = 1 << 20
	source := serving(t)
	receiver, url := listening(t)
	receiver.sh("coppice token create --admin > %s", source.path("to-token"))
	requireDisks := func(tenant string, want ...string) {
		t.Helper()
		names := receiver.sh("coppice --tenant %s ls | awk 'NR > 1 { print $1 }'", tenant)
		require.ElementsMatch(t, want, strings.Fields(names))
	}

	// A disk goes with its history.
	source.sh("head -c 8M /dev/urandom > work/big; echo one > work/note; coppice checkpoint work one --good; " +
		"echo two > work/note; ln work/note work/link; coppice checkpoint work two; echo three > work/note")
	require.InDelta(t, 8*mib, source.push("work --to %s", url).SentBytes, mib/8)
	for _, ref := range []string{"work@one", "work@two", "work"} {
		source.requireCopy(receiver, ref)
	}
	require.Contains(t, receiver.sh("coppice status work --json"), `"last_good": "one"`)
	require.Less(t, source.push("work --to %s", url).SentBytes, int64(4096))

	// A branch shares there what it shares here, and a second push sends only the change.
	source.sh("coppice branch work@two draft; " +
		"dd if=/dev/urandom of=work/big bs=1M count=1 seek=3 conv=notrunc status=none")
	require.Less(t, source.push("draft --to %s", url).SentBytes, int64(64<<10))
	require.InDelta(t, mib, source.push("work --to %s", url).SentBytes, mib/5)
	source.requireCopy(receiver, "draft")
	source.requireCopy(receiver, "work")
	require.InDelta(t, 9*mib, receiver.liveBytes(), mib/2)

	// A copy that was changed there is replaced only by force.
	receiver.sh("coppice mount work work; echo theirs > work/note; coppice unmount work")
	source.sh("echo four > work/note")
	source.fails(pushCommand("work --to %s", url), "--force")
	source.push("work --to %s --force", url)
	source.requireCopy(receiver, "work")

	// A corrupt stream is refused, and a cut one resumes.
	proxy := newFaultyProxy(t, url)
	source.sh("mkdir files; head -c 48M /dev/urandom > files/big; coppice create large --from files")
	proxy.flipAfter.Store(mib)
	source.fails(pushCommand("large --to %s", proxy.url), "corrupted on its way")
	requireDisks("default", "draft", "work")
	proxy.connections.Store(0)
	proxy.cutAfter.Store(40 * mib)
	require.Less(t, source.push("large --to %s", proxy.url).SentBytes, int64(72*mib))
	require.EqualValues(t, 2, proxy.connections.Load())
	source.requireCopy(receiver, "large")

	// A full quota leaves no disk, and holds no room.
	receiver.sh("coppice tenant create small --quota 12M")
	source.fails(pushCommand("large --to %s --to-tenant small", url), "quota")
	requireDisks("small")
	source.push("work@one --to %s --to-tenant small --as other", url)
	requireDisks("small", "other")

	source.fails("COPPICE_TO_TOKEN=coppice_wrong_token coppice push work --to "+url,
		"the receiver refused: the token is wrong")
	receiver.sh("coppice check")
	require.NotContains(t, source.log()+receiver.log(), source.sh("cat to-token"))
}

func TestAPushToRelease1SaysToUpgradeIt(t *testing.T) {
	t.Parallel()
	need(t, release1)
	s := newSite(t)
	s.start()
	address := must(launch.FreeAddress())
	old := must(launch.Start(release1, s.path("old"), s.path("old.log"), "--listen", address))
	defer func() { require.NoError(t, old.Stop()) }()
	s.sh("coppice create work; coppice --data old token create > to-token")
	s.fails(pushCommand("work --to http://%s", address), "runs an earlier release of Coppice")
	require.Empty(t, must(old.ListDisks(t.Context(), &coppicev1.ListDisksRequest{})).GetDisks())
}

// awaitCopy waits until a server's disk "work" has a file with the given text.
func (s *site) awaitCopy(data, text string) {
	s.t.Helper()
	s.sh("for i in $(seq 600); do coppice --data %s export work - | tar -xO | grep -qx %s && exit; sleep 0.1; done; "+
		"exit 1", data, text)
}

func TestAStandingCopyKeepsItsTokenPrivateAndShowsItsFailures(t *testing.T) {
	t.Parallel()
	source, receiver := serving(t), newSite(t)
	address := must(launch.FreeAddress())
	receiver.flags = []string{"--listen", address}
	receiver.start()
	receiver.sh("coppice token create > %s", source.path("to-token"))
	source.push("work --to http://%s --every 1s", address)
	source.sh("coppice flush")
	require.Equal(t, "600", source.sh("grep -rlFf to-token data server.log | xargs stat -c %%a"))

	receiver.stop()
	source.crash()
	source.sh("echo later > work/note")
	source.awaitMetric("data", "coppice_standing_copy_overdue_seconds", positive)
	source.awaitMetric("data", "coppice_standing_copies_failing", positive)
	require.Contains(t, source.sh("coppice status work"), "FAILING: cannot reach the receiver")
	require.Contains(t, source.sh("coppice status"), "1 FAILING")
	receiver.start()
	receiver.awaitCopy("data", "later")
	source.awaitMetric("data", "coppice_standing_copy_lag_seconds", zero)
	require.Regexp(t, `work +http://\S+ +work +1s +none +-`, source.sh("coppice push --list"))

	source.sh("coppice push work --stop; " +
		`for i in $(seq 600); do [ -z "$(ls data/push-tokens)" ] && exit; sleep 0.1; done; exit 1`)
	require.Zero(t, source.scrape("data")["coppice_standing_copies"])
}

func TestAClusterReceivesThroughAnyNodeAndKeepsItsStandingCopiesThroughAFailover(t *testing.T) {
	t.Parallel()
	s, url := listening(t)
	s.sh("mkdir bucket files; openssl rand -hex 32 > key; coppice token create > single-token; " +
		"head -c 1M /dev/urandom > files/big; coppice create sent --from files")
	names, addresses := []string{"a", "b", "c"}, must(launch.FreeAddresses(3))
	peers := fmt.Sprintf("a=%s,b=%s,c=%s", addresses[0], addresses[1], addresses[2])
	nodes := map[string]*launch.Server{}
	for i, name := range names {
		nodes[name] = must(launch.Spawn(nil, binDir+"/coppice", s.path(name), s.path(name+".log"),
			"--node", name, "--zone", name, "--listen", addresses[i], "--peers", peers,
			"--cluster-key-file", s.path("key"), "--bucket", "file://"+s.path("bucket")))
		defer nodes[name].Kill()
	}
	for _, node := range nodes {
		require.NoError(t, node.Await())
	}

	s.sh("coppice --data a token create > to-token")
	for i, name := range names {
		s.push("sent --to http://%s --as via-%s", addresses[i], name)
		s.sh("coppice --data a export via-%s - | tar -xO | cmp - files/big", name)
	}

	leader := must(nodes["a"].GetCluster(t.Context(), &coppicev1.GetClusterRequest{})).GetLeader()
	follower := map[string]string{"a": "b", "b": "c", "c": "a"}[leader]
	s.sh("coppice --data %s create work", follower)
	s.fails(pushCommand("work --data %s --to %s --every 1s", follower, url), "--to-token-file")
	s.sh("coppice --data %s push work --to %s --every 1s --to-token-file single-token", follower, url)
	nodes[leader].Kill()
	writeFile(t, nodes[follower].Client, "work", "note", "later\n")
	s.awaitCopy("data", "later")
}

// writeFile writes a file through the API, once the cluster has a leader.
func writeFile(t *testing.T, c *client.Client, disk, path, text string) {
	require.Eventually(t, func() bool {
		stream := must(c.WriteFile(t.Context()))
		_ = stream.Send(&coppicev1.WriteFileRequest{Disk: disk, Path: []byte(path), Data: []byte(text), End: true})
		_, err := stream.CloseAndReceive()
		return err == nil
	}, time.Minute, 100*time.Millisecond)
}
