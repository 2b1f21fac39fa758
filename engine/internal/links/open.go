package links

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/errs"
)

// The default and the least of Options.Refresh.
const (
	DefaultRefresh = 5 * time.Second
	MinRefresh     = 100 * time.Millisecond
)

// Options name the bucket of a linked disk.
type Options struct {
	URL string
	// Refresh is how long a change in the bucket may take to show.
	Refresh time.Duration
	// ReadOnly never writes the bucket. It is implied if the credentials may not.
	ReadOnly bool
}

// Bucket is a linked bucket that is to be opened.
type Bucket struct {
	URL string
	// CredentialsFile is the tenant's. With none, the server's own credentials apply.
	CredentialsFile string
	// Anonymous is set if the URL asks for no credentials, and the server's own settings must not apply either.
	Anonymous bool
	// Public is set if the URL must lead to a provider's own servers, since no administrator chose it.
	Public bool
	// TenantBucketURL is that of the tenant's own store, if it has one. A link must keep clear of it.
	TenantBucketURL string
}

// Name returns a bucket's URL without its query. It names the link's catalog entry.
func Name(url string) string {
	name, _, _ := strings.Cut(url, "?")
	return name
}

func (t *Table) openBucket(tenant *auth.Tenant, settings *record.Link, public bool) (backends.Origin, error) {
	if t.OpenOrigin == nil {
		return nil, errs.New(errs.ErrInvalid, "this engine was opened without a way to reach linked buckets")
	}
	b := Bucket{URL: settings.GetUrl(), Public: public, TenantBucketURL: tenant.Settings().GetBucket().GetUrl()}
	if settings.GetServerCredentials() {
		return t.OpenOrigin(b)
	}
	b.CredentialsFile = tenant.LinkCredentialsFile()
	b.Anonymous = b.CredentialsFile == "" && bucketspec.IsAnonymous(b.URL)
	if b.CredentialsFile == "" && !b.Anonymous {
		return nil, errs.New(errs.ErrDenied,
			"the tenant has no credentials for linked buckets; an administrator can give it some")
	}
	return t.OpenOrigin(b)
}

// Probe returns the settings of a new link, once its bucket has proved to be there. It leaves the owner unset.
func (t *Table) Probe(ctx context.Context, caller *auth.Caller, opts Options) (*record.Link, error) {
	if err := caller.Require(ctx, auth.MayManage); err != nil {
		return nil, err
	}
	if t.ReadOnly {
		return nil, store.ErrReadOnlyServer
	}
	settings := &record.Link{
		Url: strings.TrimSpace(opts.URL), RefreshNanos: int64(cmp.Or(opts.Refresh, DefaultRefresh)),
		ReadOnly:          opts.ReadOnly || bucketspec.IsAnonymous(opts.URL),
		ServerCredentials: caller.Admin() && caller.Tenant().LinkCredentialsFile() == "",
	}
	if settings.GetRefreshNanos() < int64(MinRefresh) {
		return nil, errs.New(errs.ErrInvalid, "the refresh time must be at least %v", MinRefresh)
	}
	bucket, err := t.openBucket(caller.Tenant(), settings, !caller.Admin())
	if errors.Is(err, errs.ErrDenied) {
		return nil, err
	}
	if err != nil {
		return nil, errs.New(errs.ErrInvalid, "%w", err)
	}
	defer bucket.Close()

	ctx, cancel := context.WithTimeoutCause(ctx, store.StartTimeout, errors.New("the bucket does not answer"))
	defer cancel()
	page, err := bucket.Browse(ctx, backends.Query{Limit: 1})
	settings.WasEmpty = err == nil && len(page.Entries) == 0 && page.Next == ""
	if settings.GetWasEmpty() && t.namesObject(ctx, caller, settings) {
		folder, _ := bucketspec.Parent(settings.GetUrl())
		return nil, errs.New(errs.ErrInvalid, "%s is one object, and a disk shows a folder; use %s",
			Name(settings.GetUrl()), Name(folder))
	}
	if err == nil && !settings.GetReadOnly() {
		err = backends.Probe(ctx, bucket)
		if errors.Is(err, backends.ErrDenied) || errors.Is(err, backends.ErrUnsupported) {
			settings.ReadOnly, err = true, nil
		}
	}
	if err != nil {
		return nil, errs.New(errs.ErrBucket, "%s: %w", Name(settings.GetUrl()), cmp.Or(context.Cause(ctx), err))
	}
	return settings, nil
}

// namesObject reports whether a link's URL is known to be that of an object.
func (t *Table) namesObject(ctx context.Context, caller *auth.Caller, settings *record.Link) bool {
	folder, name := bucketspec.Parent(settings.GetUrl())
	if name == "" {
		return false
	}
	above := &record.Link{Url: folder, ServerCredentials: settings.GetServerCredentials()}
	bucket, err := t.openBucket(caller.Tenant(), above, !caller.Admin())
	if err != nil {
		return false
	}
	defer bucket.Close()
	_, err = bucket.Describe(ctx, name)
	return err == nil
}
