package s3gw

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// legacySignature is the SigV2 signature of a presigned URL. By default, boto3 and version 1 of aws-cli make these.
type legacySignature struct{ id, text, value string }

// legacySignature reads a URL's SigV2 signature. The signed text includes every parameter. Clients sign only some, so a
// URL with any other fails to verify, and nobody can add a parameter to a URL that they were given.
func (r *request) legacySignature() (credentials, error) {
	expires, err := strconv.ParseInt(r.query.Get("Expires"), 10, 64)
	if err != nil || expires < time.Now().Unix() {
		return nil, failf(codeAccessDenied, "the URL has expired")
	}
	headers, parameters := map[string]string{}, []string{}
	for name, values := range r.Header {
		headers[strings.ToLower(name)] = strings.Join(values, ",")
	}
	if err := requireUnambiguous(r.query); err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(r.query)) {
		switch value, lower := strings.Join(r.query[name], ","), strings.ToLower(name); {
		case name == "AWSAccessKeyId" || name == "Expires" || name == "Signature":
		case lower == "content-type" || lower == "content-md5" || strings.HasPrefix(lower, "x-amz-"):
			headers[lower] = value
		case value == "":
			parameters = append(parameters, name)
		default:
			parameters = append(parameters, name+"="+value)
		}
	}

	lines := []string{r.Method, headers["content-md5"], headers["content-type"], r.query.Get("Expires")}
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		if strings.HasPrefix(name, "x-amz-") {
			lines = append(lines, name+":"+headers[name])
		}
	}
	resource := cmp.Or(escapePath(r.URL.Path), "/")
	if r.hosted {
		resource = "/" + r.bucket + resource
	}
	if len(parameters) > 0 {
		resource += "?" + strings.Join(parameters, "&")
	}
	return legacySignature{
		r.query.Get("AWSAccessKeyId"), strings.Join(append(lines, resource), "\n"), r.query.Get("Signature"),
	}, nil
}

var looksLikeSeparator = regexp.MustCompile(`\n|&[\w-]+=`)

// requireUnambiguous refuses a query whose signed text could also be that of a different query.
func requireUnambiguous(query url.Values) error {
	seen := map[string]bool{}
	for name, values := range query {
		lower := strings.ToLower(name)
		if seen[lower] || len(values) > 1 || strings.ContainsAny(name, ":\n&=") ||
			looksLikeSeparator.MatchString(values[0]) {
			return failf(codeBadSignature, "SigV2 cannot sign the parameter %.80q in this form; use SigV4", name)
		}
		seen[lower] = true
	}
	return nil
}

func (s legacySignature) accessKey() string { return s.id }

func (s legacySignature) signedWith(secretKey string) bool {
	h := hmac.New(sha1.New, []byte(secretKey))
	h.Write([]byte(s.text))
	return hmac.Equal([]byte(s.value), base64.StdEncoding.AppendEncode(nil, h.Sum(nil)))
}
