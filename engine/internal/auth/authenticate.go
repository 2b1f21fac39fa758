package auth

import (
	"context"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Authenticate checks a token's secret. From says where the request came from, such as an address.
//
// It returns a Caller even with an error, so that the refusal can be logged. That Caller may do nothing.
func (r *Registry) Authenticate(secret, from string) (*Caller, error) {
	secret = strings.TrimSpace(secret)
	return r.authenticate(TokenID(secret), from, func(stored *record.Entry) bool {
		return matchesHash(secret, stored.GetToken().GetHash())
	})
}

// AuthenticateKey is Authenticate for a token's KeyPair. Signed is given the secret key that goes with the access key,
// and reports whether the request proves that its sender has that key.
func (r *Registry) AuthenticateKey(accessKey, from string, signed func(secretKey string) bool) (*Caller, error) {
	return r.authenticate(TokenID(accessKey), from, func(stored *record.Entry) bool {
		secretKey, ok := secretKeyFor(stored, accessKey)
		return ok && signed(secretKey)
	})
}

func (r *Registry) authenticate(id, from string, proves func(stored *record.Entry) bool) (*Caller, error) {
	if id == "" {
		return r.Refuse(from, errs.New(errs.ErrBadToken, "this needs a token"))
	}
	r.mu.RLock()
	t := r.tokensByName[id]
	r.mu.RUnlock()
	if t == nil || !proves(t.info) {
		return r.Refuse(from, errs.New(errs.ErrBadToken, "the token is wrong, or was revoked"))
	}
	caller := &Caller{registry: r, tenant: t.tenant, token: t.info, ended: t.ended, own: t.ended, from: from}
	return caller, caller.Check(context.Background())
}

// Refuse returns a Caller that may do nothing, with the reason.
func (r *Registry) Refuse(from string, reason error) (*Caller, error) {
	ended, end := context.WithCancelCause(context.Background())
	end(reason)
	return &Caller{registry: r, ended: ended, from: from}, reason
}

// Operator returns the Caller for whoever opened the engine, and for the engine's own work in a tenant.
func (r *Registry) Operator(tenant *Tenant) *Caller {
	life := r.Store.Lifetime()
	return &Caller{registry: r, tenant: tenant, operator: true, ended: tenant.visit(life), own: life}
}
