package auth

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Caller is the operator or the holder of a token, acting in one tenant. It never changes.
type Caller struct {
	registry *Registry
	tenant   *Tenant
	operator bool
	token    *record.Entry   // nil for the operator
	own      context.Context // cancelled, with the reason, when the token ends or the engine closes
	ended    context.Context // cancelled then too, and when the tenant is sealed
	from     string
	guest    string // the id of a token in another store, whose holder has the operator's rights
}

// Right is something that a caller may do. Each right includes those before it.
type Right int

const (
	// MayRead is for the disks and checkpoints that the token covers.
	MayRead Right = iota
	// MayWrite is for the disks that the token covers.
	MayWrite
	// MayManage is for every disk of the tenant.
	MayManage
	// MayAdminister is for every tenant, and the server.
	MayAdminister
)

var errLimited = errs.New(errs.ErrDenied, "that needs a token for the whole tenant")

// Require returns an error unless the caller's token is still valid and gives it a right.
func (c *Caller) Require(ctx context.Context, want Right) error {
	if err := c.Check(ctx); err != nil {
		return err
	}
	switch {
	case c.Has(want):
		return nil
	case want == MayAdminister:
		return errs.New(errs.ErrDenied, "only an administrator may do that")
	case !c.Has(MayWrite):
		return errs.New(errs.ErrDenied, "the token is read-only")
	}
	return errLimited
}

// RequireWholeTenant guards a read that a token for one disk may not make.
func (c *Caller) RequireWholeTenant(ctx context.Context) error {
	if err := c.Check(ctx); err != nil {
		return err
	}
	if c.Limited() {
		return errLimited
	}
	return nil
}

// Check returns an error once the caller's token has ended, the engine has closed, or ctx is done.
func (c *Caller) Check(ctx context.Context) error {
	// The token's timer is not enough, since it stands still while the host sleeps.
	if expires := c.Grant().GetExpiresUnixNano(); expires != 0 && expires <= c.registry.Now().UnixNano() {
		return errExpired
	}
	if err := lifetime.Cause(c.ended); err != nil {
		return err
	}
	return ctx.Err()
}

// Has reports whether the caller was given a right. Unlike Require, it does not check that the token is still valid.
func (c *Caller) Has(want Right) bool {
	switch {
	case c.Admin():
		return true
	case c.token == nil:
		return false
	case c.Grant().GetReadOnly():
		return want <= MayRead
	case c.Limited():
		return want <= MayWrite
	}
	return want <= MayManage
}

// Admin reports whether the caller may do anything.
func (c *Caller) Admin() bool { return c.operator || c.Grant().GetAdmin() }

// Limited reports whether the token covers less than its tenant.
func (c *Caller) Limited() bool { return c.Grant().GetTarget() != 0 }

// Manages reports whether the caller may see and revoke a token.
func (c *Caller) Manages(token *record.Entry) bool {
	return c.Admin() || c.token != nil && token.GetMadeBy() == c.token.GetId()
}

// Tenant returns the tenant in which the caller acts. It is nil if the caller showed no known token.
func (c *Caller) Tenant() *Tenant { return c.tenant }

// Token returns the record of the caller's token, or nil for the operator.
func (c *Caller) Token() *record.Entry { return c.token }

// TokenID returns the public id of the caller's token, which for a guest is another store's, or "" for the operator.
func (c *Caller) TokenID() string { return cmp.Or(c.guest, c.token.GetName()) }

// AsGuest returns the operator of the default tenant as the holder of another store's token, until ended ends.
func (c *Caller) AsGuest(tokenID string, ended context.Context) *Caller {
	guest := *c
	guest.guest, guest.own, guest.ended = tokenID, ended, ended
	return &guest
}

// At returns the same caller, with its requests coming from somewhere else.
func (c *Caller) At(from string) *Caller {
	moved := *c
	moved.from = from
	return &moved
}

// Grant returns what the caller's token allows, or nil for the operator.
func (c *Caller) Grant() *record.Token { return c.token.GetToken() }

// Context is cancelled, with the reason, when the caller's token ends, its tenant moves or the engine closes.
func (c *Caller) Context() context.Context { return c.ended }

// From says where the caller's requests come from. It may be empty.
func (c *Caller) From() string { return c.from }

// In returns the same caller in another tenant, which only an administrator may enter.
func (c *Caller) In(tenant string) (*Caller, error) {
	t, err := c.registry.FindTenant(context.Background(), c, tenant)
	if err != nil {
		return nil, err
	}
	moved := *c
	moved.tenant, moved.ended = t, t.visit(c.own)
	return &moved, nil
}

// Identity tells callers apart.
type Identity struct {
	// Token is zero for the operator.
	Token uint64
	// Host is zero for the server's own machine.
	Host netip.Addr
}

// Identity returns the caller's token, and the host from which it was used.
func (c *Caller) Identity() Identity {
	id := Identity{Token: c.token.GetId()}
	if from, err := netip.ParseAddrPort(c.from); err == nil && !from.Addr().IsLoopback() {
		id.Host = from.Addr().Unmap()
	}
	return id
}
