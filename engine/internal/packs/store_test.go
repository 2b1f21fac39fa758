package packs

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/errs"
)

func TestALaterClaimFencesTheOwner(t *testing.T) {
	var told error
	f := newFixture(t, func(o *Options) { o.Fenced = func(err error) { told = err } })
	f.write("a", 100)
	require.NoError(t, f.flush())
	successor := f.load()
	require.NoError(t, successor.Claim(t.Context(), Claim{Journal: 1, Owner: "second"}))

	f.write("a", 100)
	require.ErrorIs(t, f.flush(), ErrSuperseded)
	require.ErrorIs(t, told, ErrSuperseded)
	require.NoError(t, successor.Verify(t.Context()))
	require.Equal(t, successor.Contents().Mark, f.load().Contents().Mark)
}

func TestOnlyOneOfTwoRacingClaimsWins(t *testing.T) {
	f := newFixture(t)
	winner, loser := f.load(), f.load()
	require.NoError(t, winner.Claim(t.Context(), Claim{Journal: 1, Owner: "winner"}))
	require.ErrorIs(t, loser.Claim(t.Context(), Claim{Journal: 1, Owner: "loser"}), errs.ErrFenced)
	head, _ := f.load().Head()
	require.Equal(t, "winner", head.Owner)
}

func TestASwapWhoseReplyWasLostKeepsItsPacks(t *testing.T) {
	f := newFixture(t)
	w := f.write("a", 1000)
	f.bucket.loseHeadReply = true
	require.ErrorIs(t, f.flush(), errs.ErrBucket)
	require.ErrorIs(t, f.owner.FindLeftovers(t.Context(), true), errs.ErrBucket, "the swap's outcome is still unknown")

	f.bucket.loseHeadReply = false
	require.NoError(t, f.owner.FindLeftovers(t.Context(), true))
	_, err := f.owner.DeleteGarbage(t.Context(), 0)
	require.NoError(t, err)
	f.requireReads(f.owner, w)
	f.requireReads(f.load(), w)
}

// cleanSparsePack flushes a pack, kills nine tenths of it, and cleans. It returns the data that survives, and a
// reader that loaded the bucket before the cleaning.
func cleanSparsePack(t *testing.T, f *fixture) (survivor written, reader *Store) {
	for i := range 10 {
		survivor = f.write(fmt.Sprint(i), 100_000)
	}
	require.NoError(t, f.flush())
	for i := range 9 {
		f.write(fmt.Sprint(i), 1)
	}
	require.NoError(t, f.flush())
	reader = f.load()
	commit := f.local.Snapshot()
	_, err := f.owner.Clean(t.Context(), commit, Routine, func() error { return nil })
	require.NoError(t, err)
	require.NoError(t, commit.Close())
	return survivor, reader
}

func TestCleaningFreesDeadBytesAndReadersFollowTheLiveOnes(t *testing.T) {
	f := newFixture(t)
	survivor, reader := cleanSparsePack(t, f)
	require.Less(t, f.owner.StoredBytes(), int64(110_000))

	deleted, err := f.owner.DeleteGarbage(t.Context(), time.Hour)
	require.NoError(t, err)
	require.Zero(t, deleted, "nothing goes before the delay has passed")
	deleted, err = f.owner.DeleteGarbage(t.Context(), 0)
	require.NoError(t, err)
	require.Greater(t, deleted, int64(1_000_000))
	f.requireReads(reader, survivor)
}

func TestAFencedServerDeletesNothing(t *testing.T) {
	f := newFixture(t)
	cleanSparsePack(t, f)
	require.NoError(t, f.load().Claim(t.Context(), Claim{Journal: 1, Owner: "second"}))
	deleted, err := f.owner.DeleteGarbage(t.Context(), 0)
	require.ErrorIs(t, err, errs.ErrFenced)
	require.Zero(t, deleted)
}

func TestAChangeOfKeyKeepsOldDataAndShutsOutTheOldKey(t *testing.T) {
	const oldKey, newKey = "the first key, of some length", "the second key, of some length"
	f := newFixture(t, withKeys(oldKey))
	w := f.write("a", 1000)
	require.NoError(t, f.flush())
	require.ErrorIs(t, f.newStore().Load(t.Context()), errs.ErrWrongKey)

	require.NoError(t, f.load(withKeys(newKey, oldKey)).Claim(t.Context(), Claim{Journal: 1, Owner: "second"}))
	f.requireReads(f.load(withKeys(newKey)), w)
	require.ErrorIs(t, f.newStore(withKeys(oldKey)).Load(t.Context()), errs.ErrWrongKey)
}
