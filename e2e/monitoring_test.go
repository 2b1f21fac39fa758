//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/cli/doctor"
	"github.com/coppicefs/coppice/internal/cli/speed"
	"github.com/coppicefs/coppice/internal/testutil/buckettest"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// get makes a GET request to a node, through its socket.
func (s *site) get(data, path string) string {
	return s.sh("curl -s --unix-socket %s/control.sock http://localhost%s", data, path)
}

// scrape returns a node's metrics, by their names with their labels.
func (s *site) scrape(data string) map[string]float64 {
	metrics := map[string]float64{}
	for line := range strings.Lines(s.get(data, "/metrics")) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), " "); name != "#" {
			metrics[name] = must(strconv.ParseFloat(value, 64))
		}
	}
	return metrics
}

func (s *site) awaitMetric(data, name string, want func(float64) bool) {
	s.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		value, present := s.scrape(data)[name]
		if present && want(value) {
			return
		}
		require.True(s.t, time.Now().Before(deadline), "%s stays %v", name, value)
	}
}

func zero(value float64) bool     { return value == 0 }
func positive(value float64) bool { return value > 0 }

// requireAlertsHave requires that the metrics which the alerts name exist. It checks either the cluster's metrics or
// all the others.
func requireAlertsHave(t *testing.T, metrics map[string]float64, cluster bool) {
	for _, name := range regexp.MustCompile(`coppice_\w+`).FindAllString(
		string(must(os.ReadFile("../deploy/alerts.yml"))), -1) {
		if regexp.MustCompile("cluster|replica").MatchString(name) == cluster {
			require.Regexp(t, `\b`+name+`[:{]`, fmt.Sprint(metrics))
		}
	}
}

func TestMetricsFollowSyncsTheCacheAndAnOutageOfTheBucket(t *testing.T) {
	need(t, "curl")
	proxy := launch.NewProxy(startMinIO(t).Address)
	t.Cleanup(proxy.Close)
	s := newSite(t)
	s.flags = []string{
		"--bucket", "s3://bucket/store?region=us-east-1&endpoint=" + proxy.URL, "--mount", "work:" + s.path("work"),
	}
	s.start()

	const syncs = "coppice_sync_duration_seconds_count"
	before := s.scrape("data")[syncs]
	s.sh("dd if=/dev/urandom of=work/file bs=256K count=20 oflag=dsync; coppice flush")
	now := s.scrape("data")
	require.InDelta(t, 20, now[syncs]-before, 4)
	require.InEpsilon(t, 5<<20, now[`coppice_bucket_bytes_total{bucket="store",verb="put"}`], 0.1)
	require.InEpsilon(t, 5<<20, now["coppice_live_bytes"], 0.1)
	require.InDelta(t, time.Now().Unix(), now["coppice_flushed_timestamp_seconds"], 60)
	requireAlertsHave(t, now, false)

	proxy.Refuse.Store(http.StatusForbidden)
	s.sh("dd if=/dev/urandom of=work/more bs=1M count=1 conv=fsync; ! coppice flush")
	now = s.scrape("data")
	require.Equal(t, []bool{true, true, true}, []bool{
		now["coppice_fault"] == 1, now["coppice_unflushed_bytes"] >= 1<<20,
		now[`coppice_bucket_errors_total{bucket="store",verb="put"}`] > 0,
	})
	require.Equal(t, "ok", s.get("data", "/readyz"), "syncs go on")
	s.fails("coppice doctor", "flushing has stopped")
	proxy.Refuse.Store(0)
	s.sh("coppice flush")
	s.awaitMetric("data", "coppice_fault", zero)
	s.awaitMetric("data", "coppice_unflushed_bytes", zero)

	s.stop()
	s.sh("rm -r data")
	s.flags = append(s.flags, "--take-over")
	s.start()
	s.sh("cat work/file > /dev/null")
	cold := s.scrape("data")
	s.sh("dd if=work/file of=/dev/null bs=1M iflag=direct")
	warm := s.scrape("data")
	require.Positive(t, cold["coppice_cache_misses_total"])
	require.Equal(t, cold["coppice_cache_misses_total"], warm["coppice_cache_misses_total"])
	require.Greater(t, warm["coppice_cache_hits_total"], cold["coppice_cache_hits_total"])

	t.Log("a server that has been taken over is not healthy")
	successor := must(launch.Start(binDir+"/coppice", s.path("successor"), s.path("server.log"), s.flags[0], s.flags[1],
		"--take-over", "--take-over-wait", "0s"))
	defer func() { require.NoError(t, successor.Stop()) }()
	s.sh("echo lost > work/file; ! coppice flush")
	require.Contains(t, s.get("data", "/healthz"), "takes no more writes")
	require.Equal(t, "ok", s.get("successor", "/healthz"))
	s.Kill()
	s.Server = nil
	s.sh("umount -l work")
}

func TestEachNodeOfAClusterSaysHowItIsWithOrWithoutALeader(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	leader := c.await(founders...)
	first, last := without(leader)[0], without(leader)[1]
	requireAlertsHave(t, c.scrape(leader), true)
	remotely := func(path, token string) string {
		return c.sh("%s curl -s -o /dev/null -w '%%{http_code}' --cacert pki/ca-cert.pem -H 'Authorization: "+
			"Bearer %s' https://%s:7070%s", c.on("m"), token, ipOf(last), path)
	}
	admin, watcher := c.sh("coppice --data a token create --admin 2> /dev/null"), c.sh("cat metrics.token")
	require.Equal(t, []string{"200", "403", "401"}, []string{
		remotely("/metrics", admin), remotely("/metrics", c.token), remotely("/metrics", "wrong"),
	})

	c.kill(first)
	c.sh("coppice --data %s bench --size 2M", last)
	c.awaitMetric(leader, fmt.Sprintf("coppice_replica_up{node=%q}", first), zero)
	c.awaitMetric(leader, fmt.Sprintf("coppice_replica_lag_bytes{node=%q}", first), positive)
	c.kill(leader)
	c.awaitMetric(last, "coppice_cluster_has_leader", zero)
	require.Equal(t, []string{"200", "503", "200"}, []string{
		remotely("/healthz", ""), remotely("/readyz", ""), remotely("/metrics", watcher),
	})
}

func TestDoctorKnowsTheNodesOfACluster(t *testing.T) {
	c := startCluster(t)
	c.await(founders...)
	c.sh("coppice flush --data a; mkdir empty")
	const doctor = "coppice doctor --bucket file://$PWD/bucket --data "
	for _, node := range founders {
		require.Contains(t, c.sh("%s", doctor+node), "this data directory's store")
	}
	for _, node := range founders {
		c.kill(node)
	}
	for _, node := range founders {
		require.Contains(t, c.sh("coppice doctor --data %s", node), "which was not tried")
		require.Contains(t, c.sh("! coppice doctor --bucket file://$PWD/empty --data %s", node), "holds no store")
	}
	require.NoError(t,
		must(launch.Start(binDir+"/coppice", c.path("heir"), c.path("heir.log"), "--bucket", "file://"+c.path("bucket"),
			"--take-over", "--take-over-wait", "0s")).Stop())
	for _, node := range founders {
		require.Contains(t, c.sh("! %s", doctor+node), "from this cluster")
	}
}

func TestTheServerTellsSystemdOnceItsMountsAreUp(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	systemd := must(net.ListenPacket("unixgram", s.path("notify")))
	defer func() { _ = systemd.Close() }()
	s.Server = must(launch.Spawn([]string{"env", "NOTIFY_SOCKET=" + s.path("notify")}, binDir+"/coppice", s.data,
		s.path("server.log"), "--mount", "work:"+s.path("work")))
	require.NoError(t, systemd.SetDeadline(time.Now().Add(time.Minute)))
	message := make([]byte, 100)
	n, _, err := systemd.ReadFrom(message)
	require.NoError(t, err)
	require.Equal(t, "READY=1", string(message[:n]))
	s.sh("mountpoint work; coppice status")
}

func TestAStartThatWaitsForItsBucketAnswersProbesAndCanBeStopped(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	silent, address := must(net.Listen("tcp", "127.0.0.1:0")), must(launch.FreeAddress())
	defer func() { _ = silent.Close() }()
	keys := []string{"env"}
	for name, value := range buckettest.StaticAWSCredentials(launch.MinIOUser, launch.MinIOPassword) {
		keys = append(keys, name+"="+value)
	}
	server := must(launch.Spawn(keys, binDir+"/coppice", s.data, s.path("server.log"), "--listen", address,
		"--bucket", "s3://bucket/a?endpoint=http://"+silent.Addr().String()))
	defer server.Kill()
	request := must(silent.Accept())
	defer func() { _ = request.Close() }()
	require.Equal(t, "200 503",
		s.sh("echo $(for p in healthz readyz; do curl -s -m 30 -o /dev/null -w '%%{http_code} ' http://%s/$p; done)",
			address))
	require.ErrorContains(t, server.Stop(), "exit status 1")
	require.Contains(t, s.log(), "stopped before the store had opened")
}

func TestAStartMayWaitForABucketThatIsDownButNotForOneThatRefuses(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	var status atomic.Int64
	status.Store(http.StatusServiceUnavailable)
	bucket := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(int(status.Load()))
	}))
	defer bucket.Close()
	keys := []string{"env", "COPPICE_WAIT_FOR_BUCKET=true"}
	for name, value := range buckettest.StaticAWSCredentials(launch.MinIOUser, launch.MinIOPassword) {
		keys = append(keys, name+"="+value)
	}
	server := must(launch.Spawn(keys, binDir+"/coppice", s.data, s.path("server.log"),
		"--bucket", "s3://bucket/a?endpoint="+bucket.URL))
	defer server.Kill()
	require.Eventually(t, func() bool {
		return strings.Contains(s.log(), "waiting for the bucket")
	}, time.Minute, 50*time.Millisecond)
	status.Store(http.StatusForbidden)
	require.Eventually(t, func() bool {
		return strings.Contains(s.log(), "\ncoppice: ")
	}, time.Minute, 50*time.Millisecond)
	require.Contains(t, s.log(), "403")
}

func TestServeExitsTwoForAValueThatNoRestartWouldMend(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for _, setting := range []string{
		"BUCKET=my-bucket/host-1", "BUCKET='s3://b/a?bogus=1'", "BUCKET=file://" + s.data + "/index",
		"LISTEN=7070", "LISTEN=127.0.0.1:99999", "NBD=:10809", "MEMORY=lots",
	} {
		require.Equal(t, "2", s.sh("COPPICE_%s timeout 30 coppice serve 2> said || echo $?", setting), setting)
	}
}

func TestAMountThatCannotBeMadeAgainShowsInDoctorAndTheMetrics(t *testing.T) {
	t.Parallel()
	s := serving(t)
	s.sh("coppice create other; coppice mount other parent/other")
	s.stop()
	s.sh("rm -r parent; touch parent")
	s.start()
	require.Equal(t, 1, int(s.scrape("data")["coppice_mounts_down"]))
	require.Equal(t, 1, int(s.scrape("data")["coppice_host_only"]))
	s.fails("coppice doctor", "other could not be mounted again")
	s.sh("rm parent; coppice mount other parent/other; coppice doctor")
	s.awaitMetric("data", "coppice_mounts_down", zero)
}

// This test does not run in parallel, since its namespaces would hold the mounts of other tests.
func TestDoctorNamesEachFaultAndItsFix(t *testing.T) {
	s := newSite(t)
	examine := func(command string) map[string]doctor.Finding {
		var report struct {
			OK     bool
			Checks []doctor.Finding
		}
		cmd := s.command(command + " --json")
		output, _ := cmd.Output()
		require.NoError(t, json.Unmarshal(output, &report), "%s", output)
		require.Equal(t, report.OK, cmd.ProcessState.Success())
		found := map[string]doctor.Finding{}
		for _, f := range report.Checks {
			found[f.Name] = f
			require.Equal(t, f.State == doctor.OK, f.Fix == "", "%+v", f)
			require.False(t, report.OK && f.State == doctor.Failed)
		}
		return found
	}
	within := func(setUp string) string {
		return fmt.Sprintf(`unshare --mount sh -c '%s; coppice doctor "$@"' sh`, setUp)
	}
	s.sh("mkdir bucket small used store damaged; touch file used/theirs damaged/HEAD; openssl rand -hex 32 > key")
	require.NoError(t,
		must(launch.Start(binDir+"/coppice", s.path("stale"), s.path("server.log"),
			"--bucket", "file://"+s.path("store"), "--key-file", s.path("key"))).Stop())
	require.NoError(t, must(launch.Start(binDir+"/coppice", s.path("other"), s.path("server.log"))).Stop())
	require.NoError(t,
		must(launch.Start(binDir+"/coppice", s.path("sealed"), s.path("server.log"),
			"--key-file", s.path("key"))).Stop())
	s.sh("openssl rand -hex 32 > wrong")
	require.NoError(t,
		must(launch.Start(binDir+"/coppice", s.path("owner"), s.path("server.log"),
			"--bucket", "file://"+s.path("store"), "--key-file", s.path("key"), "--take-over")).Stop())
	require.NoError(t, must(launch.Start(binDir+"/coppice", s.path("gone"), s.path("server.log"))).Stop())
	s.sh("mv gone/bucket moved; cp -a gone emptied; mkdir emptied/bucket")
	s.sh("cp -a other junk; echo junk > junk/bucket/HEAD; cp -a sealed swapped; rm -r swapped/bucket; " +
		"cp -a other/bucket swapped")
	s.sh(`cp -a other newer; sed -i 's/"version":1/"version":9/' newer/store.json`)
	const store, everything = " --bucket file://$PWD/store", "find . -type f -exec md5sum {} + -o -print | sort"
	before := s.sh(everything)
	for _, c := range []struct {
		command, check string
		state          doctor.State
		says           string
	}{
		{"coppice doctor", "fuse", doctor.OK, "trial mount"},
		{"coppice doctor", "bucket", doctor.Warning, "lost with this host"},
		{"coppice doctor --bucket file://$PWD/bucket", "bucket", doctor.OK, "honours conditions"},
		{"coppice doctor --bucket file://$PWD/absent", "bucket", doctor.Failed, "create it"},
		{"coppice doctor --bucket file://$PWD/used", "bucket", doctor.Failed, `other data, such as "theirs"`},
		{"coppice doctor --bucket file://$PWD/damaged", "bucket", doctor.Failed, "HEAD is damaged"},
		{"coppice doctor --key-file key" + store, "bucket", doctor.OK, "--take-over"},
		{"coppice doctor --data owner --key-file key" + store, "bucket", doctor.OK, "this data directory's store"},
		{"coppice doctor --data owner" + store, "bucket", doctor.Failed, "is encrypted"},
		{"coppice doctor --data owner", "bucket", doctor.Warning, "/store, which was not tried"},
		{
			"coppice doctor --data owner --key-file key --bucket file://$PWD/bucket",
			"bucket", doctor.Failed, "holds no store, and this data directory's is in",
		},
		{"coppice doctor --data other --key-file key" + store, "bucket", doctor.Failed, "another store"},
		{
			"coppice doctor --data other --bucket file://$PWD/other/index",
			"bucket", doctor.Failed, "inside the data directory",
		},
		{"coppice doctor --data stale --key-file key" + store, "bucket", doctor.Failed, "has taken over"},
		{"coppice doctor --data sealed --key-file key", "bucket", doctor.Warning, "lost with this host"},
		{"coppice doctor --data sealed --key-file wrong", "bucket", doctor.Failed, "pass the --key-file"},
		{"coppice doctor --data sealed --bucket file://$PWD/bucket", "bucket", doctor.Failed, "pass the --key-file"},
		{
			"coppice doctor --data sealed --key-file key --bucket file://$PWD/other/bucket",
			"bucket", doctor.Failed, "another store",
		},
		{"coppice doctor --data sealed", "bucket", doctor.Warning, "lost with this host"},
		{"coppice doctor --data gone", "bucket", doctor.Failed, "put that folder back"},
		{"coppice doctor --data emptied", "bucket", doctor.Failed, "put that folder back"},
		{"coppice doctor --data gone --bucket file://$PWD/moved", "bucket", doctor.OK, "this data directory's store"},
		{"coppice doctor --data junk", "bucket", doctor.Failed, "delete HEAD and start with --salvage"},
		{"coppice doctor --data swapped", "bucket", doctor.Failed, "another store"},
		{"coppice doctor --data newer", "data", doctor.Failed, "version 9"},
		{"coppice doctor --bucket bucket", "bucket", doctor.Failed, "s3://"},
		{"coppice doctor --data file/below", "data", doctor.Failed, "not a directory"},
		{"setpriv --reuid 65534 coppice doctor", "data", doctor.Failed, "cannot write"},
		{"setpriv --reuid 65534 coppice doctor", "nbd", doctor.Warning, "sudo"},
		{"setpriv --bounding-set -sys_admin coppice doctor", "fuse", doctor.Failed, "SYS_ADMIN"},
		{within("mount -t tmpfs none /dev"), "fuse", doctor.Failed, "--device /dev/fuse"},
		{within("mount -t tmpfs none /dev"), "kvm", doctor.Warning, "emulated"},
		{
			within("mount -t tmpfs -o size=1g none small") + " --data small/data", "data", doctor.Warning,
			"a reboot empties",
		},
		{within("mount -t tmpfs -o size=1m none small") + " --data small", "data", doctor.Failed, "1.0 MiB free"},
	} {
		f := examine(c.command)[c.check]
		require.Equal(t, c.state, f.State, "%s: %+v", c.command, f)
		require.Contains(t, f.Detail+f.Fix, c.says)
	}
	require.Equal(t, before, s.sh(everything))
	s.fails("coppice serve --data gone", "put that folder back")
	require.NoDirExists(t, s.path("gone/bucket"))
	s.start()
	require.Contains(t, examine("coppice doctor")["server"].Detail, "no fault")
}

func TestBenchMeasuresAServerThroughATokenAndLeavesNothing(t *testing.T) {
	t.Parallel()
	s := servingFar(t)
	s.sh("coppice tenant create acme; coppice --tenant acme token create > token")
	bench := fmt.Sprintf("coppice --server http://%s --token $(cat token) bench", s.flags[1])
	var r speed.Report
	require.NoError(t, json.Unmarshal([]byte(s.sh("%s --size '8 mb' --json", bench)), &r))
	require.Positive(t, min(r.Sync.Median, r.Write, r.Read, r.Checkpoints[2].Median))
	require.Equal(t, []int64{0, 8 << 20, 16 << 40}, []int64{
		r.Checkpoints[0].Data, r.Checkpoints[1].Data, r.Checkpoints[2].Size,
	})

	s.fails(bench+" --size 1T & until coppice --tenant acme ls | grep -q -- '-2 '; do sleep 0.05; done; "+
		"kill $!; wait $!", "interrupted")
	s.fails("coppice tenant set acme --quota 16M; "+bench, "quota")
	require.NotContains(t, s.sh("coppice --tenant acme ls"), "bench-")

	var said strings.Builder
	abandoned := s.command("exec timeout -s KILL 60 coppice bench --size 1T")
	abandoned.Stderr = &said
	require.NoError(t, abandoned.Start())
	s.sh("until coppice ls | grep -q -- '-2 '; do sleep 0.05; done")
	require.NoError(t, s.Freeze())
	defer func() { require.NoError(t, s.Thaw()) }()
	require.NoError(t, abandoned.Process.Signal(syscall.SIGTERM))
	require.EqualError(t, abandoned.Wait(), "exit status 1")
	require.Contains(t, said.String(), "stay until they expire")
}
