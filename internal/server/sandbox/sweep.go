package sandbox

import (
	"context"
	"errors"
	"slices"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// This file removes what is left of a sandbox, such as its secrets, once its root disk or its tenant has been removed.

// sweepTimeout is how long a removal waits for that. Whatever it leaves goes at the next listing of sandboxes.
const sweepTimeout = 10 * time.Second

// NoteRemoval follows the removal of a tenant's disk, or of the whole tenant if the disk is empty.
func (h *Host) NoteRemoval(tenant, disk string) {
	ctx, cancel := context.WithTimeout(h.closing, sweepTimeout)
	defer cancel()
	var err error
	switch k := (key{tenant, disk}); {
	case disk == "":
		err = h.sweepTenant(ctx, tenant)
	case !h.isLocked(k): // The lock's holder may be the one that has removed the disk.
		err = h.sweep(ctx, k)
	}
	if err != nil && h.closing.Err() == nil {
		h.opts.Log.Warn("cannot clean up after a removed sandbox", "tenant", tenant, "sandbox", disk, "error", err)
	}
}

func (h *Host) isLocked(k key) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.locks[k] != nil
}

func (h *Host) sweep(ctx context.Context, k key) error {
	unlock, err := h.lock(ctx, k)
	if err != nil {
		return err
	}
	defer unlock()
	return h.discardIfStale(ctx, k)
}

// sweepTenants removes what is left of the sandboxes of tenants that have been removed.
func (h *Host) sweepTenants(ctx context.Context) error {
	tenants, err := h.records.tenants(ctx)
	if len(tenants) == 0 {
		return err
	}
	present, err := h.records.defaultTenant.ListTenants(ctx, &coppicev1.ListTenantsRequest{})
	if err != nil {
		return err
	}
	for _, tenant := range tenants {
		if !slices.ContainsFunc(present.GetTenants(), func(t *coppicev1.Tenant) bool { return t.GetName() == tenant }) {
			err = errors.Join(err, h.sweepTenant(ctx, tenant))
		}
	}
	return err
}

func (h *Host) sweepTenant(ctx context.Context, tenant string) error {
	names, err := h.records.names(ctx, tenant)
	for _, name := range names {
		err = errors.Join(err, h.sweep(ctx, key{tenant, name}))
	}
	return errors.Join(err, h.records.removeFile(ctx, limitsPath(tenant)))
}
