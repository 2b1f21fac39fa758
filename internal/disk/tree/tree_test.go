package tree

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

// memory is a Source that counts its reads and can fail them.
type memory struct {
	bytes  []byte
	reads  int
	broken bool
}

func (m *memory) ReadNode(p []byte, addr address.Addr, _ bool) error {
	m.reads++
	if m.broken {
		return errs.ErrFailed
	}
	copy(p, m.bytes[addr.Offset:])
	return nil
}

func (m *memory) put(b []byte) (address.Range, error) {
	m.bytes = append(m.bytes, b...)
	return address.Range{Addr: address.Addr{Epoch: 1, Offset: int64(len(m.bytes) - len(b))}, Len: int64(len(b))}, nil
}

type value struct {
	text string
	data address.Range
}

func testKey(n int) []byte { return fmt.Appendf(nil, "%06d", n) }

func contents(t *testing.T, tree *Tree) map[string]value {
	got := map[string]value{}
	var last string
	var mapped int64
	require.NoError(t, tree.Scan(nil, []byte{0xff}, func(item Item) bool {
		if string(item.Key) <= last {
			t.Fatalf("%q follows %q", item.Key, last)
		}
		last, mapped = string(item.Key), mapped+item.Data.Len
		got[last] = value{string(item.Value), item.Data}
		return true
	}))
	require.Equal(t, mapped, tree.Mapped())
	return got
}

func randomBatch(rng *rand.Rand, model map[string]value, keys int) (b Batch) {
	for range 1 + rng.IntN(400) {
		switch at := rng.IntN(keys); {
		case rng.IntN(1500) == 0:
			end := at + 1 + rng.IntN(1+keys>>rng.IntN(8))
			b.DeleteRange(testKey(at), testKey(end))
			for ; at < end; at++ {
				delete(model, string(testKey(at)))
			}
		case rng.IntN(4) == 0:
			b.Delete(testKey(at))
			delete(model, string(testKey(at)))
		default:
			v := value{text: strings.Repeat("v", rng.IntN(1+MaxValue>>rng.IntN(3)))}
			if rng.IntN(2) == 0 {
				v.data = address.Range{
					Addr: address.Addr{
						Epoch: address.Epoch(rng.IntN(3)), Offset: rng.Int64N(1 << 40),
					}, Len: 1 + rng.Int64N(1<<20),
				}
			}
			b.Put(Item{testKey(at), []byte(v.text), v.data})
			model[string(testKey(at))] = v
		}
	}
	return b
}

func TestTreesAndTheirFrozenStatesMatchAMap(t *testing.T) {
	for seed := range uint64(14) {
		rng := rand.New(rand.NewPCG(seed, 0))
		source := &memory{}
		store := NewStore(source, 64<<10)
		tree, model := store.Open(Ref{}), map[string]value{}
		var frozen []Ref
		var models []map[string]value
		for range 80 {
			b := randomBatch(rng, model, 10<<seed)
			require.NoError(t, b.Check())
			require.NoError(t, tree.Prepare(b))
			source.broken = rng.IntN(4) == 0 // Apply must not need to read a node.
			tree.Apply(b)
			source.broken = false
			if rng.IntN(8) == 0 {
				frozen, models = append(frozen, tree.Freeze()), append(models, maps.Clone(model))
			} else if rng.IntN(8) == 0 {
				require.NoError(t, store.Write(tree.Freeze(), source.put))
			}
		}
		frozen, models = append(frozen, tree.Freeze()), append(models, model)
		for i, root := range frozen {
			old := store.Open(root)
			require.True(t, maps.Equal(models[i], contents(t, &old)), "seed %d, state %d", seed, i)
			other := rng.IntN(len(frozen))
			var got []string
			require.NoError(t, store.Diff(root, frozen[other], func(key []byte) error {
				got = append(got, string(key))
				return nil
			}))
			require.Equal(t, differing(models[i], models[other]), got)
		}
	}
}

func differing(a, b map[string]value) []string {
	keys := map[string]bool{}
	for _, pair := range [][2]map[string]value{{a, b}, {b, a}} {
		for key, v := range pair[0] {
			if w, ok := pair[1][key]; !ok || v != w {
				keys[key] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(keys))
}

// storedTree returns a tree of three levels, none of it cached.
func storedTree(t *testing.T) (Tree, *Store, *memory) {
	source := &memory{}
	store := NewStore(source, 0)
	tree := store.Open(Ref{})
	var b Batch
	for i := range 50_000 {
		b.Put(Item{Key: testKey(i)})
	}
	apply(t, &tree, b)
	require.NoError(t, store.Write(tree.Freeze(), source.put))
	return tree, store, source
}

func apply(t *testing.T, tree *Tree, b Batch) {
	require.NoError(t, tree.Prepare(b))
	tree.Apply(b)
}

func TestDeletingARangeReadsOnlyItsEdges(t *testing.T) {
	tree, _, source := storedTree(t)
	var b Batch
	b.DeleteRange(testKey(5), testKey(49_995))
	apply(t, &tree, b)
	require.Less(t, source.reads, 10)
	require.Len(t, contents(t, &tree), 10)
}

func TestDiffReadsOnlyWhatChanged(t *testing.T) {
	tree, store, source := storedTree(t)
	before := tree.Freeze()
	var b Batch
	b.Put(Item{Key: testKey(25_000), Value: []byte("new")})
	apply(t, &tree, b)
	source.reads = 0
	var changed []string
	require.NoError(t, store.Diff(before, tree.Freeze(), func(key []byte) error {
		changed = append(changed, string(key))
		return nil
	}))
	require.Equal(t, []string{"025000"}, changed)
	require.LessOrEqual(t, source.reads, 3)
}

func TestAFailedPrepareOrWriteChangesNothing(t *testing.T) {
	tree, store, source := storedTree(t)
	var b Batch
	b.Delete(testKey(7))
	b.Delete(testKey(40_000))
	source.broken = true
	require.ErrorIs(t, tree.Prepare(b), errs.ErrFailed)
	source.broken = false
	require.Len(t, contents(t, &tree), 50_000)

	apply(t, &tree, b)
	root, full, puts := tree.Freeze(), errors.New("full"), 0
	require.ErrorIs(t, store.Write(root, func(b []byte) (address.Range, error) {
		puts++
		if puts > 2 {
			return address.Range{}, full
		}
		return source.put(b)
	}), full)
	require.NoError(t, store.Write(root, source.put))
	reopened := store.Open(StoredRef(root.Stored(), 0))
	require.Len(t, contents(t, &reopened), 49_998)
}

func TestANewerNodeIsRefusedByName(t *testing.T) {
	err := CheckNode([]byte{nodeVersion + 1, 0, 0})
	require.ErrorIs(t, err, errs.ErrNewerFormat)
	require.ErrorContains(t, err, "a tree node has format version 2")
}
