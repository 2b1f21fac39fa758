//go:build e2e && soak

package e2e

import (
	"context"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

var (
	soakTime = flag.Duration("soak", 30*time.Minute, "how long the soak lasts")
	soakSeed = flag.Uint64("soak-seed", 1, "chooses its work and its faults")
)

// survivor is the node that is not killed until the end, so that whatever it leaks adds up.
const survivor = "a"

// soak is three nodes on loopback, with MinIO behind a proxy for their bucket. Their caches are far smaller than their
// data.
type soak struct {
	*site
	proxy          *launch.Proxy
	nodes          map[string]*launch.Server
	control, s3    map[string]string // addresses, by node
	servers, token string
	api            *client.Client
}

func startSoak(t *testing.T) *soak {
	s := &soak{
		proxy:   launch.NewProxy(startMinIO(t).Address),
		nodes:   map[string]*launch.Server{},
		control: map[string]string{},
		s3:      map[string]string{},
	}
	t.Cleanup(s.proxy.Close)
	s.site = newSite(t)
	s.data = s.path(survivor)
	addresses := must(launch.FreeAddresses(6))
	for i, name := range founders {
		s.control[name], s.s3[name] = addresses[i], addresses[3+i]
	}
	s.servers = "http://" + strings.Join(addresses[:3], ",http://")
	s.sh("openssl rand -hex 32 > key")
	t.Cleanup(func() {
		for name, node := range s.nodes {
			node.Kill()
			t.Logf("node %s's errors:\n%s",
				name, s.sh("grep -a 'level=ERROR\\|^panic\\|^fatal' %s.log | cut -d ' ' -f 2-12 | sort | uniq -c | "+
					"sort -rn | head -20 || :", name))
		}
	})
	s.restart(founders...)
	s.token = s.sh("coppice token create 2> /dev/null")
	s.api = must(client.New(client.Options{Server: s.servers, Token: s.token}))
	return s
}

func (s *soak) bucketFlags() []string {
	return []string{"--bucket", "s3://bucket/store?endpoint=" + s.proxy.URL, "--key-file", s.path("key")}
}

func (s *soak) restart(names ...string) {
	for _, name := range names {
		s.nodes[name] = must(
			launch.Spawn(nil, binDir+"/coppice", s.path(name), s.path(name+".log"), append(s.bucketFlags(),
				"--node", name, "--zone", name, "--peers", fmt.Sprintf("a=%s,b=%s,c=%s", s.control["a"], s.control["b"],
					s.control["c"]),
				"--listen", s.control[name], "--s3", s.s3[name], "--cluster-key-file", s.path("key"),
				"--memory", "256M", "--cache-size", "64M", "--journal-size", "1G", "--gc-grace", "20s",
				"--keep-automatic", "1m")...))
	}
	for _, name := range names {
		require.NoError(s.t, s.nodes[name].Await())
	}
}

// lead returns once every node is up, and the given one leads.
func (s *soak) lead(name string) {
	require.NoError(s.t, persist(s.t.Context(), func() error {
		status, err := s.nodes[survivor].GetCluster(s.t.Context(), &coppicev1.GetClusterRequest{})
		if err != nil || status.GetLeader() == name &&
			!slices.ContainsFunc(status.GetNodes(), func(n *coppicev1.ClusterNode) bool { return !n.GetUp() }) {
			return err
		}
		_, err = s.nodes[survivor].TransferLead(s.t.Context(), &coppicev1.TransferLeadRequest{Name: name})
		return fmt.Errorf("%s does not lead yet (%w): %v", name, err, status)
	}))
}

// trouble causes one fault, and repairs it.
func (s *soak) trouble(random *rand.Rand) (what string) {
	victim, lasting := founders[1+random.IntN(2)], time.Duration(1+random.IntN(10))*time.Second
	kill := func(names ...string) {
		for _, name := range names {
			s.nodes[name].Kill()
		}
		time.Sleep(lasting)
		s.restart(names...)
	}
	outage := func() (end func()) {
		s.proxy.Refuse.Store(http.StatusServiceUnavailable)
		return func() { s.proxy.Refuse.Store(0) }
	}
	switch random.IntN(7) {
	case 0:
		kill(victim)
		return "killed follower"
	case 1, 2:
		s.lead(victim)
		time.Sleep(lasting)
		kill(victim)
		return "killed leader"
	case 3:
		kill("b", "c")
		return "killed majority"
	case 4:
		s.lead(victim)
		require.NoError(s.t, s.nodes[victim].Freeze())
		time.Sleep(lasting)
		require.NoError(s.t, s.nodes[victim].Thaw())
		return "stalled leader"
	case 5:
		s.lead(victim)
		end := outage()
		time.Sleep(lasting)
		time.AfterFunc(lasting/2, end)
		kill(victim)
		return "killed leader in an outage"
	}
	defer outage()()
	time.Sleep(20*time.Second + lasting)
	return "outage"
}

func mebibytes(bytes float64) float64 { return math.Round(bytes / (1 << 20)) }

// holdings measures the resources that are held by the survivor, as leader, and by the process that serves the device.
func (s *soak) holdings() map[string]float64 {
	s.lead(survivor)
	time.Sleep(5 * time.Second)
	s.sh("curl -s -o /dev/null --unix-socket %s/control.sock 'http://localhost/debug/pprof/heap?gc=1'", survivor)
	metrics := s.scrape(survivor)
	held := map[string]float64{
		"goroutines":        metrics["go_goroutines"],
		"descriptors":       metrics["process_open_fds"],
		"MiB of heap":       mebibytes(metrics["go_memstats_heap_alloc_bytes"]),
		"MiB resident":      mebibytes(metrics["process_resident_memory_bytes"]),
		"MiB in the bucket": mebibytes(metrics["coppice_stored_bytes"]),
	}
	for _, a := range must(attach.List(s.t.Context())) {
		if daemon := must(procfs.NewProc(a.PID)); a.Dir == s.path("device") {
			held["the device's descriptors"] = float64(must(daemon.FileDescriptorsLen()))
			held["the device's MiB"] = mebibytes(float64(must(daemon.NewStatus()).VmRSS))
		}
	}
	return held
}

// space describes the store's bytes, so that real growth can be told from a backlog of cleaning.
func (s *soak) space() string {
	status, _ := s.nodes[survivor].GetStatus(s.t.Context(), &coppicev1.GetStatusRequest{})
	return fmt.Sprintf("%d MiB live, %d dead, %d waiting",
		status.GetLiveBytes()>>20, status.GetDeadBytes()>>20, status.GetGarbageBytes()>>20)
}

// assertFlat compares the median of the last quarter with that of the second quarter, in which the caches are already
// full.
func assertFlat(t *testing.T, history map[string][]float64) {
	for what, samples := range history {
		quarter := (len(samples) + 3) / 4
		median := func(part []float64) float64 { return slices.Sorted(slices.Values(part[:quarter]))[quarter/2] }
		early, late := median(samples[len(samples)/4:]), median(samples[len(samples)-quarter:])
		t.Logf("%s: %.0f in the second quarter, %.0f in the last, and at most %.0f",
			what, early, late, slices.Max(samples))
		assert.LessOrEqual(t, late, early*1.2+10, "%s: %.0f", what, samples)
	}
}

func TestSoak(t *testing.T) {
	need(t, "openssl", "curl", "mkfs.ext4")
	s := startSoak(t)
	users := s.users()
	ctx, stop := context.WithTimeout(t.Context(), *soakTime)
	var working sync.WaitGroup
	defer working.Wait()
	defer stop()
	for _, u := range users {
		working.Go(func() {
			if err := u.work(ctx); err != nil {
				t.Errorf("%s: %v", u.name, err)
				stop()
			}
		})
	}
	working.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(15 * time.Second) {
			_, _ = s.api.CollectGarbage(ctx, &coppicev1.CollectGarbageRequest{}) // A fault may cut it short.
		}
	})

	random, faults, history := rand.New(rand.NewPCG(*soakSeed, 0)), map[string]int{}, map[string][]float64{}
	for ctx.Err() == nil {
		what := s.trouble(random)
		held := s.holdings()
		faults[what]++
		t.Log(time.Now().Format(time.TimeOnly), what, held, s.space())
		for name, value := range held {
			history[name] = append(history[name], value)
		}
	}
	working.Wait()
	t.Log(faults)
	require.False(t, t.Failed())
	assertFlat(t, history)

	t.Log("every acknowledged write outlasts all three nodes")
	for _, node := range s.nodes {
		node.Kill()
	}
	s.restart(founders...)
	s.unmountAll()
	s.mountAll()
	for _, u := range users {
		require.NoError(t, u.verifyAll(t.Context()), u.name)
		t.Logf("%s: %d writes and %d reads, with %d tries that failed", u.name, u.writes, u.reads, u.failures)
	}
	s.unmountAll()
	t.Log(s.sh("coppice flush; coppice check --deep"))

	t.Log("a last cleaning leaves little but what is live")
	s.sh("coppice gc --grace 0s")
	status := must(s.nodes[survivor].GetStatus(t.Context(), &coppicev1.GetStatusRequest{}))
	t.Logf("%d MiB stored: %s", status.GetStoredBytes()>>20, s.space())
	assert.LessOrEqual(t, status.GetStoredBytes(), status.GetLiveBytes()*3/2)

	t.Log("and the bucket alone has the same")
	const digests = "for disk in files objects trunk; do coppice export $disk - | sha256sum; done; rm -f image; " +
		"coppice export block image > /dev/null; sha256sum image"
	before := s.sh(digests)
	for _, node := range s.nodes {
		node.Kill()
	}
	require.NoError(t, os.RemoveAll(s.data))
	s.flags = append(s.bucketFlags(), "--take-over")
	s.start()
	require.Equal(t, before, s.sh(digests))
	s.sh("coppice check --deep")
}
