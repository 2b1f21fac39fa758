package engine

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// DefaultTenant always exists.
const DefaultTenant = auth.DefaultTenant

type (
	// Tenant describes a tenant, which has disk names and tokens of its own: its Name, its Disks and MaxDisks, its
	// Quota and what it has Used, its Bucket, what is Waiting for that, and any Fault of it.
	Tenant = catalog.Tenant
	// TenantBucket is the URL of a tenant's own bucket, with the paths on the server of its CredentialsFile, KeyFile
	// and OldKeyFile. The engine never stores those secrets.
	TenantBucket = catalog.TenantBucket
	// OpenedBucket is a TenantBucket that is ready to use: its Bucket, Key and OldKey mean what those of Options do.
	// The engine closes it.
	OpenedBucket = store.OpenedBucket
)

// TenantOptions are the settings to give a tenant. A nil field is left alone.
type TenantOptions struct {
	MaxDisks            *int
	Quota               *int64
	LinkCredentialsFile *string
	// These are the parts of its TenantBucket. Only a new tenant can be given one. A later BucketURL is for a copy of
	// the same objects, and a later KeyFile makes the previous one the OldKeyFile.
	BucketURL, CredentialsFile, KeyFile, OldKeyFile *string
	// ServerBucketFallback lets its data wait in the server's bucket while its own is down or slow. Otherwise that data
	// waits in the journal, up to the tenant's share.
	ServerBucketFallback *bool
	// Regions are those of a fleet that it may be in. None is any. The engine only stores them.
	Regions *[]string
}

// applyTo returns a changed copy of a tenant's settings, which may be nil.
func (o TenantOptions) applyTo(before *record.Settings) (*record.Settings, error) {
	s := proto.CloneOf(cmp.Or(before, &record.Settings{}))
	if o.MaxDisks != nil {
		s.MaxDisks = int64(*o.MaxDisks)
	}
	setIfGiven(&s.Quota, o.Quota)
	setIfGiven(&s.LinkCredentialsFile, o.LinkCredentialsFile)
	setIfGiven(&s.ServerBucketFallback, o.ServerBucketFallback)
	setIfGiven(&s.Regions, o.Regions)
	if s.GetServerBucketFallback() && s.GetBucket() == nil && o.BucketURL == nil {
		return nil, errs.New(ErrInvalid, "only a tenant with a bucket of its own can fall back on the server's")
	}
	if s.GetMaxDisks() < 0 || s.GetQuota() < 0 {
		return nil, errs.New(ErrInvalid, "a limit is more than zero, or zero for none")
	}
	if !o.changesBucket() {
		return s, nil
	}
	s.Bucket = cmp.Or(s.GetBucket(), &record.Bucket{})
	b := s.GetBucket()
	if o.KeyFile != nil && *o.KeyFile != b.GetKeyFile() {
		b.OldKeyFile = b.GetKeyFile()
	}
	setIfGiven(&b.Url, o.BucketURL)
	setIfGiven(&b.CredentialsFile, o.CredentialsFile)
	setIfGiven(&b.KeyFile, o.KeyFile)
	setIfGiven(&b.OldKeyFile, o.OldKeyFile)
	if b.GetUrl() == "" {
		return nil, errs.New(ErrInvalid, "a tenant's own key and credentials go with the URL of a bucket of its own")
	}
	return s, nil
}

func setIfGiven[T any](setting, given *T) {
	if given != nil {
		*setting = *given
	}
}

func (o TenantOptions) changesBucket() bool {
	return cmp.Or(o.BucketURL, o.CredentialsFile, o.KeyFile, o.OldKeyFile) != nil
}

// CreateTenant makes a tenant. A bucket of its own must be empty, and is tried first.
func (a *Access) CreateTenant(ctx context.Context, name string, opts TenantOptions) (_ Tenant, err error) {
	defer a.audit(&err, "create tenant", name)
	if err := a.caller.Require(ctx, auth.MayAdminister); err != nil {
		return Tenant{}, err
	}
	if err := CheckName(name); err != nil {
		return Tenant{}, err
	}
	settings, err := opts.applyTo(nil)
	if err != nil {
		return Tenant{}, err
	}
	if settings.GetBucket() != nil {
		if err := a.engine.store.TryBucket(ctx, nil, settings.GetBucket()); err != nil {
			return Tenant{}, err
		}
		settings.SelfContained = a.engine.store.Format() >= store.WaitingFormat // Release 1 would never clear it.
	}
	var tenant *auth.Tenant
	registry := a.engine.catalog.Registry
	request := catalog.Request{Right: auth.MayAdminister, Priority: journal.UserData}
	err = a.change(ctx, request, func(ch *catalog.Change) error {
		if registry.TenantNamed(name) != nil {
			return errs.New(ErrExists, "tenant %q already exists", name)
		}
		info := ch.Add(name, &record.Entry{Kind: record.Kind_KIND_TENANT})
		info.Tenant, info.Settings = 0, settings
		ch.After = func() { tenant = registry.Tenant(info.GetId()) }
		return nil
	})
	if err != nil {
		return Tenant{}, err
	}
	return a.engine.connectAndDescribe(ctx, tenant, opts), nil
}

// SetTenant changes a tenant's settings. A limit below what the tenant has only refuses more. A new LinkCredentialsFile
// withdraws the old one, so it waits for the bucket as RevokeToken does.
func (a *Access) SetTenant(ctx context.Context, name string, opts TenantOptions) (_ Tenant, err error) {
	if opts.LinkCredentialsFile != nil {
		defer a.confirmWithdrawal(ctx, &err, "the tenant has its new settings")
	}
	defer a.audit(&err, "set tenant", name)
	tenant, err := a.engine.catalog.Registry.FindTenant(ctx, a.caller, name)
	if err != nil {
		return Tenant{}, err
	}
	if opts.changesBucket() && tenant.Bucket == nil {
		return Tenant{}, errs.New(ErrInvalid,
			"only a new tenant can be given a bucket of its own, and %q shares the server's", name)
	}
	before := tenant.Info()
	next := proto.CloneOf(before)
	next.Settings, err = opts.applyTo(before.GetSettings())
	if err != nil {
		return Tenant{}, err
	}
	if opts.changesBucket() {
		if err := a.engine.store.TryBucket(ctx, tenant.Bucket, next.GetSettings().GetBucket()); err != nil {
			return Tenant{}, err
		}
	}
	request := catalog.Request{Right: auth.MayAdminister, Priority: journal.Metadata}
	err = a.change(ctx, request, func(ch *catalog.Change) error {
		if tenant.Removed() || tenant.Info() != before {
			return errs.New(ErrBusy, "tenant %q was just changed by somebody else; try again", name)
		}
		ch.Put(next)
		return nil
	})
	if err != nil {
		return Tenant{}, err
	}
	return a.engine.connectAndDescribe(ctx, tenant, opts), nil
}

// connectAndDescribe describes a tenant that was just given settings, once its bucket has been claimed with them.
func (e *Engine) connectAndDescribe(ctx context.Context, tenant *auth.Tenant, opts TenantOptions) Tenant {
	if opts.changesBucket() {
		tenant.Bucket.Reconnect(ctx)
	}
	e.catalog.RLock()
	defer e.catalog.RUnlock()
	return e.catalog.DescribeTenant(tenant)
}

// RemoveTenant deletes a tenant and its tokens. With Force it deletes its disks too, even open ones. Cleaning then
// takes every byte of the tenant's out of the server's bucket, or erases its own. It waits for the bucket as
// RevokeToken does.
func (a *Access) RemoveTenant(ctx context.Context, name string, opts RemoveOptions) (err error) {
	defer a.confirmWithdrawal(ctx, &err, "the tenant is removed")
	defer a.audit(&err, "remove tenant", name)
	request := catalog.Request{Right: auth.MayAdminister, Priority: journal.Freeing}
	return a.change(ctx, request, func(ch *catalog.Change) error {
		tenant, err := a.engine.catalog.Registry.FindTenant(ctx, a.caller, name)
		if err != nil {
			return err
		}
		return ch.RemoveTenant(tenant, opts.Force)
	})
}

// DescribeTenant describes one tenant.
func (a *Access) DescribeTenant(ctx context.Context, name string) (_ Tenant, err error) {
	defer a.auditAnswer(&err, "describe tenant", name)
	c := a.engine.catalog
	c.RLock()
	defer c.RUnlock()
	tenant, err := c.Registry.FindTenant(ctx, a.caller, name)
	if err != nil {
		return Tenant{}, err
	}
	return c.DescribeTenant(tenant), nil
}

// Tenants lists every tenant, in order of name.
func (a *Access) Tenants(ctx context.Context) (tenants []Tenant, err error) {
	defer a.auditAnswer(&err, "list tenants", "")
	if err := a.caller.Require(ctx, auth.MayAdminister); err != nil {
		return nil, err
	}
	c := a.engine.catalog
	c.RLock()
	defer c.RUnlock()
	for _, tenant := range c.Registry.Tenants() {
		tenants = append(tenants, c.DescribeTenant(tenant))
	}
	return tenants, nil
}
