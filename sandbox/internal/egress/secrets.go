package egress

import (
	"bytes"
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

// A token is at least minToken bytes, so that hiding it spoils nothing else. It must fit in a transform.Reader's buffer.
const minToken, maxSecret = 8, 4000

// Secret is a header for one target. Its value is empty on a machine that has not been given it.
type Secret struct {
	Target Target `json:"target"`
	Header string `json:"header"`
	Value  string `json:"value"`
	// Version tells one value from another, and says nothing of either.
	Version string `json:"version"`
}

// SamePlace reports whether one would replace the other.
func (s Secret) SamePlace(other Secret) bool {
	return s.Target == other.Target && s.Header == other.Header
}

// ParseSecret never puts the header or the value in its error, since they may have been swapped.
func ParseSecret(host, header, value string) (s Secret, err error) {
	s.Header, s.Value, s.Version = http.CanonicalHeaderKey(strings.TrimSpace(header)), strings.TrimSpace(value), rand.Text()
	framing := []string{"Connection", "Content-Length", "Host", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}
	switch s.Target, err = ParseTarget(host); {
	case err != nil:
	case !httpguts.ValidHeaderFieldName(s.Header) || len(s.Header) > 100 || slices.Contains(framing, s.Header):
		err = errors.New("a secret's header has a name like Authorization or X-Api-Key")
	case !httpguts.ValidHeaderFieldValue(s.Value) || len(s.token()) < minToken || len(s.Value) > maxSecret:
		err = fmt.Errorf("a secret's value is one line of at most %d bytes, whose last word has at least %d", maxSecret, minToken)
	}
	return s, err
}

// token is the value without a scheme, such as "Bearer".
func (s Secret) token() string { return s.Value[strings.LastIndexAny(s.Value, " \t")+1:] }

// secrets are those of one request.
type secrets []Secret

func (p Policy) secretsFor(scheme string, t Target) (found secrets) {
	address, _ := netip.ParseAddr(t.Host) // a name is not known to be loopback
	for _, s := range p.Secrets {
		if s.Target == t && (scheme == "https" || address.IsLoopback()) {
			found = append(found, s)
		}
	}
	return found
}

func (all secrets) check(r *http.Request) error {
	for _, s := range all {
		if s.Value == "" {
			return refusal(fmt.Sprintf("this machine lacks the secret for %s; set it again", s.Target))
		} else if strings.EqualFold(r.Method, http.MethodTrace) || r.Header.Get("Upgrade") != "" {
			return refusal(fmt.Sprintf("%s has a secret, so it takes neither TRACE nor Upgrade", s.Target))
		}
	}
	return nil
}

func (all secrets) addTo(r *http.Request) {
	for _, s := range all {
		r.Header.Set(s.Header, s.Value)
		r.Header.Set("Accept-Encoding", "identity") // so that the answer can be searched
	}
}

// hideIn covers each token that a host repeats in its answer, as one may in an error.
func (all secrets) hideIn(response *http.Response) error {
	if len(all) == 0 {
		return nil
	} else if coding := response.Header.Get("Content-Encoding"); coding != "" && coding != "identity" {
		return refusal("the host compressed its answer unasked, so that cannot be searched for the secret")
	}
	for _, values := range response.Header {
		for i := range values {
			values[i] = all.hideInText(values[i])
		}
	}
	original, body := response.Body, io.Reader(response.Body)
	for _, s := range all {
		body = transform.NewReader(body, cover{token: []byte(s.token())})
	}
	response.Body, response.Trailer = hidden{body, original, response}, nil
	return nil
}

// hidden is a body that has no trailers.
type hidden struct {
	io.Reader
	original io.Closer
	response *http.Response
}

func (h hidden) Close() error {
	err := h.original.Close()
	h.response.Trailer = nil
	return err
}

func (all secrets) hideInText(text string) string {
	for _, s := range all {
		text = strings.ReplaceAll(text, s.token(), strings.Repeat("*", len(s.token())))
	}
	return text
}

func (all secrets) hideInError(err error) error {
	if text := all.hideInText(err.Error()); text != err.Error() {
		return errors.New(text)
	}
	return err
}

// withoutInterim drops answers such as 103, whose headers a proxy passes on unseen.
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

// cover replaces a token with as many asterisks. It holds back only what may be the start of one.
type cover struct {
	transform.NopResetter
	token []byte
}

func (c cover) Transform(dst, src []byte, atEOF bool) (nDst, nSrc int, err error) {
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
