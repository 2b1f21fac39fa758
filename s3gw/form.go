package s3gw

import (
	"cmp"
	"encoding/xml"
	"io"
	"math"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/johannesboyne/gofakes3"
	"golang.org/x/net/http/httpguts"

	"github.com/coppicefs/coppice/engine"
)

// This file stores the file of an HTML form that a browser posts to a bucket.

// maxFormBytes limits what comes before the file, which is read before anyone has been authenticated.
const maxFormBytes = 64 << 10

// form is the fields that precede a form's file. Their names are in lower case.
type form struct {
	fields map[string]string
	file   io.Reader
}

// readForm does nothing unless the request posts a form. It drops the request's headers, which are not signed.
func (r *request) readForm() error {
	if r.Method != http.MethodPost || r.key != "" || len(r.query) > 0 {
		return nil
	}
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		return failf(codeBadForm, "a POST to a bucket must be a form of the type multipart/form-data")
	}
	r.extendDeadline(r.control.SetReadDeadline)
	limited := &io.LimitedReader{R: r.Body, N: maxFormBytes}
	parts, f := multipart.NewReader(limited, parameters["boundary"]), &form{fields: map[string]string{}}
	for f.file == nil {
		part, err := parts.NextRawPart()
		if err != nil {
			return failf(codeBadForm, "a form needs a field named file, after at most %d KiB of other fields",
				maxFormBytes>>10)
		}
		name := strings.ToLower(part.FormName())
		if name == "file" {
			f.file, f.fields["key"] = part, strings.ReplaceAll(f.fields["key"], "${filename}", part.FileName())
			break
		}
		value, err := io.ReadAll(part)
		if _, twice := f.fields[name]; twice || err != nil {
			return failf(codeBadForm, "the form's field %.80q is cut short, or is given twice", name)
		}
		f.fields[name] = string(value)
	}
	limited.N = math.MaxInt64
	origin := r.Header["Origin"]
	r.form, r.Request = f, r.Clone(r.Context())
	r.Header, r.Body, r.ContentLength = http.Header{"Origin": origin}, io.NopCloser(f.file), -1
	return nil
}

// fieldsToHeaders makes the request look like a PUT of the form's file.
func (r *request) fieldsToHeaders() error {
	for name, value := range r.form.fields {
		header := http.CanonicalHeaderKey(name)
		switch {
		case name == "acl":
			header = "X-Amz-Acl"
		case name == "x-amz-algorithm" || name == "x-amz-credential" || name == "x-amz-signature":
			continue
		case !strings.HasPrefix(name, "x-amz-") && !slices.Contains(storedHeaders, header) && name != "content-md5":
			continue
		}
		if !httpguts.ValidHeaderFieldName(header) || !httpguts.ValidHeaderFieldValue(value) {
			return failf(gofakes3.ErrInvalidArgument, "the form's field %.80q cannot be a header", name)
		}
		r.Header.Set(header, value)
	}
	r.key = r.form.fields["key"]
	return cmp.Or(r.checkHeaders(), r.checkExpectedOwner(), r.checkEncryption())
}

func (r *request) postObject() error {
	fields := r.form.fields
	if fields["key"] == "" {
		return failf(gofakes3.ErrInvalidArgument, "a form needs a field named key, before its file")
	}
	minSize, maxSize, err := r.form.checkPolicy(r.bucket)
	if err != nil {
		return err
	}
	if err := r.fieldsToHeaders(); err != nil {
		return err
	}
	o, err := r.newObject()
	if err != nil {
		return err
	}
	if fields["tagging"] != "" {
		var message gofakes3.Tagging
		if err := xml.Unmarshal([]byte(fields["tagging"]), &message); err != nil {
			return failf(gofakes3.ErrMalformedXML, "the form's tagging cannot be parsed")
		}
		if o.Tags, err = tagsIn(message); err != nil {
			return err
		}
	}
	b, err := r.openBody(min(maxSize, maxPut), codeTooLarge)
	if err != nil {
		return err
	}
	stored, err := r.store(o, b, minSize)
	if err != nil {
		return err
	}
	return r.answerForm(stored)
}

func (r *request) answerForm(stored engine.Object) error {
	fields, etag := r.form.fields, quoted(stored.ETag)
	to, err := url.Parse(cmp.Or(fields["success_action_redirect"], fields["redirect"]))
	if err == nil && to.Host != "" {
		added := "bucket=" + url.QueryEscape(r.bucket) + "&key=" + url.QueryEscape(r.key) +
			"&etag=" + url.QueryEscape(etag)
		to.RawQuery = strings.TrimPrefix(to.RawQuery+"&"+added, "&")
		r.setHeader("Location", to.String())
		return r.reply(http.StatusSeeOther)
	}
	location := url.URL{Scheme: "http", Host: r.Host, Path: strings.TrimSuffix(r.URL.Path, "/") + "/" + r.key}
	if r.TLS != nil {
		location.Scheme = "https"
	}
	r.setHeader("Location", location.String())
	switch fields["success_action_status"] {
	case "200":
		return r.reply(http.StatusOK)
	case "201":
		return r.sendXML(http.StatusCreated, "PostResponse",
			struct{ Location, Bucket, Key, ETag string }{location.String(), r.bucket, r.key, etag})
	}
	return r.reply(http.StatusNoContent)
}
