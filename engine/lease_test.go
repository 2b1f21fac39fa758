package engine_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
)

var (
	flock  = engine.Lock{Mode: engine.LockExclusive, Last: engine.LockToEnd, Owner: 1, Flock: true}
	unlock = engine.Lock{Mode: engine.LockNone, Last: engine.LockToEnd, Owner: 1, Flock: true}
)

const pastLease = engine.LeaseTime + 2*time.Second

func TestALateReplayGoesAheadOnlyIfNobodyElseHasChangedTheDisk(t *testing.T) {
	for _, overtaken := range []bool{false, true} {
		simulate(t, func(t *testing.T, h *host) {
			m := h.mount()
			f := m.create("f", "unsynced")
			m.apart.Store(true)
			h.crash(0)
			time.Sleep(pastLease)
			if overtaken {
				must(h.local().Make(engine.Root, "other", engine.Spec{}))
			}
			m.apart.Store(false)
			if !overtaken {
				require.NoError(t, f.Sync())
				require.Equal(t, "unsynced", h.read("f"))
				return
			}
			for _, err := range []error{f.Sync(), m.Sync(), f.Write([]byte("x"), 0, engine.WriteOptions{}), m.Close()} {
				require.ErrorContains(t, err, "may have lost its last changes")
				require.NotErrorIs(t, err, engine.ErrStale)
			}
			require.EqualValues(t, 2, h.disk().Inodes)
			require.Equal(t, engine.EndedCrash, must(h.ResumeReport(t.Context(), "a")).LastSession.Ended)
		})
	}
}

func TestACheckpointAndOtherWritersWaitForAReplay(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		f := m.create("f", "returned")
		m.apart.Store(true)
		h.crash(0)
		time.AfterFunc(time.Second, func() { m.apart.Store(false) })
		made := meanwhile(func() error {
			_, err := h.local().Make(engine.Root, "f", engine.Spec{})
			return err
		})
		saved := must(h.Checkpoint(t.Context(), "a", engine.CheckpointOptions{}))
		require.ErrorIs(t, made(), engine.ErrExists)
		require.EqualValues(t, len("returned"), saved.Used)
		require.NoError(t, f.Sync())
	})
}

func TestCallsFailAfterTheirPatienceAndTheMountRecovers(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := must(h.tryMount("", remote.Options{Patience: 5 * time.Second}))
		f := m.create("f", "kept")
		m.apart.Store(true)
		h.crash(0)
		began := time.Now()
		require.ErrorContains(t, f.Sync(), "no server has answered for 5s")
		require.Equal(t, 5*time.Second, time.Since(began))
		m.apart.Store(false)
		time.Sleep(time.Second)
		require.NoError(t, f.Sync())
		require.Equal(t, "kept", h.read("f"))
	})
}

func TestTheBacklogIsBounded(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		f, block := m.create("f", ""), []byte(strings.Repeat("x", 1<<20))
		for range 40 {
			require.NoError(t, f.Write(block, 0, engine.WriteOptions{Append: true}))
		}
		m.apart.Store(true)
		h.crash(0)
		require.GreaterOrEqual(t, h.disk().Used, int64(8<<20))
		m.apart.Store(false)
		require.EqualValues(t, 40<<20, must(f.Stat()).Size)
	})
}

func TestAnIdleMountWritesNothingAndKeepsItsLease(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		f := h.mount().create("f", "content")
		require.NoError(t, f.TryLock(flock))
		require.NoError(t, h.Maintain())
		end := h.JournalEnd()
		time.Sleep(time.Minute)
		require.NoError(t, h.Maintain())
		require.Equal(t, end, h.JournalEnd())
		require.Equal(t, "f", strings.TrimPrefix(h.disk().Sessions[0].Locks[0].Path, "/"))
	})
}

func TestAnUnlinkedFileOutlivesARestartUntilItIsClosed(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		f := m.create("f", "still here")
		require.NoError(t, m.Unlink(engine.Root, "f"))
		require.NoError(t, m.Sync())
		m.apart.Store(true)
		h.crash(0)
		require.NoError(t, h.Maintain())
		m.apart.Store(false)
		require.Equal(t, "still here", content(f))
		require.NoError(t, h.Maintain())
		require.Equal(t, "still here", content(f))
		require.NoError(t, errors.Join(f.Close(), m.Sync()))
		require.EqualValues(t, 1, h.disk().Inodes)
	})
}

func TestARollbackThatAMountMissedMakesOnlyChangedFilesStale(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		changed, same := m.create("changed", "old"), m.create("same", "old")
		saved := must(h.Checkpoint(t.Context(), "a", engine.CheckpointOptions{}))
		require.NoError(t, changed.Write([]byte("new"), 0, engine.WriteOptions{}))
		require.NoError(t, changed.Sync())
		m.apart.Store(true)
		must(h.Rollback(t.Context(), saved.Ref, engine.RollbackOptions{}))
		require.NoError(t, h.Maintain())
		h.crash(0)
		m.apart.Store(false)
		require.ErrorIs(t, changed.Sync(), engine.ErrStale)
		require.ErrorIs(t, changed.Write([]byte("x"), 0, engine.WriteOptions{}), engine.ErrStale)
		require.Equal(t, "old", content(same))
		reopened := m.open("changed")
		h.crash(0)
		require.Equal(t, "old", content(reopened))
	})
}

func TestAFileThatACrashLostIsNotMistakenForTheNextWithItsNumber(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		maker, user := h.mount(), h.mount()
		ino := must(maker.create("lost", "").Stat()).Ino
		f := user.open("lost")
		maker.apart.Store(true)
		user.apart.Store(true)
		h.crash(0)
		require.Equal(t, ino, must(h.local().Make(engine.Root, "next", engine.Spec{})).Ino)
		user.apart.Store(false)
		require.ErrorIs(t, f.Write([]byte("x"), 0, engine.WriteOptions{}), engine.ErrStale)
	})
}

func TestASyncWaitsUntilOtherMountsHaveDroppedWhatChanged(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		writer, reader := h.mount(), h.mount()
		f := writer.create("f", "")
		file, missing := engine.Notice{Ino: must(f.Stat()).Ino}, engine.Notice{Ino: engine.Root, Name: "g"}
		for name, hinder := range map[string]func(){
			"in contact": func() {}, "apart": func() { reader.apart.Store(true) },
			"after a crash":       func() { h.crash(0) },
			"apart after a crash": func() { reader.apart.Store(true); h.crash(0) },
		} {
			reader.apart.Store(false)
			time.Sleep(3 * time.Second)
			must(reader.Lookup(engine.Root, "f"))
			_, err := reader.Lookup(engine.Root, "g")
			require.ErrorIs(t, err, engine.ErrNotFound)
			_, _ = reader.hasDropped(file), reader.hasDropped(missing)
			hinder()
			require.NoError(t, f.Write([]byte("x"), 0, engine.WriteOptions{}))
			writer.create("g", "")
			require.NoError(t, f.Sync())
			require.True(t, reader.hasDropped(file) && reader.hasDropped(missing), name)
			require.NoError(t, writer.Unlink(engine.Root, "g"))
		}
	})
}

func TestALockAndItsWaiterSurviveACrash(t *testing.T) {
	for _, committed := range []bool{false, true} {
		simulate(t, func(t *testing.T, h *host) {
			first, second := h.mount(), h.mount()
			held, wanted := first.create("f", ""), second.open("f")
			require.NoError(t, held.TryLock(flock))
			granted := meanwhile(func() error { return wanted.Lock(t.Context(), flock) })
			if committed {
				require.NoError(t, h.Maintain())
			}
			first.apart.Store(true)
			h.crash(0)
			time.Sleep(5 * time.Second)
			sessions := h.disk().Sessions
			require.Equal(t, 1, sessions[0].LockCount+sessions[1].LockCount)
			require.ErrorIs(
				t,
				second.open("f").TryLock(engine.Lock{Mode: engine.LockShared, Owner: 2, Flock: true}),
				engine.ErrLocked,
			)
			first.apart.Store(false)
			require.NoError(t, held.TryLock(unlock))
			require.NoError(t, granted())
			h.crash(0)
			require.ErrorIs(t, held.TryLock(flock), engine.ErrLocked)
			require.NoError(t, wanted.Close())
			require.NoError(t, held.TryLock(flock))
		})
	}
}

func TestAnInterruptedWaitLeavesNoLockEvenIfItsGrantWasLost(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		first, second := h.mount(), h.mount()
		held, wanted := first.create("f", ""), second.open("f")
		require.NoError(t, held.TryLock(flock))
		for _, grantIsLost := range []bool{false, true} {
			ctx, interrupt := context.WithCancel(t.Context())
			outcome := meanwhile(func() error { return wanted.Lock(ctx, flock) })
			if second.deaf.Store(grantIsLost); grantIsLost {
				require.NoError(t, held.TryLock(unlock))
				time.Sleep(2 * time.Second)
				require.ErrorIs(t, held.TryLock(flock), engine.ErrLocked)
			}
			interrupt()
			require.ErrorIs(t, outcome(), context.Canceled)
		}
		second.deaf.Store(false)
		require.NoError(t, held.Lock(t.Context(), flock))
	})
}

func TestClosingAsksTheServerToUnlockOnlyForAnOwnerThatHasLocked(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		f, other := m.create("f", ""), m.open("f")
		require.NoError(t, f.TryLock(engine.Lock{Mode: engine.LockExclusive, First: 5, Last: 9, Owner: 1}))
		time.Sleep(time.Millisecond)
		sent := m.sent.Load()
		require.NoError(t, other.TryLock(engine.Lock{Last: engine.LockToEnd, Owner: 2}))
		require.Equal(t, sent, m.sent.Load())
		require.NoError(t, other.TryLock(engine.Lock{Last: engine.LockToEnd, Owner: 1}))
		require.Empty(t, h.disk().Sessions[0].Locks)
	})
}

func TestALeaseExpiresAndFencesOnlyAHolderThatHadSomethingToLose(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		locker, plain, waiter := h.mount(), h.mount(), h.mount()
		locked, free := locker.create("f", "mine"), plain.create("g", "")
		require.NoError(t, locked.TryLock(flock))
		locker.apart.Store(true)
		plain.apart.Store(true)
		began := time.Now()
		require.NoError(t, waiter.open("f").Lock(t.Context(), flock))
		require.InDelta(t, engine.LeaseTime, time.Since(began), float64(time.Second))
		time.Sleep(2 * time.Second)
		require.Len(t, h.disk().Sessions, 1)
		h.crash(0)

		locker.apart.Store(false)
		plain.apart.Store(false)
		require.ErrorContains(t, locked.Write([]byte("late"), 0, engine.WriteOptions{}), "lost its locks")
		require.Equal(t, "mine", h.read("f"))
		require.NoError(t, free.Write([]byte("fine"), 0, engine.WriteOptions{}))
	})
}

func TestExclusiveUseOutlastsARestartAndGoesByExpiryOrForce(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		exclusive, force := remote.Options{
			Exclusive: true,
			Holder:    "the first",
		}, remote.Options{
			Exclusive: true,
			Force:     true,
		}
		first := must(h.tryMount("", exclusive))
		first.apart.Store(true)
		time.Sleep(engine.LeaseTime * 3 / 4)
		h.crash(0)
		time.Sleep(engine.LeaseTime * 3 / 4)
		_, err := h.tryMount("", remote.Options{})
		require.ErrorContains(t, err, "in use by the first")
		time.Sleep(engine.LeaseTime / 2)

		local := h.local()
		second := must(h.tryMount("", force))
		_, err = local.Make(engine.Root, "f", engine.Spec{})
		require.ErrorIs(t, err, engine.ErrStale)
		f := second.create("f", "second")
		require.NoError(t, f.TryLock(flock))
		third := must(h.OpenFiles(t.Context(), engine.Ref{Disk: "a"}, engine.OpenOptions{Exclusive: true, Force: true}))
		require.NoError(t, must(third.Open(must(third.Resolve("f")).Ino, true)).TryLock(flock))
		h.crash(0)
		require.ErrorContains(t, f.Write([]byte("late"), 0, engine.WriteOptions{}), "by force")
		require.NoError(t, second.Close(), "it lost nothing")
		require.Equal(t, "second", h.read("f"))
	})
}

func TestRevokingATokenEndsItsLease(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		token, secret, err := h.CreateToken(t.Context(), engine.TokenOptions{Ref: engine.Ref{Disk: "a"}})
		require.NoError(t, err)
		f := must(h.tryMount(secret, remote.Options{Exclusive: true})).create("f", "")
		require.NoError(t, h.RevokeToken(t.Context(), token.ID))
		require.ErrorContains(t, f.Write([]byte("late"), 0, engine.WriteOptions{}), "revoked")
		time.Sleep(2 * time.Second)
		require.Empty(t, h.disk().Sessions)
		require.ErrorContains(t, f.Sync(), "revoked")
	})
}

func TestALeaseIsOnlyItsOwnTokensAndGivesNoMoreThanTheTokenHas(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		access := func(opts engine.TokenOptions) *engine.Access {
			_, secret, err := h.CreateToken(t.Context(), opts)
			require.NoError(t, err)
			return must(h.Authenticate(secret, ""))
		}
		ref, owner, reader := engine.Ref{
			Disk: "a",
		}, access(
			engine.TokenOptions{},
		), access(
			engine.TokenOptions{ReadOnly: true},
		)
		held := must(owner.OpenLease(t.Context(), ref, engine.LeaseOptions{ID: 1}))
		_, err := reader.OpenLease(t.Context(), ref, engine.LeaseOptions{ID: 1, Resume: true})
		require.ErrorIs(t, err, engine.ErrDenied)
		_, err = reader.OpenLease(
			t.Context(),
			ref,
			engine.LeaseOptions{ID: 2, OpenOptions: engine.OpenOptions{Exclusive: true, Force: true}},
		)
		require.ErrorIs(t, err, engine.ErrInvalid)
		require.NoError(t, held.Renew())
		_, err = must(
			reader.OpenLease(t.Context(), ref, engine.LeaseOptions{ID: 2}),
		).Make(engine.Root, "f", engine.Spec{})
		require.ErrorIs(t, err, engine.ErrReadOnly)
	})
}

func TestAMountFailsOnADiskThatHasOnlyTheSameName(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		require.NoError(t, m.create("f", "").Sync())
		m.apart.Store(true)
		time.Sleep(2 * time.Second)
		require.NoError(t, h.Remove(t.Context(), engine.Ref{Disk: "a"}, engine.RemoveOptions{Force: true}))
		must(h.Create(t.Context(), "a", engine.CreateOptions{}))
		m.apart.Store(false)
		_, err := m.Make(engine.Root, "g", engine.Spec{})
		require.ErrorContains(t, err, "no record of the session")
	})
}

func TestAMountFailsOnAServerThatLacksWhatItSynced(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		f := m.create("f", "")
		require.NoError(t, f.Sync())
		restore := h.BackUp()
		require.NoError(t, f.Write([]byte("synced"), 0, engine.WriteOptions{}))
		require.NoError(t, f.Sync())
		h.cut()
		restore()
		h.crash(0)
		require.ErrorContains(t, f.Sync(), "lacks changes that were synced")
		require.Empty(t, h.disk().Sessions)
		require.Error(t, m.Close())
	})
}

func TestUnmountingWithNothingToLoseNeedsNoServer(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		m.create("f", "settled in the background")
		time.Sleep(time.Second)
		h.cut()
		began := time.Now()
		require.NoError(t, m.Close())
		require.Less(t, time.Since(began), 5*time.Second)
		h.crash(0)
		require.Equal(t, "settled in the background", h.read("f"))
	})
}

func TestAReplayOnALinkedDiskMeetsTheInodesThatItFirstMet(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		require.NoError(t, h.Remove(t.Context(), engine.Ref{Disk: "a"}, engine.RemoveOptions{}))
		bucket := h.Link("a", map[string]string{"first": "1", "second": "2", "third": "3"})
		m := h.mount()
		require.Positive(t, m.CacheTime())
		made := m.create("made", "made")
		first := m.open("first")
		require.NoError(t, first.Write([]byte("+"), 1, engine.WriteOptions{}))
		third := m.open("third") // which the bucket is asked about between two unsynced writes
		require.NoError(t, m.Rename(engine.Root, "second", engine.Root, "moved", engine.RenameReplace))
		require.NoError(t, made.Write([]byte("+"), 4, engine.WriteOptions{}))
		h.crash(0)
		require.NoError(t, made.Sync())
		require.Equal(t, "3", content(third))
		require.NoError(t, h.WriteBack(t.Context(), "a"))
		require.Equal(t, map[string]string{"first": "1+", "moved": "2", "third": "3", "made": "made+"}, bucket())
	})
}

func TestARemoteSessionOutlastsItsServerAndIsReportedOnceItsClientIsGone(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		last := func() engine.LastSession { return must(h.ResumeReport(t.Context(), "a")).LastSession }
		m := h.mount()
		require.NoError(t, m.create("closed", "x").Close())
		f := m.create("open", "unsynced")
		h.crash(0)
		require.NoError(t, f.Sync())
		require.Equal(t, engine.EndedNever, last().Ended)

		m.apart.Store(true)
		time.Sleep(pastLease)
		require.Equal(
			t,
			[]any{engine.EndedCrash, "a mount", []string{"open"}},
			[]any{last().Ended, last().Holder, last().OpenForWrite},
		)
		m.apart.Store(false)
		require.NoError(t, f.Close())
		require.NoError(t, m.Close())
		require.Equal(t, engine.EndedClean, last().Ended)
	})
}

func TestACrashLeavesTheReportOnceEverySilentMountIsBack(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		last := func() engine.LastSession { return must(h.ResumeReport(t.Context(), "a")).LastSession }
		h.local().Close()
		before := last()
		first, second := h.mount(), h.mount()
		one, two := first.create("one", "x"), second.create("two", "x")
		first.apart.Store(true)
		second.apart.Store(true)
		time.Sleep(pastLease)
		require.Equal(t, []string{"one", "two"}, last().OpenForWrite)
		require.NoError(t, h.SyncJournal())
		h.crash(0)

		first.apart.Store(false)
		require.NoError(t, one.Sync())
		require.Equal(t, []any{engine.EndedCrash, []string{"two"}}, []any{last().Ended, last().OpenForWrite})
		second.apart.Store(false)
		require.NoError(t, two.Sync())
		require.Equal(t, before, last())
		h.crash(0)
		require.Equal(t, before, last())
	})
}

func TestOnlyADisksOnlyWriterIsDescribedAsDelegated(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		h.mount()
		require.True(t, h.disk().Sessions[0].Delegated)
		h.mount()
		for _, s := range h.disk().Sessions {
			require.False(t, s.Delegated)
		}
	})
}

func TestATryIsRolledBackAfterItsMountHasReplayed(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		_, _, err := h.BeginTry(t.Context(), "a", engine.TryOptions{})
		require.NoError(t, err)
		require.NoError(t, m.create("half", "unsynced").Close())
		h.crash(0)
		try := must(h.ResumeReport(t.Context(), "a")).LastSession.InterruptedTry
		require.True(t, try.RolledBack)
		_, err = m.Lookup(engine.Root, "half")
		require.ErrorIs(t, err, engine.ErrNotFound)

		at := engine.Root
		for _, name := range []string{engine.DotDir, "checkpoints", try.After.Checkpoint, "half"} {
			at = must(m.Lookup(at, name)).Ino
		}
		require.Equal(t, "unsynced", content(must(m.Open(at, false))))
	})
}

func TestAnExpiredDiskWaitsForAMountThatIsCutOff(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.mount()
		require.NoError(t, h.Update(t.Context(), engine.Ref{Disk: "a"}, engine.UpdateOptions{TTL: new(time.Second)}))
		m.apart.Store(true)
		for _, disks := range []int{1, 0} {
			time.Sleep(50 * time.Second)
			require.NoError(t, h.KeepHouse())
			require.Len(t, must(h.Disks(t.Context())), disks)
		}
	})
}
