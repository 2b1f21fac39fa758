package e2b

import (
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
)

// grant is the right to use one sandbox as the holder of a token. A client gets it sealed, so it cannot learn the
// token or use it for anything else. It ends with that token, and with the sandbox.
type grant struct{ Token, Name, ID string }

// A grant is sealed for one of these purposes.
const forEnvd, forPorts = "envd", "ports"

func newCipher(key []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

func (g *gateway) seal(ctx context.Context, granted grant, purpose string) (string, error) {
	key, err := g.opts.Host.EnsureSealingKey(ctx)
	if err != nil {
		return "", err
	}
	aead, err := newCipher(key)
	if err != nil {
		return "", err
	}
	text, err := json.Marshal(granted)
	return base64.RawURLEncoding.EncodeToString(aead.Seal(nil, nil, text, []byte(purpose))), err
}

// unseal returns the grant in an access token, which must be for the named sandbox.
func (g *gateway) unseal(ctx context.Context, accessToken, name, purpose string) (granted grant, err error) {
	if accessToken == "" {
		return granted, unauthenticated("this request needs the sandbox's access token")
	}
	errWrong := unauthenticated("the access token is not one for this sandbox")
	key, err := g.opts.Host.SealingKey(ctx)
	if key == nil {
		return granted, cmp.Or(err, errWrong)
	}
	aead, err := newCipher(key)
	if err != nil {
		return granted, err
	}
	sealed, _ := base64.RawURLEncoding.DecodeString(accessToken) // What does not decode does not open either.
	text, err := aead.Open(nil, nil, sealed, []byte(purpose))
	if err != nil || json.Unmarshal(text, &granted) != nil || granted.Name != name {
		return grant{}, errWrong
	}
	return granted, nil
}

// redeem returns a grant's sandbox, and a client that the caller must close.
func (g *gateway) redeem(ctx context.Context, granted grant) (*client.Client, *coppicev1.Sandbox, error) {
	c, err := g.clientFor(granted.Token)
	if err != nil {
		return nil, nil, err
	}
	found, err := c.GetSandbox(ctx, &coppicev1.GetSandboxRequest{Name: granted.Name})
	isAnother := err == nil && granted.ID != "" && found.GetSandbox().GetId() != granted.ID
	if isAnother || connect.CodeOf(err) == connect.CodeNotFound {
		err = notRunning("the sandbox was killed or reached its end of life")
	}
	if err != nil {
		c.Close()
		return nil, nil, err
	}
	return c, found.GetSandbox(), nil
}

// maxIssued is how many access tokens are remembered. The SDKs sign a URL with one, and leave it out of the URL.
const maxIssued = 10_000

// signer returns the grant whose access token has signed a request's URL. The sandbox's name may be unknown.
func (g *gateway) signer(r *http.Request, name string) (grant, error) {
	query := r.URL.Query()
	for _, accessToken := range g.issued.Keys() {
		granted, _ := g.issued.Peek(accessToken)
		if name != "" && granted.Name != name {
			continue
		}
		expected := signature(r.Method, query, accessToken)
		if subtle.ConstantTimeCompare([]byte(expected), []byte(query.Get("signature"))) != 1 {
			continue
		}
		expiry, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
		if query.Has("signature_expiration") && (err != nil || time.Now().Unix() > expiry) {
			return grant{}, unauthenticated("signature is already expired")
		}
		return granted, nil
	}
	return grant{}, unauthenticated(
		"the signature is not valid, or its sandbox has not been used since the server started")
}

func signature(method string, query url.Values, accessToken string) string {
	operation := "read"
	if method == http.MethodPost {
		operation = "write"
	}
	signed := []string{query.Get("path"), operation, query.Get("username"), accessToken}
	if query.Has("signature_expiration") {
		signed = append(signed, query.Get("signature_expiration"))
	}
	digest := sha256.Sum256([]byte(strings.Join(signed, ":")))
	return "v1_" + base64.RawStdEncoding.EncodeToString(digest[:])
}
