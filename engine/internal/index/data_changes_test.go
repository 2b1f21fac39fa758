package index

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

func page(n int) journal.Range {
	return journal.Range{Addr: journal.Addr{Offset: int64(n) * 10}, Len: 10}
}

func TestTwoVersionsOfALeafCancelButForWhatDiffers(t *testing.T) {
	var old []journal.Range
	for n := range 100 {
		old = append(old, page(n))
	}
	changed := slices.Concat([]journal.Range{page(200)}, old[1:50], []journal.Range{page(201), page(202)}, old[52:])
	var d dataChanges
	d.addLeaf(changed, 1)
	d.addLeaf(old, -1)
	require.ElementsMatch(t, []dataChange{
		{page(200), 1}, {page(201), 1}, {page(202), 1}, {page(0), -1}, {page(50), -1}, {page(51), -1},
	}, d.take())
}

func TestAnyLeavesAddUpToTheirSum(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	for range 500 {
		var d dataChanges
		want := map[journal.Range]int64{}
		for range rng.IntN(10) {
			leaf, by := make([]journal.Range, rng.IntN(12)), 2*rng.Int64N(2)-1
			for i := range leaf {
				leaf[i] = page(rng.IntN(8))
				want[leaf[i]] += by
			}
			d.addLeaf(leaf, by)
		}
		for _, c := range d.take() {
			want[c.Range] -= c.by
		}
		maps.DeleteFunc(want, func(_ journal.Range, left int64) bool { return left == 0 })
		require.Empty(t, want)
	}
}
