package packs

import (
	"iter"
	"path"
	"strconv"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// chunkSize is the least that one request fetches, and what one cache file holds. It takes little longer than 4 KiB
// would, and neighbours in the journal tend to be read together. Chunks are cached as they are
// stored, so the frames' own checksums verify them.
const chunkSize = 1 << 20

// chunk is an aligned part of a pack.
type chunk struct {
	object *record.Object
	offset int64
}

func (c chunk) name() string {
	return path.Base(c.object.GetName()) + "." + strconv.FormatInt(c.offset/chunkSize, 10)
}

func (c chunk) size() int64 { return min(chunkSize, c.object.GetSize()-c.offset) }

// chunks yields those that n bytes at offset lie in.
func chunks(object *record.Object, offset, n int64) iter.Seq[chunk] {
	return func(yield func(chunk) bool) {
		for at := offset - offset%chunkSize; at < offset+n && yield(chunk{object, at}); at += chunkSize {
		}
	}
}

// keep puts a pack that is being uploaded in the cache too.
func (s *Store) keep(object *record.Object, content []byte) {
	for c := range chunks(object, 0, object.GetSize()) {
		s.opts.Cache.Put(c.name(), content[c.offset:][:c.size()])
	}
}

func (s *Store) isCached(object *record.Object) bool {
	for c := range chunks(object, 0, object.GetSize()) {
		if s.opts.Cache != nil && s.opts.Cache.Has(c.name()) {
			return true
		}
	}
	return false
}
