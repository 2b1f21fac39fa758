package journal

import (
	"math/rand/v2"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

// openOnDisk returns an empty journal on the host's file system.
func openOnDisk(b *testing.B) *Journal {
	opts := Options{FS: vfs.Default, Dir: b.TempDir(), ID: 7, SegmentSize: 64 << 20}
	j, err := Open(opts, Position{}, Position{}, replayed{})
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, j.Close()) })
	return j
}

func BenchmarkAppend(b *testing.B) {
	j, payload := openOnDisk(b), make([]byte, 4096)
	b.SetBytes(4096)
	for b.Loop() {
		if _, _, err := j.Append(Data, UserData, payload); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkAppendAndSync(b *testing.B) {
	j, payload := openOnDisk(b), make([]byte, 4096)
	for b.Loop() {
		_, end, err := j.Append(Data, UserData, payload)
		require.NoError(b, err)
		require.NoError(b, j.Sync(end))
	}
}

func BenchmarkRandomRead(b *testing.B) {
	j, p := openOnDisk(b), make([]byte, 4096)
	addrs := make([]Addr, 8192)
	for i := range addrs {
		r, _, err := j.Append(Data, UserData, p)
		require.NoError(b, err)
		addrs[i] = r.Addr
	}
	require.NoError(b, j.SyncAll())
	rng := rand.New(rand.NewPCG(1, 0))
	b.SetBytes(4096)
	for b.Loop() {
		if err := j.ReadAt(p, addrs[rng.IntN(len(addrs))]); err != nil {
			b.Fatal(err)
		}
	}
}
