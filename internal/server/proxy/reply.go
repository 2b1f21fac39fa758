package proxy

import (
	"encoding/xml"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/johannesboyne/gofakes3"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/bufpool"
)

var discardLog = log.New(io.Discard, "", 0)

// Forward answers a request with what send returns for it. If send fails, Forward returns the error and has written
// nothing.
func Forward(w http.ResponseWriter, r *http.Request, send func(*http.Request) (*http.Response, error)) (err error) {
	proxy := httputil.ReverseProxy{
		Transport: roundTripper(send), ErrorLog: discardLog, BufferPool: bufpool.OfSize(64 << 10),
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) { err = cause },
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.RawQuery = r.In.URL.RawQuery // An S3 signature covers the query exactly as it was sent.
		},
		ModifyResponse: func(r *http.Response) error {
			r.Header.Set(coppicev1.ForwardedHeader, "1")
			return nil
		},
	}
	proxy.ServeHTTP(w, r)
	return err
}

type roundTripper func(*http.Request) (*http.Response, error)

func (send roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return send(r) }

// Try serves a request with a handler, and returns zero once it has answered. If withhold is true for the status of the
// handler's reply, nothing is sent, and Try returns that status so that the request can be answered in another way.
func Try(h http.Handler, w http.ResponseWriter, r *http.Request, withhold func(status int) bool) (withheld int) {
	t := &trial{ResponseWriter: w, withhold: withhold}
	h.ServeHTTP(t, r)
	if t.withheld != 0 {
		clear(w.Header())
		conn := http.NewResponseController(w) // The handler may have set deadlines.
		_ = conn.SetReadDeadline(time.Time{})
		_ = conn.SetWriteDeadline(time.Time{})
	}
	return t.withheld
}

type trial struct {
	http.ResponseWriter
	withhold func(status int) bool
	withheld int
}

func (t *trial) Unwrap() http.ResponseWriter { return t.ResponseWriter }

func (t *trial) WriteHeader(status int) {
	if t.withhold(status) {
		t.withheld = status
	} else {
		t.ResponseWriter.WriteHeader(status)
	}
}

func (t *trial) Write(p []byte) (int, error) {
	if t.withheld != 0 {
		return len(p), nil
	}
	return t.ResponseWriter.Write(p)
}

func (t *trial) Flush() {
	if t.withheld == 0 {
		_ = http.NewResponseController(t.ResponseWriter).Flush() // If the flush fails, so does the next write.
	}
}

// S3HeaderCase restores the case of the header names that Forward has canonicalized. S3 clients take the names of
// metadata from them.
type S3HeaderCase struct{ http.ResponseWriter }

// Unwrap is for http.ResponseController.
func (s S3HeaderCase) Unwrap() http.ResponseWriter { return s.ResponseWriter }

// WriteHeader is part of http.ResponseWriter.
func (s S3HeaderCase) WriteHeader(status int) {
	header := s.Header()
	for _, name := range slices.Collect(maps.Keys(header)) {
		values := header[name]
		delete(header, name)
		if name == "Etag" {
			name = "ETag"
		} else if strings.HasPrefix(name, "X-Amz-Meta-") {
			name = strings.ToLower(name)
		}
		header[name] = values
	}
	s.ResponseWriter.WriteHeader(status)
}

// SkipBody limits how long the server waits for the rest of the body of a request that is being refused.
func SkipBody(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second))
}

// Refuse answers a request of the control API with an error.
func Refuse(w http.ResponseWriter, r *http.Request, code connect.Code, cause error) {
	SkipBody(w)
	_ = connect.NewErrorWriter().Write(w, r, connect.NewError(code, cause)) // A failure means that the client has gone.
}

// RefuseS3 answers an S3 request with an error. Clients retry if the code is CodeUnavailable, and are otherwise denied.
func RefuseS3(w http.ResponseWriter, _ *http.Request, code connect.Code, cause error) {
	SkipBody(w)
	status, answer := http.StatusForbidden, gofakes3.ErrorResponse{Code: "AccessDenied", Message: cause.Error()}
	if code == connect.CodeUnavailable {
		status, answer.Code = http.StatusServiceUnavailable, "ServiceUnavailable"
	}
	w.Header().Set("Content-Type", "application/xml")
	w.WriteHeader(status)
	_ = xml.NewEncoder(w).Encode(answer) // A failure means that the client has gone.
}
