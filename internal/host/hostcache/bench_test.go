package hostcache

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"
)

// putAll puts consecutive pieces as fast as the writer stores them, so that none is dropped.
func putAll(c *Cache, count, size int) {
	s := c.Space(Scope{}, []byte("key"))
	backlog := func() int64 {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.inMemory.unwritten.bytes
	}
	for i := range count {
		s.Put(int64(i*size), make([]byte, size))
		for backlog() > 8<<20 {
			time.Sleep(time.Millisecond)
		}
	}
}

// filled returns the options of a closed cache that holds consecutive pieces.
func filled(b *testing.B, count, size int) Options {
	opts := Options{Dir: b.TempDir(), Size: 1 << 30}
	c := must(Open(opts))
	putAll(c, count, size)
	must(0, c.Close())
	return opts
}

// BenchmarkPut includes allocating each piece, writing it to its file, and eviction.
func BenchmarkPut(b *testing.B) {
	for _, size := range []int{200, 4096, MaxPiece} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			c := must(Open(Options{Dir: b.TempDir(), Size: 512 << 20}))
			b.SetBytes(int64(size))
			putAll(c, b.N, size)
			must(0, c.Close())
		})
	}
}

func BenchmarkRead(b *testing.B) {
	const count = 512
	inMemory, onDisk := must(Open(Options{})), must(Open(filled(b, count, MaxPiece)))
	b.Cleanup(func() { must(0, onDisk.Close()) })
	putAll(inMemory, count, MaxPiece)
	for name, c := range map[string]*Cache{"memory": inMemory, "page cache": onDisk} {
		for _, size := range []int{4096, MaxPiece} {
			b.Run(fmt.Sprint(name, "/", size), func(b *testing.B) {
				s, p := c.Space(Scope{}, []byte("key")), make([]byte, size)
				b.SetBytes(int64(size))
				for b.Loop() {
					if !s.ReadAt(p, int64(rand.IntN(count*MaxPiece/size)*size)) {
						b.Fatal("miss")
					}
				}
			})
		}
	}
}

// BenchmarkOpen loads the index of as many pieces as 10 GiB has of the largest.
func BenchmarkOpen(b *testing.B) {
	opts := filled(b, 10<<30/MaxPiece, 100)
	for b.Loop() {
		must(0, must(Open(opts)).Close())
	}
}

func BenchmarkSpace(b *testing.B) {
	c := must(Open(Options{}))
	for b.Loop() {
		c.Space(Scope{}, []byte("key"))
	}
}
