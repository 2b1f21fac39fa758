package s3gw

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// minPart is the smallest size of any part but the last.
const minPart = 5 << 20

// checksumOfUpload returns the kind of checksum that a new upload asks for.
func (r *request) checksumOfUpload() (engine.Sums, error) {
	a, err := algorithmNamed(r.Header.Get("X-Amz-Checksum-Algorithm"))
	kind := strings.ToUpper(r.Header.Get("X-Amz-Checksum-Type"))
	switch {
	case err != nil || a == nil && kind == "":
		return engine.Sums{}, err
	case a != nil && (kind == "FULL_OBJECT" && a.polynomial != 0 || kind == "" && a.name == "CRC64NVME"):
		return engine.Sums{Algorithm: a.name}, nil
	case a != nil && (kind == "COMPOSITE" || kind == "") && a.name != "CRC64NVME":
		return engine.Sums{Algorithm: a.name, Composite: true}, nil
	}
	return engine.Sums{}, failf(codeInvalidRequest,
		"a checksum's type must be FULL_OBJECT for a CRC, or COMPOSITE for any algorithm but CRC64NVME")
}

func (r *request) startUpload() error {
	o, err := r.newObject()
	if err != nil {
		return err
	}
	if o.Sums, err = r.checksumOfUpload(); err != nil {
		return err
	}
	id, err := r.objects.StartUpload(o)
	if err != nil {
		return err
	}
	r.setHeader(checksumPrefix+"algorithm", o.Algorithm)
	r.setHeader(checksumPrefix+"type", checksumType(o.Sums))
	return r.replyXML("InitiateMultipartUploadResult", struct {
		Bucket, Key string
		ID          string `xml:"UploadId"`
	}{r.bucket, r.key, id})
}

func (r *request) partNumber() (int, error) {
	n, err := strconv.Atoi(r.query.Get("partNumber"))
	if err != nil || n < 1 || n > engine.MaxParts {
		return 0, failf(gofakes3.ErrInvalidArgument, "a part's number must be from 1 to %d", engine.MaxParts)
	}
	return n, nil
}

func (r *request) uploadAndPartNumber() (upload engine.Object, number int, err error) {
	err = r.objects.Writable()
	if err == nil {
		number, err = r.partNumber()
	}
	if err == nil {
		upload, _, err = r.objects.Upload(r.key, r.query.Get("uploadId"), 0, 0)
	}
	return upload, number, err
}

func (r *request) putPart() error {
	upload, number, err := r.uploadAndPartNumber()
	if err != nil {
		return err
	}
	b, err := r.openContent()
	if err != nil {
		return err
	}
	if err := b.requireChecksum(upload.Algorithm); err != nil {
		return err
	}
	content, sums, err := r.stage(b)
	if err != nil {
		return err
	}
	defer content.Close()
	if _, err := r.objects.PutPart(r.key, upload.Upload, number, sums, content); err != nil {
		return err
	}
	r.setHeader("ETag", quoted(sums.ETag))
	r.setHeader(checksumHeader(sums.Algorithm), sums.Checksum)
	return r.reply(http.StatusOK)
}

type listedPart struct {
	PartNumber   int
	LastModified gofakes3.ContentTime
	ETag         string `xml:",omitempty"`
	Size         int64
	Checksum     *checksumElement
}

func (r *request) listParts() error {
	limit, err := parseCount("max-parts", r.query.Get("max-parts"), maxPage)
	after, markerErr := parseCount("part-number-marker", cmp.Or(r.query.Get("part-number-marker"), "0"),
		engine.MaxParts)
	if err := cmp.Or(err, markerErr); err != nil {
		return err
	}
	upload, parts, err := r.objects.Upload(r.key, r.query.Get("uploadId"), after, limit+1)
	if err != nil {
		return err
	}
	var listed []listedPart
	last := after
	for _, p := range parts[:min(limit, len(parts))] {
		last = p.Number
		listed = append(listed, listedPart{
			p.Number, gofakes3.NewContentTime(p.Modified), quoted(p.ETag), p.Size, elementOf(p.Algorithm, p.Checksum),
		})
	}
	return r.replyXML("ListPartsResult", struct {
		Bucket, Key                                      string
		ID                                               string `xml:"UploadId"`
		Initiator, Owner                                 *gofakes3.UserInfo
		StorageClass                                     gofakes3.StorageClass
		ChecksumAlgorithm, ChecksumType                  string `xml:",omitempty"`
		PartNumberMarker, NextPartNumberMarker, MaxParts int
		IsTruncated                                      bool
		Part                                             []listedPart
	}{
		r.bucket, r.key, upload.Upload, r.owner(), r.owner(), "", upload.Algorithm, checksumType(upload.Sums),
		after, last, limit, limit > 0 && len(parts) > limit, listed,
	})
}

// wantedPart is a part that a CompleteMultipartUpload request lists.
type wantedPart struct {
	gofakes3.CompletedPart
	Checksums []checksumElement `xml:",any"`
}

func (w wantedPart) matches(p engine.Part) bool {
	return strings.Trim(w.ETag, `" `) == p.ETag && !slices.ContainsFunc(w.Checksums, func(c checksumElement) bool {
		return strings.HasPrefix(c.XMLName.Local, "Checksum") && c.Value != "" &&
			(c.XMLName.Local != "Checksum"+p.Algorithm || c.Value != p.Checksum)
	})
}

// chooseParts returns the stored parts that a request lists. It runs while the disk is locked, so a part that is being
// uploaded again either matches the list or makes the request fail.
func chooseParts(wanted []wantedPart, stored []engine.Part) (chosen []engine.Part, err error) {
	for i, w := range wanted {
		next := i + 1
		if next < len(wanted) && wanted[next].PartNumber == w.PartNumber {
			continue // The client uploaded the part twice, and lists both results.
		}
		if next < len(wanted) && wanted[next].PartNumber < w.PartNumber {
			return nil, failf(gofakes3.ErrInvalidPartOrder, "parts must be listed in ascending order")
		}
		at, found := slices.BinarySearchFunc(stored, w.PartNumber, func(p engine.Part, number int) int {
			return cmp.Compare(p.Number, number)
		})
		if !found || !w.matches(stored[at]) {
			return nil, failf(gofakes3.ErrInvalidPart, "the upload has no part %d with that ETag and checksum",
				w.PartNumber)
		}
		chosen = append(chosen, stored[at])
	}
	for _, p := range chosen[:len(chosen)-1] {
		if p.Size < minPart {
			return nil, failf(codeTooSmall,
				"part %d has %d bytes, but every part except the last must have at least 5 MiB", p.Number, p.Size)
		}
	}
	return chosen, nil
}

// combinedSums returns the sums of the object that the parts make. It fails if they differ from what the request
// declares.
func (r *request) combinedSums(kind engine.Sums, parts []engine.Part) (engine.Sums, error) {
	declared, want, err := r.declaredChecksum()
	if err != nil {
		return kind, err
	}
	if declared != nil && kind.Algorithm == "" { // The upload asked for no checksum, but its parts may have them.
		kind = engine.Sums{Algorithm: declared.name, Composite: declared.polynomial == 0 || strings.Contains(want, "-")}
	}
	var size int64
	for i := range parts {
		size += parts[i].Size
		if kind.Algorithm == "" {
			parts[i].Checksum = ""
		} else if parts[i].Algorithm != kind.Algorithm {
			return kind, failf(codeInvalidRequest, "part %d has no %s", parts[i].Number, kind.Algorithm)
		}
	}
	sums := combineSums(kind, parts)
	if wanted := r.Header.Get("X-Amz-Mp-Object-Size"); wanted != "" && wanted != strconv.FormatInt(size, 10) {
		return sums, failf(codeInvalidRequest,
			"the parts have %d bytes, which does not match x-amz-mp-object-size", size)
	}
	if bare, _, _ := strings.Cut(sums.Checksum, "-"); declared != nil &&
		(declared.name != sums.Algorithm || want != sums.Checksum && want != bare) {
		return sums, failf(gofakes3.ErrBadDigest, "the object does not match its %s", declared.name)
	}
	return sums, nil
}

func (r *request) completeUpload() error {
	var message struct{ Part []wantedPart }
	if err := r.objects.Writable(); err != nil {
		return err
	}
	if err := r.readXML(&message, maxList, false); err != nil {
		return err
	}
	if len(message.Part) == 0 {
		return failf(gofakes3.ErrMalformedXML, "an object needs at least one part")
	}
	stored, err := r.objects.CompleteUpload(engine.Completion{
		Key: r.key, Upload: r.query.Get("uploadId"), If: r.writeCondition(),
		Choose: func(upload engine.Object, parts []engine.Part) (_ []engine.Part, sums engine.Sums, err error) {
			parts, err = chooseParts(message.Part, parts)
			if err == nil {
				sums, err = r.combinedSums(upload.Sums, parts)
			}
			return parts, sums, err
		},
	})
	if err != nil {
		return err
	}
	r.setStoredVersion(stored)
	scheme := "http://"
	if r.TLS != nil {
		scheme = "https://"
	}
	location := scheme + r.Host + escapePath(r.URL.Path)
	return r.replyXML("CompleteMultipartUploadResult", struct {
		Location, Bucket, Key, ETag string
		Checksum                    *checksumElement
		ChecksumType                string `xml:",omitempty"`
	}{
		location, r.bucket, r.key, quoted(stored.ETag), elementOf(stored.Algorithm, stored.Checksum),
		checksumType(stored.Sums),
	})
}

func (r *request) abortUpload() error {
	if err := r.objects.AbortUpload(r.key, r.query.Get("uploadId")); err != nil {
		return err
	}
	return r.reply(http.StatusNoContent)
}
