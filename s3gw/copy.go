package s3gw

import (
	"cmp"
	"crypto/md5"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

const sourceHeader = "X-Amz-Copy-Source"

// source is the object that a request copies.
type source struct {
	*engine.ObjectReader
	isTarget bool // set if it is the object that the request would replace
}

func (r *request) openSource(withParts bool) (source, error) {
	if err := r.objects.Writable(); err != nil {
		return source{}, err
	}
	escaped, version, named := strings.Cut(r.Header.Get(sourceHeader), "?versionId=")
	path, err := url.PathUnescape(escaped)
	bucket, key, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	if err != nil || key == "" || named && version == "" {
		return source{}, failf(gofakes3.ErrInvalidArgument,
			"a copy's source must be BUCKET/KEY, URL-encoded, with an optional ?versionId=ID")
	}
	objects, err := r.open(bucket)
	if err != nil {
		return source{}, err
	}
	reader, err := objects.OpenToShare(engine.ObjectRef{Key: key, Version: version, WithParts: withParts})
	if err != nil && named {
		return source{}, recode(err, engine.ErrNotFound, gofakes3.ErrNoSuchVersion)
	}
	if err != nil {
		return source{}, recode(err, engine.ErrNotFound, gofakes3.ErrNoSuchKey)
	}
	switch {
	case reader.DeleteMarker && named:
		err = failf(codeInvalidRequest, "a delete marker cannot be copied")
	case reader.DeleteMarker:
		err = errNoSuchKey
	case r.checkRead(sourceHeader+"-", reader.Object) != nil:
		err = errCondition
	}
	if err != nil {
		return source{}, errors.Join(err, reader.Close())
	}
	r.setHeader("x-amz-copy-source-version-id", versionOf(objects, reader.Object))
	return source{reader, bucket == r.bucket && key == r.key && !named}, nil
}

// replaces reads a directive that says whether a copy takes something from the request or from its source.
func (r *request) replaces(header string) (bool, error) {
	directive := cmp.Or(r.Header.Get(header), "COPY")
	if directive != "COPY" && directive != "REPLACE" {
		return false, failf(gofakes3.ErrInvalidArgument, "%s must be COPY or REPLACE", header)
	}
	return directive == "REPLACE", nil
}

type copyResult struct {
	ETag         string
	LastModified gofakes3.ContentTime
	Checksum     *checksumElement
	ChecksumType string `xml:",omitempty"`
}

func (r *request) copyObject() error {
	o, err := r.newObject()
	newHeaders, headersErr := r.replaces("x-amz-metadata-directive")
	newTags, tagsErr := r.replaces("x-amz-tagging-directive")
	algorithm, algorithmErr := algorithmNamed(r.Header.Get("X-Amz-Checksum-Algorithm"))
	if err := cmp.Or(err, headersErr, tagsErr, algorithmErr); err != nil {
		return err
	}
	if r.Header.Get(sourceHeader+"-Range") != "" {
		return failf(gofakes3.ErrInvalidArgument, "only UploadPartCopy can copy a range")
	}
	from, err := r.openSource(true)
	if err != nil {
		return err
	}
	defer from.Close()
	if from.isTarget && !newHeaders && algorithm == nil {
		return failf(codeInvalidRequest, "copying an object to itself must change its metadata")
	}
	o.Sums, o.Parts = from.Sums, from.Parts
	if !newHeaders {
		o.Headers = from.Headers
	}
	if !newTags {
		o.Tags = from.Tags
	}

	content, err := from.Content(0, from.Size)
	if err == nil && algorithm != nil && (algorithm.name != from.Algorithm || from.Composite) {
		o.Algorithm, o.Composite, o.Parts = algorithm.name, false, nil
		o.Checksum, err = algorithm.sumRange(r.Context(), from, 0, from.Size)
	}
	if err != nil {
		return err
	}
	stored, err := r.objects.Put(o, content)
	if err != nil {
		return err
	}
	r.setStoredVersion(stored)
	return r.replyXML("CopyObjectResult", copyResult{
		quoted(stored.ETag), gofakes3.NewContentTime(stored.Modified), elementOf(stored.Algorithm, stored.Checksum),
		checksumType(stored.Sums),
	})
}

// copyPart reads the source's bytes only if the upload needs their checksum. A part of an object therefore gets a
// synthetic ETag, and not an MD5.
func (r *request) copyPart() error {
	upload, number, err := r.uploadAndPartNumber()
	if err != nil {
		return err
	}
	from, err := r.openSource(false)
	if err != nil {
		return err
	}
	defer from.Close()
	offset, n, err := r.rangeToCopy(from.Size)
	if err != nil {
		return err
	}
	sums := engine.Sums{ETag: from.ETag, Algorithm: upload.Algorithm}
	if n < from.Size || strings.Contains(from.ETag, "-") {
		sums.ETag = fmt.Sprintf("%x", md5.Sum(fmt.Appendln(nil, from.ETag, offset, n)))
	}
	content, err := from.Content(offset, n)
	if algorithm, _ := algorithmNamed(upload.Algorithm); err == nil && algorithm != nil {
		sums.Checksum, err = algorithm.sumRange(r.Context(), from, offset, n)
	}
	if err != nil {
		return err
	}
	part, err := r.objects.PutPart(r.key, upload.Upload, number, sums, content)
	if err != nil {
		return err
	}
	return r.replyXML("CopyPartResult", copyResult{
		ETag:         quoted(part.ETag),
		LastModified: gofakes3.NewContentTime(part.Modified),
		Checksum:     elementOf(part.Algorithm, part.Checksum),
	})
}

var copyRangePattern = regexp.MustCompile(`^bytes=(\d{1,18})-(\d{1,18})$`)

func (r *request) rangeToCopy(size int64) (offset, n int64, err error) {
	text, last := r.Header.Get(sourceHeader+"-Range"), size-1
	bounds := copyRangePattern.FindStringSubmatch(text)
	if bounds != nil {
		offset, _ = strconv.ParseInt(bounds[1], 10, 64) // The pattern has checked both numbers.
		last, _ = strconv.ParseInt(bounds[2], 10, 64)
	}
	n = last + 1 - offset
	switch {
	case text != "" && (bounds == nil || n <= 0):
		return 0, 0, failf(gofakes3.ErrInvalidArgument, "a range to copy must have the form bytes=FIRST-LAST")
	case last >= size:
		return 0, 0, failf(gofakes3.ErrInvalidRange, "the range goes past the source's %d bytes", size)
	case n > engine.MaxPartSize:
		return 0, 0, failf(codeTooLarge, "a part must be at most 5 GiB")
	}
	return offset, n, nil
}
