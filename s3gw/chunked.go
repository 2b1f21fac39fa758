package s3gw

import (
	"bufio"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"strconv"
	"strings"

	"github.com/johannesboyne/gofakes3"
)

// chunkedForms are the values of x-amz-content-sha256 that mean an aws-chunked body, and whether it is signed:
//
//	body    = chunk* "0" [ ";chunk-signature=" hex ] CRLF trailer* CRLF
//	chunk   = size [ ";chunk-signature=" hex ] CRLF bytes CRLF
//	trailer = name ":" value CRLF
var chunkedForms = map[string]bool{
	"STREAMING-UNSIGNED-PAYLOAD-TRAILER":         false,
	"STREAMING-AWS4-HMAC-SHA256-PAYLOAD":         true,
	"STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER": true,
}

const maxTrailers = 1 << 10

var errBadChunk = failf(gofakes3.ErrIncompleteBody, "the body's aws-chunked encoding is malformed, or cut short")

// dechunker decodes an aws-chunked body. It returns a chunk's bytes before it has checked their signature, so that a
// chunk of any size needs no memory. Nothing may therefore be stored until it has returned io.EOF.
type dechunker struct {
	in     *bufio.Reader
	signer *signature // nil if the chunks are not signed

	left      int64 // the unread bytes of the current chunk
	sum       hash.Hash
	signature string
	ended     bool
	trailers  map[string]string
}

func newDechunker(in io.Reader, signer *signature) *dechunker {
	return &dechunker{in: bufio.NewReader(in), signer: signer, sum: sha256.New(), trailers: map[string]string{}}
}

func (d *dechunker) Read(p []byte) (n int, err error) {
	if d.left == 0 && !d.ended {
		err = d.startChunk()
	}
	if err == nil && d.ended {
		return 0, io.EOF
	}
	if err == nil {
		n, err = d.in.Read(p[:min(int64(len(p)), d.left)])
	}
	d.left -= int64(n)
	if d.signer != nil {
		d.sum.Write(p[:n])
	}
	if err == nil && d.left == 0 {
		err = d.endChunk()
	}
	if errors.Is(err, io.EOF) || errors.Is(err, bufio.ErrBufferFull) {
		err = errBadChunk
	}
	return n, err
}

func (d *dechunker) line() (string, error) {
	line, err := d.in.ReadSlice('\n')
	text, whole := strings.CutSuffix(string(line), "\r\n")
	if err == nil && !whole {
		err = errBadChunk
	}
	return text, err
}

func (d *dechunker) startChunk() error {
	line, err := d.line()
	if err != nil {
		return err
	}
	size, extension, _ := strings.Cut(line, ";")
	left, err := strconv.ParseUint(size, 16, 63)
	if err != nil {
		return errBadChunk
	}
	d.left, d.signature = int64(left), strings.TrimPrefix(extension, "chunk-signature=")
	if d.left > 0 {
		return nil
	}
	if err := d.verifyChunk(); err != nil {
		return err
	}
	d.ended = true
	return d.readTrailers()
}

func (d *dechunker) endChunk() error {
	line, err := d.line()
	if err != nil {
		return err
	}
	if line != "" {
		return errBadChunk
	}
	return d.verifyChunk()
}

var emptySHA256 = hexSHA256("")

func (d *dechunker) verifyChunk() error {
	if d.signer == nil {
		return nil
	}
	defer d.sum.Reset()
	return d.signer.verifyNext(d.signature, "-PAYLOAD", emptySHA256, hex.EncodeToString(d.sum.Sum(nil)))
}

func (d *dechunker) readTrailers() error {
	rest, err := io.ReadAll(io.LimitReader(d.in, maxTrailers+1))
	if err != nil {
		return err
	}
	if len(rest) > maxTrailers {
		return failf(codeBadTrailer, "the body has data after its last chunk")
	}
	var signed, signature string
	for line := range strings.Lines(string(rest)) {
		name, value, found := strings.Cut(strings.TrimSpace(line), ":")
		name, value = strings.ToLower(name), strings.TrimSpace(value)
		switch {
		case name == "" && !found:
		case !found:
			return failf(codeBadTrailer, "a trailer must have the form NAME:VALUE")
		case name == "x-amz-trailer-signature":
			signature = value
		default:
			d.trailers[name], signed = value, signed+name+":"+value+"\n"
		}
	}
	if d.signer == nil || signed == "" {
		return nil
	}
	return d.signer.verifyNext(signature, "-TRAILER", hexSHA256(signed))
}
