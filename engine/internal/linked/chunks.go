package linked

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// The cache holds objects in chunks, each a file of blocks:
//
//	chunk = ( bytes crc32c )*
//
// A checksum covers the chunk's name and the block's number too.
const (
	chunkSize = 1 << 20
	blockSize = 32 << 10
	sumSize   = 4
)

var (
	castagnoli   = crc32.MakeTable(crc32.Castagnoli)
	chunkBuffers = sync.Pool{New: func() any { return new(chunkBuffer) }}
)

type chunkBuffer [chunkSize / blockSize * (blockSize + sumSize)]byte

// cached is an object, with its name in the cache. Tenants share nothing there.
type cached struct {
	*record.Plain
	name string
}

func (l *Link) cached(o *record.Plain) cached {
	id := linkfs.IDOf(o)
	sum := sha256.Sum256(fmt.Appendf(id[:], "%d %s", l.tenant, l.settings.GetUrl()))
	return cached{o, fmt.Sprintf("linked-%x-", sum[:16])}
}

func (o cached) chunks() int64                { return (o.GetSize() + chunkSize - 1) / chunkSize }
func (o cached) chunkName(index int64) string { return o.name + strconv.FormatInt(index, 10) }

// chunkBytes is the size of n chunks from one on.
func (o cached) chunkBytes(index, n int64) int64 {
	return min(n*chunkSize, o.GetSize()-index*chunkSize)
}

func blockSum(name string, number int64, block []byte) uint32 {
	return crc32.Update(crc32.Checksum([]byte(name), castagnoli)+uint32(number), castagnoli, block)
}

func (l *Link) storeChunk(o cached, index int64, chunk []byte, put func(name string, piece []byte)) {
	buffer := chunkBuffers.Get().(*chunkBuffer)
	defer chunkBuffers.Put(buffer)
	name, piece := o.chunkName(index), buffer[:0]
	for block := range slices.Chunk(chunk, blockSize) {
		number := int64(len(piece) / (blockSize + sumSize))
		piece = binary.LittleEndian.AppendUint32(append(piece, block...), blockSum(name, number, block))
	}
	put(name, piece)
}

// readChunk fills p from a chunk in the cache, and reports whether it could.
func (l *Link) readChunk(o cached, index int64, p []byte, skip int64) bool {
	buffer := chunkBuffers.Get().(*chunkBuffer)
	defer chunkBuffers.Put(buffer)
	name, first, end := o.chunkName(index), skip/blockSize, (skip+int64(len(p))+blockSize-1)/blockSize
	piece := buffer[:min(end*blockSize, o.chunkBytes(index, 1))-first*blockSize+(end-first)*sumSize]
	if !l.cache.ReadAt(name, piece, first*(blockSize+sumSize)) {
		return false
	}
	skip -= first * blockSize
	for block := range slices.Chunk(piece, blockSize+sumSize) {
		block, sum := block[:len(block)-sumSize], block[len(block)-sumSize:]
		if blockSum(name, first, block) != binary.LittleEndian.Uint32(sum) {
			l.cache.Drop(name)
			return false
		}
		p, skip, first = p[copy(p, block[skip:]):], 0, first+1
	}
	return true
}
