package cache

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

var secretText = bytes.Repeat([]byte("a secret of 23 letters."), 1000)

func contentOf(t *testing.T, fsys vfs.FS, name string) []byte {
	f, err := fsys.Open("cache/" + name)
	require.NoError(t, err)
	defer f.Close()
	content, err := io.ReadAll(f)
	require.NoError(t, err)
	return content
}

func TestAnyRangeOfAnEncryptedPieceReadsBack(t *testing.T) {
	c, rng := Open(vfs.Default, t.TempDir(), 1<<20, &Key{1}), rand.New(rand.NewPCG(1, 0))
	defer c.Close()
	c.Put("a", secretText, Plaintext)
	c.PutBulk("b", secretText, Plaintext)
	for i := range 200 {
		from := rng.IntN(len(secretText))
		got := make([]byte, rng.IntN(len(secretText)-from+1))
		require.True(t, c.ReadAt("ab"[i%2:][:1], got, int64(from), Plaintext))
		require.Equal(t, secretText[from:][:len(got)], got)
	}
	require.False(t, c.ReadAt("a", make([]byte, len(secretText)), 1, Plaintext))
}

func TestTheCounterCarriesIntoItsHighHalf(t *testing.T) {
	f, start := newFolder(vfs.NewMem(), "cache", &Key{1}), iv(bytes.Repeat([]byte{0xff}, len(iv{})))
	whole, tail := make([]byte, 100), make([]byte, 60)
	f.keystream(start, 0).XORKeyStream(whole, whole)
	f.keystream(start, 40).XORKeyStream(tail, tail)
	require.Equal(t, whole[40:], tail)
}

func TestAKeyHidesPlaintextAndLeavesCiphertextAsItIs(t *testing.T) {
	fsys := vfs.NewMem()
	c := Open(fsys, "cache", 1<<20, &Key{1})
	c.Put("a", secretText, Plaintext)
	first := contentOf(t, fsys, "a")
	require.NotContains(t, string(first), "secret")
	got := make([]byte, len(secretText))
	require.True(t, c.ReadAt("a", got, 0, Plaintext))

	c.Put("a", secretText, Plaintext)
	require.NotEqual(t, first[100:200], contentOf(t, fsys, "a")[100:200], "each put has an IV of its own")
	require.True(t, c.ReadAt("a", got, 0, Plaintext))
	require.Equal(t, secretText, got)

	c.Put("b", secretText, Ciphertext)
	require.Equal(t, secretText, contentOf(t, fsys, "b"))
	require.True(t, c.ReadAt("b", got, 0, Ciphertext))
	require.Equal(t, secretText, got)
}

func TestOnlyTheSameKeyReadsAPieceAfterARestart(t *testing.T) {
	fsys := vfs.NewMem()
	Open(fsys, "cache", 1<<20, &Key{1}).Put("a", secretText, Plaintext)
	for key, readable := range map[*Key]bool{{1}: true, {2}: false, nil: false} {
		got := make([]byte, 100)
		require.True(t, Open(fsys, "cache", 1<<20, key).ReadAt("a", got, 0, Plaintext))
		require.Equal(t, readable, bytes.Equal(secretText[:100], got))
	}
}
