package engine

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/catalog"
)

func checkpointOnce(t *testing.T, a *Access, id string) (made Checkpoint, repeated bool) {
	receipt, err := a.Once(t.Context(), id, 0, func(ctx context.Context) (err error) {
		made, err = a.Checkpoint(ctx, "a", CheckpointOptions{})
		return err
	})
	if require.NoError(t, err); receipt != nil {
		return receipt.Checkpoint, true
	}
	return made, false
}

func TestARequestsIDOutlastsACrashAndACommitAndIsOnlyItsCallers(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	first, _ := checkpointOnce(t, f.Access, "id")
	for _, lose := range []func(){func() {}, f.crash, f.restart} {
		lose()
		again, repeated := checkpointOnce(t, f.Access, "id")
		require.True(t, repeated)
		require.Equal(t, first.Ref, again.Ref)
	}
	_, secret, err := f.CreateToken(t.Context(), TokenOptions{})
	require.NoError(t, err)
	_, repeated := checkpointOnce(t, must(f.Authenticate(secret, "")), "id")
	require.False(t, repeated)
}

func TestOnlyTheLatestRequestsAreRemembered(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	for i := range catalog.MaxReceipts + 1 {
		checkpointOnce(t, f.Access, fmt.Sprint(i))
	}
	_, repeated := checkpointOnce(t, f.Access, "1")
	require.True(t, repeated)
	_, repeated = checkpointOnce(t, f.Access, "0")
	require.False(t, repeated)
}

func TestARepeatWhoseIDMayHaveBeenDroppedChangesNothing(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	again := func(age time.Duration) error {
		_, err := f.Once(t.Context(), "first", age, func(ctx context.Context) error {
			_, err := f.Checkpoint(ctx, "a", CheckpointOptions{})
			return err
		})
		return err
	}
	require.ErrorIs(t, again(catalog.ReceiptTime), ErrStale)
	began := f.opts.now()
	require.NoError(t, again(time.Minute), "nothing has been dropped yet")
	for i := range catalog.MaxReceipts {
		checkpointOnce(t, f.Access, fmt.Sprint(i))
	}
	require.ErrorIs(t, again(f.opts.now().Sub(began)+time.Second), ErrStale)
	require.ErrorIs(
		t,
		again(catalog.ReceiptTime-catalog.TransitTime),
		ErrStale,
		"it may have been on its way for that long",
	)
	require.Len(t, must(f.Checkpoints(t.Context(), "a")), catalog.MaxReceipts+1)
}
