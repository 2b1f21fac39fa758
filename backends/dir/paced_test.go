package dir

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

type countingPacer struct {
	calls   int
	failure error
}

func (p *countingPacer) Pace(_ context.Context, writeBack func() error) error {
	p.calls++
	return errors.Join(writeBack(), p.failure)
}

func TestAPacedPutIsWholeOrAbsent(t *testing.T) {
	plain, err := Open(t.TempDir())
	require.NoError(t, err)
	pacer := &countingPacer{}
	b := plain.Paced(pacer)
	defer func() { require.NoError(t, b.Close()) }()
	content, got := make([]byte, 3*pieceBytes+1), make([]byte, 3*pieceBytes+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	body := io.NewSectionReader(bytes.NewReader(content), 0, int64(len(content)))

	_, err = b.Put(t.Context(), "whole", body, backends.Condition{})
	require.NoError(t, err)
	require.Equal(t, 3, pacer.calls)
	_, err = b.Get(t.Context(), "whole", 0, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(content, got))

	pacer.failure = context.Canceled
	_, err = b.Put(t.Context(), "absent", body, backends.Condition{})
	require.ErrorIs(t, err, context.Canceled)
	_, err = b.Get(t.Context(), "absent", 0, got)
	require.ErrorIs(t, err, backends.ErrNotFound)
}
