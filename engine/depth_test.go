package engine

import (
	"fmt"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

var dirSpec = Spec{Mode: syscall.S_IFDIR | 0o755}

// nest makes directories of one name, each in the last, and returns them from the top down.
func nest(s *Files, dir Ino, name string, depth int) (dirs []Ino) {
	for range depth {
		dir = must(s.Make(dir, name, dirSpec)).Ino
		dirs = append(dirs, dir)
	}
	return dirs
}

// NestPastLimit is nest in the root, as an earlier release allowed it.
func NestPastLimit(s *Files, name string, depth int) (dirs []Ino) {
	dir := Root
	for range depth {
		must(0, s.session.Change(journal.UserData, func(t *filesys.Txn) (err error) {
			dir, err = t.MakeFromPattern(
				filesys.Dentry{Dir: dir, Name: name},
				filesys.Pattern{Attr: Attr{Mode: dirSpec.Mode}},
			)
			return err
		}))
		dirs = append(dirs, dir)
	}
	return dirs
}

// Allocations counts those that a function makes, which stand for its work.
func Allocations(work func()) float64 {
	count, _ := allocated(work)
	return count
}

func allocated(work func()) (count, bytes float64) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // How work is batched must not depend on a race between CPUs.
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return float64(after.Mallocs - before.Mallocs), float64(after.TotalAlloc - before.TotalAlloc)
}

// RequireLinear holds that four times the size takes under six times the work. A square would take sixteen.
func RequireLinear(t *testing.T, size int, measure func(size int) map[string]float64) {
	small, large := measure(size/4), measure(size)
	for name := range small {
		require.Less(t, large[name], 6*small[name], name)
	}
}

// liveBytesOfProcess is the memory that is in use, stacks included.
func liveBytesOfProcess() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

type idleCache struct{}

func (idleCache) InvalidateInode(Ino)        {}
func (idleCache) InvalidateName(Ino, string) {}

func TestNoChangeNestsFoldersPastTheLimit(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	dirs := nest(a, Root, "d", MaxDepth)
	_, err := a.Make(dirs[MaxDepth-1], "more", dirSpec)
	require.ErrorIs(t, err, ErrNameTooLong)
	require.ErrorContains(t, err, "at most 2048 deep")
	must(a.Make(dirs[MaxDepth-1], "file", Spec{}))

	pair := nest(a, Root, "pair", 2)
	require.ErrorIs(t, a.Rename(Root, "pair", dirs[MaxDepth-2], "pair", RenameReplace), ErrNameTooLong)
	require.ErrorIs(t, a.Rename(Root, "d", pair[0], "d", RenameReplace), ErrNameTooLong)
	require.ErrorIs(t, a.Rename(pair[0], "pair", Root, "d", RenameExchange), ErrNameTooLong)
	require.ErrorIs(t, a.Rename(Root, "d", dirs[7], "self", RenameReplace), ErrInvalid)
	require.NoError(t, a.Rename(Root, "pair", dirs[MaxDepth-3], "pair", RenameReplace))
	require.ErrorIs(t, second(a.Make(pair[1], "more", dirSpec)), ErrNameTooLong)

	require.NoError(t, a.Rename(dirs[0], "d", Root, "higher", RenameReplace))
	last := nest(a, dirs[MaxDepth-1], "more", 1)
	require.ErrorIs(t, second(a.Make(last[0], "more", dirSpec)), ErrNameTooLong)

	merged := f.create("merged")
	f.checkpoint("merged@empty")
	f.merge("a", "merged", MergeOptions{Base: Ref{Disk: "merged", Checkpoint: "empty"}})
	require.ErrorIs(t, rename(merged, "higher", "d/higher"), ErrNameTooLong)
	require.Empty(t, f.damage())
}

func TestMovingATreeDownAgainAndAgainStopsAtTheLimit(t *testing.T) {
	f := newFixture(t)
	a := f.create("a")
	const height, step = 400, 103
	nest(a, Root, "top", height)
	for depth := height + step; depth <= MaxDepth; depth += step {
		below := nest(a, Root, "next", step)[step-1]
		require.NoError(t, a.Rename(Root, "top", below, "top", RenameReplace), depth)
		require.NoError(t, rename(a, "next", "top"))
	}
	mkdir(a, "next")
	require.ErrorIs(t, rename(a, "top", "next/top"), ErrNameTooLong)
}

func TestMovingALargeFolderDoesNotVisitIt(t *testing.T) {
	cost := func(entries int) float64 {
		a := newFixture(t).create("a")
		large, below := nest(a, Root, "large", 1)[0], nest(a, Root, "other", 3)[2]
		for i := range entries {
			nest(a, large, fmt.Sprint(i), 1)
		}
		return Allocations(func() { require.NoError(t, a.Rename(Root, "large", below, "large", RenameReplace)) })
	}
	require.Less(t, cost(4000), 2*cost(500))
}

// A walk to the root allocates nothing, so this cuts the way there, and sees that the depth is known all the same.
func TestMakingADeepFolderDoesNotVisitItsAncestors(t *testing.T) {
	a := newFixture(t).create("a")
	dirs := nest(a, Root, "d", 1000)
	cut := func(t *filesys.Txn) error { return t.Detach(filesys.Dentry{Dir: dirs[989], Name: "d"}) }
	require.NoError(t, a.session.Change(journal.UserData, cut))
	nest(a, dirs[999], "d", 5)
	require.EqualValues(t, 1005, readTree(a, filesys.View.DepthBound))
}

func TestWorkIsLinearInTheDepthOfATree(t *testing.T) {
	SkipBulkWork(t)
	RequireLinear(t, MaxDepth, func(depth int) map[string]float64 {
		f, ctx, work := newFixture(t), t.Context(), map[string]float64{}
		f.create("a")
		a := must(f.OpenFiles(ctx, Ref{Disk: "a"}, OpenOptions{Cache: idleCache{}}))
		must(f.Checkpoint(ctx, "a", CheckpointOptions{Name: "empty", Good: true}))
		b := f.branch("a@empty", "b")
		var dirs []Ino
		work["mkdir"] = Allocations(func() { dirs = nest(b, Root, "d", depth) })
		for _, dir := range dirs {
			must(b.Make(dir, "file", Spec{}))
		}
		diffAndMerge := func(of string) {
			work["diff of "+of] = Allocations(func() { require.NotEmpty(t, f.diff("a", "b", DiffOptions{})) })
			work["merge of "+of] = Allocations(func() {
				require.NotEmpty(t, f.merge("b", "a", MergeOptions{}).Changes)
			})
		}
		diffAndMerge("new folders")
		for _, dir := range dirs {
			must(b.SetAttr(must(b.Lookup(dir, "file")).Ino, AttrChange{Size: new(int64(1))}))
		}
		diffAndMerge("changed files")
		for _, dir := range dirs {
			require.NoError(t, b.Rename(dir, "file", dir, "renamed", RenameReplace))
		}
		diffAndMerge("renamed files")
		work["check"] = Allocations(func() { require.Empty(t, f.damage()) })
		work["rename"] = Allocations(func() {
			require.NoError(t, b.Rename(dirs[depth-2], "d", Root, "up", RenameReplace))
			require.NoError(t, b.Rename(Root, "up", dirs[depth-2], "d", RenameReplace))
		})
		for i := depth - 1; i > 0; i-- {
			require.NoError(t, b.Unlink(dirs[i], "renamed"))
			require.NoError(t, b.Rmdir(dirs[i-1], "d"))
		}
		f.checkpoint("a@full")
		diffAndMerge("removed folders")
		work["rollback"] = Allocations(func() {
			must(f.Rollback(ctx, Ref{Disk: "a", Checkpoint: "full"}, RollbackOptions{}))
		})
		must(a.Resolve(strings.Repeat("d/", depth)))
		return work
	})
}

func TestAMergeOfDeepFoldersWithLongNamesHoldsNoWholePaths(t *testing.T) {
	SkipBulkWork(t)
	name := strings.Repeat("n", 200)
	f := newFixture(t)
	f.history.ComparisonBytes = 32 << 20 // as with --memory 128MiB
	f.create("a")
	b := f.branch("a", "b")
	dirs := nest(b, Root, name, MaxDepth)
	merge := func(what string, kind ChangeKind) {
		var done Merge
		_, bytes := allocated(func() { done = f.merge("b", "a", MergeOptions{}) })
		require.Less(t, bytes, float64(100<<20), "%s: the whole paths alone come to 420 MB", what)
		require.Len(t, done.Changes, MaxDepth, what)
		last := done.Changes[MaxDepth-1]
		require.Equal(t, kind, last.Kind)
		require.Equal(t, strings.Repeat(name+"/", MaxDepth), last.Path.String()+"/")
	}
	save(f.files("a"), "ours", "This rules out a fast-forward.")
	merge("new folders", Added)
	for _, dir := range dirs {
		must(b.SetAttr(dir, AttrChange{Mode: new(uint32(0o700))}))
	}
	merge("changed folders", Modified)
	for i := MaxDepth - 1; i > 0; i-- {
		require.NoError(t, b.Rmdir(dirs[i-1], name))
	}
	require.NoError(t, b.Rmdir(Root, name))
	merge("removed folders", Removed)
}

func TestATreeThatIsAlreadyTooDeepTakesBoundedMemoryAndCanBeRemoved(t *testing.T) {
	SkipBulkWork(t)
	const depth, name = 10_000, "some-folder"
	f, ctx := newFixture(t, func(o *Options) { o.Memory = 128 << 20 }), t.Context()
	f.create("a")
	b := f.branch("a", "b")
	dirs := NestPastLimit(b, name, depth)
	f.checkpoint("b@deep")
	require.Empty(t, f.damage())

	before, seen, held := liveBytesOfProcess(), 0, int64(0)
	visitor := DiffVisitor{Change: func(PathChange) error {
		seen++
		if seen == depth {
			held = liveBytesOfProcess() - before
		}
		return nil
	}}
	require.NoError(t, f.Diff(ctx, Ref{Disk: "a"}, Ref{Disk: "b"}, DiffOptions{}, visitor))
	require.Equal(t, depth, seen)
	require.Less(t, held, int64(16<<20), "the paths alone come to 600 MB")

	_, err := f.Merge(ctx, Ref{Disk: "b"}, "a", MergeOptions{})
	require.ErrorContains(t, err, "at most 2048 deep")
	require.Empty(t, namesIn(f.files("a"), "."))

	require.ErrorIs(t, second(b.Make(dirs[depth-1], "more", dirSpec)), ErrNameTooLong)
	require.NoError(t, b.Rename(dirs[4999], name, Root, "higher", RenameReplace))
	require.NoError(t, b.Rename(Root, "higher", Root, "renamed", RenameReplace))
	for i := depth - 1; i > 0; i-- {
		if i != 5000 {
			require.NoError(t, b.Rmdir(dirs[i-1], name))
		}
	}
	require.Equal(t, []string{"renamed", name}, namesIn(b, "."))
}

func TestListingCheckpointsIsLinearInTheirNumber(t *testing.T) {
	RequireLinear(t, 1200, func(count int) map[string]float64 {
		f := newFixture(t)
		f.create("a")
		for i := range count {
			f.checkpoint(fmt.Sprint("a@c", i))
		}
		mount := must(f.OpenFiles(t.Context(), Ref{Disk: "a"}, OpenOptions{Cache: idleCache{}}))
		checkpointsIno := must(mount.Lookup(must(mount.Lookup(Root, DotDir)).Ino, "checkpoints")).Ino
		var names []string
		_, work := allocated(func() {
			for page := must(mount.ReadDir(checkpointsIno, 0, 2)); len(page) > 0; {
				for _, e := range page {
					names = append(names, e.Name)
				}
				if len(names) == 2 {
					require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a", Checkpoint: "c7"}, RemoveOptions{}))
					f.checkpoint("a@c7")
				}
				page = must(mount.ReadDir(checkpointsIno, page[len(page)-1].Cookie, 2))
			}
		})
		require.Len(t, names, count-1)
		require.NotContains(t, names, "c7", "the new one is before where the listing has got to")
		require.Equal(t, []string{fmt.Sprint("c", count-1), "c0"}, []string{names[0], names[count-2]})
		return map[string]float64{"listing": work}
	})
}
