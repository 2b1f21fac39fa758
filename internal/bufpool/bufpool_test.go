package bufpool

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestBuffersHaveTheSameSizeNewAndRecycled(t *testing.T) {
	for _, headroom := range []int{0, 4096} {
		pool := Pool{Headroom: headroom}
		for n, room := range map[int]int{1: 1, 2: 2, 3: 4, 4096: 4096, 4097: 8192, 1 << 20: 1 << 20} {
			require.Equal(t, room, RoundUp(n))
			for range 3 {
				b := pool.Get(n)
				require.Equal(t, headroom+n, len(b))
				require.Equal(t, headroom+room, cap(b))
				pool.Put(b[:0])
			}
		}
	}
}

func TestABufferOfAnotherSizeIsNeverHandedOut(t *testing.T) {
	var pool Pool
	require.Nil(t, pool.Get(0))
	pool.Put(nil)
	short := []byte{1, 1, 1}
	pool.Put(short)
	require.NotSame(t, &short[0], &pool.Get(4)[0])
}

func BenchmarkGetAndPut(b *testing.B) {
	b.ReportAllocs()
	for b.Loop() {
		Put(Get(4096))
	}
}

func TestGrowKeepsTheContent(t *testing.T) {
	var b, want []byte
	for n := range 200 {
		b = Grow(b, n)
		require.GreaterOrEqual(t, cap(b)-len(b), n)
		more := bytes.Repeat([]byte{byte(n)}, n)
		b, want = append(b, more...), append(want, more...)
	}
	require.Equal(t, want, b)
}
