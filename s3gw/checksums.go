package s3gw

import (
	"context"
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/xml"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"slices"
	"strings"

	"github.com/minio/crc64nvme"

	"github.com/coppicefs/coppice/engine"
)

// algorithm is a kind of checksum.
type algorithm struct {
	name string
	new  func() hash.Hash
	// polynomial is the reversed polynomial of a CRC, and zero for other algorithms. Only for a CRC can a whole
	// object's checksum be computed from those of its parts.
	polynomial uint64
}

var algorithms = []*algorithm{
	{"CRC32", func() hash.Hash { return crc32.NewIEEE() }, crc32.IEEE},
	{"CRC32C", func() hash.Hash { return crc32.New(crc32.MakeTable(crc32.Castagnoli)) }, crc32.Castagnoli},
	{"CRC64NVME", func() hash.Hash { return crc64nvme.New() }, crc64nvme.NVME},
	{name: "SHA1", new: sha1.New},
	{name: "SHA256", new: sha256.New},
	{name: "SHA512", new: sha512.New},
	{name: "MD5", new: md5.New},
}

// algorithmNamed looks an algorithm up. It returns nil for an empty name.
func algorithmNamed(name string) (*algorithm, error) {
	for _, a := range algorithms {
		if strings.EqualFold(a.name, name) {
			return a, nil
		}
	}
	if name == "" {
		return nil, nil
	}
	return nil, failf(codeInvalidRequest, "%.40q is not a checksum that this server knows", name)
}

const checksumPrefix = "x-amz-checksum-"

func checksumHeader(algorithm string) string { return checksumPrefix + strings.ToLower(algorithm) }

var encodeSum = base64.StdEncoding.EncodeToString

// declaredChecksum returns the checksum in the request's headers, if there is one.
func (r *request) declaredChecksum() (found *algorithm, value string, err error) {
	for _, a := range algorithms {
		v := r.Header.Get(checksumHeader(a.name))
		if v != "" && found != nil {
			return nil, "", failf(codeInvalidRequest, "a request may have at most one checksum")
		}
		if v != "" {
			found, value = a, v
		}
	}
	return found, value, nil
}

// sumRange computes the checksum of a range of content. It stops early if ctx ends.
func (a *algorithm) sumRange(ctx context.Context, content io.ReaderAt, offset, n int64) (string, error) {
	if n > engine.MaxPartSize {
		return "", failf(codeTooLarge, "a copy that needs a new checksum must be at most 5 GiB; copy it in parts")
	}
	h, in := a.new(), io.NewSectionReader(content, offset, n)
	for ; n > 0; n -= largeBuffer {
		if ctx.Err() != nil {
			return "", failf(codeTimeout, "the request was cancelled while its checksum was being computed")
		}
		if _, err := io.CopyN(h, in, min(n, largeBuffer)); err != nil {
			return "", err
		}
	}
	return encodeSum(h.Sum(nil)), nil
}

func checksumType(s engine.Sums) string {
	switch {
	case s.Algorithm == "":
		return ""
	case s.Composite:
		return "COMPOSITE"
	}
	return "FULL_OBJECT"
}

func (r *request) setChecksum(s engine.Sums) {
	if s.Algorithm != "" {
		r.setHeader(checksumHeader(s.Algorithm), s.Checksum)
		r.setHeader(checksumPrefix+"type", checksumType(s))
	}
}

// checksumElement is an XML element such as <ChecksumCRC32>, whose name gives the algorithm.
type checksumElement struct {
	XMLName xml.Name
	Value   string `xml:",chardata"`
}

func elementOf(algorithm, checksum string) *checksumElement {
	if known, _ := algorithmNamed(algorithm); known == nil { // A stored name can be any text, which XML cannot escape.
		return nil
	}
	return &checksumElement{xml.Name{Local: "Checksum" + algorithm}, checksum}
}

// combineSums returns the ETag and checksum of the object that the parts make. Kind is the kind of checksum that the
// upload asked for.
func combineSums(kind engine.Sums, parts []engine.Part) engine.Sums {
	etags, count := md5.New(), fmt.Sprint("-", len(parts))
	for _, p := range parts {
		sum, _ := hex.DecodeString(p.ETag) // The server made the ETag, so it is valid hex.
		etags.Write(sum)
	}
	kind.ETag = hex.EncodeToString(etags.Sum(nil)) + count
	a, _ := algorithmNamed(kind.Algorithm)
	if a == nil {
		return kind
	}

	var crc uint64
	composite := a.new()
	for _, p := range parts {
		sum, _ := base64.StdEncoding.DecodeString(p.Checksum)
		composite.Write(sum)
		if !kind.Composite {
			crc = a.extend(crc, p.Size) ^ binary.BigEndian.Uint64(append(make([]byte, 8, 16), sum...)[len(sum):])
		}
	}
	kind.Checksum = encodeSum(composite.Sum(nil)) + count
	if !kind.Composite {
		kind.Checksum = encodeSum(binary.BigEndian.AppendUint64(nil, crc)[8-composite.Size():])
	}
	return kind
}

// extend returns the contribution of a CRC to the CRC of the same data with n more bytes after it. That is crc times x
// to the power 8n, modulo the polynomial. Bits are reversed, so the highest bit stands for 1.
func (a *algorithm) extend(crc uint64, n int64) uint64 {
	one := uint64(1) << 31
	if a.polynomial>>32 != 0 {
		one = 1 << 63
	}
	times := func(x, y uint64) (product uint64) {
		for bit := one; bit != 0; bit, y = bit>>1, y>>1^y&1*a.polynomial {
			if x&bit != 0 {
				product ^= y
			}
		}
		return product
	}
	for power := one >> 8; n > 0; n, power = n>>1, times(power, power) {
		if n&1 != 0 {
			crc = times(crc, power)
		}
	}
	return crc
}

// isChecksumOfNothing reports whether a header has the checksum of an empty body. The JavaScript SDK puts that in every
// URL that it presigns for a PUT, and Amazon ignores it there (localstack/localstack#12169).
func isChecksumOfNothing(header, value string) bool {
	return slices.ContainsFunc(algorithms, func(a *algorithm) bool {
		return strings.EqualFold(header, checksumHeader(a.name)) && value == encodeSum(a.new().Sum(nil))
	})
}
