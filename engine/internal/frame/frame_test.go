package frame

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/errs"
)

type sample struct {
	name         string
	key, content []byte
}

// samples returns content that does and does not compress, each with and without a key.
func samples(size int) []sample {
	random, key := make([]byte, size), bytes.Repeat([]byte{1}, keySize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random) // It never fails.
	var text []byte
	for i := 0; len(text) < size; i++ {
		text = fmt.Appendf(text, "this is line %d\n", i)
	}
	return []sample{
		{"random", nil, random}, {"text", nil, text[:size]},
		{"encrypted random", key, random}, {"encrypted text", key, text[:size]},
	}
}

func TestAFrameOpensOnlyWholeAndWhereItWasStored(t *testing.T) {
	for _, s := range samples(300) {
		t.Run(s.name, func(t *testing.T) {
			const offset = 10
			codec := NewCodec("object", s.key)
			stored := codec.Append(make([]byte, offset), s.content)[offset:]
			require.LessOrEqual(t, len(stored), len(s.content)+Overhead)
			content, err := codec.Open(stored, offset)
			require.NoError(t, err)
			require.Equal(t, s.content, content)

			_, err = codec.Open(stored, offset+1)
			require.ErrorIs(t, err, errs.ErrDamaged)
			_, err = NewCodec("another", s.key).Open(stored, offset)
			require.ErrorIs(t, err, errs.ErrDamaged)
			for i := range stored {
				_, err = codec.Open(stored[:i], offset)
				require.ErrorIs(t, err, errs.ErrDamaged)
				stored[i] ^= 1
				_, err = codec.Open(stored, offset)
				require.ErrorIs(t, err, errs.ErrDamaged)
				stored[i] ^= 1
			}
		})
	}
}

func TestAKeyringUnwrapsOnlyWithItsSecretAndItsHead(t *testing.T) {
	keys, secret, head := Keyring{}.Extended().Extended(), []byte("a secret of some length"), []byte("head")
	wrapped := keys.Wrap(secret, head)
	got, ok := Unwrap(wrapped, secret, head)
	require.True(t, ok)
	require.Equal(t, keys, got)
	_, ok = Unwrap(wrapped, []byte("another secret entirely"), head)
	require.False(t, ok)
	_, ok = Unwrap(wrapped, secret, []byte("another head"))
	require.False(t, ok)
}

func BenchmarkAppend(b *testing.B) {
	for _, s := range samples(64 << 10) {
		b.Run(s.name, func(b *testing.B) {
			codec, object := NewCodec("object", s.key), []byte{}
			b.SetBytes(int64(len(s.content)))
			for b.Loop() {
				object = codec.Append(object[:0], s.content)
			}
		})
	}
}

func BenchmarkOpen(b *testing.B) {
	for _, s := range samples(64 << 10) {
		b.Run(s.name, func(b *testing.B) {
			codec := NewCodec("object", s.key)
			stored := codec.Append(nil, s.content)
			b.SetBytes(int64(len(s.content)))
			for b.Loop() {
				if _, err := codec.Open(stored, 0); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
