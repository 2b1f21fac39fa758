package compare_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/compare"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/project"
	"github.com/coppicefs/coppice/vfs"
)

func hostOf(fs *fstest.FS) compare.Host {
	return compare.Host{Trees: fs.Trees, Spend: func(int64) error { return nil }, Advisor: project.Advisor{}}
}

func stateOf(fs *fstest.FS) *compare.State { return hostOf(fs).Frozen(fs.Tree.Freeze(), fs.Data) }

// newBase returns the state that the tests branch from.
func newBase(t testing.TB) *fstest.FS {
	fs := fstest.New(t)
	fs.Mkdir("dir")
	for _, name := range []string{"a", "b", "dir/c"} {
		fs.WriteFile(name, "base\n")
	}
	return fs
}

func diff(from, to *fstest.FS) (lines []string) {
	err := hostOf(from).Diff(stateOf(from), stateOf(to), func(c compare.Change) error {
		words := append([]string{string(c.Kind), c.From, c.Path}, c.Aspects.Names()...)
		lines = append(lines, strings.Join(slices.DeleteFunc(words, func(w string) bool { return w == "" }), " "))
		return nil
	})
	require.NoError(from.T, err)
	return lines
}

func neverOpen(vfs.Ino) bool { return false }

func plan(base, ours, theirs *fstest.FS, prefer compare.Side) *compare.Plan {
	return fstest.Must(hostOf(base).Plan(compare.Merge{
		Base: stateOf(base), Ours: stateOf(ours), Theirs: stateOf(theirs), Choices: compare.Choices{Prefer: prefer},
		IsOpen: neverOpen,
	}))
}

// merge carries out a merge, and describes its conflicts.
func merge(base, ours, theirs *fstest.FS, prefer compare.Side) (conflicts []string) {
	p := plan(base, ours, theirs, prefer)
	like := filesys.Txn{Totals: ours.Totals, Now: ours.Now, InUse: neverOpen}
	ours.Totals = fstest.Must(p.ApplyTo(&ours.Tree, like)).Totals
	require.NoError(ours.T, ours.Audit())
	for _, c := range p.Conflicts {
		conflicts = append(conflicts, fmt.Sprintf("%s: we %s, they %s", c.Path, c.Ours, c.Theirs))
	}
	return conflicts
}

func TestADiffNamesEachKindOfChangeInOrderOfPath(t *testing.T) {
	base := newBase(t)
	next := base.Branch()
	next.WriteFile("a", "next\n")
	require.NoError(t, next.Remove("b"))
	require.NoError(t, next.Rename("dir", "moved"))
	next.WriteFile("new", "")
	want := []string{"modified a content mtime", "removed b", "renamed dir moved", "added new"}
	require.Equal(t, want, diff(base, next))
}

func TestADiffReadsNoBytesThatTwoStatesShare(t *testing.T) {
	base := newBase(t)
	next := base.Branch()
	next.SetAttr(next.Stat("a").Ino, vfs.AttrChange{Mode: new(uint32(0o600))})
	require.Equal(t, []string{"modified a mode"}, diff(base, next))
	require.Zero(t, base.Data.Reads)
}

func TestTwoBranchesThatReuseAnInodeNumberAreNotTakenForARename(t *testing.T) {
	left := newBase(t)
	right := left.Branch()
	require.Equal(t, left.WriteFile("left", "same"), right.WriteFile("right", "same"))
	require.Equal(t, []string{"removed left", "added right"}, diff(left, right))
}

func TestADiffStopsAtItsFirstFailedRead(t *testing.T) {
	base := newBase(t)
	broken, other := stateOf(base), stateOf(base)
	broken.Read = func(func(filesys.View) error) error { return errs.ErrFailed }
	other.Read = func(func(filesys.View) error) error {
		t.Error("the diff went on after a failure")
		return nil
	}
	require.ErrorIs(t, hostOf(base).Diff(broken, other, nil), errs.ErrFailed)
}

func TestAPatchHasEachFileOfARenamedDirectoryAndNoChangeOfType(t *testing.T) {
	base := newBase(t)
	next := base.Branch()
	require.NoError(t, next.Remove("a"))
	next.Make("a", vfs.Spec{Mode: syscall.S_IFLNK, Target: "b"})
	next.WriteFile("b", "\x00")
	require.NoError(t, next.Rename("dir", "moved"))

	var got []string
	a, b := stateOf(base), stateOf(next)
	require.NoError(t, hostOf(base).DiffForPatch(a, b, func(c compare.Change) error {
		lines, err := compare.DiffLines(a, b, c)
		got = append(got, fmt.Sprintf("%s %s +%d -%d %t", c.Kind, c.Path, lines.Added, lines.Removed, lines.Binary))
		return err
	}))
	require.Equal(t, []string{
		"removed a +0 -1 false", "added a +1 -0 false", "modified b +0 -0 true",
		"renamed moved +0 -0 false", "renamed moved/c +0 -0 false",
	}, got)
}

func TestOnlyOneLargeComparisonRunsAtATime(t *testing.T) {
	const large = 8 << 20
	slot := semaphore.NewWeighted(1)
	first, second := compare.Budget{Limit: large, Large: slot}, compare.Budget{Limit: large, Large: slot}
	require.NoError(t, first.Spend(t.Context(), large))
	require.ErrorIs(t, first.Spend(t.Context(), 1), errs.ErrTooLarge)
	require.NoError(t, second.Spend(t.Context(), 1))
	require.False(t, slot.TryAcquire(1))

	first.Release()
	require.NoError(t, second.Spend(t.Context(), large-1))
	require.False(t, slot.TryAcquire(1))
}

func TestAMergeKeepsWhatEachSideChanged(t *testing.T) {
	base := newBase(t)
	ours, theirs := base.Branch(), base.Branch()
	ours.WriteFile("a", "ours")
	theirs.WriteFile("b", "theirs")
	require.NoError(t, theirs.Rename("dir", "moved"))
	moved := ours.Stat("dir/c").Ino

	require.Empty(t, merge(base, ours, theirs, ""))
	require.Equal(t, []string{"modified a content mtime"}, diff(theirs, ours))
	require.Equal(t, moved, ours.Stat("moved/c").Ino, "a renamed directory is moved, not copied")
}

func TestAMergesChangesAreInTheOrderOfTheirPathsAsText(t *testing.T) {
	base := newBase(t)
	theirs := base.Branch()
	theirs.Mkdir("dir/sub", "dir-2")
	for _, name := range []string{"-", "dir0", "dir.txt", "dir-2/x", "dir/sub/x", "dir/sub.txt"} {
		theirs.WriteFile(name, "")
	}
	require.NoError(t, theirs.Remove("dir/c"))
	theirs.SetAttr(filesys.Root, vfs.AttrChange{Mode: new(uint32(0o700))})
	var paths []string
	for _, c := range plan(base, base.Branch(), theirs, "").Changes {
		paths = append(paths, c.Path.String())
	}
	require.Equal(t, strings.Fields("- . dir-2 dir-2/x dir.txt dir/c dir/sub dir/sub.txt dir/sub/x dir0"), paths)
}

func TestAMergeGoesOnWithoutGitFilesThatALinkedBucketHasLost(t *testing.T) {
	base := newBase(t)
	base.Mkdir(".git")
	base.WriteFile(".git/index", "DIRC")
	base.WriteFile(".gitignore", "*.txt")
	theirs := base.Branch()
	theirs.WriteFile("main.o", "x")
	for readErr, want := range map[error]error{errs.ErrStale: nil, errs.ErrFailed: errs.ErrFailed} {
		unreadable := stateOf(theirs)
		unreadable.ReadFile = func(vfs.Ino, []byte, int64) error { return readErr }
		_, err := hostOf(base).Plan(compare.Merge{
			Base: stateOf(base), Ours: stateOf(base), Theirs: unreadable, IsOpen: neverOpen,
		})
		require.ErrorIs(t, err, want)
	}
}

func TestAConflictChangesNothingUnlessASideIsPreferred(t *testing.T) {
	base := newBase(t)
	theirs := base.Branch()
	theirs.WriteFile("a", "theirs")
	theirs.WriteFile("b", "theirs")
	for prefer, want := range map[compare.Side][2]string{
		"": {"ours", "base\n"}, compare.Ours: {"ours", "theirs"}, compare.Theirs: {"theirs", "theirs"},
	} {
		ours := base.Branch()
		ours.WriteFile("a", "ours")
		require.Equal(t, []string{"a: we modified, they modified"}, merge(base, ours, theirs, prefer))
		require.Equal(t, want, [2]string{ours.ReadFile("a"), ours.ReadFile("b")}, "preferring %q", prefer)
	}
}

func TestRemovingADirectoryConflictsWithAddingToIt(t *testing.T) {
	base := newBase(t)
	ours, theirs := base.Branch(), base.Branch()
	ours.WriteFile("dir/new", "ours")
	require.NoError(t, theirs.Remove("dir/c"))
	require.NoError(t, theirs.Remove("dir"))

	require.Equal(t, []string{"dir/new: we added, they removed"}, merge(base, ours, theirs, compare.Ours))
	require.Equal(t, []string{"removed dir/c", "added dir/new"}, diff(base, ours))
}

func TestAPlanIsOvertakenOnlyByChangesToWhatItRead(t *testing.T) {
	base := newBase(t)
	ours, theirs := base.Branch(), base.Branch()
	theirs.WriteFile("a", "theirs")
	p := plan(base, ours, theirs, "")

	ours.WriteFile("b", "unrelated")
	require.NoError(t, p.Check(ours.Tree.Freeze()))
	ours.WriteFile("a", "late")
	require.ErrorIs(t, p.Check(ours.Tree.Freeze()), compare.ErrOvertaken)
}

func TestAMergeCarriesAnObjectsETagAndTags(t *testing.T) {
	base, info := newBase(t), &record.Entry{Id: 1}
	ours, theirs := base.Branch(), base.Branch()
	details := objectfs.Details{Tags: []objectfs.Pair{{Name: "n", Value: "v"}}}
	keys := []string{"a", "new"}
	for _, key := range keys {
		theirs.MustEdit(func(txn *filesys.Txn) error {
			object := objectfs.NewObject{Key: key, Sums: objectfs.Sums{ETag: "md5"}, Details: details}
			_, err := objectfs.NewTxn(txn, info).PutObject(object, objectfs.Payload{}, 0)
			return err
		})
	}
	merge(base, ours, theirs, "")
	for _, key := range keys {
		v := objectfs.NewView(ours.View(), info)
		o := fstest.Must(v.Object(key, ""))
		require.Equal(t, "md5", o.ETag)
		require.Equal(t, details, fstest.Must(fstest.Must(v.Metadata(o)).Details(ours.Data)))
	}
}

// BenchmarkDiffOfOneChange should cost the same however many files the two states share.
func BenchmarkDiffOfOneChange(b *testing.B) {
	base := newBase(b)
	for i := range 10_000 {
		base.Make("dir/"+strconv.Itoa(i), vfs.Spec{})
	}
	next := base.Branch()
	next.WriteFile("dir/c", "next\n")
	b.ReportAllocs()
	for b.Loop() {
		diff(base, next)
	}
}

func TestAMergeCarriesACLsAndFlags(t *testing.T) {
	base := newBase(t)
	ours, theirs := base.Branch(), base.Branch()
	list := fstest.SharedWith(9, 0o660)
	for _, name := range []string{"a", "b"} {
		require.NoError(t, theirs.SetXattr(name, vfs.AccessACL, list.Encode()))
	}
	require.NoError(t, theirs.SetXattr("dir", vfs.DefaultACL, list.Encode()))
	theirs.WriteFile("dir/new", "")
	require.NoError(t, theirs.SetXattr("dir/c", vfs.FlagsXattr, vfs.FlagImmutable.Encode()))
	require.NoError(t, ours.SetXattr("b", vfs.AccessACL, fstest.SharedWith(8, 0o660).Encode()))

	require.Equal(t, []string{"b: we modified, they modified"}, merge(base, ours, theirs, compare.Ours))
	require.Equal(t, []string{"modified b xattrs"}, diff(ours, theirs))
	require.Equal(t, list, ours.ACL("a", vfs.AccessACL))
	require.Equal(t, fstest.SharedWith(9, 0o640), ours.ACL("dir/new", vfs.AccessACL))
	require.ErrorIs(t, ours.Remove("dir/c"), vfs.ErrProtected)
}
