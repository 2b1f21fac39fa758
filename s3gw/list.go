package s3gw

import (
	"cmp"
	"encoding/base64"
	"encoding/xml"
	"fmt"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// maxPage is the largest number of entries in one page of any listing.
const maxPage = 1000

// text is a key, or part of one. XML cannot hold most control characters, and encoding/xml would replace them. Like S3,
// text writes character references instead, which a client either reads or refuses.
type text string

func (t text) MarshalXML(e *xml.Encoder, start xml.StartElement) error {
	invalidInXML := func(c rune) bool { return c < ' ' || c == 0xfffe || c == 0xffff }
	if !strings.ContainsFunc(string(t), invalidInXML) {
		return e.EncodeElement(string(t), start)
	}
	var escaped struct {
		XML []byte `xml:",innerxml"`
	}
	for _, c := range t {
		escaped.XML = fmt.Appendf(escaped.XML, "&#x%x;", c)
	}
	return e.EncodeElement(escaped, start)
}

// page holds the fields that every listing of keys has.
type page struct {
	Prefix         text
	Delimiter      text   `xml:",omitempty"`
	EncodingType   string `xml:",omitempty"`
	IsTruncated    bool
	CommonPrefixes []struct{ Prefix text }

	objects []engine.Object
	limit   int
	next    engine.ListOptions // zero after the last page
}

func (p *page) text(key string) text {
	if p.EncodingType != "" {
		return text(escapePath(key))
	}
	return text(key)
}

func (r *request) list(
	list func(engine.ListOptions) (engine.Listing, error), limitName, after, afterID string,
) (p page, err error) {
	if p.limit, err = parseCount(limitName, r.query.Get(limitName), maxPage); err != nil {
		return p, err
	}
	p.EncodingType = r.query.Get("encoding-type")
	if p.EncodingType != "" && p.EncodingType != "url" {
		return p, failf(gofakes3.ErrInvalidArgument, "the only encoding-type is url")
	}
	opts := engine.ListOptions{
		Prefix:    r.query.Get("prefix"),
		Delimiter: r.query.Get("delimiter"),
		After:     after,
		AfterID:   afterID,
		Limit:     p.limit,
	}
	found, err := list(opts)
	if size := memoryOf(found); !r.reserve(size, false) { // Drop the page while waiting for memory, and list again.
		if !r.reserve(size, true) {
			return p, errTooManyMessages
		}
		found, err = list(opts)
	}
	p.Prefix, p.Delimiter, p.objects = p.text(opts.Prefix), p.text(opts.Delimiter), found.Objects
	for _, prefix := range found.Prefixes {
		p.CommonPrefixes = append(p.CommonPrefixes, struct{ Prefix text }{p.text(prefix)})
	}
	p.IsTruncated = found.Next != nil
	if p.IsTruncated {
		p.next = *found.Next
	}
	return p, err
}

// memoryOf estimates the memory that a page takes until it has been sent: each entry twice, and its escaped key.
func memoryOf(found engine.Listing) (size int64) {
	for _, o := range found.Objects {
		size += 512 + 4*int64(len(o.Key))
	}
	for _, prefix := range found.Prefixes {
		size += 4 * int64(len(prefix))
	}
	return size
}

// listed is an object, a version or a delete marker.
type listed struct {
	XMLName      xml.Name
	Key          text
	Version      string `xml:"VersionId,omitempty"`
	IsLatest     *bool
	LastModified gofakes3.ContentTime
	ETag         string `xml:",omitempty"`
	Size         *int64
	StorageClass gofakes3.StorageClass `xml:",omitempty"`
	Algorithm    string                `xml:"ChecksumAlgorithm,omitempty"`
	ChecksumType string                `xml:",omitempty"`
	Owner        *gofakes3.UserInfo
}

func (p *page) entries(element string, owner *gofakes3.UserInfo) []listed {
	entries := make([]listed, len(p.objects))
	for i := range entries {
		o, e := &p.objects[i], &entries[i]
		e.XMLName.Local = "DeleteMarker"
		e.Key = p.text(o.Key)
		e.LastModified = gofakes3.NewContentTime(o.Modified)
		e.Owner = owner
		if element == "Version" {
			e.Version, e.IsLatest = o.Version, &o.Latest
		}
		if !o.DeleteMarker {
			e.XMLName.Local, e.ETag, e.Size, e.StorageClass = element, quoted(o.ETag), &o.Size, gofakes3.StorageStandard
			e.Algorithm, e.ChecksumType = o.Algorithm, checksumType(o.Sums)
		}
	}
	return entries
}

func (r *request) listObjects() error {
	marker := r.query.Get("marker")
	p, err := r.list(r.objects.List, "max-keys", marker, "")
	if err != nil {
		return err
	}
	p.Prefix = text(r.query.Get("prefix")) // Clients do not decode the prefix in version 1.
	return r.replyXML("ListBucketResult", struct {
		Name       string
		MaxKeys    int
		Marker     text
		NextMarker text `xml:",omitempty"`
		page
		Entries []listed
	}{r.bucket, p.limit, p.text(marker), p.text(p.next.After), p, p.entries("Contents", r.owner())})
}

func (r *request) listObjectsV2() error {
	token, start := r.query["continuation-token"], r.query.Get("start-after")
	after, err := base64.RawURLEncoding.DecodeString(r.query.Get("continuation-token"))
	if err != nil || r.query.Get("list-type") != "2" {
		return failf(gofakes3.ErrInvalidArgument,
			"list-type must be 2, and any continuation-token must be one that this server returned")
	}
	p, err := r.list(r.objects.List, "max-keys", cmp.Or(string(after), start), "")
	if err != nil {
		return err
	}
	var owner *gofakes3.UserInfo
	if strings.EqualFold(r.query.Get("fetch-owner"), "true") {
		owner = r.owner()
	}
	return r.replyXML("ListBucketResult", struct {
		Name                  string
		MaxKeys, KeyCount     int
		StartAfter            text `xml:",omitempty"`
		ContinuationToken     []string
		NextContinuationToken string `xml:",omitempty"`
		page
		Entries []listed
	}{
		r.bucket, p.limit, len(p.objects) + len(p.CommonPrefixes), p.text(start), token,
		base64.RawURLEncoding.EncodeToString([]byte(p.next.After)), p, p.entries("Contents", owner),
	})
}

func (r *request) listVersions() error {
	key, version := r.query.Get("key-marker"), r.query.Get("version-id-marker")
	if key == "" && version != "" {
		return failf(gofakes3.ErrInvalidArgument, "a version-id-marker needs a key-marker")
	}
	p, err := r.list(r.objects.ListVersions, "max-keys", key, version)
	if err != nil {
		return err
	}
	return r.replyXML("ListVersionsResult", struct {
		Name          string
		MaxKeys       int
		KeyMarker     text
		Version       string `xml:"VersionIdMarker"`
		NextKeyMarker text   `xml:",omitempty"`
		NextVersion   string `xml:"NextVersionIdMarker,omitempty"`
		page
		Entries []listed
	}{
		r.bucket, p.limit, p.text(key), version, p.text(p.next.After), p.next.AfterID, p,
		p.entries("Version", r.owner()),
	})
}

type listedUpload struct {
	Key              text
	ID               string `xml:"UploadId"`
	Initiated        gofakes3.ContentTime
	Initiator, Owner *gofakes3.UserInfo
	StorageClass     gofakes3.StorageClass
}

func (r *request) listUploads() error {
	key, id := r.query.Get("key-marker"), r.query.Get("upload-id-marker")
	p, err := r.list(r.objects.ListUploads, "max-uploads", key, id)
	if err != nil {
		return err
	}
	var uploads []listedUpload
	for _, o := range p.objects {
		uploads = append(uploads, listedUpload{
			p.text(o.Key), o.Upload, gofakes3.NewContentTime(o.Modified), r.owner(), r.owner(), "",
		})
	}
	return r.replyXML("ListMultipartUploadsResult", struct {
		Bucket        string
		MaxUploads    int
		KeyMarker     text
		ID            string `xml:"UploadIdMarker"`
		NextKeyMarker text   `xml:",omitempty"`
		NextID        string `xml:"NextUploadIdMarker,omitempty"`
		page
		Upload []listedUpload
	}{r.bucket, p.limit, p.text(key), id, p.text(p.next.After), p.next.AfterID, p, uploads})
}
