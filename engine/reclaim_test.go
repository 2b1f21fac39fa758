package engine

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/auth"
)

// purgeLog is an engine's log, for a test in which nothing logs from the background.
type purgeLog struct{ bytes.Buffer }

func (l *purgeLog) keep(o *Options) { o.Log = slog.New(slog.NewTextHandler(l, nil)) }

// purged returns what has been logged as purged since the last call, without the numbers of automatic checkpoints.
func (l *purgeLog) purged() (targets []string) {
	for _, match := range regexp.MustCompile(`msg="purged .*" target=(\S+)`).FindAllStringSubmatch(l.String(), -1) {
		targets = append(targets, strings.TrimRight(match[1], "-0123456789"))
	}
	l.Reset()
	return targets
}

// leaveFailedTry has a try on the disk "a" write some bytes and fail. It returns the checkpoint that holds them.
func leaveFailedTry(f *fixture, a *Access, s *Files, seed byte, size int) Ref {
	try, _, err := a.BeginTry(f.t.Context(), "a", TryOptions{})
	require.NoError(f.t, err)
	save(s, "junk", noise(seed, size))
	return must(a.EndTry(f.t.Context(), "a", try.ID, TryResult{Outcome: TryFailed})).After
}

func exists(a *Access, ref Ref) bool {
	return second(a.lookUp(context.Background(), ref, auth.MayRead)) == nil
}

func TestFailedTriesGiveWayOldestFirstBeforeAQuotaRefusesAWrite(t *testing.T) {
	for _, cold := range []bool{false, true} {
		var log purgeLog
		f := newFixture(t, remote, log.keep)
		a, s := f.withQuota(mebibyte)
		f.checkpointAs(a, "a@start")
		var failed []Ref
		for i := range byte(3) {
			failed = append(failed, leaveFailedTry(f, a, s, i, 300_000))
		}
		if cold {
			f.makeCold()
			f = f.beside(takeOver, log.keep)
			a = must(f.In("acme"))
			s = f.filesAs(a, "a")
			require.Empty(t, f.damage())
			f.makeCold()
		}
		require.ErrorIs(t, second(putObject(f.objectsAs(a, "a"), "never-fits", noise(1, 2*mebibyte))), ErrQuota)
		require.Empty(t, log.purged(), "nothing is given up in vain")

		save(s, "work", noise(9, 300_000))
		require.Contains(
			t,
			log.String(),
			"target="+failed[0].String()+` tenant=acme reason="the tenant's quota is used up"`,
		)
		require.Equal(t, []string{"a@failed-try"}, log.purged())
		f.crash()
		a = must(f.In("acme"))
		require.Equal(
			t,
			[]bool{false, true, true},
			[]bool{exists(a, failed[0]), exists(a, failed[1]), exists(a, failed[2])},
		)
		require.Empty(t, f.damage())
	}
}

func TestDataOfAKnownSizeThatCouldNeverFitPurgesNothing(t *testing.T) {
	for name, store := range map[string]func(f *fixture, a *Access, data string) error{
		"import": func(f *fixture, a *Access, data string) error {
			fill := func(s *Files) error { return second(put(s, "file", "").WriteAt([]byte(data), 0)) }
			return second(a.Create(f.t.Context(), "new", CreateOptions{Fill: fill, FillSize: int64(len(data))}))
		},
		"object": func(f *fixture, a *Access, data string) error {
			return second(putObject(f.objectsAs(a, "a"), "new", data))
		},
	} {
		t.Run(name, func(t *testing.T) {
			var log purgeLog
			f, ctx := newFixture(t, log.keep), t.Context()
			a, s := f.withQuota(mebibyte)
			save(s, "checkpointed", noise(1, 200_000))
			save(s, "shared", noise(2, 200_000))
			f.checkpointAs(a, "a@kept")
			require.NoError(t, s.Unlink(Root, "checkpointed"))
			must(a.Branch(ctx, Ref{Disk: "a", Checkpoint: "kept"}, "twin", "old"))
			save(f.filesAs(a, "old"), "own", noise(3, 300_000))
			require.NoError(t, a.Remove(ctx, Ref{Disk: "old"}, RemoveOptions{Force: true}))
			leaveFailedTry(f, a, s, 4, 200_000)

			for size, why := range map[int]string{2 * mebibyte: "whole quota", 700_000: "hold 391 KiB of its quota"} {
				err := store(f, a, noise(5, size))
				require.ErrorIs(t, err, ErrQuota)
				require.Empty(t, log.purged())
				require.ErrorContains(t, err, why)
			}
			require.NoError(t, store(f, a, noise(5, 600_000)))
			require.Equal(t, []string{"old", "a@before-try", "a@failed-try"}, log.purged())
			require.Empty(t, f.damage())
		})
	}
}

func TestSizesThatStoreNoDataPurgeNothing(t *testing.T) {
	var log purgeLog
	f, ctx := newFixture(t, log.keep), t.Context()
	a, s := f.withQuota(mebibyte)
	leaveFailedTry(f, a, s, 1, 500_000)
	must(a.Create(ctx, "block", CreateOptions{Kind: KindBlock, Size: 100 * mebibyte}))
	must(a.Resize(ctx, "block", 200*mebibyte, ResizeOptions{}))
	require.NoError(t, put(s, "file", "").Allocate(0, 100*mebibyte, AllocateOptions{}))
	require.Empty(t, log.purged())
}

func TestAQuotasErrorSaysWhatWasPurgedInVain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		a, s := f.withQuota(mebibyte)
		must(a.Create(ctx, "old", CreateOptions{}))
		require.NoError(t, a.Remove(ctx, Ref{Disk: "old"}, RemoveOptions{}))
		failed := leaveFailedTry(f, a, s, 1, 1000)
		file := put(s, "file", noise(2, 600_000))
		write := func() error { return second(file.WriteAt([]byte(noise(3, 600_000)), 600_000)) }
		require.ErrorContains(t, write(), "purged 3 deleted disks or unneeded checkpoints: old, a@before-try")
		require.ErrorContains(t, write(), failed.String(), "a later write is told too")

		f.grant(a, TokenOptions{Ref: Ref{Disk: "a"}})
		require.ErrorContains(t, write(), "unneeded checkpoints, which its log names")
		time.Sleep(auth.PurgeNoticeTime + time.Second)
		require.NotContains(t, write().Error(), "purged")
	})
}

func (f *fixture) checkpointAs(a *Access, ref string) {
	r := must(ParseRef(ref))
	must(a.Checkpoint(f.t.Context(), r.Disk, CheckpointOptions{Name: r.Checkpoint}))
}

func TestOnlyCheckpointsThatNothingNeedsGiveWay(t *testing.T) {
	var log purgeLog
	f, ctx := newFixture(t, log.keep), t.Context()
	a, s := f.withQuota(mebibyte)
	bystander := leaveFailedTry(f, f.Access, f.create("a"), 1, 1000)
	needed := map[string]Ref{}
	for i, why := range []string{"good", "mounted", "kept", "base"} {
		needed[why] = leaveFailedTry(f, a, s, byte(i), 1000)
	}
	require.NoError(t, a.Update(ctx, needed["good"], UpdateOptions{Good: new(true)}))
	f.filesAs(a, needed["mounted"].String())
	require.NoError(t, a.Update(ctx, needed["kept"], UpdateOptions{TTL: new(time.Hour)}))
	must(a.Branch(ctx, needed["base"], "b"))
	require.NoError(t, a.Update(ctx, Ref{Disk: "a"}, UpdateOptions{Schedule: &Schedule{Every: time.Hour, Keep: 3}}))
	require.NoError(t, f.history.CheckpointPeriodically(ctx, must(a.lookUp(ctx, Ref{Disk: "a"}, auth.MayRead))))
	needed["periodic"] = must(a.Disk(ctx, "a")).Parent
	save(s, "edit", "x")
	try, _, err := a.BeginTry(ctx, "a", TryOptions{})
	require.NoError(t, err)
	needed["try"] = try.Before

	require.ErrorIs(t, second(put(s, "file", "").WriteAt(make([]byte, mebibyte), 0)), ErrQuota)
	require.Equal(t, []string{"a@before-try"}, log.purged())
	for why, ref := range needed {
		require.True(t, exists(a, ref), why)
	}
	require.True(t, exists(f.Access, bystander), "it is another tenant's")
}

func TestACallDoesNotPurgeTheCheckpointThatItUses(t *testing.T) {
	for name, use := range map[string]func(*Access, Ref) error{
		"branch": func(a *Access, ref Ref) error { return second(a.Branch(context.Background(), ref, "c")) },
		"merge": func(a *Access, ref Ref) error {
			return second(a.Merge(context.Background(), ref, "b", MergeOptions{}))
		},
		"copy through the mount": func(a *Access, ref Ref) error {
			s := must(a.OpenFiles(context.Background(), Ref{Disk: "a"}, OpenOptions{Cache: noCache{}}))
			ino := Root
			for _, name := range []string{DotDir, "checkpoints", ref.Checkpoint, "junk"} {
				ino = must(s.Lookup(ino, name)).Ino
			}
			must(s.Open(ino, false))
			return second(s.Make(Root, "copy", Spec{}))
		},
	} {
		f := newFixture(t)
		a, s := f.withQuota(mebibyte)
		must(a.Branch(t.Context(), Ref{Disk: "a"}, "b"))
		wanted, newer := leaveFailedTry(f, a, s, 1, 400_000), leaveFailedTry(f, a, s, 2, 400_000)
		must(f.SetTenant(t.Context(), "acme", TenantOptions{Quota: new(int64(600_000))}))
		require.NoError(t, use(a, wanted), name)
		require.Equal(t, []bool{true, false}, []bool{exists(a, wanted), exists(a, newer)}, name)
	}
}

type noCache struct{}

func (noCache) InvalidateInode(Ino)        {}
func (noCache) InvalidateName(Ino, string) {}

func TestDeletedDisksCountTowardsAQuotaAndGoBeforeAutomaticCheckpoints(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log purgeLog
		f, ctx := newFixture(t, log.keep), t.Context()
		a, s := f.withQuota(mebibyte)
		leaveFailedTry(f, a, s, 1, 300_000)
		for i, name := range []string{"second", "first"} {
			must(a.Create(ctx, name, CreateOptions{}))
			save(f.filesAs(a, name), "file", noise(byte(i), 300_000))
		}
		for _, name := range []string{"first", "second"} {
			time.Sleep(time.Second)
			require.NoError(t, a.Remove(ctx, Ref{Disk: name}, RemoveOptions{Force: true}))
		}
		require.NoError(t, f.store.Maintain())
		require.InDelta(t, 900_000, must(a.Status(ctx)).Used, 5000)
		for i, want := range [][]string{{"first"}, {"second"}, {"a@before-try", "a@failed-try"}} {
			save(s, fmt.Sprint(i), noise(byte(i), 300_000))
			require.Equal(t, want, log.purged())
		}
	})
}

func TestDeletedDisksGiveWayAtTheLimitOnDisks(t *testing.T) {
	var log purgeLog
	f, ctx := newFixture(t, log.keep), t.Context()
	must(f.SetTenant(ctx, DefaultTenant, TenantOptions{MaxDisks: new(3)}))
	f.create("a")
	f.checkpoint("a@c")
	must(f.Branch(ctx, Ref{Disk: "a", Checkpoint: "c"}, "b", "c"))
	for _, ref := range []string{"a@c", "b", "c"} {
		require.NoError(t, f.Remove(ctx, must(ParseRef(ref)), RemoveOptions{}))
	}
	f.restart()
	require.ErrorIs(t, second(f.Branch(ctx, Ref{Disk: "a"}, "x", "y", "z")), ErrTooLarge)
	require.ErrorIs(
		t,
		second(f.Create(ctx, "x", CreateOptions{Fill: func(*Files) error { return ErrInvalid }})),
		ErrInvalid,
	)
	require.Empty(t, log.purged(), "what fails purges nothing")
	must(f.Create(ctx, "x", CreateOptions{Fill: func(*Files) error { return nil }}))
	require.Equal(t, []string{"b"}, log.purged())
	require.Equal(t, []string{"c", "a@c"}, f.deleted(f.Access))

	must(f.SetTenant(ctx, DefaultTenant, TenantOptions{MaxDisks: new(2)}))
	require.ErrorIs(t, f.Restore(ctx, Ref{Disk: "c"}, RestoreOptions{}), ErrTooLarge)
	require.NoError(t, f.Remove(ctx, Ref{Disk: "x"}, RemoveOptions{}))
	require.NoError(t, f.Restore(ctx, Ref{Disk: "c"}, RestoreOptions{}))
}

// fillCatalog makes checkpoints of the disk "a" until the catalog has as many entries as a caller may give it.
func fillCatalog(f *fixture, a *Access, entries int) {
	for f.catalog.Len()-1 < entries {
		must(a.Checkpoint(f.t.Context(), "a", CheckpointOptions{}))
	}
}

func TestAtTheLimitOnEntriesWhatIsUnneededGivesWayAndRollbackWorks(t *testing.T) {
	const limit = 512
	for _, admin := range []bool{true, false} {
		var log purgeLog
		f, ctx := newFixture(t, log.keep), t.Context()
		f.catalog.MaxEntries = limit
		a, full := f.Access, limit
		if !admin {
			a, _ = f.grant(f.Access, TokenOptions{})
			full -= limit / 8
		}
		s := f.create("a")
		f.checkpoint("a@start")
		f.checkpoint("a@deleted")
		older, newer := leaveFailedTry(f, a, s, 1, 10), leaveFailedTry(f, a, s, 2, 10)
		require.NoError(t, a.Remove(ctx, Ref{Disk: "a", Checkpoint: "deleted"}, RemoveOptions{Purge: true}))
		f.checkpoint("a@deleted")
		require.NoError(t, a.Remove(ctx, Ref{Disk: "a", Checkpoint: "deleted"}, RemoveOptions{}))
		fillCatalog(f, a, full)
		require.ErrorIs(t, second(a.Branch(ctx, Ref{Disk: "a", Checkpoint: "start"}, "w", "x", "y", "z")), ErrTooLarge)
		require.Empty(t, log.purged(), "what is refused purges nothing")

		f.checkpointAs(a, "a@one")
		require.Equal(t, []string{"a@deleted"}, log.purged())
		must(a.Rollback(ctx, older, RollbackOptions{}))
		require.Equal(t, []bool{true, false}, []bool{exists(a, older), exists(a, newer)})
		f.checkpointAs(a, "a@two")
		f.checkpointAs(a, "a@three")
		require.ErrorIs(t, second(a.Checkpoint(ctx, "a", CheckpointOptions{})), ErrTooLarge)

		for range 10 { // Each saves the state in place of the last.
			save(s, "file", "unsaved")
			done := must(a.Rollback(ctx, Ref{Disk: "a", Checkpoint: "start"}, RollbackOptions{}))
			saved := f.files(done.Saved.Ref.String())
			require.Equal(t, "unsaved", get(saved, "file"))
			require.NoError(t, saved.Close())
			leaveFailedTry(f, a, s, 3, 10)
		}
		require.Equal(t, 1+full+1, f.catalog.Len())

		var err error
		for i := 0; i < limit && err == nil; i++ { // Keeping each one must not be a way past the limit.
			var done Rollback
			if done, err = a.Rollback(ctx, Ref{Disk: "a", Checkpoint: "start"}, RollbackOptions{}); err == nil {
				err = a.Update(ctx, done.Saved.Ref, UpdateOptions{TTL: new(time.Duration(0))})
			}
		}
		require.ErrorIs(t, err, ErrTooLarge)
		require.LessOrEqual(t, f.catalog.Len(), 1+full+limit/256)
		require.Empty(t, f.damage())
	}
}

func TestATenantThatFillsTheCatalogLeavesASmallOnesDeletedDisksAlone(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.catalog.MaxEntries = 1024
	greedy, _ := f.grant(f.tenant("greedy"), TokenOptions{})
	small, large := f.tenant("small"), f.tenant("large")
	for _, a := range []*Access{greedy, small, large} {
		must(a.Create(ctx, "a", CreateOptions{}))
	}
	fillCatalog(f, large, 100)
	for _, a := range []*Access{small, large} {
		require.NoError(t, a.Remove(ctx, Ref{Disk: "a"}, RemoveOptions{}))
	}
	var err error
	for err == nil {
		_, err = greedy.Checkpoint(ctx, "a", CheckpointOptions{})
	}
	require.Equal(t, []int{1, 0}, []int{len(f.deleted(small)), len(f.deleted(large))})
}

// cramped is a host whose free space is what the store's folder and its journal leave of a fixed size.
type cramped struct {
	vfs.FS
	folder *link
	size   int64
}

func (c cramped) GetDiskUsage(string) (vfs.DiskUsage, error) {
	free := c.size - c.folder.size("")
	names, err := c.List("data/journal")
	for _, name := range names {
		if info, err := c.Stat("data/journal/" + name); err == nil {
			free -= info.Size()
		}
	}
	return vfs.DiskUsage{TotalBytes: 2 << 20, AvailBytes: uint64(max(0, free))}, err
}

func TestWhatIsUnneededGivesWayBeforeAFullHostRefusesAWrite(t *testing.T) {
	var log purgeLog
	f := newHost(t, newMemoryBucket(), log.keep)
	f.adjust = append(f.adjust, func(o *Options) { o.fs = cramped{o.fs, f.link, 8 * mebibyte} })
	f.start()
	s := f.create("a")
	f.checkpoint("a@start")
	fill := func(s *Files, name string, pieces int) (err error) {
		file := put(s, name, "")
		defer file.Close()
		for i := 0; i < pieces && err == nil; i++ {
			_, err = file.WriteAt([]byte(noise(byte(i), 64<<10)), int64(i)<<16)
		}
		return err
	}
	require.NoError(t, fill(f.create("deleted"), "file", 16))
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "deleted"}, RemoveOptions{Force: true}))

	try, _ := f.try(t.Context())
	require.ErrorIs(t, fill(s, "junk", 1000), ErrNoSpace)
	require.Equal(t, []string{"deleted"}, log.purged())
	f.failTry(try)
	require.NoError(t, fill(s, "work", 32))
	require.Contains(t, log.String(), `reason="the host disk is full"`)
	require.Equal(t, []string{"a@failed-try"}, log.purged())
	require.Empty(t, f.damage())
}
