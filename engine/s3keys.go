package engine

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// Checking an S3 signature takes the very key that made it, so a server must be able to compute each secret key. It
// computes one from the token's stored hash and from the access key, which comes with every request. The access key is
// the token's id, an underscore and 128 bits that only the token yields, and it is stored only as a hash. So nothing
// that is stored is enough to sign a request.
//
// A token of format 1 has a shorter random part. Its access key is only its id.

// KeyPair returns a token in the form that S3 clients take. The pair works only there.
func KeyPair(token string) (accessKey, secret string) {
	if len(token) < tokenLength {
		return tokenID(token), secretKey(hashToken(token), "")
	}
	sum := sha256.Sum256([]byte("coppice s3 access key " + token))
	accessKey = tokenID(token) + "_" + hex.EncodeToString(sum[:16])
	return accessKey, secretKey(hashToken(token), accessKey)
}

func secretKey(tokenHash []byte, accessKey string) string {
	sum := sha256.Sum256([]byte("coppice s3 " + string(tokenHash) + accessKey))
	return hex.EncodeToString(sum[:20])
}

// secretKeyFor returns the secret key that goes with an access key, if that access key is the stored token's.
func secretKeyFor(token *record.Entry, accessKey string) (secret string, ok bool) {
	grant := token.GetToken()
	if len(grant.GetAccessKeyHash()) == 0 {
		return secretKey(grant.GetHash(), ""), accessKey == token.GetName()
	}
	return secretKey(grant.GetHash(), accessKey), matchesHash(accessKey, grant.GetAccessKeyHash())
}

func matchesHash(text string, hash []byte) bool {
	return subtle.ConstantTimeCompare(hashToken(text), hash) == 1
}
