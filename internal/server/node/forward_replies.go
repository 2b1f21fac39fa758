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

// firstTry withholds a reply which says only that the term has ended.
type firstTry struct {
	http.ResponseWriter
	term     context.Context
	withheld bool
}

func (t *firstTry) Unwrap() http.ResponseWriter { return t.ResponseWriter }

func (t *firstTry) WriteHeader(status int) {
	t.withheld = status == http.StatusServiceUnavailable && endsSoon(t.term)
	if t.withheld {
		clear(t.Header())
	} else {
		t.ResponseWriter.WriteHeader(status)
	}
}

func (t *firstTry) Write(p []byte) (int, error) {
	if t.withheld {
		return len(p), nil
	}
	return t.ResponseWriter.Write(p)
}

func (t *firstTry) Flush() {
	if !t.withheld {
		_ = http.NewResponseController(t.ResponseWriter).Flush() // if that fails, so does the next write
	}
}

// s3Spelling undoes what a proxy does to the case of headers. Clients take metadata's names from it.
type s3Spelling struct{ http.ResponseWriter }

func (s s3Spelling) Unwrap() http.ResponseWriter { return s.ResponseWriter }

func (s s3Spelling) WriteHeader(status int) {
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

// refuseS3 answers a request that no leader could be found for, as one that clients try again.
func refuseS3(w http.ResponseWriter, cause error) {
	w.Header().Set("Content-Type", "application/xml")
	w.WriteHeader(http.StatusServiceUnavailable)
	_ = xml.NewEncoder(w).Encode(gofakes3.ErrorResponse{Code: "ServiceUnavailable", Message: cause.Error()}) // if that fails, the client has gone
}
