package engine

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/history"
)

func (f *fixture) failTry(try Try) {
	must(f.EndTry(f.t.Context(), "a", try.ID, TryResult{Outcome: TryFailed}))
}

// changesOfA are all the ways to change the disk "a" from outside a session.
func changesOfA(f *fixture, upload string) map[string]func(context.Context) error {
	objects := func(ctx context.Context) *Objects { return must(f.OpenObjects(ctx, Ref{Disk: "a"})) }
	return map[string]func(context.Context) error{
		"put": func(ctx context.Context) error { return second(putObject(objects(ctx), "small", "x")) },
		"large put": func(ctx context.Context) error {
			return second(putObject(objects(ctx), "large", noise(1, 100_000)))
		},
		"delete": func(ctx context.Context) error { return deleteObject(objects(ctx), Deletion{Key: "one"}) },
		"unlink": func(ctx context.Context) error { return objects(ctx).Unlink("two") },
		"tag": func(ctx context.Context) error {
			return second(objects(ctx).SetTags(ObjectRef{Key: "three"}, []Pair{{Name: "k"}}))
		},
		"start upload": func(ctx context.Context) error {
			return second(objects(ctx).StartUpload(NewObject{Key: "u"}))
		},
		"complete upload": func(ctx context.Context) error {
			return second(objects(ctx).CompleteUpload(Completion{Key: "k", Upload: upload, Choose: allParts}))
		},
		"abort upload": func(ctx context.Context) error { return objects(ctx).AbortUpload("k", upload) },
		"merge": func(ctx context.Context) error {
			return second(f.Merge(ctx, Ref{Disk: "b"}, "a", MergeOptions{}))
		},
		"rollback": func(ctx context.Context) error {
			return second(f.Rollback(ctx, Ref{Disk: "a", Checkpoint: "old"}, RollbackOptions{}))
		},
	}
}

func TestATryRefusesOtherCallersChangesAndUndoesItsOwn(t *testing.T) {
	for name := range changesOfA(nil, "") {
		t.Run(name, func(t *testing.T) {
			f, ctx := newFixture(t), t.Context()
			s := f.create("a")
			f.checkpoint("a@old")
			for _, file := range []string{"one", "two", "three"} {
				save(s, file, "x")
			}
			save(f.branch("a", "b"), "theirs", "x")
			upload := must(f.objects("a").StartUpload(NewObject{Key: "k"}))
			putPart(f.objects("a"), upload, 1, "part")
			change := changesOfA(f, upload)[name]

			try, _ := f.try(ctx)
			own, written := WithinTries(ctx, "of-another-disk, "+try.Key), s.session.Volume().LastWrite()
			require.ErrorIs(t, change(ctx), ErrTryRunning)
			require.ErrorIs(t, change(WithinTries(ctx, "of-another-disk")), ErrTryRunning)
			require.Equal(t, written, s.session.Volume().LastWrite())
			require.NoError(t, change(own))
			f.failTry(try)
			require.Equal(t, []string{"one", "three", "two"}, namesIn(s, "."))
			require.ErrorIs(t, change(own), ErrStale, "the try's late work must not stay")
			require.NoError(t, change(ctx), "the other caller sends its request again")
		})
	}
}

func TestAnUploadThatATryOvertakesIsRefusedAndCanBeFinishedAfterwards(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	o, body := f.objects("a"), noise(1, 100_000)
	content, sums, err := stage(o, body)
	require.NoError(t, err)
	try, _ := f.try(t.Context())
	require.ErrorIs(t, second(o.Put(NewObject{Key: "k", Sums: sums}, content)), ErrTryRunning)
	f.failTry(try)
	must(o.Put(NewObject{Key: "k", Sums: sums}, content))
	require.NoError(t, content.Close())
	require.Equal(t, body, getObject(o, "k", ""))
	require.Empty(t, f.damage())
}

func TestWhatATrysCommandLeftRunningMayWriteAfterItsSuccess(t *testing.T) {
	f := newFixture(t)
	f.create("a")
	try, _ := f.try(t.Context())
	o := must(f.OpenObjects(WithinTries(t.Context(), try.Key), Ref{Disk: "a"}))
	must(f.EndTry(t.Context(), "a", try.ID, TryResult{Outcome: TrySucceeded}))
	must(putObject(o, "k", "x"))
	f.try(t.Context())
	require.ErrorIs(t, second(putObject(o, "k", "y")), ErrTryRunning, "it is no part of the next try")
}

func TestATryOnABlockDiskAdmitsOnlyItsOwnCallersConnections(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	must(f.Create(ctx, "a", CreateOptions{Kind: KindBlock, Size: mebibyte}))
	_, own := f.grant(f.Access, TokenOptions{})
	_, other := f.grant(f.Access, TokenOptions{})
	connect := func(token, from string, readOnly bool) error {
		return second(must(f.Authenticate(token, from)).OpenBlock(ctx, Ref{Disk: "a"}, OpenOptions{ReadOnly: readOnly}))
	}
	_, _, err := must(f.Authenticate(own, "192.0.2.1:1000")).BeginTry(ctx, "a", TryOptions{Machine: "here/"})
	require.NoError(t, err)
	require.ErrorIs(t, connect(own, "192.0.2.2:1000", false), ErrBusy)
	require.ErrorIs(t, connect(other, "192.0.2.1:2000", false), ErrBusy)
	require.ErrorIs(t, second(f.OpenBlock(ctx, Ref{Disk: "a"}, OpenOptions{})), ErrBusy)
	require.ErrorIs(t, second(f.Resize(ctx, "a", 2*mebibyte, ResizeOptions{})), ErrTryRunning)
	require.NoError(t, connect(other, "192.0.2.2:1000", true))
	require.NoError(t, connect(own, "192.0.2.1:2000", false))
}

func TestATryAdmitsNoNewMountWithAnotherToken(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	must(f.Create(ctx, "a", CreateOptions{}))
	own, _ := f.grant(f.Access, TokenOptions{})
	other, _ := f.grant(f.Access, TokenOptions{})
	try, _, err := own.BeginTry(ctx, "a", TryOptions{Machine: "here/"})
	require.NoError(t, err)
	ctx = WithinTries(ctx, try.Key)
	mount := OpenOptions{Machine: "here/1"}
	require.ErrorIs(t, second(other.OpenFiles(ctx, Ref{Disk: "a"}, mount)), ErrBusy)
	must(own.OpenFiles(ctx, Ref{Disk: "a"}, mount))
}

func TestATryExcludesASecondMountOnItsOwnMachine(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	must(f.Create(ctx, "a", CreateOptions{}))
	a, mount := Ref{Disk: "a"}, OpenOptions{Machine: "here/server"}
	must(f.OpenFiles(ctx, a, mount))
	theirs := must(f.OpenFiles(ctx, a, mount))
	_, _, err := f.BeginTry(ctx, "a", TryOptions{Machine: "here/"})
	require.ErrorContains(t, err, "a can be written through both")
	require.NoError(t, theirs.Close())

	try, _, err := f.BeginTry(ctx, "a", TryOptions{Machine: "here/"})
	require.NoError(t, err)
	own, remotely := WithinTries(ctx, try.Key), LeaseOptions{ID: 1, OpenOptions: mount}
	require.ErrorIs(t, second(f.OpenFiles(ctx, a, mount)), ErrBusy)
	require.ErrorIs(t, second(f.OpenLease(ctx, a, remotely)), ErrBusy)
	must(f.OpenFiles(ctx, a, OpenOptions{Machine: mount.Machine, ReadOnly: true}))
	must(f.OpenFiles(own, a, mount))
	must(f.OpenLease(own, a, remotely))
}

func TestAMountWhoseLeaseLapsedWaitsForATryUnlessItIsTheOnlyMount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		must(f.Create(ctx, "a", CreateOptions{}))
		a, remotely := Ref{Disk: "a"}, LeaseOptions{ID: 1, OpenOptions: OpenOptions{Machine: "here/remote"}}
		must(f.OpenLease(ctx, a, remotely))
		f.pass(2 * LeaseTime)
		local := must(f.OpenFiles(ctx, a, OpenOptions{Machine: "here/server"}))
		_, _, err := f.BeginTry(ctx, "a", TryOptions{Machine: "here/"})
		require.NoError(t, err)
		remotely.Resume = true
		require.ErrorIs(t, second(f.OpenLease(ctx, a, remotely)), ErrTryRunning)
		require.NoError(t, local.Close())
		require.NoError(t, must(f.OpenLease(ctx, a, remotely)).Refusal)
	})
}

func TestOnlyATryItselfMayMergeItsUnfinishedWork(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	s, a := f.create("a"), Ref{Disk: "a"}
	b := f.branch("a", "b")
	try, _ := f.try(ctx)
	save(s, "half", "x")
	require.ErrorIs(t, second(f.Merge(ctx, a, "b", MergeOptions{})), ErrTryRunning)
	require.Len(t, must(f.Merge(ctx, a, "b", MergeOptions{DryRun: true})).Changes, 1)
	require.True(t, must(f.Merge(ctx, try.Before, "b", MergeOptions{})).Merged)
	require.Empty(t, namesIn(b, "."))
	must(f.Merge(WithinTries(ctx, try.Key), a, "b", MergeOptions{}))
	require.Equal(t, []string{"half"}, namesIn(b, "."))
}

func TestWritersThatArriveJustAfterATryDiesWaitForItsRollback(t *testing.T) {
	for name, write := range map[string]func(*fixture){
		"request": func(f *fixture) { must(putObject(f.objects("a"), "kept", "x")) },
		"mount": func(f *fixture) {
			save(must(f.OpenFiles(f.t.Context(), Ref{Disk: "a"}, OpenOptions{Machine: "there/1"})), "kept", "x")
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t)
			s := f.create("a")
			ctx, die := context.WithCancel(t.Context())
			_, ended, err := f.BeginTry(ctx, "a", TryOptions{Machine: "here/"})
			require.NoError(t, err)
			save(s, "half", "x")
			die()
			synctest.Wait()
			write(f)
			require.True(t, (<-ended).RolledBack)
			require.Equal(t, []string{"kept"}, namesIn(s, "."), name)
		})
	}
}

func (f *fixture) goodCheckpoints() string {
	var names []string
	for _, c := range must(f.Checkpoints(f.t.Context(), "a")) {
		if c.Good {
			names = append(names, c.Ref.Checkpoint)
		}
	}
	return strings.Join(names, " ")
}

func TestGoodMarksGoWithATryThatIsRolledBack(t *testing.T) {
	for ending, want := range map[string]string{
		"failure": "sound by-another", "crash": "sound by-another",
		"success": "sound by-another by-command start inside watched",
	} {
		f, ctx := newFixture(t), t.Context()
		s, good := f.create("a"), UpdateOptions{Good: new(true)}
		must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: "sound", Good: true}))
		for _, name := range []string{"by-another", "by-command", "start"} {
			f.checkpoint("a@" + name)
		}
		try, _ := f.try(ctx)
		own := WithinTries(ctx, try.Key)
		require.True(t, must(f.Checkpoint(own, "a", CheckpointOptions{Good: true, IfChanged: true})).Reused)
		require.NoError(t, f.Update(own, Ref{Disk: "a", Checkpoint: "sound"}, good))
		require.NoError(t, f.Update(own, Ref{Disk: "a", Checkpoint: "by-command"}, good))
		require.NoError(t, f.Update(ctx, Ref{Disk: "a", Checkpoint: "by-another"}, good))
		save(s, "broken", "x")
		must(f.Checkpoint(own, "a", CheckpointOptions{Name: "inside", Good: true}))
		must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: "watched", Good: true}))
		require.NoError(t, f.Remove(ctx, Ref{Disk: "a", Checkpoint: "watched"}, RemoveOptions{}))

		switch ending {
		case "failure":
			f.failTry(try)
		case "success":
			must(f.EndTry(ctx, "a", try.ID, TryResult{Outcome: TrySucceeded}))
		}
		f.crash()
		require.NoError(t, f.Restore(ctx, Ref{Disk: "a", Checkpoint: "watched"}, RestoreOptions{}))
		require.Equal(t, want, f.goodCheckpoints(), ending)
		must(f.Rollback(ctx, Ref{Disk: "a"}, RollbackOptions{}))
		require.Equal(t, ending == "success", len(namesIn(f.files("a"), ".")) > 0, ending)
	}
}

func TestTheGoodCheckpointThatAFailedTryLeavesLastDoesNotExpireMeanwhile(t *testing.T) {
	SkipBulkWork(t)
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		s := f.create("a")
		must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: "sound", Good: true, TTL: history.RecheckTime}))
		save(s, "later", "x")
		try, _ := f.try(ctx)
		must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: "inside", Good: true}))
		f.pass(history.RecheckTime)
		f.failTry(try)
		require.Equal(t, "sound", f.goodCheckpoints())
	})
}

func TestATrysOwnMergeMayFastForward(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.history.ComparisonBytes = 1000
	f.create("a")
	b := f.branch("a", "b")
	for i := range 100 {
		save(b, fmt.Sprint(i), "x")
	}
	try, _ := f.try(ctx)
	require.ErrorIs(t, second(f.Merge(ctx, Ref{Disk: "b"}, "a", MergeOptions{})), ErrTryRunning)
	merge, err := f.Merge(WithinTries(ctx, try.Key), Ref{Disk: "b"}, "a", MergeOptions{})
	require.NoError(t, err)
	require.True(t, merge.FastForward)
}
