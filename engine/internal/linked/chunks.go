package linked

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"

	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/fetch"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/bufpool"
)

// The cache holds objects in chunks, each a file of blocks:
//
//	chunk = ( bytes crc32c )*
//
// A checksum covers the chunk's name and the block's number too.
const (
	chunkSize = fetch.ChunkSize
	blockSize = 32 << 10
	sumSize   = 4
)

// pieceSize is the size of a whole chunk with its checksums.
const pieceSize = chunkSize / blockSize * (blockSize + sumSize)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// pieces has room for the checksums beside a power of two of data.
var pieces = bufpool.Pool{Headroom: pieceSize - chunkSize}

// chunkedObject is one version of an object, as a fetch.Object.
type chunkedObject struct {
	link   *Link
	object *record.Plain
	prefix string // the prefix of its chunks' names, which differs between tenants
}

func (l *Link) chunked(o *record.Plain) *chunkedObject {
	id := linkfs.IDOf(o)
	sum := sha256.Sum256(fmt.Appendf(id[:], "%d %s", l.tenant, l.settings.GetUrl()))
	return &chunkedObject{link: l, object: o, prefix: fmt.Sprintf("linked-%x-", sum[:16])}
}

func (o *chunkedObject) Size() int64 { return o.object.GetSize() }

func (o *chunkedObject) ChunkName(index int64) string { return o.prefix + strconv.FormatInt(index, 10) }

func (o *chunkedObject) Download(ctx context.Context, p []byte, offset int64) error {
	return o.link.download(ctx, o.object, p, offset)
}

// chunkBytes returns the size of n chunks, starting at index.
func (o *chunkedObject) chunkBytes(index, n int64) int64 {
	return min(n*chunkSize, o.Size()-index*chunkSize)
}

func blockSum(name string, number int64, block []byte) uint32 {
	return crc32.Update(crc32.Checksum([]byte(name), castagnoli)+uint32(number), castagnoli, block)
}

// WriteCached adds a checksum to each block.
func (o *chunkedObject) WriteCached(index int64, chunk []byte, put fetch.Put) {
	buffer := pieces.Get(chunkSize)
	defer pieces.Put(buffer)
	name, piece := o.ChunkName(index), buffer[:0]
	for block := range slices.Chunk(chunk, blockSize) {
		number := int64(len(piece) / (blockSize + sumSize))
		piece = binary.LittleEndian.AppendUint32(append(piece, block...), blockSum(name, number, block))
	}
	put(name, piece, cache.Plaintext)
}

// ReadCached verifies the blocks that it reads, and drops a chunk that is damaged.
func (o *chunkedObject) ReadCached(index int64, p []byte, skip int64) bool {
	buffer := pieces.Get(chunkSize)
	defer pieces.Put(buffer)
	name := o.ChunkName(index)
	first, end := skip/blockSize, (skip+int64(len(p))+blockSize-1)/blockSize
	dataBytes := min(end*blockSize, o.chunkBytes(index, 1)) - first*blockSize
	piece := buffer[:dataBytes+(end-first)*sumSize]
	if !o.link.cache.ReadAt(name, piece, first*(blockSize+sumSize), cache.Plaintext) {
		return false
	}
	number := first
	skip -= first * blockSize
	for stored := range slices.Chunk(piece, blockSize+sumSize) {
		block, sum := stored[:len(stored)-sumSize], stored[len(stored)-sumSize:]
		if blockSum(name, number, block) != binary.LittleEndian.Uint32(sum) {
			o.link.cache.Drop(name)
			return false
		}
		p = p[copy(p, block[skip:]):]
		skip = 0
		number++
	}
	return true
}
