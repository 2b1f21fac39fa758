package hostcache

import (
	"cmp"

	"github.com/RaduBerinde/btreemap"
)

// span is the range of one piece. It has no pointers, so the collector need not look inside a large index.
type span struct {
	space  uint64
	offset int64
	length int32

	position  uint32 // in its segment's data file, if it is on disk
	bytesRead int32  // guarded by Cache.mu; the other fields do not change once it is in an index
}

func (s *span) end() int64 { return s.offset + int64(s.length) }

func (s *span) contains(other *span) bool {
	return s.space == other.space && s.offset <= other.offset && other.end() <= s.end()
}

// maxRounds is how many rounds of eviction a piece can outlast with no further read.
const maxRounds = 8

// noteRead counts bytes and not calls, since one pass over a piece may take many reads.
func (s *span) noteRead(n int32) { s.bytesRead = min(s.bytesRead+n, (maxRounds+1)*s.length) }

// earnsRound reports whether the piece is hot enough to outlast a round of eviction, and if so cools it.
func (s *span) earnsRound() bool {
	if s.bytesRead < 2*s.length {
		return false
	}
	s.bytesRead -= s.length
	return true
}

// index finds the piece that contains a range. None of its pieces contains another, so within a space they end in the
// order in which they start. Of those that start by a given offset, the last one then reaches furthest.
type index[V any] struct {
	tree  *btreemap.BTreeMap[*span, V]
	probe *span // the key of a search, which would otherwise be allocated
}

func newIndex[V any]() index[V] {
	const degree = 32
	return index[V]{probe: &span{}, tree: btreemap.New[*span, V](degree, func(a, b *span) int {
		if a.space != b.space {
			return cmp.Compare(a.space, b.space)
		}
		return cmp.Compare(a.offset, b.offset)
	})}
}

// find returns a nil span if no piece contains the range.
func (x index[V]) find(want span) (_ *span, none V) {
	*x.probe = want
	if found, value, ok := x.tree.SeekLE(x.probe); ok && found.contains(&want) {
		return found, value
	}
	return nil, none
}

func (x index[V]) has(want span) bool {
	found, _ := x.find(want)
	return found != nil
}

// add lists a piece that no listed one contains. It removes those that the new one contains, and returns their values.
func (x index[V]) add(added *span, value V) (removed []V) {
	for {
		next, old, ok := x.tree.SeekGE(added)
		if !ok || !added.contains(next) {
			break
		}
		x.tree.Delete(next)
		removed = append(removed, old)
	}
	x.tree.ReplaceOrInsert(added, value)
	return removed
}

// lists reports whether this very piece is in the index.
func (x index[V]) lists(s *span) bool {
	found, _, _ := x.tree.Get(s)
	return found == s
}

// remove leaves alone any other piece that has taken this one's place.
func (x index[V]) remove(s *span) {
	if x.lists(s) {
		x.tree.Delete(s)
	}
}
