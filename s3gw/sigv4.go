package s3gw

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"net/mail"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/aws/smithy-go/encoding/httpbinding"
	"github.com/johannesboyne/gofakes3"
)

const (
	sigV4      = "AWS4-HMAC-SHA256"
	timeFormat = "20060102T150405Z"
	maxSkew    = 15 * time.Minute
	maxExpiry  = 7 * 24 * time.Hour

	payloadHeader   = "X-Amz-Content-Sha256"
	unsignedPayload = "UNSIGNED-PAYLOAD"
)

// signature is a request's SigV4 signature. The AWS SDK's signer cannot verify one, since it chooses the headers to
// sign by itself, and does not expose the key that chunks are signed with.
type signature struct {
	id, scope, time string
	request         string // in canonical form
	value           string // the latest signature in the chain, which each chunk continues
	key             []byte // the signing key, which signedWith sets
}

func (r *request) signatureInHeader(header string) (*signature, error) {
	algorithm, rest, _ := strings.Cut(header, " ")
	if algorithm != sigV4 {
		return nil, failf(codeInvalidRequest, "sign requests with %s", sigV4)
	}
	fields := map[string]string{}
	for field := range strings.SplitSeq(rest, ",") {
		name, value, _ := strings.Cut(strings.TrimSpace(field), "=")
		fields[name] = value
	}
	at, err := time.Parse(timeFormat, r.Header.Get("X-Amz-Date"))
	if r.Header.Get("X-Amz-Date") == "" {
		at, err = mail.ParseDate(r.Header.Get("Date")) // boto3 writes -0000 for GMT, which http.ParseTime refuses.
	}
	if err != nil {
		return nil, failf(codeAccessDenied, "a signed request needs a valid x-amz-date")
	}
	if skew := time.Since(at).Abs(); skew > maxSkew {
		return nil, failf(gofakes3.ErrRequestTimeTooSkewed,
			"the request's time differs from the server's by %v; check the clock", skew.Round(time.Second))
	}
	if r.Header.Get(payloadHeader) == "" {
		return nil, failf(codeInvalidRequest, "a signed request needs x-amz-content-sha256")
	}
	return r.newSignature(codeBadAuthorization, fields["Credential"], fields["SignedHeaders"], fields["Signature"], at,
		r.Header.Get(payloadHeader))
}

func (r *request) signatureInURL() (*signature, error) {
	get := r.query.Get
	at, err := time.Parse(timeFormat, get("X-Amz-Date"))
	seconds, expiresErr := strconv.ParseInt(get("X-Amz-Expires"), 10, 32)
	switch life := time.Duration(seconds) * time.Second; {
	case get("X-Amz-Algorithm") != sigV4 || err != nil || expiresErr != nil:
		return nil, failf(codeBadPresigning,
			"a presigned URL must have X-Amz-Algorithm=%s, an X-Amz-Date and an X-Amz-Expires", sigV4)
	case life > maxExpiry:
		return nil, failf(codeBadPresigning, "a presigned URL must expire within a week")
	case time.Since(at) > life:
		return nil, failf(codeAccessDenied, "the URL has expired")
	case time.Until(at) > maxSkew:
		return nil, failf(codeAccessDenied, "the URL is not valid yet")
	}
	payload := cmp.Or(get(payloadHeader), r.Header.Get(payloadHeader), unsignedPayload)
	return r.newSignature(codeBadPresigning, get("X-Amz-Credential"), get("X-Amz-SignedHeaders"),
		get("X-Amz-Signature"), at, payload)
}

// newSignature builds a signature from its fields. It accepts any region.
func (r *request) newSignature(
	malformed code, credential, headers, value string, at time.Time, payload string,
) (*signature, error) {
	s := &signature{time: at.UTC().Format(timeFormat), value: value}
	s.id, s.scope, _ = strings.Cut(credential, "/")
	signed := strings.Split(headers, ";")
	if strings.Count(s.scope, "/") != 3 || !strings.HasPrefix(s.scope, s.time[:8]+"/") ||
		!strings.HasSuffix(s.scope, "/s3/aws4_request") {
		return nil, failf(malformed, "a credential must be KEY/DATE/REGION/s3/aws4_request, with the request's date")
	}
	if !slices.Contains(signed, "host") || value == "" {
		return nil, failf(malformed, "there must be a signature, and it must cover the host")
	}
	for header := range r.Header {
		if name := strings.ToLower(header); strings.HasPrefix(name, "x-amz-") && header != payloadHeader &&
			!slices.Contains(signed, name) {
			return nil, failf(codeAccessDenied, "the header %.80s is not signed", name)
		}
	}
	s.request = strings.Join([]string{
		r.Method, escapePath(r.URL.Path), r.canonicalQuery(), r.canonicalHeaders(signed), headers, payload,
	}, "\n")
	return s, nil
}

func escapePath(path string) string { return httpbinding.EscapePath(path, false) }

func (r *request) canonicalQuery() string {
	var pairs []string
	for name, values := range r.query {
		for i := 0; i < len(values) && name != "X-Amz-Signature"; i++ {
			// The zero byte sorts a name before any longer name that starts with it.
			pairs = append(pairs, httpbinding.EscapePath(name, true)+"\x00"+httpbinding.EscapePath(values[i], true))
		}
	}
	slices.Sort(pairs)
	return strings.ReplaceAll(strings.Join(pairs, "&"), "\x00", "=")
}

func (r *request) canonicalHeaders(names []string) string {
	var lines strings.Builder
	for _, name := range names {
		values := r.Header.Values(name)
		switch name { // net/http has removed these from the headers.
		case "host":
			values = []string{r.Host}
		case "transfer-encoding":
			values = r.TransferEncoding
		}
		words := strings.FieldsFunc(strings.Join(values, ","), func(c rune) bool { return c == ' ' || c == '\t' })
		lines.WriteString(name + ":" + strings.Join(words, " ") + "\n")
	}
	return lines.String()
}

func (s *signature) accessKey() string { return s.id }

func (s *signature) signedWith(secretKey string) bool {
	s.key = signingKey(secretKey, s.scope)
	return s.matches(s.value, sigV4, hexSHA256(s.request))
}

func signingKey(secretKey, scope string) []byte {
	key := []byte("AWS4" + secretKey)
	for part := range strings.SplitSeq(scope, "/") {
		key = mac(key, part)
	}
	return key
}

// verifyNext verifies the signature of the next chunk, or of the trailer.
func (s *signature) verifyNext(value, kind string, hashes ...string) error {
	if !s.matches(value, sigV4+kind, append([]string{s.value}, hashes...)...) {
		return failf(codeBadSignature, "the signature of a chunk of the body is wrong")
	}
	s.value = value
	return nil
}

func (s *signature) matches(value, algorithm string, lines ...string) bool {
	text := strings.Join(append([]string{algorithm, s.time, s.scope}, lines...), "\n")
	return hmac.Equal([]byte(value), hex.AppendEncode(nil, mac(s.key, text)))
}

func mac(key []byte, text string) []byte {
	h := hmac.New(sha256.New, key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

func hexSHA256(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}
