package tree

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// The keys are of few letters, zero among them, so that prefixes come and go and hints tie.
func TestASearchByHintsFindsWhatASearchByKeysDoes(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	randomKey := func() []byte {
		key := bytes.Repeat([]byte{1}, 1+rng.IntN(3)*4)
		for range rng.IntN(8) {
			key = append(key, byte(rng.IntN(3)))
		}
		return key
	}
	for round := range 400 {
		n, keys := &node{level: round % 2}, [][]byte{}
		if !n.leaf() {
			n.insertChild(0, nil, Ref{})
			keys = append(keys, nil)
		}
		for range 60 {
			key := randomKey()
			want, present := slices.BinarySearchFunc(keys, key, bytes.Compare)
			got, exact := n.search(key)
			require.Equal(t, []any{want, present}, []any{got, exact})
			switch from := rng.IntN(len(keys) + 1); {
			case rng.IntN(6) == 0 && from < len(keys)-1:
				to := from + rng.IntN(len(keys)-from)
				n.remove(from, to)
				keys = slices.Delete(keys, from, to)
				if !n.leaf() {
					keys[0] = nil
				}
				n = n.copyFrom(0, 0)
			case present:
			case n.leaf():
				n.insert(want, Item{Key: key})
				keys = slices.Insert(keys, want, key)
			default:
				n.insertChild(want, key, Ref{})
				keys = slices.Insert(keys, want, key)
			}
		}
	}
}
