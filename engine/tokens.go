package engine

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Token describes a token: its ID and Tenant, whether it is Limited to a Ref, whether it allows Branches or is ReadOnly
// or an Admin's, and when it was Created and Expires.
type Token = catalog.Token

// TokenOptions describe a new token. The zero value covers the whole tenant, for ever.
type TokenOptions struct {
	// Ref limits the token to one disk with its checkpoints, or to one checkpoint.
	Ref Ref
	// Branches lets a token with a Ref make branches, and covers those too.
	Branches bool
	ReadOnly bool
	// Admin covers every tenant and the server. It goes with no other option but TTL.
	Admin bool
	// TTL is how long the token lasts. Zero is for ever, or for as long as the token that makes it.
	TTL time.Duration
}

func (o TokenOptions) check(caller *auth.Caller) error {
	switch limited := o.Ref != (Ref{}); {
	case o.TTL < 0 || o.TTL > catalog.MaxTTL:
		return errs.New(ErrInvalid, "a token's time to live must not be negative, and is at most 100 years")
	case o.Admin && (limited || o.Branches || o.ReadOnly):
		return errs.New(ErrInvalid, "an administrator's token covers everything, so it takes no limit but a time")
	case o.Branches && (!limited || o.ReadOnly):
		return errs.New(ErrInvalid, "only a token that writes, for one disk or checkpoint, can be allowed branches")
	case !limited && !caller.Admin():
		return errs.New(ErrDenied, "only an administrator may make a token for more than one disk; name the disk")
	}
	return nil
}

// KeyPair returns a token in the form that S3 clients take. The pair works only there.
func KeyPair(token string) (accessKey, secret string) { return auth.KeyPair(token) }

// TokenID returns the public id in a token's secret or in its S3 access key. An id is returned as it is.
func TokenID(token string) string { return auth.TokenID(token) }

// changeToken has the priority of metadata, since it may take a token to get data out of a full store.
var changeToken = catalog.Request{Right: auth.MayManage, Priority: journal.Metadata}

// CreateToken returns a new token, and its secret, which cannot be had again. A token for a whole tenant may make
// tokens for one disk or checkpoint, and those end when it does.
func (a *Access) CreateToken(ctx context.Context, opts TokenOptions) (made Token, secret string, err error) {
	id, c := auth.NewTokenID(), a.engine.catalog
	defer a.audit(&err, "create token", id,
		"ref", opts.Ref, "branches", opts.Branches, "read_only", opts.ReadOnly, "admin", opts.Admin, "ttl", opts.TTL)
	err = a.change(ctx, changeToken, func(ch *catalog.Change) error {
		if err := opts.check(a.caller); err != nil {
			return err
		}
		grant := &record.Token{Branches: opts.Branches, ReadOnly: opts.ReadOnly, Admin: opts.Admin}
		secret = c.Registry.NewSecret(id, grant)
		if opts.TTL > 0 {
			grant.ExpiresUnixNano = ch.Now + int64(opts.TTL)
		}
		if opts.Ref != (Ref{}) {
			target, err := c.Find(ctx, a.caller, opts.Ref, auth.MayManage)
			if err != nil {
				return err
			}
			grant.Target = target.ID()
		}
		info := ch.Add(id, &record.Entry{Kind: record.Kind_KIND_TOKEN})
		info.Token = grant
		if opts.Admin {
			info.Tenant = record.DefaultTenant
		}
		if !a.Admin() {
			info.MadeBy = a.caller.Token().GetId()
			if last := a.caller.Grant().GetExpiresUnixNano(); last != 0 {
				grant.ExpiresUnixNano = min(last, cmp.Or(grant.GetExpiresUnixNano(), last))
			}
		}
		ch.SweepTokens()
		ch.After = func() { made = c.DescribeToken(info) }
		return nil
	})
	if err != nil {
		return Token{}, "", err
	}
	return made, secret, nil
}

// ReissueToken gives a token a new secret, for a caller that never received the first. The first stops working, and its
// sessions end. It waits for the bucket as RevokeToken does, and returns the new secret even if that wait fails.
func (a *Access) ReissueToken(ctx context.Context, id string) (secret string, err error) {
	defer a.confirmWithdrawal(ctx, &err, "the token's old secret is revoked")
	defer a.audit(&err, "reissue token", id)
	err = a.change(ctx, changeToken, func(ch *catalog.Change) error {
		token, err := a.findToken(id)
		if err != nil {
			return err
		}
		next := proto.CloneOf(token)
		secret = a.engine.catalog.Registry.NewSecret(id, next.GetToken())
		ch.Put(next)
		return nil
	})
	if err != nil {
		return "", err
	}
	return secret, nil
}

// findToken returns a token that the caller manages.
func (a *Access) findToken(id string) (*record.Entry, error) {
	token := a.engine.catalog.Registry.TokenNamed(id)
	if token == nil || !a.caller.Manages(token) {
		return nil, errs.New(ErrNotFound, "there is no token %.20q", id)
	}
	if a.engine.catalog.Registry.Tenant(token.GetTenant()).Sealed() { // The destination has the token that counts.
		return nil, ErrMoved
	}
	return token, nil
}

// Tokens lists the tenant's tokens, oldest first: all of them for an administrator, and otherwise those that the caller
// made.
func (a *Access) Tokens(ctx context.Context) (_ []Token, err error) {
	defer a.auditAnswer(&err, "list tokens", "")
	if err := a.caller.Require(ctx, auth.MayManage); err != nil {
		return nil, err
	}
	c := a.engine.catalog
	c.RLock()
	defer c.RUnlock()
	return c.Tokens(a.caller), nil
}

// RevokeToken ends a token, any tokens that a tenant made with it, and all of their sessions. It returns once the
// bucket has that, so that no take-over brings the token back. If the bucket does not have it within WithdrawalTimeout,
// it fails with ErrBucket. The token is dead on this server all the same, and the next flush takes that to the bucket.
func (a *Access) RevokeToken(ctx context.Context, id string) (err error) {
	id = auth.TokenID(id) // A caller may pass the whole secret, which must not be logged.
	defer a.confirmWithdrawal(ctx, &err, "the token is revoked")
	defer a.audit(&err, "revoke token", id)
	request := catalog.Request{Right: auth.MayManage, Priority: journal.Freeing}
	return a.change(ctx, request, func(ch *catalog.Change) error {
		token, err := a.findToken(id)
		if err != nil {
			return err
		}
		ch.Drop(token.GetId())
		if token.GetToken().GetTarget() == 0 { // A token for one disk cannot have made others.
			ch.DropTokens(func(other *record.Entry) bool { return other.GetMadeBy() == token.GetId() })
		}
		return nil
	})
}
