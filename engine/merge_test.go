package engine

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func (f *fixture) branch(source, name string) *Files {
	must(f.Branch(f.t.Context(), must(ParseRef(source)), name))
	return f.files(name)
}

func (f *fixture) merge(source, disk string, opts MergeOptions) Merge {
	return must(f.Merge(f.t.Context(), must(ParseRef(source)), disk, opts))
}

func mkdir(s *Files, name string) {
	dir, base := dirAndName(s, name)
	must(s.Make(dir, base, Spec{Mode: syscall.S_IFDIR | 0o755}))
}

func summary[C PathChange | MergeChange](changes []C) (lines []string) {
	for _, change := range changes {
		var words string
		switch c := any(change).(type) {
		case PathChange:
			words = fmt.Sprint(c.Kind, " ", c.From, " ", c.Path)
		case MergeChange:
			words = fmt.Sprint(c.Kind, " ", c.Path)
			if c.From != nil {
				words = fmt.Sprint(c.Kind, " ", c.From, " ", c.Path)
			}
		}
		lines = append(lines, strings.Join(strings.Fields(words), " "))
	}
	return lines
}

func TestARenamedDirectoryIsOneChangeAndAMergeSharesItsData(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	mkdir(a, "dir")
	for i := range 500 {
		save(a, fmt.Sprint("dir/", i), "one\ntwo\n")
	}
	b := f.branch("a", "b")
	require.NoError(t, rename(b, "dir", "moved"))
	save(b, "moved/7", "one\n2\n")
	save(b, "large", noise(1, 2<<20))
	must(b.Link(must(b.Resolve("moved/8")).Ino, Root, "link"))
	want := []string{"added large", "added link", "renamed dir moved", "modified dir/7 moved/7"}
	changes := f.diff("a", "b", DiffOptions{Lines: true})
	require.Equal(t, want, summary(changes))
	require.Equal(t, []any{true, 1, 1}, []any{changes[0].Binary, changes[3].LinesAdded, changes[3].LinesRemoved})
	require.Len(t, f.diff("a", "b", DiffOptions{Patch: true}), 503)

	dir, live, written := must(a.Resolve("dir")).Ino, f.liveBytes(), f.store.Position().Byte
	require.Len(t, f.merge("b", "a", MergeOptions{}).Changes, 4)
	require.Less(t, f.store.Position().Byte-written, int64(8<<10))
	require.Less(t, f.liveBytes()-live, int64(64<<10))
	require.Equal(t, dir, must(a.Resolve("moved")).Ino)
	require.Equal(t, must(a.Resolve("link")).Ino, must(a.Resolve("moved/8")).Ino)
	require.Empty(t, f.diff("a", "b", DiffOptions{}))
}

func TestTheBaseFollowsMergesAndRollbacksAndIsMissedWhenGone(t *testing.T) {
	f := newFixture(t)
	a, ctx := f.create("a"), t.Context()
	f.checkpoint("a@start")
	b := f.branch("a@start", "b")
	save(b, "first", "x")
	c := f.branch("b", "c")
	save(c, "second", "x")
	done := f.merge("c", "a", MergeOptions{})
	require.Equal(
		t,
		[]any{Ref{Disk: "a", Checkpoint: "start"}, []string{"first", "second"}},
		[]any{done.Base, namesIn(a, ".")},
	)

	require.NoError(t, a.Unlink(Root, "first"))
	require.Equal(
		t,
		Merge{Merged: true, Base: must(f.Disk(ctx, "c")).Origin},
		f.merge("b", "a", MergeOptions{}),
		"what was deleted stays so",
	)
	must(f.Rollback(ctx, done.Saved, RollbackOptions{}))
	require.Len(t, f.merge("b", "a", MergeOptions{DryRun: true}).Changes, 1)

	require.NoError(t, f.Remove(ctx, Ref{Disk: "a", Checkpoint: "start"}, RemoveOptions{}))
	_, err := f.Merge(ctx, Ref{Disk: "b"}, "a", MergeOptions{})
	require.ErrorIs(t, err, ErrNoBase)
	require.ErrorContains(t, err, "the base is gone")
	require.True(t, f.merge("b", "a", MergeOptions{Base: done.Saved}).Merged)
	f.create("stranger")
	require.ErrorIs(t, second(f.Merge(ctx, Ref{Disk: "stranger"}, "a", MergeOptions{})), ErrNoBase)
}

func TestAMergeOfWhatBothSidesDidMovesTheBase(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	save(a, "f", "old")
	b := f.branch("a", "b")
	save(a, "f", "new")
	save(b, "f", "new")
	require.Empty(t, f.merge("b", "a", MergeOptions{}).Changes)
	require.Zero(t, f.merge("b", "a", MergeOptions{}).Saved)
	save(b, "f", "old")
	f.merge("b", "a", MergeOptions{})
	require.Equal(t, "old", get(a, "f"))
}

func TestARollbackPastAMergeInEachDirectionLetsTheBranchBeMergedAgain(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	save(f.branch("a", "b"), "theirs", "x")
	save(a, "ours", "x")
	first := f.merge("b", "a", MergeOptions{})
	f.merge("a", "b", MergeOptions{})
	must(f.Rollback(t.Context(), first.Saved, RollbackOptions{}))
	require.Equal(t, []string{"added theirs"}, summary(f.merge("b", "a", MergeOptions{}).Changes))
}

func TestAMergeTakesAnObjectsHeadersAndTags(t *testing.T) {
	f := newFixture(t)
	store := func(disk string, d Details) {
		objects := must(f.OpenObjects(t.Context(), Ref{Disk: disk}))
		must(
			objects.Put(
				NewObject{Key: "k", Sums: Sums{ETag: "same"}, Details: d},
				must(objects.Stage(strings.NewReader("x"), 1, io.Discard)),
			),
		)
	}
	f.create("a")
	store(
		"a",
		Details{Headers: []Pair{{Name: "Content-Type", Value: "old"}}, Tags: []Pair{{Name: "old", Value: "tag"}}},
	)
	f.branch("a", "b")
	want := Details{Headers: []Pair{{Name: "Content-Type", Value: strings.Repeat("new", 300)}}}
	store("b", want)
	require.Equal(t, []string{"metadata", "mtime"}, f.merge("b", "a", MergeOptions{}).Changes[0].Aspects.Names())
	got := must(must(f.OpenObjects(t.Context(), Ref{Disk: "a"})).Describe(ObjectRef{Key: "k"}))
	require.Equal(t, []any{want, "same"}, []any{got.Details, got.ETag})
	require.Empty(t, f.damage())
}

func TestAMergeLeavesReadersTheirFileAndTellsWritersThatTheirsIsGone(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	save(a, "read", "old")
	writer, bystander := put(a, "written", "old"), put(a, "other", "old")
	reader := must(a.Open(must(a.Resolve("read")).Ino, false))
	b := f.branch("a", "b")
	save(b, "read", "new")
	save(b, "written", "new")
	f.merge("b", "a", MergeOptions{})
	require.Equal(t, []string{"old", "new", "new"}, []string{must(readAll(reader)), get(a, "read"), get(a, "written")})
	require.ErrorIs(t, writer.Sync(), ErrStale)
	require.NoError(t, bystander.Sync())
	require.Empty(t, f.damage())
}

func TestAReaderThatComesWhileAMergeIsPlannedKeepsItsFile(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	save(a, "f", "old")
	save(f.branch("a", "b"), "f", "new")
	f.checkpoint("b@done")
	var merge sync.WaitGroup
	require.NoError(t, a.session.Volume().LockWriter(nil))
	merge.Go(func() { f.merge("b@done", "a", MergeOptions{}) })
	time.Sleep(50 * time.Millisecond)
	reader := must(a.Open(must(a.Resolve("f")).Ino, false))
	a.session.Volume().UnlockWriter()
	merge.Wait()
	require.Equal(t, []string{"old", "new"}, []string{must(readAll(reader)), get(a, "f")})
}

func TestAMergeLosesNoWriteThatRacesWithIt(t *testing.T) {
	for round := range 30 {
		f := newFixture(t)
		a := f.create("a")
		mkdir(a, "dir")
		save(a, "log", "")
		b := f.branch("a", "b")
		require.NoError(t, b.Rmdir(Root, "dir"))
		for i := range round {
			save(b, fmt.Sprint("new-", i), "x")
		}
		dir := must(a.Resolve("dir")).Ino
		var writers sync.WaitGroup
		var raced error
		writers.Go(func() {
			for i := range 50 {
				if require.NoError(t, appendTo(a, "log", "x")); i == round {
					_, raced = a.Make(dir, "raced", Spec{})
				}
			}
		})
		writers.Go(func() { save(b, "late", "x") })
		done := f.merge("b", "a", MergeOptions{})
		writers.Wait()
		require.Equal(t, raced == nil, !done.Merged)
		require.Equal(t, raced == nil, second(a.Resolve("dir/raced")) == nil)
		require.Len(t, get(a, "log"), 50)
		f.merge("b", "a", MergeOptions{Prefer: Ours})
		require.Equal(t, "x", get(a, "late"))
		require.Empty(t, f.damage())
	}
}

func TestAMergeKeepsWithinLimits(t *testing.T) {
	f := newFixture(t)
	a, ctx := f.create("a"), t.Context()
	f.checkpoint("a@empty")
	b := f.branch("a@empty", "b")
	for i := range 200 {
		save(b, fmt.Sprint(i), "12345")
	}
	must(f.Resize(ctx, "a", 999, ResizeOptions{}))
	require.ErrorIs(t, second(f.Merge(ctx, Ref{Disk: "b"}, "a", MergeOptions{})), ErrNoSpace)
	must(f.Resize(ctx, "a", 0, ResizeOptions{}))

	f.history.ComparisonBytes = 100 << 10
	f.branch("a@empty", "unchanged")
	require.True(t, f.merge("b", "unchanged", MergeOptions{}).FastForward)
	require.Len(t, namesIn(f.files("unchanged"), "."), 200)
	save(a, "own", "x")
	require.ErrorIs(t, second(f.Merge(ctx, Ref{Disk: "b"}, "a", MergeOptions{})), ErrTooLarge)
	require.Equal(t, []string{"own"}, namesIn(a, "."))
}

func TestBlockDisksDiffByRangeAndOnlyFastForward(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	a := f.createBlock("a", 1<<30)
	must(a.WriteAt([]byte(noise(1, 1<<20)), 0))
	must(f.Branch(ctx, Ref{Disk: "a"}, "b", "c"))
	b := must(f.OpenBlock(ctx, Ref{Disk: "b"}, OpenOptions{}))
	for _, offset := range []int64{4096, 4100, 1 << 29} {
		must(b.WriteAt([]byte("next"), offset))
	}
	require.NoError(t, b.Punch(8192, 100))
	var ranges []int64
	require.NoError(
		t,
		f.Diff(ctx, Ref{Disk: "a"}, Ref{Disk: "b"}, DiffOptions{}, DiffVisitor{Range: func(offset, length int64) error {
			ranges = append(ranges, offset, length)
			return nil
		}}),
	)
	require.Equal(t, []int64{4096, 8, 8192, 100, 1 << 29, 4}, ranges)

	require.ErrorIs(t, second(f.Merge(ctx, Ref{Disk: "b"}, "a", MergeOptions{})), ErrBusy)
	require.NoError(t, a.Close())
	for range 2 {
		must(b.WriteAt([]byte("more"), 0))
		require.True(t, f.merge("b", "a", MergeOptions{}).FastForward)
	}
	f.crash()
	got := make([]byte, 4)
	must(must(f.OpenBlock(ctx, Ref{Disk: "a"}, OpenOptions{ReadOnly: true})).ReadAt(got, 1<<29))
	require.Equal(t, "next", string(got))
	must(must(f.OpenBlock(ctx, Ref{Disk: "c"}, OpenOptions{})).WriteAt([]byte("x"), 1<<28))
	require.ErrorIs(t, second(f.Merge(ctx, Ref{Disk: "c"}, "a", MergeOptions{Prefer: Theirs})), ErrWouldLose)
}
