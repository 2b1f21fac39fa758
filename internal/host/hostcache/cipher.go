package hostcache

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"slices"
)

// A piece is sealed in blocks, so that a small read need not fetch and verify all of it.
const (
	blockSize       = 4096
	blockOverhead   = 12 + 16 // the nonce and the tag
	sealedBlockSize = blockSize + blockOverhead
)

// sealedSize returns how many bytes n take on disk.
func sealedSize(n int64) int64 { return n + (n+blockSize-1)/blockSize*blockOverhead }

// secret is the cipher key of one space.
type secret [32]byte

// blockCipher encrypts and authenticates the blocks of one space.
type blockCipher struct{ aead cipher.AEAD }

func newBlockCipher(key secret) blockCipher {
	return blockCipher{must(cipher.NewGCMWithRandomNonce(must(aes.NewCipher(key[:]))))}
}

// must is for calls that fail only if a constant of this package is wrong.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// seal appends the blocks of the piece at an offset to dst.
func (c blockCipher) seal(dst, piece []byte, offset int64) []byte {
	var additional [8]byte
	for block := range slices.Chunk(piece, blockSize) {
		binary.LittleEndian.PutUint64(additional[:], uint64(offset))
		dst = c.aead.Seal(dst, nil, block, additional[:])
		offset += blockSize
	}
	return dst
}

// open appends the content of sealed blocks to dst. The offset is that of the first one.
func (c blockCipher) open(dst, sealed []byte, offset int64) (_ []byte, err error) {
	var additional [8]byte
	for block := range slices.Chunk(sealed, sealedBlockSize) {
		binary.LittleEndian.PutUint64(additional[:], uint64(offset))
		dst, err = c.aead.Open(dst, nil, block, additional[:])
		if err != nil {
			return nil, err
		}
		offset += blockSize
	}
	return dst, nil
}
