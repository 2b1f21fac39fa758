package sandbox

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyALackOfRoomCutsTheStartOfACallShort(t *testing.T) {
	s := newSession(&box{})
	start := func(cause error) context.Context {
		call, err := s.newCall(t.Context())
		require.NoError(t, err)
		ctx, cancel := call.withStartTimeout()
		t.Cleanup(cancel)
		call.cancel(cause)
		return ctx
	}
	abandoned, stuck := start(context.Canceled), start(errNoRoom)
	<-stuck.Done()
	require.ErrorIs(t, context.Cause(stuck), errNoRoom)
	require.NoError(t, abandoned.Err())
}
