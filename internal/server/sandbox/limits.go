package sandbox

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/encoding/protojson"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// This file keeps each tenant's running sandboxes within its limits.

type resources = coppicev1.SandboxResources

func limitsPath(tenant string) string { return tenant + "/limits" }

// limits returns nil for a tenant that has none.
func (r *records) limits(ctx context.Context, tenant string) (*resources, error) {
	text, err := r.read(ctx, limitsPath(tenant))
	if text == nil {
		return nil, err
	}
	limits := &resources{}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, limits); err != nil {
		return nil, failure(connect.CodeDataLoss, "the sandbox limits of tenant %q are damaged: %w", tenant, err)
	}
	return limits, nil
}

func addTo(total *resources, s *coppicev1.SandboxSettings) {
	total.Sandboxes++
	total.Cpus += int64(s.GetCpus())
	total.Memory += s.GetMemory()
}

// admissions holds the settings of this host's sessions, from before they start. Those that have ended do not count.
type admissions struct {
	mu       sync.Mutex
	sessions map[*session]*coppicev1.SandboxSettings
}

// addUse adds a tenant's sessions to a total. The caller holds mu.
func (a *admissions) addUse(total *resources, tenant string) {
	maps.DeleteFunc(a.sessions, func(s *session, _ *coppicev1.SandboxSettings) bool { return s.alive.Err() != nil })
	for s, settings := range a.sessions {
		if s.tenant == tenant {
			addTo(total, settings)
		}
	}
}

// usedElsewhere returns what a tenant's sandboxes use on the other nodes of a cluster.
func (h *Host) usedElsewhere(ctx context.Context, tenant string) (*resources, error) {
	total := &resources{}
	if h.opts.Node == "" {
		return total, nil
	}
	store, err := h.operator(tenant)
	if err != nil {
		return nil, err
	}
	names, err := h.records.names(ctx, tenant)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		rec, err := h.records.load(ctx, key{tenant, name})
		if err != nil {
			return nil, err
		}
		if rec.GetSandbox().GetState() != stateRunning || rec.GetSandbox().GetNode() == h.opts.Node {
			continue
		}
		root, err := store.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: name})
		if err := ignoreCode(connect.CodeNotFound, err); err != nil {
			return nil, err
		}
		if belongsTo(rec, root) && !h.hostIsDead(rec, root) {
			addTo(total, rec.GetSandbox().GetSettings())
		}
	}
	return total, nil
}

// admit counts a session, unless that puts its tenant over a limit. It may be called again, to check that once more.
func (s *session) admit(ctx context.Context) error {
	limits, err := s.h.records.limits(ctx, s.tenant)
	total := &resources{}
	if limits != nil {
		total, err = s.h.usedElsewhere(ctx, s.tenant)
	}
	if err != nil {
		return err
	}
	a := &s.h.admissions
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.sessions, s)
	a.addUse(total, s.tenant)
	addTo(total, s.settings())
	if err := checkWithin(limits, total); err != nil {
		return err
	}
	a.sessions[s] = s.settings()
	return nil
}

// recordWithinLimits applies the change that records an admitted session as running.
//
// Other nodes count a session only from then on, so in a cluster it checks the limits again afterwards. The leader
// orders the writes, so of two nodes that start sandboxes together, at least one sees the other's. If both do, both
// withdraw, and the first to try again succeeds.
func (s *session) recordWithinLimits(ctx context.Context, markRunning func(*record.Record)) error {
	const maxBackoff = 200 * time.Millisecond
	before := s.rec
	for {
		if err := s.update(markRunning); err != nil || s.h.opts.Node == "" {
			return err
		}
		if err := s.admit(ctx); !isCode(err, connect.CodeResourceExhausted) {
			return err
		}
		if err := s.save(before); err != nil {
			return err
		}
		time.Sleep(rand.N(maxBackoff))
		if err := s.admit(ctx); err != nil {
			return err
		}
	}
}

func checkWithin(limits, total *resources) error {
	const remedy = "; pause or stop a sandbox, or ask an administrator to raise the limit"
	exceeds := func(of func(*resources) int64) bool { return of(limits) > 0 && of(total) > of(limits) }
	switch {
	case exceeds((*resources).GetSandboxes):
		return failure(connect.CodeResourceExhausted,
			"the tenant's limit on running sandboxes is %d"+remedy, limits.GetSandboxes())
	case exceeds((*resources).GetCpus):
		return failure(connect.CodeResourceExhausted,
			"the tenant's limit on the CPUs of its running sandboxes is %d"+remedy, limits.GetCpus())
	case exceeds((*resources).GetMemory):
		return failure(connect.CodeResourceExhausted, "the tenant's limit on the memory of its running sandboxes is %s"+
			remedy, humanize.IBytes(uint64(limits.GetMemory())))
	}
	return nil
}

func (h service) GetSandboxLimits(
	ctx context.Context, _ *coppicev1.GetSandboxLimitsRequest,
) (*coppicev1.GetSandboxLimitsResponse, error) {
	c := callerOf(ctx)
	if c.status.GetLimited() {
		return nil, failure(connect.CodePermissionDenied, "reading the limits needs a token for the whole tenant")
	}
	limits, err := h.records.limits(ctx, c.status.GetTenant())
	if err != nil {
		return nil, err
	}
	used, err := h.usedElsewhere(ctx, c.status.GetTenant())
	if err != nil {
		return nil, err
	}
	h.admissions.mu.Lock()
	defer h.admissions.mu.Unlock()
	h.admissions.addUse(used, c.status.GetTenant())
	return &coppicev1.GetSandboxLimitsResponse{Limits: limits, Used: used}, nil
}

func (h service) SetSandboxLimits(
	ctx context.Context, r *coppicev1.SetSandboxLimitsRequest,
) (*coppicev1.SetSandboxLimitsResponse, error) {
	c := callerOf(ctx)
	if err := c.require(mayAdminister, "changing the limits"); err != nil {
		return nil, err
	}
	if min(r.GetSandboxes(), r.GetCpus(), r.GetMemory()) < 0 {
		return nil, invalid("a limit must not be negative")
	}
	old, err := h.records.limits(ctx, c.status.GetTenant())
	if err != nil {
		return nil, err
	}
	text, err := protojson.Marshal(&resources{
		Sandboxes: *cmp.Or(r.Sandboxes, new(old.GetSandboxes())),
		Cpus:      *cmp.Or(r.Cpus, new(old.GetCpus())),
		Memory:    *cmp.Or(r.Memory, new(old.GetMemory())),
	})
	if err != nil {
		return nil, err
	}
	return &coppicev1.SetSandboxLimitsResponse{}, h.records.write(ctx, limitsPath(c.status.GetTenant()), text)
}
