// Package standing keeps copies of disks on other servers up to date, by pushing each at an interval.
//
// A disk's catalog entry lists its standing copies, so they survive restarts and move with their tenant. The Table
// watches the catalog, and runs one job for each copy of a disk that has not been deleted. A job's lag and its fault
// are only in memory. The catalog holds no secret: it names a file, which is the operator's or one that the Table has
// saved.
package standing

import (
	"cmp"
	"context"
	"log/slog"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/vfs"
)

// Receiver is a server that takes pushes, and what it takes to call it.
type Receiver struct {
	// URL is in a canonical form, and holds no secret.
	URL string
	// Tenant is the tenant there. Empty means the token's own.
	Tenant string
	// Token and CA are given either here, or as the absolute paths TokenFile and CAFile.
	Token             string
	CA                []byte
	TokenFile, CAFile string
	// Insecure allows the token to go to another machine without TLS.
	Insecure bool
	// AllowPrivate allows an address that is not public. Only an administrator may set it, or name a file.
	AllowPrivate bool
}

// Config is what a Table needs.
type Config struct {
	Store   *store.Store
	Catalog *catalog.Catalog
	Now     func() time.Time
	Log     *slog.Logger
	// DataDir is the data directory, in which a single server saves tokens.
	DataDir string
	// Serves reports whether a tenant is served here. One that is arriving or leaving is not.
	Serves func(tenant string) bool
	// Push pushes a disk once, and returns the checkpoint that holds the state that it pushed.
	Push func(ctx context.Context, disk *catalog.Entry, to Receiver, as string) (vfs.Ref, error)
}

// Table is a catalog.Watcher, and is safe for concurrent use.
type Table struct {
	Config
	secrets  *secrets
	starting *semaphore.Weighted // for the pushes that have begun within slotTime
	failures atomic.Int64

	mu      sync.Mutex // a leaf, which also guards the jobs' state
	started bool
	tenants map[*auth.Tenant]*tenantJobs // only those that have jobs
}

type tenantJobs struct {
	disks   map[*catalog.Entry][]*job
	running *semaphore.Weighted
}

// NewTable returns a Table that runs no job until Start. It must watch the catalog before that is loaded.
func NewTable(config Config) *Table {
	return &Table{
		Config: config, secrets: newSecrets(config),
		starting: semaphore.NewWeighted(maxStarting), tenants: map[*auth.Tenant]*tenantJobs{},
	}
}

// Start runs the jobs, until the store closes.
func (t *Table) Start() {
	t.Store.Lifetime().Go(t.secrets.removeUnused)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.started = true
	for _, j := range t.jobs(nil) {
		go j.run()
	}
}

// Changed is part of catalog.Watcher.
func (t *Table) Changed(disk *catalog.Entry, was *record.Entry) {
	copies := disk.Info().GetStandingCopies()
	if len(copies) == 0 && len(was.GetStandingCopies()) == 0 {
		return
	}
	if disk.Info().IsDeleted() {
		copies = nil
	}
	t.replaceJobs(disk, copies)
}

// Retired is part of catalog.Watcher.
func (t *Table) Retired(disk *catalog.Entry) {
	if len(disk.Info().GetStandingCopies()) > 0 {
		t.replaceJobs(disk, nil)
		t.secrets.noteUnused()
	}
}

// replaceJobs gives a disk one job for each of the copies. A job whose copy has the same settings goes on.
func (t *Table) replaceJobs(disk *catalog.Entry, copies []*record.StandingCopy) {
	t.mu.Lock()
	defer t.mu.Unlock()
	tenant := t.tenants[disk.Tenant()]
	if tenant == nil {
		tenant = &tenantJobs{disks: map[*catalog.Entry][]*job{}, running: semaphore.NewWeighted(maxRunningInTenant)}
		t.tenants[disk.Tenant()] = tenant
	}
	var jobs []*job
	for _, j := range tenant.disks[disk] {
		i := slices.IndexFunc(copies, j.isFor)
		if i < 0 {
			j.stop()
			t.secrets.noteUnused()
			continue
		}
		if stored := record.Time(copies[i].GetCopiedUnixNano()); stored.After(j.copied) { // Recovery replays these.
			j.copied = stored
		}
		jobs = append(jobs, j)
	}
	for _, settings := range copies {
		if !slices.ContainsFunc(jobs, func(j *job) bool { return j.isFor(settings) }) {
			jobs = append(jobs, t.newJob(tenant, disk, settings))
		}
	}
	tenant.disks[disk] = jobs
	if len(jobs) == 0 {
		delete(tenant.disks, disk)
	}
	if len(tenant.disks) == 0 {
		delete(t.tenants, disk.Tenant())
	}
}

// jobs returns the jobs of one tenant, or with nil of them all. It needs mu.
func (t *Table) jobs(only *auth.Tenant) (jobs []*job) {
	tenants := t.tenants
	if only != nil {
		tenants = map[*auth.Tenant]*tenantJobs{only: t.tenants[only]}
	}
	for _, tenant := range tenants {
		if tenant == nil {
			continue
		}
		for _, ofDisk := range tenant.disks {
			jobs = append(jobs, ofDisk...)
		}
	}
	return jobs
}

// jobsOf returns a disk's jobs. It needs mu.
func (t *Table) jobsOf(disk *catalog.Entry) []*job {
	if tenant := t.tenants[disk.Tenant()]; tenant != nil {
		return tenant.disks[disk]
	}
	return nil
}

// Copy describes a standing copy.
type Copy struct {
	Disk string
	Destination
	Every time.Duration
	// Copied is a time as of which the receiver is known to have the disk.
	Copied time.Time
	// Lag is the time since then. It is zero while the disk is unchanged and its last push succeeded.
	Lag time.Duration
	// Fault is why the last push failed.
	Fault error
	// TokenFile is the file that an administrator named. Only an administrator sees it.
	TokenFile string
}

// Destination tells a disk's standing copies apart.
type Destination struct {
	// URL and Tenant are the Receiver's, and As is the disk's name there.
	URL, Tenant, As string
}

// String names the destination to a push, which keeps a checkpoint for it as the base of the next.
func (d Destination) String() string { return d.URL + " " + path.Join(d.Tenant, d.As) }

func destinationOf(settings *record.StandingCopy) Destination {
	return Destination{URL: settings.GetUrl(), Tenant: settings.GetTenant(), As: settings.GetAs()}
}

// List describes the copies of one disk, or with no name of every disk that the caller may see.
func (t *Table) List(ctx context.Context, caller *auth.Caller, name string) (copies []Copy, err error) {
	if err := caller.Require(ctx, auth.MayRead); err != nil {
		return nil, err
	}
	t.Catalog.RLock()
	defer t.Catalog.RUnlock()
	var disk *catalog.Entry
	if name != "" {
		if disk, err = t.Catalog.Find(ctx, caller, vfs.Ref{Disk: name}, auth.MayRead); err != nil {
			return nil, err
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	var jobs []*job
	if disk != nil {
		jobs = t.jobsOf(disk)
	} else {
		jobs = t.jobs(caller.Tenant())
	}
	for _, j := range jobs {
		if t.Catalog.Covers(caller, j.disk.Volume) {
			copies = append(copies, j.describe(caller.Admin()))
		}
	}
	slices.SortFunc(copies, func(a, b Copy) int {
		return cmp.Or(cmp.Compare(a.Disk, b.Disk), cmp.Compare(a.URL, b.URL), cmp.Compare(a.Tenant, b.Tenant),
			cmp.Compare(a.As, b.As))
	})
	return copies, nil
}

// Totals sums up standing copies.
type Totals struct {
	// Count is how many there are, and Failing how many of those failed in their last push.
	Count, Failing int
	// LongestLag is the greatest Lag, and MostOverdue is the most by which a Lag exceeds its copy's interval.
	LongestLag, MostOverdue time.Duration
	// Failures counts the pushes that have failed since the engine opened. Only an administrator sees it.
	Failures int64
}

// Totals sums up the copies that the caller may see. For an administrator, those are of every tenant.
func (t *Table) Totals(caller *auth.Caller) (totals Totals) {
	only := caller.Tenant()
	if caller.Admin() {
		only, totals.Failures = nil, t.failures.Load()
	}
	t.mu.Lock()
	jobs := t.jobs(only)
	t.mu.Unlock()
	jobs = slices.DeleteFunc(jobs, func(j *job) bool { return !t.Serves(j.disk.Tenant().Name()) })

	t.Catalog.RLock()
	defer t.Catalog.RUnlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, j := range jobs {
		if !caller.Admin() && !t.Catalog.Covers(caller, j.disk.Volume) {
			continue
		}
		c := j.describe(false)
		totals.Count++
		if c.Fault != nil {
			totals.Failing++
		}
		totals.LongestLag, totals.MostOverdue = max(totals.LongestLag, c.Lag), max(totals.MostOverdue, c.Lag-c.Every)
	}
	return totals
}
