package main

import (
	"fmt"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
)

// newTenant makes one, and returns a client that works in it.
func (r *run) newTenant(name string) *client.Client {
	must(r.CreateTenant(r.ctx, &coppicev1.CreateTenantRequest{Name: name}))
	return must(client.New(client.Options{DataDir: r.DataDir, Tenant: name}))
}

func manyTenants(r *run) {
	r.start()
	for i := range manyDisks {
		tenant := r.newTenant(fmt.Sprint("tenant", i))
		must(tenant.CreateToken(r.ctx, &coppicev1.CreateTokenRequest{}))
		r.importFiles(tenant, "disk", 10, inManyDirs)
		tenant.Close()
	}
	r.flush()
	r.exec(*binary, "--data", r.DataDir, "check")
	r.reportPeak("10,000 tenants with a token and a disk each")
	r.reportIdle("those tenants")
}

// neighbour times one tenant's syncs while another writes as fast as it can.
func neighbour(r *run) {
	r.start()
	for _, name := range []string{"quiet", "bulk"} {
		r.newTenant(name).Close()
		r.exec(*binary, "--data", r.DataDir, "--tenant", name, "create", "disk", "--block", fmt.Sprint(diskSize))
	}
	syncs := func(int) float64 { // for long enough to span a flush
		return r.fio(r.NBD("quiet/disk"), syncedWrite+" --runtime=8").Sync.Latency.Percentile["50.000000"] / float64(time.Second)
	}
	took := inTurn(*rounds, func(round int) float64 {
		defer settle()
		defer r.flush()
		defer r.load(r.NBD("bulk/disk"), sequentialWrite)()
		time.Sleep(time.Second)
		return syncs(round)
	}, syncs)
	figure{"Median fsync beside another tenant's bulk write", ms, took[0], "alone", took[1]}.ratioAtMost(3)
}
