package hostcache

import (
	"bytes"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"math"
)

// Scope names the bytes of one epoch of one store of one authenticated server.
type Scope [32]byte

// Space is the part of a cache that holds one scope's pieces. Pieces may overlap, but an offset must always be given
// the same byte. It is safe for concurrent use.
type Space struct {
	cache *Cache
	// id is short to keep the index small. Two spaces may share one, so a read also checks or uses the secret.
	id     uint64
	secret secret
	cipher blockCipher
}

// Space returns a scope's part of the cache. If the key is not empty, it encrypts and authenticates the pieces on disk.
// It is never stored, and the same scope with another key is another space. A Space needs no closing.
func (c *Cache) Space(scope Scope, key []byte) *Space {
	derived := must(hkdf.Key(sha256.New, key, scope[:], "coppice host cache space", len(secret{})+8))
	s := &Space{cache: c, secret: secret(derived), id: binary.LittleEndian.Uint64(derived[len(secret{}):])}
	s.cipher = newBlockCipher(s.secret)
	return s
}

// spanOf returns false for a range that no piece could hold.
func (s *Space) spanOf(offset, n int64) (span, bool) {
	return span{space: s.id, offset: offset, length: int32(n)}, isPiece(offset, n)
}

func isPiece(offset, n int64) bool {
	return 0 < n && n <= MaxPiece && 0 <= offset && offset <= math.MaxInt64-n
}

// Put stores a piece of 1 to MaxPiece bytes, and ignores any other. The piece can be read at once, and Put never waits
// for the disk.
//
// It takes ownership of p, which nobody may change afterwards. The cache counts only the capacity of p, so p should not
// be cut from a larger buffer.
func (s *Space) Put(offset int64, p []byte) {
	at, ok := s.spanOf(offset, int64(len(p)))
	if !ok {
		return
	}
	if cap(p) > len(p)+len(p)/4+16 {
		p = bytes.Clone(p)
	}
	added := &piece{span: at, secret: s.secret, data: p}

	c := s.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return
	}
	c.inMemory.add(added, c.writer != nil)
	if c.writer != nil && c.inMemory.unwritten.bytes > c.writer.batchBytes {
		c.writer.wake()
	}
}

// ReadAt fills p and returns true if one piece has all of the range. Otherwise it leaves p as it is.
func (s *Space) ReadAt(p []byte, offset int64) bool {
	want, ok := s.spanOf(offset, int64(len(p)))
	if !ok {
		return len(p) == 0
	}
	c := s.cache
	c.mu.Lock()
	held := c.inMemory.find(want, s.secret)
	if held != nil {
		held.noteRead(want.length)
	}
	stored, segment := c.onDisk.find(want)
	if stored != nil {
		stored.noteRead(want.length) // Even if memory answers, the copy on disk is worth keeping.
	}
	c.mu.Unlock()

	switch {
	case held != nil:
		copy(p, held.data[offset-held.offset:])
		return true
	case stored == nil:
		return false
	case segment.read(stored, s.cipher, p, offset):
		return true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.onDisk.remove(stored) // The next Put of this range then writes it again.
	return false
}

// Has reports whether one piece has all of a range, with no I/O. A read may miss all the same, if the piece is evicted
// first or turns out to be damaged.
func (s *Space) Has(offset, n int64) bool {
	want, ok := s.spanOf(offset, n)
	if !ok {
		return n == 0
	}
	c := s.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.inMemory.find(want, s.secret) != nil || c.onDisk.has(want)
}
