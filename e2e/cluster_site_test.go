//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// clusterSite is a set of hosts on one bridge, each in a network namespace of its own. The nodes a, b, c and d and the
// clients m and n have a host each. They use TLS, and each node's certificate is for its own address alone.
type clusterSite struct {
	*site
	prefix string
	nodes  map[string]*launch.Server
	token  string
}

var (
	hosts    = []string{"a", "b", "c", "d", "m", "n"}
	founders = hosts[:3]
)

func ipOf(host string) string { return fmt.Sprint("10.77.0.", 1+slices.Index(hosts, host)) }

func newClusterSite(t *testing.T) *clusterSite {
	need(t, "ip", "nft", "nsenter", "openssl")
	c := &clusterSite{site: newSite(t), nodes: map[string]*launch.Server{}}
	c.prefix = filepath.Base(c.dir) + "-"
	t.Cleanup(func() {
		for name := range c.nodes {
			c.kill(name)
		}
		for _, host := range append([]string{"hub"}, hosts...) {
			if log, err := os.ReadFile(c.path(host + ".log")); err == nil && t.Failed() {
				lines := slices.DeleteFunc(strings.Split(string(log), "\n"), func(l string) bool {
					return strings.Contains(l, "msg=changed")
				})
				t.Logf("node %s's log:\n%s", host, strings.Join(lines[max(0, len(lines)-25):], "\n"))
			}
			c.sh("ip netns delete %s || true", c.prefix+host)
		}
	})
	c.sh(`ip netns add %[1]shub; ip -n %[1]shub link add bridge0 up type bridge; mkdir bucket pki
		openssl rand -hex 32 > cluster.key; openssl rand -hex 32 > metrics.token
		openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=authority \
			-keyout ca.key -out pki/ca-cert.pem`, c.prefix)
	for _, host := range hosts {
		c.sh(`ip netns add %[1]s%[2]s
			ip -n %[1]shub link add to-%[2]s up master bridge0 type veth peer name eth0 netns %[1]s%[2]s
			ip -n %[1]s%[2]s address add %[3]s/24 dev eth0; ip -n %[1]s%[2]s link set eth0 up
			ip -n %[1]s%[2]s link set lo up
			openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=%[2]s \
				-CA pki/ca-cert.pem -CAkey ca.key \
				-addext subjectAltName=IP:%[3]s -addext basicConstraints=CA:false -keyout %[2]s.key -out %[2]s.pem`,
			c.prefix, host, ipOf(host))
	}
	return c
}

// startCluster returns once a, b and c serve, and have the files disk "work".
func startCluster(t *testing.T) *clusterSite {
	c := newClusterSite(t)
	c.startNodes(founders...)
	c.sh("coppice --data a create work")
	return c
}

func (c *clusterSite) serveFlags(name string) []string {
	return []string{
		"--node", name, "--zone", "zone-" + name, "--peers", "a=10.77.0.1:7070,b=10.77.0.2:7070,c=10.77.0.3:7070",
		"--listen", ipOf(name) + ":7070", "--s3", ":9000", "--nbd", ":10809", "--tls-cert", c.path(name + ".pem"),
		"--tls-key", c.path(name + ".key"),
		"--cluster-key-file", c.path("cluster.key"), "--bucket", "file://" + c.path("bucket"),
		"--metrics-token-file", c.path("metrics.token"),
	}
}

func (c *clusterSite) spawn(name string) {
	c.nodes[name] = must(launch.Spawn(strings.Fields(c.on(name)), filepath.Join(binDir, "coppice"), c.path(name),
		c.path(name+".log"), c.serveFlags(name)...))
}

func (c *clusterSite) startNodes(names ...string) {
	for _, name := range names {
		c.spawn(name)
	}
	for _, name := range names {
		require.NoError(c.t, c.nodes[name].Await())
	}
	if c.token == "" {
		c.token = c.sh("coppice --data %s token create 2> /dev/null", names[0])
	}
}

func (c *clusterSite) kill(name string) {
	c.nodes[name].Kill()
	delete(c.nodes, name)
}

// on returns the prefix that makes a command run on a host.
func (c *clusterSite) on(host string) string { return "nsenter --net=/run/netns/" + c.prefix + host }

// client returns the command line for a host that holds no data. It calls the given nodes, or else the founders.
func (c *clusterSite) client(host string, nodes ...string) string {
	if len(nodes) == 0 {
		nodes = founders
	}
	var servers []string
	for _, name := range nodes {
		servers = append(servers, "https://"+ipOf(name)+":7070")
	}
	return fmt.Sprintf("%s coppice --data /nowhere --server %s --token %s --ca %s",
		c.on(host), strings.Join(servers, ","), c.token, c.path("pki/ca-cert.pem"))
}

// mount mounts "work" on a host, at the directory of the host's name.
func (c *clusterSite) mount(host string, nodes ...string) {
	c.sh("%s mount work %s", c.client(host, nodes...), host)
	c.t.Cleanup(func() {
		c.sh("! mountpoint -q %[1]s || coppice unmount --force %[1]s || ! mountpoint -q %[1]s", host)
	})
}

// cut drops the packets between a host and the given others, or all other hosts if none is given.
func (c *clusterSite) cut(host string, others ...string) {
	addresses := "10.77.0.0/24"
	if len(others) > 0 {
		addresses = ""
		for _, other := range others {
			addresses += ipOf(other) + ","
		}
	}
	c.sh(`%s nft -f - <<< 'table ip cut {
		chain in { type filter hook input priority 0; iif eth0 ip saddr { %[2]s } drop; }
		chain out { type filter hook postrouting priority 0; oif eth0 ip daddr { %[2]s } drop; }
	}'`, c.on(host), addresses)
}

func (c *clusterSite) heal(host string) { c.sh("%s nft flush ruleset", c.on(host)) }

type clusterView struct {
	Leader string
	Nodes  []struct {
		Name, Zone         string
		Votes, Up, Leaving bool
	}
}

// await returns the leader, once the given nodes and no others are up and vote.
func (c *clusterSite) await(want ...string) string {
	c.t.Helper()
	var view clusterView
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		output, _ := c.command("coppice cluster status --json --data " + want[0]).Output()
		view = clusterView{}
		_ = json.Unmarshal(output, &view)
		var up []string
		for _, n := range view.Nodes {
			if n.Up && n.Votes && !n.Leaving && n.Zone == "zone-"+n.Name {
				up = append(up, n.Name)
			}
		}
		if slices.Equal(up, want) && slices.Contains(want, view.Leader) {
			return view.Leader
		}
	}
	require.Failf(c.t, "the cluster did not settle", "wanted %v, and it is %+v", want, view)
	return ""
}

func without(name string) []string {
	return slices.DeleteFunc(slices.Clone(founders), func(other string) bool { return other == name })
}

// meanwhile repeats a script for as long as trouble runs, and returns how many rounds it made. Each round must succeed,
// and has its number in $round.
func (c *clusterSite) meanwhile(script string, trouble func()) string {
	c.t.Helper()
	cmd := c.command(fmt.Sprintf("rm -f stop; round=0; until [ -e stop ]; do round=$((round + 1)); (%s\n"+
		"); done; echo $round > rounds", script))
	var output strings.Builder
	cmd.Stderr = &output
	require.NoError(c.t, cmd.Start())
	func() {
		defer func() {
			c.sh("touch stop")
			require.NoError(c.t, cmd.Wait(), "%s", &output)
		}()
		time.Sleep(500 * time.Millisecond)
		trouble()
	}()
	return c.sh("cat rounds")
}
