// Package frame is how bytes look in the bucket: compressed, encrypted if there is a key, and
// checksummed. It also holds the keys. It does no I/O.
//
//	+------+-------+---------+---------+
//	| body | codec | version | CRC-32C |
//	+------+-------+---------+---------+
//	           1        1         4
//
// The checksum and the encryption both depend on the object's name and the frame's offset, so bytes
// from any other place never verify.
package frame

import (
	"crypto/cipher"
	"encoding/binary"
	"hash/crc32"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/coppicefs/coppice/internal/errs"
)

const (
	version     = 1
	trailerSize = 6

	codecNone = 0
	codecZstd = 1

	// MaxContent is the most bytes of content that one frame holds.
	MaxContent = 1 << 30
	// Overhead is the most bytes by which a frame is larger than its content.
	Overhead = trailerSize + 16
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)

	encoder = sync.OnceValue(func() *zstd.Encoder {
		return must(zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
			zstd.WithWindowSize(128<<10), zstd.WithEncoderConcurrency(2), zstd.WithLowerEncoderMem(true)))
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		return must(zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecoderMaxMemory(MaxContent)))
	})
)

// must panics on an error. It is for calls that can fail only if a constant is wrong.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Codec writes and reads the frames of one object. It is safe for concurrent use.
type Codec struct {
	name string
	seed uint32
	aead cipher.AEAD // nil with no key
}

// NewCodec returns the Codec for an object, whose name must never be used for other content. With
// no key, frames are not encrypted.
func NewCodec(name string, key []byte) Codec {
	c := Codec{name: name, seed: crc32.Checksum([]byte(name), castagnoli)}
	if key != nil {
		c.aead = must(cipher.NewGCM(derive(key, name)))
	}
	return c
}

func (c Codec) checksum(offset int64, b []byte) uint32 {
	return crc32.Update(c.seed^uint32(offset), castagnoli, b)
}

// nonce returns the nonce of the frame at an offset. The offset is enough, since each object has a key of its own.
func nonce(offset int64) []byte {
	return binary.BigEndian.AppendUint64(make([]byte, 4, 12), uint64(offset))
}

// Append adds a frame to an object. Content that compression shrinks by less than a sixth is left as
// it is, which is quicker to read.
func (c Codec) Append(object, content []byte) []byte {
	start := len(object)
	object = encoder().EncodeAll(content, object)
	if len(object)-start >= len(content)-len(content)/6 {
		return c.AppendPlain(object[:start], content)
	}
	return c.seal(object, start, codecZstd)
}

// AppendPlain is like Append, but does not try to compress.
func (c Codec) AppendPlain(object, content []byte) []byte {
	return c.seal(append(object, content...), len(object), codecNone)
}

func (c Codec) seal(object []byte, start int, codec byte) []byte {
	trailer := []byte{codec, version}
	if c.aead != nil {
		object = c.aead.Seal(object[:start], nonce(int64(start)), object[start:], trailer)
	}
	object = append(object, trailer...)
	return binary.LittleEndian.AppendUint32(object, c.checksum(int64(start), object[start:]))
}

// Open verifies the frame that was stored at offset and returns its content, which may be part of
// stored. It leaves stored as it is.
func (c Codec) Open(stored []byte, offset int64) (content []byte, err error) {
	n := len(stored) - trailerSize
	if n < 0 || binary.LittleEndian.Uint32(stored[n+2:]) != c.checksum(offset, stored[:n+2]) {
		return nil, errs.New(errs.ErrDamaged, "bad checksum near byte %d of %s in the bucket", offset, c.name)
	}
	content, trailer := stored[:n], stored[n:n+2]
	if err := errs.Version(c.name+" in the bucket", uint64(trailer[1]), version); err != nil {
		return nil, err
	}
	if c.aead != nil {
		content, err = c.aead.Open(nil, nonce(offset), content, trailer)
	}
	if err == nil && trailer[0] != codecNone {
		content, err = decoder().DecodeAll(content, nil)
	}
	if err != nil {
		return nil, errs.New(errs.ErrDamaged, "byte %d of %s in the bucket cannot be decoded: %w", offset, c.name, err)
	}
	return content, nil
}
