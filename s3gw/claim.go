package s3gw

import (
	"bytes"
	"cmp"
	"io"
	"net/http"
	"strings"
	"time"
)

// This file is for a proxy in front of several gateways.

// DomainsHeader lists, with commas between them, the Options.Domains of the proxy that a client has called.
const DomainsHeader = "Coppice-S3-Domains"

// AccessKey returns the access key that a request claims to be signed with, if it has one, and checks nothing. A form
// has its key among the fields before its file, so AccessKey reads those, and replaces the request's body with one that
// starts with them again.
func AccessKey(w http.ResponseWriter, in *http.Request) string {
	if header := in.Header.Get("Authorization"); header != "" {
		_, credential, _ := strings.Cut(header, "Credential=")
		key, _, _ := strings.Cut(credential, "/")
		return key
	}
	if in.URL.RawQuery != "" {
		query := in.URL.Query()
		key, _, _ := strings.Cut(cmp.Or(query.Get("X-Amz-Credential"), query.Get("AWSAccessKeyId")), "/")
		return key
	}
	if in.Method != http.MethodPost {
		return ""
	}
	var read bytes.Buffer
	body := in.Body
	r := &request{Request: in, g: &gateway{stallTimeout: stallTimeout}, control: http.NewResponseController(w)}
	in.Body = io.NopCloser(io.TeeReader(body, &read))
	err := r.readForm()
	in.Body = io.NopCloser(io.MultiReader(&read, body))
	_ = r.control.SetReadDeadline(time.Time{})
	if err != nil {
		return ""
	}
	if c, err := r.form.credentials(); err == nil {
		return c.accessKey()
	}
	return ""
}
