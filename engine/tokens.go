package engine

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"slices"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A token is tokenPrefix, its id, an underscore and 160 random bits, or 130 in format 1. Only its hash is stored.
const (
	tokenPrefix        = errs.TokenPrefix
	tokenIDLength      = 16
	tokenLength        = len(tokenPrefix) + tokenIDLength + 1 + 32
	format1TokenLength = len(tokenPrefix) + tokenIDLength + 1 + 26
	// maxTTL is the longest that a token can last, short of for ever.
	maxTTL = 100 * 365 * 24 * time.Hour
)

var (
	errExpired = errs.New(ErrBadToken, "the token has expired")
	errRevoked = errs.New(ErrBadToken, "the token was revoked")
)

func tokenID(token string) string {
	id, _, _ := strings.Cut(strings.TrimPrefix(token, tokenPrefix), "_")
	return id
}

func hashToken(token string) []byte {
	sum := sha256.Sum256([]byte(token))
	return sum[:]
}

// TokenOptions describe a new token. The zero value covers the whole tenant, for ever.
type TokenOptions struct {
	// Ref limits it to one disk with its checkpoints, or to one checkpoint.
	Ref Ref
	// Branches lets a token with a Ref make branches, and covers those too.
	Branches bool
	ReadOnly bool
	// Admin covers every tenant and the server. It goes with no other option but TTL.
	Admin bool
	// TTL is how long it lasts. Zero is for ever, or for as long as the token that makes it.
	TTL time.Duration
}

// Token describes a token.
type Token struct {
	ID, Tenant string
	// Limited is set if it covers less than the tenant. Ref is then zero once that has been removed.
	Limited                   bool
	Ref                       Ref
	Branches, ReadOnly, Admin bool
	// Expires is zero for never.
	Created, Expires time.Time
}

func (o TokenOptions) check() error {
	switch limited := o.Ref != (Ref{}); {
	case o.TTL < 0 || o.TTL > maxTTL:
		return errs.New(ErrInvalid, "a token lasts for more than no time, and at most 100 years")
	case o.Admin && (limited || o.Branches || o.ReadOnly):
		return errs.New(ErrInvalid, "an administrator's token covers everything, so it takes no limit but a time")
	case o.Branches && (!limited || o.ReadOnly):
		return errs.New(ErrInvalid, "only a token that writes, for one disk or checkpoint, can be allowed branches")
	}
	return nil
}

// CreateToken returns a new token, and its secret, which cannot be had again. A token for a whole tenant
// may make tokens for one disk or checkpoint, and those end when it does.
func (a *Access) CreateToken(ctx context.Context, opts TokenOptions) (made Token, secret string, err error) {
	id := strings.ToLower(rand.Text()[:tokenIDLength])
	defer a.audit(&err, "create token", id,
		"ref", opts.Ref, "branches", opts.Branches, "read_only", opts.ReadOnly, "admin", opts.Admin, "ttl", opts.TTL)
	// Not UserData, since a token may be what it takes to get data out of a full store.
	err = a.changeCatalog(ctx, mayManage, journal.Metadata, nil, func(c *catalogChange) error {
		grant := &record.Token{Branches: opts.Branches, ReadOnly: opts.ReadOnly, Admin: opts.Admin}
		secret = a.e.drawSecret(id, grant)
		if err := opts.check(); err != nil {
			return err
		} else if opts.Ref == (Ref{}) && !a.Admin() {
			return errs.New(ErrDenied, "only an administrator may make a token for more than one disk; name the disk")
		} else if opts.TTL > 0 {
			grant.ExpiresUnixNano = c.now + int64(opts.TTL)
		}
		if opts.Ref != (Ref{}) {
			d, err := a.find(ctx, opts.Ref, mayManage)
			if err != nil {
				return err
			}
			grant.Target = d.id()
		}
		info := c.add(id, &record.Entry{Kind: record.Kind_KIND_TOKEN})
		if info.Token = grant; opts.Admin {
			info.Tenant = defaultTenantID
		} else if !a.Admin() {
			info.MadeBy = a.token.GetId()
			if last := a.token.GetToken().GetExpiresUnixNano(); last != 0 {
				grant.ExpiresUnixNano = min(last, cmp.Or(grant.GetExpiresUnixNano(), last))
			}
		}
		c.sweepTokens()
		c.after = func() { made = c.describeToken(info) }
		return nil
	})
	if err != nil {
		return Token{}, "", err
	}
	return made, secret, nil
}

// drawSecret returns a new secret for the token with an id, and puts its hashes in the grant.
func (e *Engine) drawSecret(id string, grant *record.Token) string {
	random := tokenPrefix + id + "_" + strings.ToLower(rand.Text()+rand.Text())
	if e.store.Format() < 2 { // A node of release 1 may lead, and it takes the id for the whole access key.
		secret := random[:format1TokenLength]
		grant.Hash = hashToken(secret)
		return secret
	}
	secret := random[:tokenLength]
	accessKey, _ := KeyPair(secret)
	grant.Hash, grant.AccessKeyHash = hashToken(secret), hashToken(accessKey)
	return secret
}

// ReissueToken gives a token a new secret, for a caller that never had the first. The first stops working, and its
// sessions end. It waits for the bucket as RevokeToken does, and returns the new secret even if that fails.
func (a *Access) ReissueToken(ctx context.Context, id string) (secret string, err error) {
	defer a.confirmWithdrawal(ctx, &err, "the token's old secret is revoked")
	defer a.audit(&err, "reissue token", id)
	err = a.changeCatalog(ctx, mayManage, journal.Metadata, nil, func(c *catalogChange) error {
		t, err := a.findToken(id)
		if err != nil {
			return err
		}
		info := t.copyInfo()
		secret = a.e.drawSecret(id, info.GetToken())
		c.put(info, 0)
		c.after = func() {
			t.life.end()
			t.life = newTokenLife(a.e.life, info.GetToken())
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	return secret, nil
}

// findToken returns a token that the caller manages. It needs Engine.mu.
func (a *Access) findToken(id string) (*entry, error) {
	t := a.e.catalog.tokens[id]
	if t == nil || !a.manages(t.info.Load()) {
		return nil, errs.New(ErrNotFound, "there is no token %.20q", id)
	}
	return t, nil
}

// sweepTokens keeps short-lived ones from piling up. The more there are the less often it looks, so each new one costs the same.
func (c *catalogChange) sweepTokens() {
	const lookedAtForEach = 256
	if c.tokensMade++; c.tokensMade*lookedAtForEach < len(c.tokens) {
		return
	}
	c.tokensMade = 0
	c.removeTokens(func(t *record.Entry) bool {
		expires := t.GetToken().GetExpiresUnixNano()
		return expires != 0 && expires < c.now
	})
}

// removeTokens adds those that match to the op.
func (c *catalogChange) removeTokens(match func(*record.Entry) bool) {
	for _, t := range c.tokens {
		if match(t.info.Load()) {
			c.op.Removes = append(c.op.Removes, t.id())
		}
	}
}

// manages reports whether the caller may see and revoke a token.
func (a *Access) manages(t *record.Entry) bool { return a.Admin() || t.GetMadeBy() == a.token.GetId() }

// Tokens lists the tenant's tokens, oldest first: all for an administrator, and otherwise those that
// the caller made.
func (a *Access) Tokens(ctx context.Context) (tokens []Token, err error) {
	defer a.auditRead(&err, "list tokens", "")
	defer a.e.settleCatalog(&err)
	if err := a.require(ctx, mayManage); err != nil {
		return nil, err
	}
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	for _, t := range a.e.catalog.tokens {
		if info := t.info.Load(); info.GetTenant() == a.tenant && a.manages(info) {
			tokens = append(tokens, a.e.catalog.describeToken(info))
		}
	}
	slices.SortFunc(tokens, func(a, b Token) int { return a.Created.Compare(b.Created) })
	return tokens, nil
}

// RevokeToken ends a token, any that a tenant made with it, and all of their sessions. It returns once the bucket has
// that, so that no take-over brings the token back. If the bucket does not have it within WithdrawalTimeout, it fails
// with ErrBucket. The token is dead on this server all the same, and the next flush takes that to the bucket.
func (a *Access) RevokeToken(ctx context.Context, id string) (err error) {
	id = tokenID(id) // whoever passes the whole token means the same, and must not have it logged
	defer a.confirmWithdrawal(ctx, &err, "the token is revoked")
	defer a.audit(&err, "revoke token", id)
	return a.changeCatalog(ctx, mayManage, journal.Freeing, nil, func(c *catalogChange) error {
		t, err := a.findToken(id)
		if err != nil {
			return err
		}
		if c.op.Removes = append(c.op.Removes, t.id()); t.info.Load().GetToken().GetTarget() == 0 { // no other kind makes tokens
			c.removeTokens(func(other *record.Entry) bool { return other.GetMadeBy() == t.id() })
		}
		return nil
	})
}

func (c *catalog) describeToken(info *record.Entry) Token {
	grant := info.GetToken()
	t := Token{
		ID: info.GetName(), Tenant: c.byID[info.GetTenant()].info.Load().GetName(), Created: time.Unix(0, info.GetCreatedUnixNano()),
		Limited: grant.GetTarget() != 0, Ref: c.refOf(c.targetOf(info)),
		Branches: grant.GetBranches(), ReadOnly: grant.GetReadOnly(), Admin: grant.GetAdmin(),
	}
	if grant.GetExpiresUnixNano() != 0 {
		t.Expires = time.Unix(0, grant.GetExpiresUnixNano())
	}
	return t
}

// tokenLife ends, with the reason, when a token does.
type tokenLife struct {
	ended context.Context
	end   func()
}

func newTokenLife(engine context.Context, grant *record.Token) *tokenLife {
	ended, cancel := context.WithCancelCause(engine)
	stopTimer := func() {}
	if expires := grant.GetExpiresUnixNano(); expires != 0 {
		ended, stopTimer = context.WithDeadlineCause(ended, time.Unix(0, expires), errExpired)
	}
	return &tokenLife{ended, func() {
		cancel(errRevoked)
		stopTimer()
	}}
}
