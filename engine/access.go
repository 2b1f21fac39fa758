package engine

import (
	"cmp"
	"context"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Access is what one caller may do in one tenant. Everything that names a disk goes through one, so
// this file holds the only check of who may do what. An Engine is itself the operator's Access to the
// default tenant.
type Access struct {
	e          *Engine
	tenant     uint64
	tenantName string
	account    *account
	token      *record.Entry   // nil for the operator
	ended      context.Context // cancelled, with the reason, when it can no longer be used
	from       string
}

// Authenticate returns what a token allows, or ErrBadToken. The log says that its requests came from
// the given place, such as an address.
func (e *Engine) Authenticate(token, from string) (*Access, error) {
	token = strings.TrimSpace(token)
	return e.authenticate(tokenID(token), from, func(stored *record.Entry) bool {
		return matchesHash(token, stored.GetToken().GetHash())
	})
}

// AuthenticateKey is Authenticate for a token's KeyPair. Signed is given the secret key that goes with an
// access key, if there is one, and reports whether the request proves that it has it.
func (e *Engine) AuthenticateKey(accessKey, from string, signed func(secretKey string) bool) (*Access, error) {
	return e.authenticate(tokenID(accessKey), from, func(stored *record.Entry) bool {
		secret, ok := secretKeyFor(stored, accessKey)
		return ok && signed(secret)
	})
}

func (e *Engine) authenticate(id, from string, proves func(stored *record.Entry) bool) (_ *Access, err error) {
	a := &Access{e: e, from: from}
	defer a.auditRead(&err, "authenticate", "")
	if id == "" {
		return nil, errs.New(ErrBadToken, "this needs a token")
	}
	var stored *record.Entry
	var life *tokenLife
	e.mu.RLock()
	t := e.catalog.tokens[id]
	if t != nil {
		stored, life = t.info.Load(), t.life // A reissue replaces both.
	}
	e.mu.RUnlock()
	if t == nil || !proves(stored) {
		return nil, errs.New(ErrBadToken, "the token is wrong, or was revoked")
	}
	a.token, a.ended, a.tenant = stored, life.ended, stored.GetTenant()
	a.account, a.tenantName = t.account, t.account.tenant.info.Load().GetName()
	if err := a.valid(context.Background()); err != nil {
		return nil, err
	}
	return a, nil
}

// In returns the same caller's Access to a tenant. Only an administrator may name another than its
// own. An empty name changes nothing.
func (a *Access) In(tenant string) (_ *Access, err error) {
	if tenant == "" || tenant == a.tenantName {
		return a, nil
	}
	defer a.auditRead(&err, "enter tenant", tenant)
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	t, err := a.findTenant(context.Background(), tenant)
	if err != nil {
		return nil, err
	}
	in := *a
	in.tenant, in.tenantName, in.account = t.id(), tenant, t.account
	return &in, nil
}

// Tenant is the tenant's name.
func (a *Access) Tenant() string { return a.tenantName }

// Admin reports whether the caller may do anything.
func (a *Access) Admin() bool { return a.token == nil || a.token.GetToken().GetAdmin() }

// Limited reports whether the token covers less than its tenant.
func (a *Access) Limited() bool { return a.token.GetToken().GetTarget() != 0 }

// ReadOnly reports whether every change is refused, by the token or by the engine.
func (a *Access) ReadOnly() bool { return a.e.opts.ReadOnly || a.rights() == mayRead }

// OnEnd calls f in its own goroutine when the token expires or is revoked, or the engine closes, unless
// stop is called first. A surface uses it to end connections.
func (a *Access) OnEnd(f func()) (stop func() bool) { return context.AfterFunc(a.ended, f) }

// Err is nil until then, and says why afterwards.
func (a *Access) Err() error { return causeOf(a.ended) }

// Administer runs work outside the engine that only an administrator may ask for, and logs it.
func (a *Access) Administer(ctx context.Context, action, target string, work func() error) (err error) {
	defer a.audit(&err, action, target)
	if err := a.require(ctx, mayAdminister); err != nil {
		return err
	}
	return work()
}

// A right is something that a caller may have. Each includes those before it.
type right int

const (
	mayRead       right = iota
	mayWrite            // what it covers
	mayManage           // every disk of the tenant
	mayAdminister       // every tenant, and the server
)

func (a *Access) rights() right {
	switch t := a.token.GetToken(); {
	case a.Admin():
		return mayAdminister
	case t.GetReadOnly():
		return mayRead
	case t.GetTarget() != 0:
		return mayWrite
	}
	return mayManage
}

func (a *Access) valid(ctx context.Context) error {
	if expires := a.token.GetToken().GetExpiresUnixNano(); expires != 0 && expires <= a.e.opts.now().UnixNano() {
		return errExpired // its timer stands still while the host sleeps
	}
	return cmp.Or(causeOf(a.ended), ctx.Err())
}

func (a *Access) require(ctx context.Context, want right) error {
	switch err, has := a.valid(ctx), a.rights(); {
	case err != nil || has >= want:
		return err
	case want == mayAdminister:
		return errs.New(ErrDenied, "only an administrator may do that")
	case has == mayRead:
		return errs.New(ErrDenied, "the token is read-only")
	}
	return errLimited
}

var errLimited = errs.New(ErrDenied, "that needs a token for the whole tenant")

// requireWholeTenant is for a read that no disk's token may make.
func (a *Access) requireWholeTenant(ctx context.Context) error {
	if err := a.valid(ctx); err != nil || !a.Limited() {
		return err
	}
	return errLimited
}

// covers reports whether the caller may see a disk or a checkpoint. It goes by ids, since a name may be
// used again. It needs Engine.mu, as do the rest of these.
func (a *Access) covers(d *entry) bool {
	info, target := d.info.Load(), a.e.catalog.targetOf(a.token)
	isTarget := target != 0 && (info.GetId() == target || info.GetDisk() == target)
	return info.GetTenant() == a.tenant && (!a.Limited() || isTarget || a.made(d))
}

// made reports whether the token made the branch that an entry is, or is a checkpoint of.
func (a *Access) made(d *entry) bool {
	return a.token != nil && cmp.Or(a.e.catalog.byID[d.info.Load().GetDisk()], d).info.Load().GetMadeBy() == a.token.GetId()
}

// find returns a disk or a checkpoint. It tells a token for less than the tenant nothing about other names.
func (a *Access) find(ctx context.Context, ref Ref, want right) (*entry, error) {
	if err := a.require(ctx, want); err != nil {
		return nil, err
	}
	d, err := a.e.catalog.find(a.tenant, ref)
	nearest := cmp.Or(d, a.e.catalog.disks[a.tenant][ref.Disk])
	if a.Limited() && (nearest == nil || !a.covers(nearest)) {
		return nil, errs.New(ErrDenied, "the token does not cover %.130s", ref)
	}
	if nearest == nil && a.e.catalog.keepsDeletedDisk(a.tenant, ref.Disk) {
		return nil, errs.New(ErrNotFound,
			"there is no disk %q; it was removed or has expired, and \"coppice restore %s\" brings it back", ref.Disk, ref.Disk)
	}
	return d, err
}

// lookUp is find for a caller that does not hold Engine.mu.
func (a *Access) lookUp(ctx context.Context, ref Ref, want right) (*entry, error) {
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	return a.find(ctx, ref, want)
}

// findToRemove keeps a token from removing the very thing that it was given, or an image.
func (a *Access) findToRemove(ctx context.Context, ref Ref) (*entry, error) {
	d, err := a.find(ctx, ref, mayWrite)
	if err != nil || a.Admin() {
		return d, err
	} else if d.id() == a.token.GetToken().GetTarget() {
		return nil, a.require(ctx, mayManage)
	}
	for _, image := range a.e.catalog.images {
		if image == d || image.info.Load().GetDisk() == d.id() {
			return nil, errs.New(ErrDenied, "%s is an image, which only an administrator may remove", a.e.catalog.refOf(image.id()))
		}
	}
	return d, nil
}

// findToBranch returns the source of a branch.
func (a *Access) findToBranch(ctx context.Context, ref Ref) (*entry, error) {
	d, err := a.find(ctx, ref, mayWrite)
	if err == nil && a.rights() < mayManage && !a.token.GetToken().GetBranches() {
		err = errs.New(ErrDenied, "the token may not make branches")
	}
	return d, err
}

func (a *Access) findTenant(ctx context.Context, name string) (*entry, error) {
	if err := a.require(ctx, mayAdminister); err != nil {
		return nil, err
	} else if t := a.e.catalog.tenants[name]; t != nil {
		return t, nil
	}
	return nil, errs.New(ErrNotFound, "there is no tenant %.80q", name)
}

// refOf names an entry, if it exists and the caller may see it.
func (a *Access) refOf(id uint64) Ref {
	if d := a.e.catalog.byID[id]; d == nil || !a.covers(d) {
		return Ref{}
	}
	return a.e.catalog.refOf(id)
}
