package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/vfs"
)

// This suite finds the costs that docs/capacity.md plans with. It adds many things of one kind to a store, and divides
// the rise in each cost by their number.

const (
	capacityEntries  = 20_000
	capacitySessions = 1000
	// A server's first scan for fragments begins after 30 seconds. Every periodic job then runs within 30 seconds.
	settleTime, idleWindow = 45 * time.Second, 30 * time.Second
	timedFlushes           = 10
)

// cost is something that grows with a server's catalog.
type cost struct {
	name string
	unit unit
}

var (
	heapCost     = cost{"Live memory", plainBytes}
	manifestCost = cost{"Manifest", plainBytes}
	startCost    = cost{"CPU to start", µs}
	flushCost    = cost{"CPU in every flush", µs}
	idleCost     = cost{"CPU in an idle minute", µs}
)

type costs map[cost]float64

// reportRise reports each of the costs for one of n things that have been added since an earlier measurement.
func (c costs) reportRise(before costs, n int, thing string) {
	for _, k := range []cost{heapCost, manifestCost, startCost, flushCost, idleCost} {
		if value, measured := c[k]; measured {
			rise := (value - before[k]) / float64(n)
			figure{name: k.name + ", for each " + thing, unit: k.unit, ours: once(rise)}.withoutTarget()
		}
	}
}

func capacity(r *run) {
	n := scaled(capacityEntries) / int(*shrink)
	last := r.costsAfter(func(e *engine.Engine) { must(e.Create(r.ctx, "probe", engine.CreateOptions{})) })
	for _, kind := range []struct {
		name string
		add  func(e *engine.Engine, tenant string) error
	}{
		{"tenant", r.addTenant}, {"token", r.addToken}, {"disk", r.addDisk}, {"checkpoint", r.addCheckpoint},
	} {
		check(r.Stop())
		next := r.costsAfter(func(e *engine.Engine) {
			inParallel(n, func(i int) error { return kind.add(e, tenantName(i)) })
		})
		next.reportRise(last, n, kind.name)
		last = next
	}
	figure{name: fmt.Sprintf("Ready with %d entries", 4*n), unit: secs, ours: once(r.Startup.Seconds())}.withoutTarget()

	sessions := capacitySessions / int(*shrink)
	for i := range sessions {
		defer r.openSession(tenantName(i))()
	}
	r.runningCosts().reportRise(last, sessions, "session")
}

func tenantName(i int) string { return fmt.Sprint("tenant", i) }

// inParallel calls work for each number below n, with enough calls at once to share their syncs.
func inParallel(n int, work func(int) error) {
	var group errgroup.Group
	group.SetLimit(16)
	for i := range n {
		group.Go(func() error { return work(i) })
	}
	check(group.Wait())
}

func (r *run) addTenant(e *engine.Engine, tenant string) error {
	_, err := e.CreateTenant(r.ctx, tenant, engine.TenantOptions{})
	return err
}

func (r *run) addToken(e *engine.Engine, tenant string) error {
	a, err := e.In(tenant)
	if err == nil {
		_, _, err = a.CreateToken(r.ctx, engine.TokenOptions{})
	}
	return err
}

func (r *run) addDisk(e *engine.Engine, tenant string) error {
	a, err := e.In(tenant)
	if err == nil {
		tenFiles := func(files *engine.Files) error { return makeDirs(files, 1, 10) }
		_, err = a.Create(r.ctx, "disk", engine.CreateOptions{Fill: tenFiles})
	}
	return err
}

func (r *run) addCheckpoint(e *engine.Engine, tenant string) error {
	a, err := e.In(tenant)
	if err == nil {
		_, err = a.Checkpoint(r.ctx, "disk", engine.CheckpointOptions{})
	}
	return err
}

// openSession connects to a tenant's disk as a remote mount does, but with no kernel.
func (r *run) openSession(tenant string) (end func()) {
	c := must(client.New(client.Options{DataDir: r.DataDir, Tenant: tenant}))
	opts := remote.Options{Ref: vfs.Ref{Disk: "disk"}, Holder: "bench", Patience: remote.DefaultPatience}
	files := must(remote.Opener(r.ctx, c.DialMount, opts)(noCache{}))
	return func() {
		check(files.Close())
		c.Close()
	}
}

type noCache struct{}

func (noCache) InvalidateName(vfs.Ino, string) {}
func (noCache) InvalidateInode(vfs.Ino)        {}

// costsAfter adds to the store, starts a server on it, and measures that.
func (r *run) costsAfter(fill func(*engine.Engine)) costs {
	r.prepare(fill)
	toStart := r.cpuSeconds()
	c := r.runningCosts()
	r.coppice("gc", "--grace", "0s")
	c[startCost] = toStart
	for _, manifest := range must(filepath.Glob(filepath.Join(r.DataDir, "bucket", "manifests", "*"))) {
		c[manifestCost] += float64(must(os.Stat(manifest)).Size())
	}
	return c
}

func (r *run) runningCosts() costs {
	time.Sleep(settleTime)
	idle := r.cpuDuring(func() { time.Sleep(idleWindow) })
	c := costs{idleCost: idle / idleWindow.Minutes(), heapCost: r.liveMemory()}
	var flushes samples
	for range timedFlushes {
		must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: "probe"}))
		flushes = append(flushes, r.cpuDuring(r.flush))
	}
	c[flushCost] = flushes.median()
	return c
}

// cpuSeconds returns the CPU time that the server has used. /proc would round it to hundredths.
func (r *run) cpuSeconds() float64 {
	const scheduledTime = 2 // This is how clock_getcpuclockid(3) makes the clock of a process.
	var used unix.Timespec
	check(unix.ClockGettime(int32(^r.PID()<<3|scheduledTime), &used))
	return time.Duration(used.Nano()).Seconds()
}

func (r *run) cpuDuring(work func()) float64 {
	before := r.cpuSeconds()
	work()
	return r.cpuSeconds() - before
}

var liveMemoryLine = regexp.MustCompile(`(?m)^# (?:HeapAlloc|Stack) = (\d+)`)

// liveMemory returns the bytes of the server's heap and stacks just after a garbage collection.
func (r *run) liveMemory() (bytes float64) {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", filepath.Join(r.DataDir, "control.sock"))
	}
	local := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	response := must(local.Get("http://localhost/debug/pprof/heap?gc=1&debug=1"))
	defer response.Body.Close()
	for _, match := range liveMemoryLine.FindAllStringSubmatch(string(must(io.ReadAll(response.Body))), -1) {
		bytes += must(strconv.ParseFloat(match[1], 64))
	}
	return bytes
}
