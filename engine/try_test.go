package engine

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/history"
)

func (f *fixture) try(ctx context.Context) (Try, <-chan Try) {
	try, ended, err := f.BeginTry(ctx, "a", TryOptions{Command: "install"})
	require.NoError(f.t, err)
	return try, ended
}

func TestATryKeepsAllOrNothing(t *testing.T) {
	f := newFixture(t)
	s, ctx := f.create("a"), t.Context()
	try, _ := f.try(ctx)
	save(s, "kept", "x")
	done := must(f.EndTry(ctx, "a", try.ID, TryResult{Outcome: TrySucceeded, Good: true}))
	require.Equal(t, done.After.Checkpoint, must(f.Disk(ctx, "a")).LastGood)

	try, ended := f.try(ctx)
	require.Equal(t, done.After, try.Before, "nothing has changed since")
	half := put(s, "half", "x")
	_, _, err := f.BeginTry(ctx, "a", TryOptions{})
	require.ErrorContains(t, err, "another try is running")
	require.ErrorIs(t, f.Remove(ctx, try.Before, RemoveOptions{Force: true}), ErrRetained)
	require.ErrorIs(t, second(f.EndTry(ctx, "a", try.ID, TryResult{Outcome: "fine"})), ErrInvalid)
	done = must(f.EndTry(ctx, "a", try.ID, TryResult{Outcome: TryFailed, Detail: "exit status 1"}))
	require.Equal(t, done, <-ended)
	require.Equal(t, done, must(f.EndTry(ctx, "a", try.ID, TryResult{Outcome: TrySucceeded})), "it cannot end twice")
	require.ErrorIs(t, half.Sync(), ErrStale)

	f.crash()
	require.Equal(t, []string{"kept"}, namesIn(f.files("a"), "."))
	require.Equal(t, []string{"half", "kept"}, namesIn(f.files(done.After.String()), "."))
	require.Equal(t, &done, f.report("a").LastTry)
	require.Nil(t, f.report("a").LastSession.InterruptedTry)
}

func TestAStartRollsBackATryThatWasRunning(t *testing.T) {
	for _, restore := range []bool{false, true} {
		f := newFixture(t, remote)
		s := f.create("a")
		save(s, "before", "x")
		f.try(t.Context())
		require.NoError(t, put(s, "half", "x").Sync())
		if f.mustFlush(); restore {
			f = f.beside(takeOver)
		} else {
			f.crash()
		}
		s = f.files("a")
		require.Equal(t, []string{"before"}, namesIn(s, "."))
		last := f.report("a").LastSession
		require.Equal(
			t,
			[]any{"install", TryCrashed, true},
			[]any{last.InterruptedTry.Command, last.InterruptedTry.Outcome, last.InterruptedTry.RolledBack},
		)
		require.Equal(t, []string{"half"}, last.OpenForWrite)
		require.NoError(t, s.Close())
		require.Nil(t, f.report("a").LastSession.InterruptedTry)
		require.Empty(t, f.damage())
	}
}

func TestATryThatLosesItsCallerIsRolledBackOnceItsWritesStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		s := f.create("a")
		ctx, die := context.WithCancel(t.Context())
		_, ended := f.try(ctx)
		die()
		for i := range 5 {
			time.Sleep(history.QuietTime / 2)
			save(s, fmt.Sprint("dying-", i), "x")
		}
		require.Equal(t, TryCrashed, f.report("a").LastSession.InterruptedTry.Outcome)
		require.True(t, (<-ended).RolledBack)
		require.Empty(t, namesIn(s, "."))
		require.NoError(t, s.Close())
		require.NotNil(t, f.report("a").LastSession.InterruptedTry, "that session was not a later one")
	})
}

func TestATryAndAnotherMachinesWriterExcludeEachOther(t *testing.T) {
	f := newFixture(t)
	ctx := t.Context()
	must(f.Create(ctx, "a", CreateOptions{}))
	open := func(machine string, readOnly bool) (*Files, error) {
		return f.OpenFiles(
			ctx,
			Ref{Disk: "a"},
			OpenOptions{Machine: machine, Holder: "a mount on " + machine, ReadOnly: readOnly},
		)
	}
	must(open("here/1", false))
	must(open("there/1", true))
	other := must(open("there/1", false))
	_, _, err := f.BeginTry(ctx, "a", TryOptions{Machine: "here/"})
	require.ErrorContains(t, err, "another machine can write a, through a mount on there/1")
	require.NoError(t, other.Close())
	try, _, err := f.BeginTry(ctx, "a", TryOptions{Machine: "here/"})
	require.NoError(t, err)
	ctx = WithinTries(ctx, try.Key)
	require.ErrorIs(t, second(open("there/1", false)), ErrBusy)
	must(open("here/2", false))

	f.createBlock("block", 1<<20)
	_, _, err = f.BeginTry(ctx, "block", TryOptions{})
	require.ErrorContains(t, err, "is being written by")
}

func TestATryKeepsNoTokenFromItsCommand(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.create("a")
	_, secret := f.grant(f.Access, TokenOptions{})
	try, _, err := f.BeginTry(ctx, "a", TryOptions{Command: "deploy --token " + secret})
	require.NoError(t, err)
	must(f.EndTry(ctx, "a", try.ID, TryResult{Outcome: TryFailed, Detail: "refused " + secret}))
	require.NotContains(t, fmt.Sprint(*f.report("a").LastTry, must(f.Checkpoints(ctx, "a"))), secret)
}
