package s3gw

import (
	"cmp"
	"maps"
	"mime"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// This file reads and writes the headers that describe an object.

const (
	metadataPrefix = "x-amz-meta-"
	maxMetadata    = 2 << 10
	defaultType    = "binary/octet-stream"
)

// storedHeaders are stored with an object, as is its metadata.
var storedHeaders = []string{
	"Cache-Control", "Content-Disposition", "Content-Encoding", "Content-Language", "Content-Type", "Expires",
}

func (r *request) headersToStore() (kept []engine.Pair, err error) {
	for _, name := range storedHeaders {
		value := strings.Join(r.Header[name], ",")
		switch name {
		case "Content-Type":
			value = cmp.Or(value, defaultType)
		case "Content-Encoding":
			isFraming := func(coding string) bool { return strings.TrimSpace(coding) == "aws-chunked" }
			value = strings.TrimSpace(strings.Join(slices.DeleteFunc(strings.Split(value, ","), isFraming), ","))
		}
		if value != "" {
			kept = append(kept, engine.Pair{Name: name, Value: value})
		}
	}
	size := 0
	for _, header := range slices.Sorted(maps.Keys(r.Header)) {
		if name := strings.ToLower(header); strings.HasPrefix(name, metadataPrefix) {
			value := strings.Join(r.Header[header], ",")
			kept = append(kept, engine.Pair{Name: name, Value: value})
			size = size + len(name) - len(metadataPrefix) + len(value)
		}
	}
	if size > maxMetadata {
		return nil, failf(gofakes3.ErrMetadataTooLarge, "an object's metadata must total at most %d bytes", maxMetadata)
	}
	return kept, nil
}

// newObject returns the description of the object that a request stores.
func (r *request) newObject() (o engine.NewObject, err error) {
	o.Key, o.If = r.key, r.writeCondition()
	if o.Headers, err = r.headersToStore(); err != nil {
		return o, err
	}
	if o.Tags, err = parseTags(r.Header.Get("X-Amz-Tagging")); err != nil {
		return o, err
	}
	o.Lock, err = r.requestedLock()
	return o, err
}

func quoted(etag string) string { return `"` + etag + `"` }

// versionOf returns an object's version id, which is empty in a bucket that has never had versioning.
func versionOf(objects *engine.Objects, o engine.Object) string {
	if objects.Settings().Versioning == engine.VersioningOff {
		return ""
	}
	return o.Version
}

func (r *request) setVersion(o engine.Object) {
	r.setHeader("x-amz-version-id", versionOf(r.objects, o))
	if o.DeleteMarker {
		r.setHeader("x-amz-delete-marker", "true")
	}
}

// setStoredVersion is like setVersion, but leaves out the null version, as S3 does when it stores an object.
func (r *request) setStoredVersion(o engine.Object) {
	if o.Version != engine.NullVersion {
		r.setVersion(o)
	}
}

func (r *request) setValidators(o engine.Object) {
	r.setHeader("ETag", quoted(o.ETag))
	r.setHeader("Last-Modified", o.Modified.UTC().Format(http.TimeFormat))
	r.setVersion(o)
}

func (r *request) setDetails(d engine.Description) {
	// This default is for a file that was not stored through S3.
	r.setHeader("Content-Type", cmp.Or(mime.TypeByExtension(path.Ext(d.Key)), defaultType))
	for _, header := range d.Headers {
		r.w.Header()[header.Name] = []string{header.Value}
	}
	for _, name := range storedHeaders {
		r.setHeader(name, r.query.Get("response-"+strings.ToLower(name)))
	}
	r.setExpiry(d.Object, d.Tags)
	if len(d.Tags) > 0 {
		r.setHeader("x-amz-tagging-count", strconv.Itoa(len(d.Tags)))
	}
	if d.Lock.Mode != engine.NoRetention {
		r.setHeader("x-amz-object-lock-mode", retentionNames[d.Lock.Mode])
		r.setHeader("x-amz-object-lock-retain-until-date", d.Lock.Until.UTC().Format(time.RFC3339Nano))
	}
	if d.Lock.Hold {
		r.setHeader("x-amz-object-lock-legal-hold", holdNames[true])
	}
}

// parseCount parses a numeric parameter, and caps it at limit, which is also the default.
func parseCount(name, text string, limit int) (int, error) {
	n, err := strconv.ParseUint(cmp.Or(text, strconv.Itoa(limit)), 10, 31)
	if err != nil {
		return 0, failf(gofakes3.ErrInvalidArgument, "%s must be a number that is not negative", name)
	}
	return min(int(n), limit), nil
}
