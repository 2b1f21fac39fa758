package auth

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A token's secret is a prefix, its public id, an underscore and 160 random bits, or 130 bits in format 1. Only a hash
// of the secret is stored. The public id is the name of the token's catalog entry.
const (
	idLength            = 16
	secretLength        = len(errs.TokenPrefix) + idLength + 1 + 32
	format1SecretLength = len(errs.TokenPrefix) + idLength + 1 + 26
)

var (
	errExpired = errs.New(errs.ErrBadToken, "the token has expired")
	errRevoked = errs.New(errs.ErrBadToken, "the token was revoked")
)

// token is a token in memory. It never changes: a new record gets a new token.
type token struct {
	info   *record.Entry
	tenant *Tenant
	ended  context.Context // cancelled, with the reason, when the token expires, is revoked or moves
	end    func(reason error)
}

func newTokenContext(engine context.Context, grant *record.Token) (ended context.Context, end func(error)) {
	ended, cancel := context.WithCancelCause(engine)
	stopTimer := func() {}
	if expires := grant.GetExpiresUnixNano(); expires != 0 {
		ended, stopTimer = context.WithDeadlineCause(ended, time.Unix(0, expires), errExpired)
	}
	return ended, func(reason error) {
		cancel(reason)
		stopTimer()
	}
}

// NewTokenID returns a random public id.
func NewTokenID() string { return strings.ToLower(rand.Text()[:idLength]) }

// TokenID returns the public id in a token's secret or in its S3 access key. An id is returned as it is.
func TokenID(secret string) string {
	id, _, _ := strings.Cut(strings.TrimPrefix(secret, errs.TokenPrefix), "_")
	return id
}

// NewSecret returns a new secret for the token with a public id, and puts its hashes in the grant.
func (r *Registry) NewSecret(id string, grant *record.Token) string {
	random := errs.TokenPrefix + id + "_" + strings.ToLower(rand.Text()+rand.Text())
	if r.Store.Format() < 2 { // A node of release 1 may lead, and it takes the id for the whole access key.
		secret := random[:format1SecretLength]
		grant.Hash = hash(secret)
		return secret
	}
	secret := random[:secretLength]
	accessKey, _ := KeyPair(secret)
	grant.Hash, grant.AccessKeyHash = hash(secret), hash(accessKey)
	return secret
}

func hash(text string) []byte {
	sum := sha256.Sum256([]byte(text))
	return sum[:]
}

func matchesHash(text string, stored []byte) bool {
	return subtle.ConstantTimeCompare(hash(text), stored) == 1
}

// Checking an S3 signature takes the very key that made it, so a server must be able to compute each secret key. It
// computes one from the token's stored hash and from the access key, which comes with every request. The access key is
// the token's id, an underscore and 128 bits that only the token yields, and it is stored only as a hash. So nothing
// that is stored is enough to sign a request.
//
// The access key of a token of format 1 is only its id.

// KeyPair returns a token in the form that S3 clients take.
func KeyPair(secret string) (accessKey, secretKey string) {
	if len(secret) < secretLength {
		return TokenID(secret), deriveSecretKey(hash(secret), "")
	}
	accessKey = TokenID(secret) + "_" + hex.EncodeToString(hash("coppice s3 access key " + secret)[:16])
	return accessKey, deriveSecretKey(hash(secret), accessKey)
}

func deriveSecretKey(secretHash []byte, accessKey string) string {
	return hex.EncodeToString(hash("coppice s3 " + string(secretHash) + accessKey)[:20])
}

// secretKeyFor returns the secret key that goes with an access key, if that access key is the stored token's.
func secretKeyFor(stored *record.Entry, accessKey string) (secretKey string, ok bool) {
	grant := stored.GetToken()
	if len(grant.GetAccessKeyHash()) == 0 {
		return deriveSecretKey(grant.GetHash(), ""), accessKey == stored.GetName()
	}
	return deriveSecretKey(grant.GetHash(), accessKey), matchesHash(accessKey, grant.GetAccessKeyHash())
}
