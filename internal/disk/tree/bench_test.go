package tree

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

const benchKeys = 200_000

// writtenTree returns a tree whose nodes have all been written, so that each access goes through the node cache.
func writtenTree(b *testing.B, cacheBytes int64) (*Tree, [][]byte) {
	source := &memory{}
	store := NewStore(source, cacheBytes)
	tree := store.Open(Ref{})
	var batch Batch
	var keys [][]byte
	for i := range benchKeys {
		keys = append(keys, testKey(i))
		batch.Put(Item{Key: keys[i], Value: []byte("a value")})
	}
	require.NoError(b, tree.Prepare(batch))
	tree.Apply(batch)
	require.NoError(b, store.Write(tree.Freeze(), source.put))
	return &tree, keys
}

func BenchmarkGet(b *testing.B) {
	run := func(name string, cacheBytes int64) {
		b.Run(name, func(b *testing.B) {
			tree, keys := writtenTree(b, cacheBytes)
			rng := rand.New(rand.NewPCG(1, 0))
			for b.Loop() {
				if _, found, err := tree.Get(keys[rng.IntN(benchKeys)]); !found {
					b.Fatal("a key is missing: ", err)
				}
			}
		})
	}
	run("cached", 1<<30)
	run("evicting", 1<<20)
}

// BenchmarkPut overwrites random keys, and freezes the tree now and then as commits do.
func BenchmarkPut(b *testing.B) {
	tree, keys := writtenTree(b, 1<<30)
	rng := rand.New(rand.NewPCG(1, 0))
	for i := 0; b.Loop(); i++ {
		var batch Batch
		batch.Put(Item{Key: keys[rng.IntN(benchKeys)], Value: []byte("another")})
		if err := tree.Prepare(batch); err != nil {
			b.Fatal(err)
		}
		tree.Apply(batch)
		if i%50_000 == 0 {
			tree.Freeze()
		}
	}
}
