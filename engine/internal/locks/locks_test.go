package locks

import (
	"context"
	"math/rand/v2"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

func claim(owner uint64, mode vfs.LockMode, first, last int64) Claim {
	return Claim{Lock: vfs.Lock{Mode: mode, First: first, Last: last, Owner: owner}, File: 1, Handle: owner}
}

func TestRangesMatchAByteByByteModel(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	var table Table
	var model [3][16]vfs.LockMode
	for range 20_000 {
		owner, mode, first := rng.IntN(3), vfs.LockMode(rng.IntN(3)), rng.IntN(16)
		last := first + rng.IntN(16-first)
		free := true
		for other := range model {
			for _, held := range model[other][first : last+1] {
				bothShared := held == vfs.LockShared && mode == vfs.LockShared
				free = free && (other == owner || mode == vfs.LockNone || held == vfs.LockNone || bothShared)
			}
		}
		require.Equal(t, free, table.Try(claim(uint64(owner), mode, int64(first), int64(last))) == nil)
		for i := first; free && i <= last; i++ {
			model[owner][i] = mode
		}
	}
}

func TestAWaiterGetsTheLockAndACycleIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		require.NoError(t, table.Try(claim(1, vfs.LockExclusive, 0, 0)))
		require.NoError(t, table.Try(claim(2, vfs.LockExclusive, 1, 1)))
		granted := make(chan error)
		go func() { granted <- table.Wait(t.Context(), claim(1, vfs.LockExclusive, 1, 1)) }()
		synctest.Wait()
		require.ErrorIs(t, table.Wait(t.Context(), claim(2, vfs.LockExclusive, 0, 0)), errs.ErrDeadlock)
		table.Release(1, uint64(2))
		require.NoError(t, <-granted)

		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorIs(t, table.Wait(ctx, claim(3, vfs.LockShared, 0, vfs.LockToEnd)), context.Canceled)
	})
}

func TestFlockAndFcntlIgnoreEachOther(t *testing.T) {
	var table Table
	flock := claim(1, vfs.LockExclusive, 0, vfs.LockToEnd)
	flock.Flock = true
	require.NoError(t, table.Try(flock))
	require.NoError(t, table.Try(claim(2, vfs.LockExclusive, 0, vfs.LockToEnd)))
	flock.Session = "another mount"
	require.ErrorIs(t, table.Try(flock), errs.ErrLocked)
}
