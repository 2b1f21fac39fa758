package engine

import (
	"context"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
)

// Access is what one caller may do in one tenant. Everything that names a disk goes through an Access, and each of its
// methods checks the caller's rights. An Engine is itself the operator's Access to the default tenant.
type Access struct {
	engine *Engine
	caller *auth.Caller
}

// Authenticate returns what a token allows, or ErrBadToken. From says where the caller's requests come from, such as an
// address, and is for the log.
func (e *Engine) Authenticate(token, from string) (*Access, error) {
	if admit := e.admitterFor(token); admit != nil {
		return e.accessFor(e.authenticateGuest(admit, strings.TrimSpace(token), from, nil))
	}
	return e.accessFor(e.catalog.Registry.Authenticate(token, from))
}

// AuthenticateKey is Authenticate for a token's KeyPair. Signed is given the secret key that goes with the access key,
// if there is one, and reports whether the request proves that its sender has that key.
func (e *Engine) AuthenticateKey(accessKey, from string, signed func(secretKey string) bool) (*Access, error) {
	if admit := e.admitterFor(accessKey); admit != nil {
		return e.accessFor(e.authenticateGuest(admit, accessKey, from, signed))
	}
	return e.accessFor(e.catalog.Registry.AuthenticateKey(accessKey, from, signed))
}

func (e *Engine) accessFor(caller *auth.Caller, err error) (*Access, error) {
	a := &Access{engine: e, caller: caller}
	if err != nil {
		a.auditRefusal(&err, "authenticate", "")
		return nil, err
	}
	return a, nil
}

// In returns the same caller's Access to a tenant. Only an administrator may name another tenant than its own. An empty
// name changes nothing.
func (a *Access) In(tenant string) (_ *Access, err error) {
	if tenant == "" || tenant == a.Tenant() {
		return a, nil
	}
	defer a.auditRefusal(&err, "enter tenant", tenant)
	caller, err := a.caller.In(tenant)
	if err != nil {
		return nil, err
	}
	return &Access{engine: a.engine, caller: caller}, nil
}

// Tenant returns the name of the tenant.
func (a *Access) Tenant() string { return a.caller.Tenant().Name() }

// Admin reports whether the caller may do anything.
func (a *Access) Admin() bool { return a.caller.Admin() }

// Limited reports whether the token covers less than its tenant.
func (a *Access) Limited() bool { return a.caller.Limited() }

// ReadOnly reports whether every change is refused, by the token or by the engine.
func (a *Access) ReadOnly() bool { return a.engine.opts.ReadOnly || !a.caller.Has(auth.MayWrite) }

// HasBucket reports whether the tenant's data goes anywhere but the folder in the data directory.
func (a *Access) HasBucket() bool { return a.caller.Tenant().HasBucket() }

// OnEnd calls f in its own goroutine when the token expires or is revoked, or the engine closes, unless stop is called
// first. A surface uses it to end connections.
func (a *Access) OnEnd(f func()) (stop func() bool) { return context.AfterFunc(a.caller.Context(), f) }

// Err is nil until then, and says why afterwards.
func (a *Access) Err() error { return lifetime.Cause(a.caller.Context()) }

// Confirm returns once this engine is known to have led its cluster, if it has one, at some moment since the call.
func (a *Access) Confirm() error { return a.engine.store.Confirm() }

// Administer runs work outside the engine that only an administrator may ask for, and logs it.
func (a *Access) Administer(ctx context.Context, action, target string, work func() error) (err error) {
	defer a.audit(&err, action, target)
	if err := a.caller.Require(ctx, auth.MayAdminister); err != nil {
		return err
	}
	return work()
}

// Receipt is what a request made or changed, as that is now: its Disks, its Checkpoint, the Target of a rollback, its
// Tenant or its Token. It lacks whatever has been removed since.
type Receipt = catalog.Receipt

// Once runs a request that makes at most one change to the catalog, with the context that it is given. If this caller
// has made that change under the same id, even before a restart, Once returns a Receipt instead. A request that failed
// leaves no receipt.
//
// A tenant's last 1,024 ids are remembered for an hour, so age says how long ago the request was first sent. If ids
// that are as recent have been forgotten, the change fails with ErrStale.
func (a *Access) Once(
	ctx context.Context, id string, age time.Duration, request func(context.Context) error,
) (*Receipt, error) {
	return a.engine.catalog.Once(ctx, a.caller, id, age, request)
}

// lookUp returns a disk or a checkpoint to which the caller has a right.
func (a *Access) lookUp(ctx context.Context, ref Ref, want auth.Right) (*catalog.Entry, error) {
	return a.engine.catalog.LookUp(ctx, a.caller, ref, want)
}

// change makes one change to the catalog as the caller.
func (a *Access) change(ctx context.Context, r catalog.Request, build func(*catalog.Change) error) error {
	return a.engine.catalog.Change(ctx, a.caller, r, build)
}
