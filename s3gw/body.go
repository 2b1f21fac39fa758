package s3gw

import (
	"bytes"
	"cmp"
	"crypto/md5"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/xml"
	"errors"
	"hash"
	"io"
	"strconv"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// body is a request's content, with any aws-chunked encoding removed. Its reader must write the same bytes back to it,
// which hashes them, and then call verify to check them against the client's checksums.
type body struct {
	in          io.Reader
	chunks      *dechunker
	size        int64 // negative if it is not known
	read, limit int64
	tooLarge    error

	md5, sha256, checksum hash.Hash // the last two may be nil
	algorithm             *algorithm
	wantMD5, wantSHA256   []byte
	wantChecksum, trailer string
}

// openBody returns the request's body, which may have at most limit bytes. It fails at once if the headers are invalid.
func (r *request) openBody(limit int64, tooLarge code) (b *body, err error) {
	b = &body{
		in:       clientConn{r},
		size:     r.ContentLength,
		limit:    limit,
		md5:      md5.New(),
		trailer:  strings.ToLower(r.Header.Get("X-Amz-Trailer")),
		tooLarge: failf(tooLarge, "this request's body must be at most %d bytes", limit),
	}
	if err := b.chooseEncoding(r); err != nil {
		return nil, err
	}
	if b.size > limit {
		return nil, b.tooLarge
	}
	if values, has := r.Header["Content-Md5"]; has {
		b.wantMD5, err = base64.StdEncoding.DecodeString(values[0])
		if err != nil || len(b.wantMD5) != md5.Size {
			return nil, failf(gofakes3.ErrInvalidDigest, "Content-MD5 must be 16 bytes in base64")
		}
	}
	// The checksum in this request is of the object, and not of the body.
	if r.route.name == "CompleteMultipartUpload" {
		return b, nil
	}
	return b, b.chooseChecksum(r)
}

func (b *body) chooseEncoding(r *request) (err error) {
	payload := r.Header.Get(payloadHeader)
	signed, chunked := chunkedForms[payload]
	switch {
	case chunked && (r.signature != nil || !signed):
		var signer *signature
		if signed {
			signer = r.signature
		}
		b.chunks = newDechunker(b.in, signer)
		b.in, b.size = b.chunks, -1
		if length := r.Header.Get("X-Amz-Decoded-Content-Length"); length != "" {
			b.size, err = strconv.ParseInt(length, 10, 64)
			if err != nil || b.size < 0 {
				return failf(gofakes3.ErrInvalidArgument, "x-amz-decoded-content-length must be a number of bytes")
			}
		}
	case strings.HasPrefix(payload, "STREAMING-"):
		return failf(gofakes3.ErrNotImplemented, "this server cannot read a body that is sent as %.80s", payload)
	case b.trailer != "":
		return failf(codeInvalidRequest, "only an aws-chunked body may have a trailer")
	case payload != "" && payload != unsignedPayload:
		b.wantSHA256, err = hex.DecodeString(payload)
		if err != nil || len(b.wantSHA256) != sha256.Size {
			return failf(gofakes3.ErrInvalidArgument,
				"x-amz-content-sha256 must be a SHA-256 in hex, or %s", unsignedPayload)
		}
		b.sha256 = sha256.New()
	}
	return nil
}

func (b *body) chooseChecksum(r *request) (err error) {
	if b.algorithm, b.wantChecksum, err = r.declaredChecksum(); err != nil {
		return err
	}
	for _, name := range []string{
		strings.TrimPrefix(b.trailer, checksumPrefix), r.Header.Get("X-Amz-Sdk-Checksum-Algorithm"),
	} {
		if err := b.requireChecksum(name); err != nil {
			return err
		}
	}
	return nil
}

// requireChecksum makes the body compute the named checksum. It fails if the request declares another algorithm.
func (b *body) requireChecksum(name string) error {
	a, err := algorithmNamed(name)
	if a != nil && b.algorithm != nil && a != b.algorithm {
		return failf(codeInvalidRequest, "the checksum algorithm must be %s, not %s", a.name, b.algorithm.name)
	}
	b.algorithm = cmp.Or(b.algorithm, a)
	if b.algorithm != nil {
		b.checksum = b.algorithm.new()
	}
	return err
}

func (b *body) Read(p []byte) (int, error) {
	n, err := b.in.Read(p)
	b.read += int64(n)
	switch {
	case b.read > b.limit:
		return 0, b.tooLarge
	case b.size >= 0 && (b.read > b.size || err == io.EOF && b.read < b.size):
		return 0, failf(gofakes3.ErrIncompleteBody, "the body should have %d bytes", b.size)
	}
	return n, err
}

func (b *body) Write(p []byte) (int, error) {
	for _, h := range [...]hash.Hash{b.md5, b.sha256, b.checksum} {
		if h != nil {
			h.Write(p)
		}
	}
	return len(p), nil
}

func (b *body) verify() (engine.Sums, error) {
	sum := b.md5.Sum(nil)
	sums, wanted := engine.Sums{ETag: hex.EncodeToString(sum)}, []string{b.wantChecksum}
	if b.checksum != nil {
		sums.Algorithm, sums.Checksum = b.algorithm.name, encodeSum(b.checksum.Sum(nil))
	}
	if b.chunks != nil {
		value := b.chunks.trailers[b.trailer]
		delete(b.chunks.trailers, b.trailer)
		if len(b.chunks.trailers) > 0 || b.trailer != "" && value == "" {
			return sums, failf(codeBadTrailer, "the body's trailer is not the one that x-amz-trailer names")
		}
		wanted = append(wanted, value)
	}
	if b.sha256 != nil && !bytes.Equal(b.sha256.Sum(nil), b.wantSHA256) {
		return sums, failf(codeBadPayloadHash, "the body does not match x-amz-content-sha256")
	}
	if b.wantMD5 != nil && !bytes.Equal(sum, b.wantMD5) {
		return sums, failf(gofakes3.ErrBadDigest, "the body does not match Content-MD5")
	}
	for _, want := range wanted {
		if want != "" && want != sums.Checksum {
			return sums, failf(gofakes3.ErrBadDigest, "the body does not match its %s", sums.Algorithm)
		}
	}
	return sums, nil
}

// These limit the size of an XML body that changes a setting, and of one that lists keys or parts.
const maxSetting, maxList = 32 << 10, 4 << 20

// readXML decodes the body into message. If optional is set, an empty body is allowed and leaves message unchanged.
func (r *request) readXML(message any, limit int64, optional bool) error {
	b, err := r.openBody(limit, codeMessageTooLarge)
	if err != nil {
		return err
	}
	size := b.size
	if size < 0 {
		size = limit
	}
	if !r.reserve(size, true) {
		return errTooManyMessages
	}
	text, err := io.ReadAll(io.TeeReader(b, b))
	if err != nil {
		return err
	}
	if _, err := b.verify(); err != nil || optional && len(text) == 0 {
		return err
	}
	if bytes.Count(text, []byte("<")) > maxTagsInMessage {
		return failf(gofakes3.ErrMalformedXML, "the XML body has too many elements")
	}
	if err := xml.Unmarshal(text, message); errors.As(err, new(*failure)) {
		return err
	} else if err != nil {
		return failf(gofakes3.ErrMalformedXML, "the XML body cannot be parsed: %.200v", err.Error())
	}
	return nil
}

// unknownElement catches the XML elements that no other field matches, and refuses the message. Such an element may ask
// for a feature that must not be ignored.
type unknownElement struct{}

func (unknownElement) UnmarshalXML(_ *xml.Decoder, start xml.StartElement) error {
	return failf(gofakes3.ErrNotImplemented, "this server does not implement %.80s, and has changed nothing",
		start.Name.Local)
}

// maxTagsInMessage limits the XML tags in a body. It allows for every part of an upload, and bounds the memory that
// many tiny elements would take once decoded.
const maxTagsInMessage = 12 * engine.MaxParts
