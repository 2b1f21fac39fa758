package catalog

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file describes and removes tenants and tokens. All of it needs the catalog locked.

// Tenant describes a tenant, which has disk names and tokens of its own.
type Tenant struct {
	Name  string
	Disks int
	// MaxDisks and Quota are zero for no limit.
	MaxDisks int
	Quota    int64
	// Used is what its disks and checkpoints store, before compression. Shared data counts once, and the data of images
	// not at all. What was just overwritten or deleted counts for a few seconds more.
	Used int64
	// Bucket is zero if the tenant shares the server's.
	Bucket TenantBucket
	// ServerBucketFallback is set if its data may wait in the server's bucket while its own is behind.
	ServerBucketFallback bool
	// Waiting is how much of its data waits on the server's own disk instead.
	Waiting int64
	// LinkCredentialsFile has the credentials for its linked disks, if those are not its bucket's.
	LinkCredentialsFile string
	// Regions are those of a fleet that it may be in. None is any.
	Regions []string
	// Fault is why its own bucket is not taking writes, or is not being cleaned.
	Fault error
}

// TenantBucket is a bucket of a tenant's own. It names the files with its secrets, which the engine never stores.
type TenantBucket struct {
	URL string
	// These are paths on the server's host, and may be empty.
	CredentialsFile, KeyFile, OldKeyFile string
}

// TenantBucketOf converts a tenant's settings.
func TenantBucketOf(b *record.Bucket) TenantBucket {
	return TenantBucket{
		URL: b.GetUrl(), CredentialsFile: b.GetCredentialsFile(),
		KeyFile: b.GetKeyFile(), OldKeyFile: b.GetOldKeyFile(),
	}
}

// DescribeTenant describes one.
func (c *Catalog) DescribeTenant(t *auth.Tenant) Tenant {
	s := t.Settings()
	return Tenant{
		Name: t.Name(), Disks: len(c.disks(t.ID())),
		MaxDisks: int(s.GetMaxDisks()), Quota: s.GetQuota(), Used: t.Used(),
		Bucket: TenantBucketOf(s.GetBucket()), LinkCredentialsFile: s.GetLinkCredentialsFile(), Fault: t.Bucket.Fault(),
		ServerBucketFallback: s.GetServerBucketFallback(), Waiting: t.WaitingBytes(), Regions: s.GetRegions(),
	}
}

// noteSharing records that a tenant has been given another's tree, which only a branch of an image does.
func (c *Catalog) noteSharing(t *auth.Tenant) error {
	if !t.Settings().GetSelfContained() {
		return nil
	}
	info := proto.CloneOf(t.Info())
	info.Settings.SelfContained = false
	c.Volumes.MarkChanged(t.ID())
	return c.Registry.Set(info)
}

// RemoveTenant has the op purge a tenant with all of its entries. Without force, it refuses a tenant that has disks. A
// tenant with its own bucket stays, with no name, until the store has erased that bucket.
func (ch *Change) RemoveTenant(t *auth.Tenant, force bool) error {
	c := ch.catalog
	if t.ID() == record.DefaultTenant {
		return errs.New(errs.ErrInvalid, "the tenant %q always exists", t.Name())
	}
	for name := range c.disks(t.ID()) {
		if !force {
			return errs.New(errs.ErrWouldLose, "tenant %q still has disks, such as %q", t.Name(), name)
		}
	}
	for _, e := range c.entries {
		if e.Tenant() == t && !e.IsCheckpoint() {
			if err := ch.Remove(e, RemoveOptions{Force: true, Purge: true}); err != nil {
				return err
			}
		}
	}
	ch.DropTokens(func(token *record.Entry) bool { return token.GetTenant() == t.ID() })
	if t.Bucket == nil {
		ch.Drop(t.ID())
		return nil
	}
	info := proto.CloneOf(t.Info())
	info.Settings.Leaving = true
	ch.Put(info)
	return nil
}

// Token describes a token.
type Token struct {
	ID, Tenant string
	// Limited is set if the token covers less than the tenant. Ref is then what it covers, or zero once that has been
	// removed.
	Limited                   bool
	Ref                       vfs.Ref
	Branches, ReadOnly, Admin bool
	// Expires is zero for never.
	Created, Expires time.Time
}

// DescribeToken describes one.
func (c *Catalog) DescribeToken(info *record.Entry) Token {
	grant := info.GetToken()
	return Token{
		ID: info.GetName(), Tenant: c.Registry.Tenant(info.GetTenant()).Name(),
		Limited: grant.GetTarget() != 0, Ref: c.RefOf(c.targetOf(info)),
		Branches: grant.GetBranches(), ReadOnly: grant.GetReadOnly(), Admin: grant.GetAdmin(),
		Created: time.Unix(0, info.GetCreatedUnixNano()), Expires: record.Time(grant.GetExpiresUnixNano()),
	}
}

// Tokens describes the tokens of the caller's tenant that the caller manages, oldest first.
func (c *Catalog) Tokens(caller *auth.Caller) (tokens []Token) {
	for _, info := range slices.Collect(c.Registry.Tokens()) {
		if info.GetTenant() == caller.Tenant().ID() && caller.Manages(info) {
			tokens = append(tokens, c.DescribeToken(info))
		}
	}
	slices.SortFunc(tokens, func(a, b Token) int { return a.Created.Compare(b.Created) })
	return tokens
}

// DropTokens has the op remove the tokens that match.
func (ch *Change) DropTokens(match func(*record.Entry) bool) {
	for token := range ch.catalog.Registry.Tokens() {
		if match(token) {
			ch.Drop(token.GetId())
		}
	}
}

// SweepTokens is called for each new token, and now and then has the op remove the expired ones. The more tokens there
// are, the less often it looks, so each new token costs the same.
func (ch *Change) SweepTokens() {
	const lookedAtForEachNew = 256
	c := ch.catalog
	c.tokensMade++
	if c.tokensMade*lookedAtForEachNew < c.Registry.Len()-len(c.namespaces) {
		return
	}
	c.tokensMade = 0
	ch.DropTokens(func(token *record.Entry) bool {
		expires := token.GetToken().GetExpiresUnixNano()
		return expires != 0 && expires < ch.Now
	})
}
