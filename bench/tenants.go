package main

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
)

// newTenant creates a tenant, and returns a client that works in it.
func (r *run) newTenant(name string) *client.Client {
	must(r.CreateTenant(r.ctx, &coppicev1.CreateTenantRequest{Name: name}))
	return must(client.New(client.Options{DataDir: r.DataDir, Tenant: name}))
}

func manyTenants(r *run) {
	r.start()
	tenants := min(scaled(manyDisks), 80_000) // That is about the most that the default memory holds.
	for i := range tenants {
		tenant := r.newTenant(tenantName(i))
		must(tenant.CreateToken(r.ctx, &coppicev1.CreateTokenRequest{}))
		r.importFiles(tenant, "disk", 10, inManyDirs)
		tenant.Close()
	}
	r.flush()
	r.coppice("check")
	r.reportPeak(humanize.Comma(int64(tenants)) + " tenants with a token and a disk each")
	r.reportIdle("those tenants")
	figure{name: "That, without the pages of the program's file", unit: mib, ours: once(must(r.OwnMemory()))}.
		withoutTarget()
	check(r.Stop())
	r.start()
	r.reportIdle("those tenants, after a restart")
}

// neighbour times one tenant's syncs while another writes as fast as it can.
func neighbour(r *run) {
	r.start()
	r.newTenant("bulk").Close()
	r.coppice("--tenant", "bulk", "create", "disk", "--block", fmt.Sprint(scaledDisk()))
	file := must(os.Create(filepath.Join(r.mountNew("quiet"), "file")))
	defer file.Close()
	syncs := func(int) float64 {
		var took samples
		// Eight seconds spans a flush.
		for block, began := make([]byte, 4<<10), time.Now(); time.Since(began) < 8*time.Second; {
			must(file.WriteAt(block, 0))
			took = append(took, seconds(func() { check(file.Sync()) }))
		}
		return took.median()
	}
	var speeds samples
	took := interleave(*rounds, func(round int) (took float64) {
		defer syncHost()
		defer r.flush()
		defer r.load(r.NBD("bulk/disk"), onWholeDisk(sequentialWrite))()
		time.Sleep(time.Second)
		before := must(r.BytesWritten())
		lasted := seconds(func() { took = syncs(round) })
		speeds = append(speeds, float64(must(r.BytesWritten())-before)/lasted)
		return took
	}, syncs)
	figure{"Median fsync beside another tenant's bulk write", ms, took[0], "alone", took[1]}.ratioAtMost(3)
	figure{name: "What the server writes meanwhile", unit: mibPerSec, ours: speeds}.withoutTarget()
}
