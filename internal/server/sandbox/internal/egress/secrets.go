package egress

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/text/transform"
)

// A token is at least minToken bytes, so that masking it does not also mask ordinary text. A secret must fit in a
// transform.Reader's buffer.
const minToken, maxSecret = 8, 4000

// Secret is a header for one target. Its value is empty on a machine that has not been given it.
type Secret struct {
	Target Target `json:"target"`
	Header string `json:"header"`
	Value  string `json:"value"`
	// Version is random. It tells one value from another, and reveals nothing about either.
	Version string `json:"version"`
}

// SameSlot reports whether two secrets have the same target and header, so that one would replace the other.
func (s Secret) SameSlot(other Secret) bool {
	return s.Target == other.Target && s.Header == other.Header
}

// ParseSecret checks a secret. Its error never quotes the header or the value, since the user may have swapped them.
func ParseSecret(host, header, value string) (s Secret, err error) {
	s.Header = http.CanonicalHeaderKey(strings.TrimSpace(header))
	s.Value = strings.TrimSpace(value)
	s.Version = rand.Text()
	framing := []string{"Connection", "Content-Length", "Host", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}
	s.Target, err = ParseTarget(host)
	switch {
	case err != nil:
	case strings.HasPrefix(strings.ToLower(strings.TrimSpace(host)), "http://") && !s.Target.isLoopback():
		err = errors.New("a secret can be sent only over HTTPS")
	case !httpguts.ValidHeaderFieldName(s.Header) || len(s.Header) > 100 || slices.Contains(framing, s.Header) ||
		looksLikeToken(s.Header):
		err = errors.New("a secret's header must have a name like Authorization or X-Api-Key")
	case !httpguts.ValidHeaderFieldValue(s.Value) || len(s.Value) > maxSecret:
		err = fmt.Errorf("a secret's value must be one line of at most %d bytes", maxSecret)
	case len(secrets{s}.tokens()) == 0:
		err = fmt.Errorf("the secret is missing, or has no word of %d bytes; check that its variable is set", minToken)
	}
	return s, err
}

// looksLikeToken reports whether a header's name looks like a token. One that was given there by mistake must not be
// stored and shown.
func looksLikeToken(name string) bool {
	return slices.ContainsFunc(strings.Split(name, "-"), func(word string) bool {
		return len(word) >= 16 && strings.ContainsAny(word, "0123456789")
	})
}

// tokens are the parts of the values that may be secret, longest first: each long word, and the value in each
// NAME=VALUE.
func (all secrets) tokens() (tokens []string) {
	for _, s := range all {
		for _, word := range strings.FieldsFunc(s.Value, func(c rune) bool {
			return strings.ContainsRune(" \t;,", c)
		}) {
			_, value, _ := strings.Cut(word, "=")
			tokens = append(tokens, word, strings.Trim(word, `"=`), strings.Trim(value, `"=`))
		}
	}
	tokens = slices.DeleteFunc(tokens, func(token string) bool { return len(token) < minToken })
	slices.SortFunc(tokens, func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) })
	return slices.Compact(tokens)
}

func (t Target) isLoopback() bool {
	address, _ := netip.ParseAddr(t.Host) // A name never counts as loopback.
	return address.IsLoopback()
}

// secrets are the secrets to add to one request.
type secrets []Secret

func (p Policy) secretsFor(scheme string, t Target) (found secrets) {
	for _, s := range p.Secrets {
		if s.Target == t && (scheme == "https" || t.isLoopback()) {
			found = append(found, s)
		}
	}
	return found
}

func (all secrets) check(r *http.Request) error {
	for _, s := range all {
		if s.Value == "" {
			return refusal(fmt.Sprintf("this machine lacks the secret for %s; set it again", s.Target))
		}
		if strings.EqualFold(r.Method, http.MethodTrace) || r.Header.Get("Upgrade") != "" {
			return refusal(fmt.Sprintf("%s has a secret, so TRACE and Upgrade requests to it are refused", s.Target))
		}
	}
	return nil
}

func (all secrets) addTo(r *http.Request) {
	for _, s := range all {
		r.Header.Set(s.Header, s.Value)
		r.Header.Set("Accept-Encoding", "identity") // The response must be searchable for the secret.
	}
}

// maskResponse masks each token that a host repeats in its response, as it may in an error message.
func (all secrets) maskResponse(response *http.Response) error {
	if len(all) == 0 {
		return nil
	}
	if coding := response.Header.Get("Content-Encoding"); coding != "" && coding != "identity" {
		return refusal("the host compressed its response without being asked to, so the secret cannot be masked in it")
	}
	for _, values := range response.Header {
		for i := range values {
			values[i] = all.maskText(values[i])
		}
	}
	original, body := response.Body, io.Reader(response.Body)
	for _, token := range all.tokens() {
		body = transform.NewReader(body, tokenMask{token: []byte(token)})
	}
	response.Body, response.Trailer = maskedBody{body, original, response}, nil
	return nil
}

// maskedBody is a masked response body. It drops the response's trailers, which are not masked.
type maskedBody struct {
	io.Reader
	original io.Closer
	response *http.Response
}

func (h maskedBody) Close() error {
	err := h.original.Close()
	h.response.Trailer = nil
	return err
}

func (all secrets) maskText(text string) string {
	for _, token := range all.tokens() {
		text = strings.ReplaceAll(text, token, strings.Repeat("*", len(token)))
	}
	return text
}

func (all secrets) maskError(err error) error {
	if text := all.maskText(err.Error()); text != err.Error() {
		return errors.New(text)
	}
	return err
}

// withoutInterim drops interim responses such as 103, whose headers the proxy would pass on unmasked.
func (all secrets) withoutInterim(w http.ResponseWriter) http.ResponseWriter {
	if len(all) == 0 {
		return w
	}
	return finalOnly{w}
}

type finalOnly struct{ http.ResponseWriter }

func (w finalOnly) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w finalOnly) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.ResponseWriter.WriteHeader(status)
	}
}

// tokenMask replaces a token with as many asterisks. It holds back only what may be the start of one.
type tokenMask struct {
	transform.NopResetter
	token []byte
}

func (c tokenMask) Transform(dst, src []byte, atEOF bool) (nDst, nSrc int, err error) {
	if len(dst) < len(src) {
		return 0, 0, transform.ErrShortDst
	}
	n := copy(dst, bytes.ReplaceAll(src, c.token, bytes.Repeat([]byte("*"), len(c.token))))
	for start := max(0, n-len(c.token)+1); start < n && !atEOF; start++ {
		if bytes.HasPrefix(c.token, dst[start:n]) {
			return start, start, transform.ErrShortSrc
		}
	}
	return n, n, nil
}
