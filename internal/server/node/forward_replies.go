package node

import (
	"context"
	"encoding/xml"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/johannesboyne/gofakes3"
)

// localAttempt is a ResponseWriter that withholds a reply which says only that the term has ended.
type localAttempt struct {
	http.ResponseWriter
	term     context.Context
	withheld bool
}

func (t *localAttempt) Unwrap() http.ResponseWriter { return t.ResponseWriter }

func (t *localAttempt) WriteHeader(status int) {
	t.withheld = status == http.StatusServiceUnavailable && endsSoon(t.term)
	if t.withheld {
		clear(t.Header())
	} else {
		t.ResponseWriter.WriteHeader(status)
	}
}

func (t *localAttempt) Write(p []byte) (int, error) {
	if t.withheld {
		return len(p), nil
	}
	return t.ResponseWriter.Write(p)
}

func (t *localAttempt) Flush() {
	if !t.withheld {
		_ = http.NewResponseController(t.ResponseWriter).Flush() // If the flush fails, so does the next write.
	}
}

// s3HeaderCase restores the case of the header names that the proxy has canonicalized. S3 clients take the names of
// metadata from them.
type s3HeaderCase struct{ http.ResponseWriter }

func (s s3HeaderCase) Unwrap() http.ResponseWriter { return s.ResponseWriter }

func (s s3HeaderCase) WriteHeader(status int) {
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

// refuseS3 answers an S3 request for which no leader was found, with an error that clients retry.
func refuseS3(w http.ResponseWriter, cause error) {
	w.Header().Set("Content-Type", "application/xml")
	w.WriteHeader(http.StatusServiceUnavailable)
	// A failure means that the client has gone.
	_ = xml.NewEncoder(w).Encode(gofakes3.ErrorResponse{Code: "ServiceUnavailable", Message: cause.Error()})
}
