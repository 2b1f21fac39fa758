package s3gw

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

func (r *request) ref() (engine.ObjectRef, error) {
	ref := engine.ObjectRef{Key: r.key, Version: r.query.Get("versionId"), WithParts: r.query.Has("partNumber")}
	// Otherwise a script's unset variable would select the latest version.
	if r.query.Has("versionId") && ref.Version == "" {
		return ref, failf(gofakes3.ErrInvalidArgument, "a version's id cannot be empty")
	}
	return ref, nil
}

// requireObject returns err, or S3's error for a delete marker if o is one.
func (r *request) requireObject(o engine.Object, err error) error {
	if errors.Is(err, engine.ErrNotFound) && !r.query.Has("versionId") {
		r.setHeader("x-amz-delete-marker", "false")
	}
	if err != nil || !o.DeleteMarker {
		return err
	}
	r.setVersion(o)
	if !r.query.Has("versionId") {
		return errNoSuchKey
	}
	r.setHeader("Allow", http.MethodDelete)
	return failf(gofakes3.ErrMethodNotAllowed, "that version is a delete marker")
}

func (r *request) describe(withParts bool) (engine.Description, error) {
	ref, err := r.ref()
	if err != nil {
		return engine.Description{}, err
	}
	ref.WithParts = ref.WithParts || withParts
	d, err := r.objects.Describe(ref)
	return d, r.requireObject(d.Object, err)
}

func (r *request) headObject() error {
	d, err := r.describe(false)
	if err != nil {
		return err
	}
	return r.sendObject(d, nil)
}

func (r *request) getObject() error {
	ref, err := r.ref()
	if err != nil {
		return err
	}
	reader, err := r.objects.Open(ref)
	if err != nil {
		return r.requireObject(engine.Object{}, err)
	}
	defer reader.Close()
	if err := r.requireObject(reader.Object, nil); err != nil {
		return err
	}
	return r.sendObject(reader.Description, reader)
}

// span is the part of an object that a request asks for.
type span struct {
	offset, n int64
	partial   bool
	sums      engine.Sums // the checksums of exactly this span, if they are known
}

func (r *request) sendObject(d engine.Description, content io.ReaderAt) error {
	err := r.checkRead("", d.Object)
	if errors.Is(err, errNotModified) {
		r.setValidators(d.Object)
		return r.reply(http.StatusNotModified)
	}
	if err != nil {
		return err
	}
	s, err := r.spanOf(d)
	if err != nil {
		return err
	}
	if content == nil || s.n == 0 {
		return r.startObject(d, s)
	}

	started := false
	for piece, err := range r.g.readAhead(io.NewSectionReader(content, s.offset, s.n)) {
		if err != nil && !started {
			return err
		}
		if err != nil {
			_ = r.toFailure(err)        // This logs the cause.
			panic(http.ErrAbortHandler) // The client then sees that the body was cut short.
		}
		if !started {
			_ = r.startObject(d, s) // It only sets headers, and cannot fail.
			started = true
		}
		if _, err := (clientConn{r}).Write(piece); err != nil {
			panic(http.ErrAbortHandler)
		}
	}
	return nil
}

func (r *request) startObject(d engine.Description, s span) error {
	r.setValidators(d.Object)
	r.setDetails(d)
	r.setHeader("Accept-Ranges", "bytes")
	r.setHeader("Content-Length", strconv.FormatInt(s.n, 10))
	if strings.EqualFold(r.Header.Get("X-Amz-Checksum-Mode"), "ENABLED") {
		r.setChecksum(s.sums)
	}
	if len(d.Parts) > 0 {
		r.setHeader("x-amz-mp-parts-count", strconv.Itoa(len(d.Parts)))
	}
	if !s.partial {
		return r.reply(http.StatusOK)
	}
	r.setHeader("Content-Range", fmt.Sprintf("bytes %d-%d/%d", s.offset, s.offset+s.n-1, d.Size))
	return r.reply(http.StatusPartialContent)
}

var rangePattern = regexp.MustCompile(`^bytes=(\d*)-(\d*)$`)

// spanOf returns the part of an object that the request asks for. It ignores a Range that is malformed or has several
// parts, as HTTP allows.
func (r *request) spanOf(d engine.Description) (span, error) {
	whole := span{n: d.Size, sums: d.Sums}
	if r.query.Has("partNumber") && r.Header.Get("Range") != "" {
		return whole, failf(codeInvalidRequest, "ask for a part or for a range, not both")
	}
	if r.query.Has("partNumber") {
		return r.spanOfPart(d, whole)
	}
	bounds, unchanged := rangePattern.FindStringSubmatch(r.Header.Get("Range")), r.Header.Get("If-Range")
	if bounds == nil || bounds[1]+bounds[2] == "" ||
		unchanged != "" && unchanged != quoted(d.ETag) && unchanged != d.Modified.UTC().Format(http.TimeFormat) {
		return whole, nil
	}
	// ParseInt returns the largest int64 for a number that is too large.
	first, _ := strconv.ParseInt(bounds[1], 10, 64)
	last, _ := strconv.ParseInt(bounds[2], 10, 64)
	switch {
	case bounds[1] == "":
		first, last = max(0, d.Size-last), d.Size
	case bounds[2] == "":
		last = d.Size
	case last < first:
		return whole, nil
	}
	if first >= d.Size {
		r.setHeader("Content-Range", fmt.Sprint("bytes */", d.Size))
		return whole, failf(gofakes3.ErrInvalidRange, "the range is outside the object's %d bytes", d.Size)
	}
	return span{offset: first, n: min(last, d.Size-1) - first + 1, partial: true}, nil
}

func (r *request) spanOfPart(d engine.Description, whole span) (span, error) {
	number, err := r.partNumber()
	if err != nil || number == 1 && len(d.Parts) == 0 {
		return whole, err
	}
	if number > len(d.Parts) {
		return whole, failf(gofakes3.ErrInvalidPart, "the object has no part %d", number)
	}
	part := d.Parts[number-1]
	s := span{n: part.Size, partial: part.Size > 0}
	if part.Checksum != "" {
		s.sums = engine.Sums{Algorithm: d.Algorithm, Checksum: part.Checksum, Composite: d.Composite}
	}
	for _, earlier := range d.Parts[:number-1] {
		s.offset += earlier.Size
	}
	return s, nil
}
