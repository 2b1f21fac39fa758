package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// fleet is single servers on loopback, named c0, c1 and so on, each with a folder for its bucket.
type fleet struct {
	*run    // calls the first server
	servers []*launch.Server
	urls    []string
}

func (r *run) startFleet(size int) *fleet {
	f := &fleet{run: &run{ctx: r.ctx, dir: r.dir, program: r.program}}
	check(os.WriteFile(r.path("key"), []byte(rand.Text()), 0o600))
	for i, address := range must(launch.FreeAddresses(size)) {
		name := fmt.Sprint("c", i)
		check(os.Mkdir(r.path(name+".bucket"), 0o700))
		server := must(launch.Start(r.program, r.path(name), r.path(name+".log"), "--listen", address,
			"--fleet-key-file", r.path("key"), "--bucket", "file://"+r.path(name+".bucket")))
		f.servers, f.urls = append(f.servers, server), append(f.urls, "http://"+address)
		f.Server = f.servers[0]
		f.coppice("fleet", "add", name+"="+f.urls[i])
	}
	return f
}

func (f *fleet) stop() {
	for _, server := range f.servers {
		server.Kill()
	}
}

// place creates a tenant on a cluster, and returns a token for it.
func (f *fleet) place(tenant string, cluster int) string {
	f.coppice("tenant", "create", tenant, "--cluster", fmt.Sprint("c", cluster))
	operator := must(client.New(client.Options{DataDir: f.DataDir, Tenant: tenant}))
	defer operator.Close()
	return must(operator.CreateToken(f.ctx, &coppicev1.CreateTokenRequest{})).GetSecret()
}

// clientOf returns a client that is given only one cluster's URL.
func (f *fleet) clientOf(cluster int, token string) *client.Client {
	return must(client.New(client.Options{Server: f.urls[cluster], Token: token}))
}

func (f *fleet) newImage(c *client.Client, name string) *attach.Image {
	must(c.CreateDisk(f.ctx, &coppicev1.CreateDiskRequest{Name: name, Kind: string(engine.KindBlock), Size: 1 << 30}))
	return must(attach.OpenImage(f.ctx, c, name))
}

func writeAndSync(image *attach.Image, page []byte, n int) error {
	if _, err := image.WriteAt(page, int64(n%1000)*block); err != nil {
		return err
	}
	return image.Sync()
}

// movePause finds the longest wait of a program that writes and syncs a file on a remote mount, while its tenant moves.
func movePause(size int64) func(*run) {
	return func(r *run) {
		f := r.startFleet(2)
		defer f.stop()
		token := f.place("mover", 0)
		f.coppice("--tenant", "mover", "create", "a")
		r.exec(*binary, "--server", f.urls[0], "--token", token, "mount", "a", r.path("mount"), "--host-cache", "off")
		defer r.withoutCancel().exec(*binary, "unmount", "--force", r.path("mount"))
		file := must(os.Create(r.path("mount/file")))
		defer file.Close()
		size := size / *shrink
		for noise, at := make([]byte, 1<<20), int64(0); at < size; at += int64(len(noise)) {
			must(rand.Read(noise))
			must(file.WriteAt(noise, at))
		}
		check(file.Sync())
		f.flush()
		syncHost()

		var waits, moves samples
		for round := range *rounds {
			var moved atomic.Bool
			var writer errgroup.Group
			var longest time.Duration
			writer.Go(func() (err error) {
				for page, n := make([]byte, block), int64(0); err == nil && !moved.Load(); n++ {
					began := time.Now()
					if _, err = file.WriteAt(page, n*block%size); err == nil {
						err = file.Sync()
					}
					longest = max(longest, time.Since(began))
				}
				return err
			})
			func() {
				defer moved.Store(true)
				to := fmt.Sprint("c", (round+1)%2)
				moves = append(moves, seconds(func() { f.coppice("tenant", "move", "mover", to) }))
			}()
			check(writer.Wait())
			waits = append(waits, longest.Seconds())
		}
		of, longest := humanize.IBytes(uint64(size)), once(waits.quantile(1))
		figure{name: "Longest wait of a writer while " + of + " moves", unit: ms, ours: longest}.atMost(1)
		figure{name: "The whole move of " + of, unit: secs, ours: moves}.withoutTarget()
	}
}

// learntRoute compares a client that was given its tenant's cluster with one that was given another.
func learntRoute(r *run) {
	f := r.startFleet(2)
	defer f.stop()
	token := f.place("far", 1)
	var calls, writes []func(int) float64
	for given := range 2 {
		c, name := f.clientOf(given, token), fmt.Sprint("disk", given)
		defer c.Close()
		image, page := f.newImage(c, name), make([]byte, block)
		defer func() { check(image.Close()) }()
		calls = append(calls, medianOf(func(int) { must(c.GetDisk(r.ctx, &coppicev1.GetDiskRequest{Name: name})) }))
		writes = append(writes, medianOf(func(n int) { check(writeAndSync(image, page, n)) }))
	}
	syncHost()
	const direct = "a client that was given the right cluster"
	took := interleave(*rounds*3, calls...)
	figure{"A call on a learnt route", µs, took[0], direct, took[1]}.ratioAtMost(1.05)
	took = interleave(*rounds*3, writes...)
	figure{"4 KiB write and sync on a learnt route", µs, took[0], direct, took[1]}.ratioAtMost(1.05)
}

// fleetScaling counts the synced writes that four clusters serve, and that one serves for as many writers. Every client
// is given only the first cluster's URL.
func fleetScaling(r *run) {
	const clusters, writersEach, cpuShare, turn = 4, 4, 0.1, 5 * time.Second
	f := r.startFleet(clusters)
	defer f.stop()
	var spread, together []*attach.Image
	for i := range clusters {
		far, near := f.clientOf(0, f.place(fmt.Sprint("far", i), i)), f.clientOf(0, f.place(fmt.Sprint("near", i), 0))
		for w := range writersEach {
			name := fmt.Sprint("disk", w)
			spread, together = append(spread, f.newImage(far, name)), append(together, f.newImage(near, name))
		}
	}
	defer func() {
		for _, image := range append(spread, together...) {
			check(image.Close())
		}
	}()
	for _, server := range f.servers {
		defer limitCPU(server, cpuShare)()
	}
	writesPerSecond := func(images []*attach.Image) func(int) float64 {
		return func(int) float64 {
			var writers errgroup.Group
			var writes atomic.Int64
			began := time.Now()
			for _, image := range images {
				writers.Go(func() (err error) {
					for page, n := make([]byte, block), 0; err == nil && time.Since(began) < turn; n++ {
						err = writeAndSync(image, page, n)
						writes.Add(1)
					}
					return err
				})
			}
			check(writers.Wait())
			return float64(writes.Load()) / time.Since(began).Seconds()
		}
	}
	syncHost()
	rates := interleave(*rounds, writesPerSecond(spread), writesPerSecond(together))
	figure{"Synced writes of four clusters, each with a tenth of a CPU", perSec, rates[0], "one cluster", rates[1]}.
		ratioAtLeast(3.5)
}

// limitCPU holds a server to a share of one CPU until stop is called, by freezing it whenever it has used more. Unlike
// a cgroup, that needs no setting of the machine. An idle server saves up no more than one period's allowance.
func limitCPU(server *launch.Server, share float64) (stop func()) {
	const period = 20 * time.Millisecond
	clock := int32(^server.PID()<<3 | 2) // This is how clock_getcpuclockid names a process's CPU time.
	used := func() time.Duration {
		var t unix.Timespec
		_ = unix.ClockGettime(clock, &t) // If the server has died, its clients report that.
		return time.Duration(t.Nano())
	}
	done := make(chan bool)
	go func() {
		var allowance time.Duration
		for last, lastUsed := time.Now(), used(); ; {
			select {
			case <-done:
				_ = server.Thaw()
				done <- true
				return
			case <-time.After(period / 10):
			}
			now, nowUsed, wasFrozen := time.Now(), used(), allowance < 0
			allowance += time.Duration(share*float64(now.Sub(last))) - (nowUsed - lastUsed)
			allowance, last, lastUsed = min(allowance, time.Duration(share*float64(period))), now, nowUsed
			if allowance < 0 && !wasFrozen {
				_ = server.Signal(unix.SIGSTOP)
			} else if allowance >= 0 && wasFrozen {
				_ = server.Thaw()
			}
		}
	}()
	return func() {
		done <- true
		<-done
	}
}
