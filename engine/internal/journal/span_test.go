package journal

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/address"
)

// recordsAt frames records of random lengths from the start of a journal, and returns their ranges and whole blocks.
func recordsAt(rng *rand.Rand, epoch Epoch) (ranges []Range, blocks []byte) {
	for range 40 {
		var stored Range
		payload := bytes.Repeat([]byte{byte(len(ranges) + 1)}, 1+rng.IntN(3*blockSize>>rng.IntN(12)))
		blocks, stored = appendRecord(blocks, int64(len(blocks)), epoch, Data, payload)
		ranges = append(ranges, stored)
	}
	return ranges, append(blocks, make([]byte, blockSize-len(blocks)%blockSize)...)
}

func TestACopyTakesOnlyWhatVerifiesOfASpan(t *testing.T) {
	const id = 7
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 0))
		ranges, source := recordsAt(rng, address.MakeEpoch(id, 2))
		first := rng.IntN(len(ranges))
		wanted := ranges[first : first+1+rng.IntN(len(ranges)-first)]
		span := Range{Addr: wanted[0].Addr, Len: wanted[len(wanted)-1].End() - wanted[0].Offset}
		from, to := BlocksOf(span)

		fs := vfs.NewMem()
		require.NoError(t, fs.MkdirAll("journal", 0o700))
		c, err := OpenCopy(Options{FS: fs, Dir: "journal", ID: id, SegmentSize: 4 * blockSize, Start: 1 << 20})
		require.NoError(t, err)
		fill := func(span Range, blocks []byte) []Range {
			lacking, err := c.Fill(span, blocks)
			require.NoError(t, err)
			return lacking
		}

		later := span
		later.Epoch++
		require.Equal(t, []Range{later}, fill(later, source[from:to]), "seed %d: another epoch's bytes", seed)
		require.Equal(t, []Range{span}, fill(span, make([]byte, to-from)), "seed %d: a hole", seed)
		damaged, victim := bytes.Clone(source), wanted[rng.IntN(len(wanted))]
		damaged[address.ToFileOffset(victim.Offset)] ^= 1
		lacking := fill(span, damaged[from:to])
		require.Len(t, lacking, 1, "seed %d", seed)
		require.True(t, lacking[0].Overlaps(victim) && lacking[0].Len <= blockCapacity, "seed %d", seed)
		require.ErrorIs(t, c.Reader(nil).ReadAt(make([]byte, victim.Len), victim.Addr), ErrTrimmed, "seed %d", seed)

		from, to = BlocksOf(lacking[0])
		require.Empty(t, fill(lacking[0], source[from:to]), "seed %d", seed)
		lacking, err = c.Adopt(span)
		require.NoError(t, err)
		require.Empty(t, lacking, "seed %d", seed)
		for i, r := range wanted {
			got := make([]byte, r.Len)
			require.NoError(t, c.Reader(nil).ReadAt(got, r.Addr), "seed %d", seed)
			require.Equal(t, bytes.Repeat([]byte{byte(first + i + 1)}, len(got)), got, "seed %d", seed)
		}
		c.Close()
	}
}
