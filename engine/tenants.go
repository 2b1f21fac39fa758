package engine

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// DefaultTenant always exists.
	DefaultTenant   = "default"
	defaultTenantID = record.DefaultTenant
)

// Tenant describes a tenant, which has disk names and tokens of its own.
type Tenant struct {
	Name  string
	Disks int
	// MaxDisks and Quota are zero for no limit.
	MaxDisks int
	Quota    int64
	// Used is what its disks and checkpoints store, before compression. Shared data counts once, and
	// that of images not at all. What was just overwritten or deleted counts for a few seconds more.
	Used int64
	// Bucket is zero if it shares the server's.
	Bucket TenantBucket
	// LinkCredentialsFile has the credentials for its linked disks, if not those of its bucket.
	LinkCredentialsFile string
	// Fault is why its own bucket is not taking writes, or is not being cleaned.
	Fault error
}

// TenantOptions point to the settings to give a tenant.
type TenantOptions struct {
	MaxDisks            *int
	Quota               *int64
	LinkCredentialsFile *string
	// These are the parts of its TenantBucket. Only a new tenant can be given one. A later BucketURL is
	// for a copy of the same objects, and a later KeyFile makes the one before it the OldKeyFile.
	BucketURL, CredentialsFile, KeyFile, OldKeyFile *string
}

// applyTo returns changed settings.
func (o TenantOptions) applyTo(before *record.Settings) (*record.Settings, error) {
	s := proto.CloneOf(cmp.Or(before, &record.Settings{}))
	s.MaxDisks, s.Quota = int64(*cmp.Or(o.MaxDisks, new(int(s.GetMaxDisks())))), *cmp.Or(o.Quota, &s.Quota)
	s.LinkCredentialsFile = *cmp.Or(o.LinkCredentialsFile, &s.LinkCredentialsFile)
	if s.GetMaxDisks() < 0 || s.GetQuota() < 0 {
		return nil, errs.New(ErrInvalid, "a limit is more than zero, or zero for none")
	} else if !o.changesBucket() {
		return s, nil
	}
	b := cmp.Or(s.GetBucket(), &record.Bucket{})
	if o.KeyFile != nil && *o.KeyFile != b.GetKeyFile() {
		b.OldKeyFile = b.GetKeyFile()
	}
	s.Bucket = &record.Bucket{
		Url: *cmp.Or(o.BucketURL, &b.Url), CredentialsFile: *cmp.Or(o.CredentialsFile, &b.CredentialsFile),
		KeyFile: *cmp.Or(o.KeyFile, &b.KeyFile), OldKeyFile: *cmp.Or(o.OldKeyFile, &b.OldKeyFile),
	}
	if s.GetBucket().GetUrl() == "" {
		return nil, errs.New(ErrInvalid, "a tenant's own key and credentials go with the URL of a bucket of its own")
	}
	return s, nil
}

func (o TenantOptions) changesBucket() bool {
	return cmp.Or(o.BucketURL, o.CredentialsFile, o.KeyFile, o.OldKeyFile) != nil
}

// CreateTenant makes a tenant. A bucket of its own must be empty, and is tried first.
func (a *Access) CreateTenant(ctx context.Context, name string, opts TenantOptions) (_ Tenant, err error) {
	defer a.audit(&err, "create tenant", name)
	settings, err := opts.applyTo(nil)
	if err = cmp.Or(a.require(ctx, mayAdminister), CheckName(name), err); err == nil && settings.GetBucket() != nil {
		err = a.e.store.TryBucket(ctx, nil, settings.GetBucket())
	}
	if err != nil {
		return Tenant{}, err
	}
	var t *entry
	err = a.changeCatalog(ctx, mayAdminister, journal.UserData, nil, func(c *catalogChange) error {
		if c.tenants[name] != nil {
			return errs.New(ErrExists, "tenant %q already exists", name)
		}
		info := c.add(name, &record.Entry{Kind: record.Kind_KIND_TENANT})
		info.Tenant, info.Settings, c.after = 0, settings, func() { t = c.byID[info.GetId()] }
		return nil
	})
	if err != nil {
		return Tenant{}, err
	}
	return a.e.settleTenant(ctx, t, opts), nil
}

// SetTenant changes a tenant's settings. A limit below what it has only refuses more. A new LinkCredentialsFile
// withdraws the old one, so it waits for the bucket as RevokeToken does.
func (a *Access) SetTenant(ctx context.Context, name string, opts TenantOptions) (_ Tenant, err error) {
	if opts.LinkCredentialsFile != nil {
		defer a.confirmWithdrawal(ctx, &err, "the tenant has its new settings")
	}
	defer a.audit(&err, "set tenant", name)
	a.e.mu.RLock()
	t, err := a.findTenant(ctx, name)
	a.e.mu.RUnlock()
	if err != nil {
		return Tenant{}, err
	}
	before := t.account.Settings()
	settings, err := opts.applyTo(before)
	if opts.changesBucket() && t.account.Bucket == nil {
		err = errs.New(ErrInvalid, "only a new tenant can be given a bucket of its own, and %q shares the server's", name)
	} else if opts.changesBucket() && err == nil {
		err = a.e.store.TryBucket(ctx, t.account.Bucket, settings.GetBucket())
	}
	if err != nil {
		return Tenant{}, err
	}
	err = a.changeCatalog(ctx, mayAdminister, journal.Metadata, nil, func(c *catalogChange) error {
		if t.removed || t.account.Settings() != before {
			return errs.New(ErrBusy, "tenant %q was just changed by somebody else; try again", name)
		}
		info := t.copyInfo()
		info.Settings = settings
		c.put(info, 0)
		return nil
	})
	if err != nil {
		return Tenant{}, err
	}
	return a.e.settleTenant(ctx, t, opts), nil
}

// RemoveTenant deletes a tenant and its tokens. With Force it deletes its disks too, even open ones.
// Cleaning then takes every byte of it out of the server's bucket, or erases its own. It waits for the bucket as
// RevokeToken does.
func (a *Access) RemoveTenant(ctx context.Context, name string, opts RemoveOptions) (err error) {
	defer a.confirmWithdrawal(ctx, &err, "the tenant is removed")
	defer a.audit(&err, "remove tenant", name)
	return a.changeCatalog(ctx, mayAdminister, journal.Freeing, nil, func(c *catalogChange) error {
		t, err := a.findTenant(ctx, name)
		if err != nil {
			return err
		} else if t.id() == defaultTenantID {
			return errs.New(ErrInvalid, "the tenant %q always exists", name)
		}
		for disk := range c.disks[t.id()] {
			if !opts.Force {
				return errs.New(ErrWouldLose, "tenant %q still has disks, such as %q", name, disk)
			}
		}
		var all []*entry // with its tokens, and what imports and exports hold
		for _, d := range c.byID {
			if d != t && d.account == t.account && d.info.Load().GetDisk() == 0 {
				all = append(all, d)
			}
		}
		if t.account.Bucket == nil {
			all = append(all, t)
		} else {
			info := t.copyInfo()
			info.Settings.Leaving = true
			c.put(info, 0)
		}
		return c.removeAll(all, RemoveOptions{Force: true})
	})
}

// Tenants lists every tenant, sorted by name.
func (a *Access) Tenants(ctx context.Context) (tenants []Tenant, err error) {
	defer a.auditRead(&err, "list tenants", "")
	defer a.e.settleCatalog(&err)
	if err := a.require(ctx, mayAdminister); err != nil {
		return nil, err
	}
	c := &a.e.catalog
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	for _, name := range slices.Sorted(maps.Keys(c.tenants)) {
		tenants = append(tenants, c.describeTenant(c.tenants[name]))
	}
	return tenants, nil
}

func (c *catalog) describeTenant(t *entry) Tenant {
	s := t.account.Settings()
	return Tenant{
		Name: t.info.Load().GetName(), Disks: len(c.disks[t.id()]), MaxDisks: int(s.GetMaxDisks()), Quota: s.GetQuota(),
		Used: t.account.Used(), Bucket: tenantBucketOf(s.GetBucket()), LinkCredentialsFile: s.GetLinkCredentialsFile(), Fault: t.account.Bucket.Fault(),
	}
}

// checkRoom refuses more disks than the tenant's limit allows. Deleted disks count too, but purgeForDisks has them
// give way.
func (c *catalogChange) checkRoom(more int) error {
	if limit := int(c.byID[c.tenant].account.Settings().GetMaxDisks()); limit > 0 && len(c.disks[c.tenant])+more > limit {
		return errs.New(ErrTooLarge, "the tenant may have at most %d disks, and has %d", limit, len(c.disks[c.tenant]))
	}
	return nil
}
