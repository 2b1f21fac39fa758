package engine

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/catalog"
)

func TestAPushCopiesADiskWithItsHistoryAndThenOnlyWhatChanges(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	s := here.create("a")
	big := put(s, "big", incompressible(1, 2<<20))
	must(here.Checkpoint(t.Context(), "a", CheckpointOptions{Name: "v1", Good: true, Message: "first"}))
	put(s, "small", "one")
	here.pushTo(there, "a")
	there.crash()
	here.requireSameAs(there, "a", "a@v1")
	first := must(there.Checkpoints(t.Context(), "a"))[0]
	require.True(t, first.Good)
	require.Equal(t, "first", first.Message)

	reader := must(there.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{ReadOnly: true}))
	const changed = 16 * 4096
	for i := range 16 {
		must(big.WriteAt([]byte(incompressible(byte(2+i), 4096)), int64(i)*100_000))
	}
	put(s, "small", "two")
	second := here.pushTo(there, "a")
	require.Less(t, second.SentBytes, int64(changed*11/10))
	here.requireSameAs(there, "a")
	require.Equal(t, "two", get(reader, "small"))

	before := there.checkpointsOf("a")
	require.Less(t, here.pushTo(there, "a").SentBytes, int64(1000))
	require.Equal(t, before, there.checkpointsOf("a"))
	require.InEpsilon(t, here.liveBytes(), there.liveBytes(), 0.02)
	require.Zero(t, there.stagedEntries())
}

func TestWhatIsSharedStaysSharedThroughAPush(t *testing.T) {
	const size = 512 << 10
	here, there := newFixture(t), newFixture(t)
	s := here.create("a")
	original := put(s, "original", incompressible(1, size))
	must(put(s, "clone", "").CopyFrom(original, 0, 0, size))
	put(here.branch("a", "b"), "of-b", incompressible(2, size))
	put(here.branch("a", "c"), "of-c", "c")
	require.Less(t, here.pushTo(there, "a").SentBytes, int64(size+4096))
	require.Less(t, here.pushTo(there, "b").SentBytes, int64(size+4096))
	require.Less(t, here.pushTo(there, "c").SentBytes, int64(4096))

	require.NoError(t, here.store.Commit())
	here.merge("b", "a", MergeOptions{})
	must(put(s, "late-clone", "").CopyFrom(original, 4096, 0, size/2))
	require.Less(t, here.pushTo(there, "a").SentBytes, int64(4096))
	here.requireSameAs(there, "a", "b", "c")
	require.InEpsilon(t, here.liveBytes(), there.liveBytes(), 0.02)

	there.merge("c", "b", MergeOptions{}) // The copies know their base.
	require.Equal(t, "c", get(there.files("b"), "of-c"))
}

func TestAnInterruptedPushShowsNothingAndResumes(t *testing.T) {
	const size = 6 << 20
	breaks := map[string]struct {
		tamper func(int, []byte) bool
		want   error
	}{
		"cut": {cutAfter(4 << 20), ErrUnavailable},
		"corrupted": {func(sent int, p []byte) bool {
			if sent >= 4<<20 {
				p[len(p)/2] ^= 1
			}
			return false
		}, ErrDamaged},
	}
	for name, b := range breaks {
		t.Run(name, func(t *testing.T) {
			here, there := newFixture(t), newFixture(t)
			put(here.create("a"), "big", incompressible(1, size))
			_, err := here.tryPush(here.Access, there.Access, "a", PushOptions{}, b.tamper)
			require.ErrorIs(t, err, b.want)
			require.Empty(t, must(there.Disks(t.Context())))
			here.restart()
			there.restart()
			require.Less(t, here.pushTo(there, "a").SentBytes, int64(size/2))
			here.requireSameAs(there, "a")
			require.Empty(t, there.damage())
			require.Zero(t, there.stagedEntries())
		})
	}
}

func TestAPushLeavesWhatAnotherHasSentSoFar(t *testing.T) {
	const size = 6 << 20
	for _, other := range []string{"branch", "a@v1"} {
		t.Run(other, func(t *testing.T) {
			here, there := newFixture(t), newFixture(t)
			s := here.create("a")
			here.checkpoint("a@v1")
			must(here.Branch(t.Context(), Ref{Disk: "a", Checkpoint: "v1"}, "branch"))
			put(s, "big", incompressible(1, size))
			_, err := here.tryPush(here.Access, there.Access, "a", PushOptions{}, cutAfter(4<<20))
			require.ErrorIs(t, err, ErrUnavailable)
			here.pushTo(there, other)
			require.Less(t, here.pushTo(there, "a").SentBytes, int64(size/2))
			here.requireSameAs(there, "a", other)
			require.Zero(t, there.stagedEntries())
		})
	}
}

func TestWhatAnAbandonedPushLeftGoesAfterADayOrWhenItsRoomIsNeeded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		here, there := newFixture(t), newFixture(t)
		put(here.create("a"), "big", incompressible(1, 3<<20))
		tenant := there.tenant("acme")
		must(there.SetTenant(t.Context(), "acme", TenantOptions{Quota: new(int64(4 << 20))}))
		abandon := func() {
			_, err := here.tryPush(here.Access, tenant, "a", PushOptions{}, cutAfter(2<<20))
			require.ErrorIs(t, err, ErrUnavailable)
			require.Equal(t, 1, there.stagedEntries())
		}
		abandon()
		time.Sleep(catalog.ResumeWindow)
		require.NoError(t, there.history.KeepHouse(t.Context()))
		require.Zero(t, there.stagedEntries())

		abandon()
		must(tenant.Create(t.Context(), "own", CreateOptions{}))
		put(there.filesAs(tenant, "own"), "big", incompressible(2, 3<<20))
		require.Zero(t, there.stagedEntries())
	})
}

func TestAPushPastTheQuotaLeavesNothing(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	put(here.create("a"), "big", incompressible(1, 4<<20))
	tenant := there.tenant("acme")
	must(there.SetTenant(t.Context(), "acme", TenantOptions{Quota: new(int64(2 << 20))}))
	_, err := here.tryPush(here.Access, tenant, "a", PushOptions{}, nil)
	require.ErrorIs(t, err, ErrQuota)
	require.Empty(t, must(tenant.Disks(t.Context())))
	require.Zero(t, there.liveBytes())
}

func TestAPushNeverReplacesWorkAtTheReceiver(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	s := here.create("a")
	put(there.create("a"), "unrelated", "x")
	push := func(opts PushOptions) error {
		_, err := here.tryPush(here.Access, there.Access, "a", opts, nil)
		return err
	}
	require.ErrorIs(t, push(PushOptions{Force: true}), ErrExists)
	require.NoError(t, push(PushOptions{As: "copy"}))

	put(there.files("copy"), "theirs", "work")
	put(s, "ours", "work")
	require.ErrorIs(t, push(PushOptions{As: "copy"}), ErrWouldLose)
	require.NoError(t, push(PushOptions{As: "copy", Force: true}))
	require.Equal(t, here.itemsOf(here.Access, "a"), there.itemsOf(there.Access, "copy"))
	saved := must(there.Checkpoints(t.Context(), "copy"))[1]
	require.Equal(t, "work", get(there.files(saved.Ref.String()), "theirs"))
	require.Zero(t, saved.Expires)

	put(there.files("copy"), "theirs", "more work")
	there.checkpoint("copy@kept")
	require.ErrorIs(t, push(PushOptions{As: "copy"}), ErrWouldLose)
}

func TestACopyThatWasWorkedOnCanBePushedBack(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	put(here.create("a"), "big", incompressible(1, 1<<20))
	here.pushTo(there, "a")
	put(there.files("a"), "later", "work")
	require.Less(t, there.pushTo(here, "a").SentBytes, int64(4096))
	here.requireSameAs(there, "a")
}

func TestCheckpointsKeepTheirOrderWhicheverIsPushedFirst(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	s, names := here.create("a"), []string{"v1", "v2", "v3", "v4", "v5"}
	for _, name := range names {
		put(s, "file", name)
		must(here.Checkpoint(t.Context(), "a", CheckpointOptions{Name: name, Good: name != "v5"}))
	}
	here.pushTo(there, "a@v4")
	here.pushTo(there, "a@v2")
	require.Equal(t, "v4", get(there.files("a"), "file"))
	there.crash()
	here.pushTo(there, "a")
	require.Equal(t, names, there.checkpointsOf("a"))
	for i, c := range must(there.Checkpoints(t.Context(), "a"))[1:] {
		require.Equal(t, names[i], c.Parent.Checkpoint)
	}
	require.Equal(t, "v4", must(there.Rollback(t.Context(), Ref{Disk: "a"}, RollbackOptions{})).To.Ref.Checkpoint)

	require.NoError(t, there.Remove(t.Context(), Ref{Disk: "a", Checkpoint: "v3"}, RemoveOptions{}))
	require.Equal(t, 1, here.pushTo(there, "a").LeftOut)
	require.NotContains(t, there.checkpointsOf("a"), "v3")
	here.pushTo(there, "a@v3")
	here.requireSameAs(there, "a", "a@v3")
	require.NoError(t, here.Update(t.Context(), Ref{Disk: "a", Checkpoint: "v4"}, UpdateOptions{Good: new(false)}))
	must(here.tryPush(here.Access, there.Access, "a", PushOptions{Force: true}, nil))
	require.Equal(t, "v2", must(there.Disk(t.Context(), "a")).LastGood)
	require.Empty(t, there.damage())
}

func TestAnOlderCheckpointLeavesTheCopyAtALaterOneThatTheSenderHasRemoved(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	s := here.create("a")
	for _, name := range []string{"v1", "v2"} {
		put(s, "file", name)
		must(here.Checkpoint(t.Context(), "a", CheckpointOptions{Name: name, Good: true}))
	}
	here.pushTo(there, "a@v2")
	require.NoError(t, here.Remove(t.Context(), Ref{Disk: "a", Checkpoint: "v2"}, RemoveOptions{}))
	here.pushTo(there, "a@v1")
	here.requireSameAs(there, "a@v1")
	require.Equal(t, "v2", get(there.files("a"), "file"))
	require.Equal(t, "v2", must(there.Disk(t.Context(), "a")).LastGood)
}

func TestANameThatTheSenderUsesAgainKeepsBothCheckpoints(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	s := here.create("a")
	for _, night := range []string{"first", "second"} {
		_ = here.Remove(t.Context(), Ref{Disk: "a", Checkpoint: "nightly"}, RemoveOptions{})
		put(s, "file", night)
		here.checkpoint("a@nightly")
		here.pushTo(there, "a@nightly")
	}
	there.crash()
	require.Equal(t, "second", get(there.files("a@nightly"), "file"))
	require.Equal(t, "second", get(there.files("a"), "file"))
	require.Equal(t, "first", get(there.files("a@"+there.checkpointsOf("a")[0]), "file"))
}

func TestTheBaseOfTheNextPushOutlastsOtherAutomaticCheckpoints(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		here, there := newFixture(t), newFixture(t)
		s := here.create("a")
		put(s, "big", incompressible(1, 1<<20))
		for range 3 {
			put(s, "time", time.Now().String())
			here.pushTo(there, "a")
		}
		time.Sleep(365 * 24 * time.Hour)
		for _, f := range []*fixture{here, there} {
			require.NoError(t, f.history.KeepHouse(t.Context()))
			require.Len(t, f.checkpointsOf("a"), 1)
		}
		put(s, "time", time.Now().String())
		require.Less(t, here.pushTo(there, "a").SentBytes, int64(4096))
	})
}

func TestACopyKeepsTheNewerStateThatARestoredSourceHasLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		here, there := newFixture(t, remote), newFixture(t)
		s := here.create("a")
		put(s, "file", "older")
		here.pushTo(there, "a")
		require.NoError(t, here.Flush(t.Context()))
		restored := restoreFrom(t, here.link.memoryBucket)
		put(s, "file", "newer")
		newer := here.pushTo(there, "a").Checkpoint

		restored.pushTo(there, "a")
		time.Sleep(365 * 24 * time.Hour)
		require.NoError(t, there.history.KeepHouse(t.Context()))
		require.Equal(t, "older", get(there.files("a"), "file"))
		require.Equal(t, "newer", get(there.files(newer.String()), "file"))
	})
}

func TestAPushTakesTheRightsOfBothEnds(t *testing.T) {
	here, there := newFixture(t), newFixture(t)
	put(here.create("a"), "file", "x")
	here.create("other")
	there.create("own")
	limited, _ := here.grant(here.Access, TokenOptions{Ref: Ref{Disk: "other"}})
	_, err := here.tryPush(limited, there.Access, "a", PushOptions{}, nil)
	require.ErrorIs(t, err, ErrDenied)
	for _, opts := range []TokenOptions{{ReadOnly: true}, {Ref: Ref{Disk: "own"}}} {
		to, _ := there.grant(there.Access, opts)
		_, err = here.tryPush(here.Access, to, "a", PushOptions{}, nil)
		require.ErrorIs(t, err, ErrDenied)
	}

	// Another tenant's copy is never used, so a push cannot be a way to read it.
	put(here.files("a"), "big", incompressible(1, 1<<20))
	here.pushTo(there, "a")
	pushed, err := here.tryPush(here.Access, there.tenant("acme"), "a", PushOptions{}, nil)
	require.NoError(t, err)
	require.Greater(t, pushed.SentBytes, int64(1<<20))
}

func TestRandomPushesAgreeWithTheirSource(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			here, there := newFixture(t), newFixture(t)
			kind := CreateOptions{}
			if seed%3 == 0 {
				kind = CreateOptions{Kind: KindBlock, Size: 1 << 20}
			}
			must(here.Create(t.Context(), "d0", kind))
			disks := []string{"d0"}
			for step := range 60 {
				disk := disks[r.IntN(len(disks))]
				refs := []string{disk}
				for _, name := range here.checkpointsOf(disk) {
					refs = append(refs, disk+"@"+name)
				}
				switch ref := refs[r.IntN(len(refs))]; r.IntN(12) {
				case 0:
					disks = append(disks, fmt.Sprint("d", len(disks)))
					must(here.Branch(t.Context(), must(ParseRef(ref)), disks[len(disks)-1]))
				case 1:
					here.checkpoint(fmt.Sprint(disk, "@v", step))
				case 2:
					_, _ = here.Rollback(t.Context(), must(ParseRef(ref)), RollbackOptions{})
				case 3:
					_, _ = here.Merge(t.Context(), Ref{Disk: disks[r.IntN(len(disks))]}, disk, MergeOptions{})
				case 4:
					require.NoError(t, here.store.Commit())
				case 5:
					_, _ = here.tryPush(here.Access, there.Access, ref, PushOptions{}, cutAfter(r.IntN(100_000)))
					there.crash()
				case 6, 7:
					here.pushTo(there, ref)
					here.requireSameAs(there, ref)
				default:
					changeAtRandom(here, disk, r)
				}
			}
			for _, disk := range disks {
				require.Zero(t, here.pushTo(there, disk).LeftOut)
				require.Equal(t, here.checkpointsOf(disk), there.checkpointsOf(disk))
				for _, name := range here.checkpointsOf(disk) {
					here.requireSameAs(there, disk, disk+"@"+name)
				}
			}
			require.Empty(t, there.damage())
		})
	}
}

func changeAtRandom(f *fixture, disk string, r *rand.Rand) {
	s := f.files(disk)
	defer s.Close()
	names := []string{"x", "y", "z"}
	if s.Kind() == KindBlock {
		names = []string{ImageName}
	}
	for range 1 + r.IntN(6) {
		name := names[r.IntN(len(names))]
		file, offset, n := put(s, name, ""), r.Int64N(200_000), 1+r.Int64N(50_000)
		switch r.IntN(6) {
		case 0:
			require.NoError(f.t, file.Punch(offset, n))
		case 1:
			_, _ = file.CopyFrom(put(s, names[r.IntN(len(names))], ""), r.Int64N(200_000), offset, n)
		case 2:
			_ = s.SetXattr(Root, "user."+name, slices.Repeat([]byte{byte(n)}, int(n%2000)), 0)
		case 3:
			require.NoError(f.t, file.Close())
			_ = s.Unlink(Root, name)
		default:
			must(file.WriteAt([]byte(incompressible(byte(r.Int()), int(n))), offset))
		}
	}
}
