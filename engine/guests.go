package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/internal/errs"
)

// Guest is an administrator whose token is in another store, which vouches for it. It may do what the operator may.
type Guest struct {
	// SecretKey goes with the guest's S3 access key, if that is what was shown.
	SecretKey string
	// Ended must end, with the reason, once the other store no longer vouches for the guest, and when this engine does.
	Ended context.Context
}

// Admitter checks a token's secret, or its S3 access key, with the store that has the token.
type Admitter func(credential string, isKey bool, from string) (Guest, error)

// AdmitGuests has Authenticate and AuthenticateKey pass any token that this store lacks to admit.
func (e *Engine) AdmitGuests(admit Admitter) { e.admit.Store(&admit) }

// admitterFor returns nil if a credential is for this store to judge.
func (e *Engine) admitterFor(credential string) Admitter {
	admit := e.admit.Load()
	if admit == nil || credential == "" || e.WhereIsToken(credential).Tenant != "" {
		return nil
	}
	return *admit
}

// authenticateGuest is AuthenticateKey for a guest, or Authenticate if signed is nil.
func (e *Engine) authenticateGuest(
	admit Admitter, credential, from string, signed func(secretKey string) bool,
) (*auth.Caller, error) {
	guest, err := admit(credential, signed != nil, from)
	if err == nil && signed != nil && !signed(guest.SecretKey) {
		err = errs.New(ErrBadToken, "the token is wrong, or was revoked")
	}
	if err != nil {
		return e.catalog.Registry.Refuse(from, err)
	}
	caller := e.caller.AsGuest(auth.TokenID(credential), guest.Ended).At(from)
	return caller, caller.Check(context.Background())
}

// From returns the same Access for requests that come from somewhere else, which is for the log.
func (a *Access) From(from string) *Access {
	if from == a.caller.From() {
		return a
	}
	return &Access{engine: a.engine, caller: a.caller.At(from)}
}
