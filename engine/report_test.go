package engine

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

func (f *fixture) report(disk string) ResumeReport { return must(f.ResumeReport(f.t.Context(), disk)) }

func TestTheReportOfACrashStaysUntilALaterSessionEnds(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	require.Equal(t, LastSession{Ended: EndedNever}, f.report("a").LastSession)
	save(s, "closed", "x")
	open := put(s, "first-name", "x")
	require.NoError(t, rename(s, "first-name", "new\nline"))
	put(s, "deleted", "x")
	require.NoError(t, s.Unlink(Root, "deleted"))
	must(s.Open(must(s.Resolve("closed")).Ino, false))
	before := time.Now()
	must(open.WriteAt([]byte("synced"), 0))
	require.NoError(t, s.Sync())
	after := time.Now()
	put(s, "lost", "x")

	for range 2 {
		f.crash()
		last := f.report("a").LastSession
		require.Equal(
			t,
			[]any{EndedCrash, true, []string{"new\nline"}},
			[]any{last.Ended, last.LaterWritesMayBeLost, last.OpenForWrite},
		)
		require.WithinRange(t, last.SurvivedUntil, before, after)
		require.NoError(t, f.store.Commit())
	}
	require.NoError(t, must(f.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{ReadOnly: true})).Close())
	s = f.files("a")
	require.Equal(t, EndedCrash, f.report("a").LastSession.Ended)
	save(s, "unsynced", "x")
	require.NoError(t, s.Close())
	f.crash()
	last := f.report("a").LastSession
	require.Equal(
		t,
		[]any{EndedClean, false, []string(nil)},
		[]any{last.Ended, last.LaterWritesMayBeLost, last.OpenForWrite},
	)
	require.Equal(t, "x", get(f.files("a"), "unsynced"))

	f.crash() // with a session that has written nothing that anyone could know of
	require.Equal(t, EndedCrash, f.report("a").LastSession.Ended)
}

func TestASessionThatWasOpenAtTheTimeDoesNotHideAnothersCrash(t *testing.T) {
	f := newFixture(t)
	one := f.createBlock("a", 1<<20)
	two := must(f.OpenBlock(t.Context(), Ref{Disk: "a"}, OpenOptions{}))
	require.NoError(t, one.CloseAs(EndedCrash))
	require.NoError(t, two.Close())
	require.Equal(t, EndedCrash, f.report("a").LastSession.Ended)
}

func TestTheReportSaysWhoWasFencedOrInterrupted(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	put(s, "f", "x")
	taker := must(
		f.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{Exclusive: true, Force: true, Holder: "the taker"}),
	)
	require.NoError(t, s.Close())
	last := f.report("a").LastSession
	require.Equal(t, []any{EndedFenced, []string{"f"}}, []any{last.Ended, last.OpenForWrite})

	put(taker, "g", "x")
	f.restart()
	last = f.report("a").LastSession
	require.Equal(
		t,
		[]any{EndedInterrupted, "the taker", []string{"g"}},
		[]any{last.Ended, last.Holder, last.OpenForWrite},
	)

	a, secret := f.grant(f.Access, TokenOptions{})
	s = f.filesAs(a, "a")
	require.NoError(t, f.RevokeToken(t.Context(), secret))
	require.NoError(t, s.Close())
	require.Equal(t, EndedFenced, f.report("a").LastSession.Ended)
}

func TestARestoredDiskIsNeverCalledClean(t *testing.T) {
	old := newFixture(t, remote)
	require.NoError(t, old.create("idle").Close())
	put(old.create("busy"), "open", "x")
	old.mustFlush()
	flushed := old.status().Flushed
	require.NoError(t, put(old.files("idle"), "never-flushed", "x").Sync())

	require.Equal(t, EndedRestored, old.beside(readOnly).report("idle").LastSession.Ended)
	f := old.beside(takeOver)
	for range 2 {
		idle, busy := f.report("idle").LastSession, f.report("busy").LastSession
		require.Equal(
			t,
			[]any{EndedRestored, true, EndedRestored, []string{"open"}},
			[]any{idle.Ended, idle.LaterWritesMayBeLost, busy.Ended, busy.OpenForWrite},
		)
		require.True(t, flushed.Equal(idle.SurvivedUntil))
		f.crash()
	}
	require.Error(t, old.Flush(t.Context()))
	require.Equal(t, EndedFenced, old.report("idle").LastSession.Ended)

	must(f.Create(t.Context(), "new", CreateOptions{}))
	require.NoError(t, f.files("idle").Close())
	f.restart()
	require.Equal(
		t,
		[]Ending{EndedNever, EndedClean},
		[]Ending{f.report("new").LastSession.Ended, f.report("idle").LastSession.Ended},
	)
	require.Equal(t, EndedRestored, f.beside(takeOver).report("idle").LastSession.Ended)
}

func TestTheReportListsAThousandOpenFilesAndCountsChanges(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	for _, name := range []string{"removed", "modified", "renamed"} {
		save(s, name, "12345")
	}
	require.Nil(t, f.report("a").SinceGood)
	must(f.Checkpoint(t.Context(), "a", CheckpointOptions{Good: true}))
	require.NoError(t, s.Unlink(Root, "removed"))
	require.NoError(t, rename(s, "renamed", "to"))
	save(s, "modified", "123")
	for i := range volume.MaxOpenListed + 1 {
		put(s, fmt.Sprint(i), "x")
	}
	require.NoError(t, s.Sync())
	f.crash()
	r := f.report("a")
	require.Equal(
		t,
		&history.Tally{
			Added:    volume.MaxOpenListed + 1,
			Removed:  1,
			Modified: 1,
			Renamed:  1,
			Bytes:    volume.MaxOpenListed + 4,
		},
		r.SinceGood,
	)
	require.Len(t, r.LastSession.OpenForWrite, volume.MaxOpenListed)
	require.True(t, r.LastSession.MoreOpenForWrite)
}
