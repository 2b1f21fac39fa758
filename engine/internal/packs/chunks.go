package packs

import (
	"context"
	"path"
	"strconv"

	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/fetch"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// chunkedPack is a pack as a fetch.Object. Its chunks are cached just as the bucket stores them, so the frames' own
// checksums verify them.
type chunkedPack struct {
	store  *Store
	object *record.Object
}

func (c chunkedPack) Size() int64 { return c.object.GetSize() }

func (c chunkedPack) ChunkName(index int64) string {
	return path.Base(c.object.GetName()) + "." + strconv.FormatInt(index, 10)
}

func (c chunkedPack) Download(ctx context.Context, p []byte, offset int64) error {
	return c.store.get(ctx, c.object, offset, p)
}

func (c chunkedPack) WriteCached(index int64, chunk []byte, put fetch.Put) {
	put(c.ChunkName(index), chunk, c.form())
}

func (c chunkedPack) ReadCached(index int64, p []byte, skip int64) bool {
	return c.store.opts.Cache.ReadAt(c.ChunkName(index), p, skip, c.form())
}

func (c chunkedPack) form() cache.Form {
	if c.object.GetKey() != 0 {
		return cache.Ciphertext
	}
	return cache.Plaintext
}

// readStored fills p from a pack, and does not verify it.
func (s *Store) readStored(object *record.Object, p []byte, offset int64, mode readMode) error {
	if s.opts.Cache == nil {
		return s.readUncached(object, p, offset, mode)
	}
	return s.fetcher.Read(s.life, chunkedPack{s, object}, p, offset, mode == waitForBucket)
}

// noteRead tells the cache of a read that memory has answered, so that it keeps the chunk for when memory does not.
func (s *Store) noteRead(object *record.Object, offset, n int64) {
	if s.opts.Cache != nil {
		s.opts.Cache.NoteRead(chunkedPack{s, object}.ChunkName(offset/fetch.ChunkSize), int(n))
	}
}

// evict drops from the cache the chunks that hold n bytes of a pack.
func (s *Store) evict(object *record.Object, offset, n int64) {
	s.fetcher.Evict(chunkedPack{s, object}, offset, n)
}

// addToCache caches a pack that has just been uploaded.
func (s *Store) addToCache(object *record.Object, content []byte) {
	for index := int64(0); len(content) > 0; index++ {
		n := min(len(content), fetch.ChunkSize)
		chunkedPack{s, object}.WriteCached(index, content[:n], s.opts.Cache.Put)
		content = content[n:]
	}
}

// isCached reports whether the cache has any chunk of a pack.
func (s *Store) isCached(object *record.Object) bool {
	if s.opts.Cache == nil {
		return false
	}
	for index := int64(0); index*fetch.ChunkSize < object.GetSize(); index++ {
		if s.opts.Cache.Has(chunkedPack{s, object}.ChunkName(index)) {
			return true
		}
	}
	return false
}
