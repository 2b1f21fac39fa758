package engine

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

const (
	// DefaultTenant always exists.
	DefaultTenant   = "default"
	defaultTenantID = 1
)

// Tenant describes a tenant, which has disk names and tokens of its own.
type Tenant struct {
	Name  string
	Disks int
	// MaxDisks is zero for no limit.
	MaxDisks int
}

// TenantOptions point to the settings to give a tenant.
type TenantOptions struct {
	MaxDisks *int
}

func (o TenantOptions) applyTo(info *record.Entry) error {
	if o.MaxDisks != nil && *o.MaxDisks < 0 {
		return errs.New(ErrInvalid, "a limit on disks is a number of them, or zero for none")
	} else if o.MaxDisks != nil {
		info.MaxDisks = int64(*o.MaxDisks)
	}
	return nil
}

// CreateTenant makes a tenant.
func (a *Access) CreateTenant(ctx context.Context, name string, opts TenantOptions) (made Tenant, err error) {
	defer a.audit(&err, "create tenant", name)
	err = a.changeCatalog(ctx, mayAdminister, journal.Ordinary, nil, func(c *catalogChange) error {
		if c.tenants[name] != nil {
			return errs.New(ErrExists, "tenant %q already exists", name)
		}
		info := c.add(name, &record.Entry{Kind: record.Kind_KIND_TENANT})
		info.Tenant, c.after = 0, func() { made = c.describeTenant(info) }
		return cmp.Or(CheckName(name), opts.applyTo(info))
	})
	return made, err
}

// SetTenant changes a tenant's settings. A limit below what it has only refuses more.
func (a *Access) SetTenant(ctx context.Context, name string, opts TenantOptions) (set Tenant, err error) {
	defer a.audit(&err, "set tenant", name)
	err = a.changeCatalog(ctx, mayAdminister, journal.Adjusting, nil, func(c *catalogChange) error {
		t, err := a.findTenant(ctx, name)
		if err != nil {
			return err
		}
		info := t.copyInfo()
		c.put(info, 0)
		c.after = func() { set = c.describeTenant(info) }
		return opts.applyTo(info)
	})
	return set, err
}

// RemoveTenant deletes a tenant and its tokens. With Force it deletes its disks too, even open ones.
func (a *Access) RemoveTenant(ctx context.Context, name string, opts RemoveOptions) (err error) {
	defer a.audit(&err, "remove tenant", name)
	return a.changeCatalog(ctx, mayAdminister, journal.Freeing, nil, func(c *catalogChange) error {
		t, err := a.findTenant(ctx, name)
		if err != nil {
			return err
		}
		disks := slices.Collect(maps.Values(c.disks[t.id()]))
		if t.id() == defaultTenantID {
			return errs.New(ErrInvalid, "the tenant %q always exists", name)
		} else if len(disks) > 0 && !opts.Force {
			return errs.New(ErrWouldLose, "tenant %q still has disks, such as %q", name, disks[0].info.Load().GetName())
		}
		c.removeTokens(func(token *record.Entry) bool { return token.GetTenant() == t.id() })
		return c.removeAll(append(disks, t), opts)
	})
}

// Tenants lists every tenant, sorted by name.
func (a *Access) Tenants(ctx context.Context) (tenants []Tenant, err error) {
	defer a.auditRead(&err, "list tenants", "")
	if err := a.require(ctx, mayAdminister); err != nil {
		return nil, err
	}
	c := &a.e.catalog
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	for _, name := range slices.Sorted(maps.Keys(c.tenants)) {
		tenants = append(tenants, c.describeTenant(c.tenants[name].info.Load()))
	}
	return tenants, nil
}

func (c *catalog) describeTenant(info *record.Entry) Tenant {
	return Tenant{Name: info.GetName(), Disks: len(c.disks[info.GetId()]), MaxDisks: int(info.GetMaxDisks())}
}

// checkRoom refuses more disks than the tenant's limit allows.
func (c *catalogChange) checkRoom(more int) error {
	if limit := int(c.byID[c.tenant].info.Load().GetMaxDisks()); limit > 0 && len(c.disks[c.tenant])+more > limit {
		return errs.New(ErrTooLarge, "the tenant may have at most %d disks, and has %d", limit, len(c.disks[c.tenant]))
	}
	return nil
}
