package s3gw

import (
	"errors"
	"net/http"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// credentials are a request's claim of who sent it, with its signature.
type credentials interface {
	// accessKey returns the access key of a token's key pair. An administrator may add a dot and a tenant's name.
	accessKey() string
	signedWith(secretKey string) bool
}

type anonymous struct{}

func (anonymous) accessKey() string      { return "" }
func (anonymous) signedWith(string) bool { return false }

func (r *request) credentials() (_ credentials, err error) {
	header := r.Header.Get("Authorization")
	switch {
	case r.form != nil:
		return r.form.credentials()
	case header != "" && (r.query.Has("X-Amz-Signature") || r.query.Has("Signature")):
		return nil, failf(gofakes3.ErrInvalidArgument,
			"a request must be signed either in its headers or in its URL, not both")
	case header != "":
		r.signature, err = r.signatureInHeader(header)
	case r.query.Has("X-Amz-Algorithm") || r.query.Has("X-Amz-Signature"):
		r.signature, err = r.signatureInURL()
	case r.query.Has("AWSAccessKeyId"):
		return r.legacySignature()
	default:
		return anonymous{}, nil
	}
	return r.signature, err
}

func (r *request) authenticate() error {
	c, err := r.credentials()
	if err != nil {
		_, _ = r.g.engine.AuthenticateKey("", r.RemoteAddr, nil) // This call only logs the refusal.
		return err
	}
	_, legacy := c.(legacySignature)
	var known, signed bool
	id, tenant, _ := strings.Cut(c.accessKey(), ".")
	caller, err := r.g.engine.AuthenticateKey(id, r.RemoteAddr, func(secretKey string) bool {
		known, signed = true, c.signedWith(secretKey)
		return signed
	})
	switch {
	case id == "":
		return failf(codeAccessDenied, "the request must be signed with a token's S3 key pair")
	case known && !signed && legacy:
		return failf(codeBadSignature,
			"the signature is wrong; check the secret key, and use SigV4 unless the URL is for an object")
	case known && !signed:
		return failf(codeBadSignature, "the signature is wrong; check the secret key")
	case err != nil:
		return err
	}
	r.caller, err = caller.In(tenant)
	if errors.Is(err, engine.ErrNotFound) {
		return failf(codeBadKey, "%v", err)
	}
	r.moveQueryToHeaders()
	return err
}

// moveQueryToHeaders removes a presigned URL's signing parameters from the query, and turns the parameters that stand
// for headers back into headers.
func (r *request) moveQueryToHeaders() {
	for name, values := range r.query {
		switch header := http.CanonicalHeaderKey(name); header {
		case "X-Amz-Algorithm", "X-Amz-Credential", "X-Amz-Expires", "X-Amz-Signedheaders", "X-Amz-Signature",
			"Awsaccesskeyid", "Signature", "Expires":
		case "Content-Type", "Content-Md5":
			r.Header[header] = values
		default:
			if !strings.HasPrefix(header, "X-Amz-") {
				continue
			}
			if !isChecksumOfNothing(header, values[0]) {
				r.Header[header] = values
			}
		}
		delete(r.query, name)
	}
}
