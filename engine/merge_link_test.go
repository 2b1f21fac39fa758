package engine

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

func TestAMergeIntoALinkedDiskPublishesAndFetchesOnlyWhatItMust(t *testing.T) {
	o := newMemoryOrigin(
		map[string]string{"edit": "old", "gone/x": "x", "dir/sub/large": noise(1, 9<<20), "far/away": "x", "keep": "x"},
	)
	f := newLinked(t, o)
	b := f.branch("a", "b")
	save(b, "edit", "new")
	save(b, "added", "new")
	require.NoError(t, b.Unlink(dirAndName(b, "gone/x")))
	require.NoError(t, b.Rmdir(Root, "gone"))
	require.NoError(t, rename(b, "dir", "moved"))
	want := []string{"added added", "modified edit", "removed gone", "removed gone/x", "renamed dir moved"}
	require.Equal(t, want, summary(f.diff(must(f.Disk(t.Context(), "b")).Origin.String(), "b", DiffOptions{})))
	require.Equal(t, want, summary(f.merge("b", "a", MergeOptions{}).Changes))
	f.losePower()
	f.writeBack()
	_, _, fetched := o.cost()
	require.Less(t, fetched, 1<<20)
	require.Equal(
		t,
		map[string]string{
			"edit":            "new",
			"added":           "new",
			"moved/sub/large": noise(1, 9<<20),
			"far/away":        "x",
			"keep":            "x",
		},
		o.contents(),
	)
	require.Empty(t, f.merge("b", "a", MergeOptions{}).Changes)
	require.Empty(t, f.damage())
}

func TestAMergeNeverUndoesWhatAnOutsiderWroteAfterTheBranchLooked(t *testing.T) {
	o := newMemoryOrigin(
		map[string]string{"dir/seen": "x", "dir/both": "old", "dir/theirs": "old", "gone/seen": "x", "file/seen": "x"},
	)
	f := newLinked(t, o)
	b := f.branch("a", "b")
	save(b, "dir/both", "branch")
	save(b, "dir/made", "branch")
	for _, dir := range []string{"gone", "file"} {
		require.NoError(t, b.Unlink(dirAndName(b, dir+"/seen")))
		require.NoError(t, b.Rmdir(Root, dir))
	}
	save(b, "file", "branch")
	for _, key := range []string{
		"dir/both", "dir/made", "dir/theirs", "dir/new", "dir/folder/new", "gone/new", "file/new",
	} {
		o.set(key, "outsider", backends.Properties{})
	}
	o.unset("dir/seen")
	f.expire()
	want := o.contents()

	var conflicts []string
	for _, c := range f.merge("b", "a", MergeOptions{Prefer: Ours}).Conflicts {
		conflicts = append(conflicts, c.Path.String())
	}
	require.Equal(t, []string{"dir/both", "dir/made", "file"}, conflicts)
	f.writeBack()
	delete(want, "gone/seen")
	require.Equal(t, want, o.contents())
}

func TestRandomMergesIntoALinkedDiskMatchTheModel(t *testing.T) {
	for seed := range uint64(*mergeSeeds / 3) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			objects := map[string]string{"a/a": "1", "a/b/a": "2", "a/b/c/d": "3", "b/c": "4", "c": "5", "d/d/d": "6"}
			r, f := rand.New(rand.NewPCG(seed, 8)), newLinked(t, newMemoryOrigin(objects))
			b := f.branch("a", "b")
			origin := must(f.Disk(t.Context(), "b")).Origin
			frozen := func(ref Ref) picture { // which leaves the state itself as little visited as it was
				s := must(f.OpenFiles(t.Context(), ref, OpenOptions{Frozen: true}))
				defer s.Close()
				return pictureOf(s)
			}
			for round, base := 0, frozen(origin); round < 3; round++ {
				scramble(r, b, r.IntN(8))
				if scramble(r, f.s, r.IntN(2)*r.IntN(5)); r.IntN(2) == 0 {
					f.writeBack()
				}
				ours, theirs := frozen(Ref{Disk: "a"}), frozen(Ref{Disk: "b"})
				requireDiff(t, frozen(origin), theirs, f.diff(origin.String(), "b", DiffOptions{}))
				requireDiff(t, frozen(origin), ours, f.diff(origin.String(), "a", DiffOptions{}))
				model := &modelMerge{
					base: base, ours: ours, theirs: theirs,
					prefer: []Side{Ours, Theirs}[r.IntN(2)], result: map[string]modelNode{},
				}
				model.merge(".", false)
				// The model cannot take an edit to a renamed file, so it goes by whole files if both sides have
				// changes.
				bothChanged := !maps.Equal(base.under("."), ours.under("."))
				done := f.merge("b", "a", MergeOptions{Prefer: model.prefer, WholeFiles: bothChanged})
				overRenames := Merge{Conflicts: model.unforeseen(done), Notes: done.Notes}
				require.ElementsMatch(t, append(model.conflicts, conflictsOf(overRenames)...), conflictsOf(done))
				f.writeBack()
				merged, inBucket := frozen(Ref{Disk: "a"}), f.origin.contents()
				for name, n := range merged {
					if !n.isDir() {
						require.Equal(t, n.data, inBucket[name], name)
						delete(inBucket, name)
					}
				}
				for key := range inBucket {
					require.True(t, merged[strings.TrimSuffix(key, "/")].isDir(), key)
				}
				model.leaveOut(merged, pathsOfRenameConflicts(overRenames))
				require.Equal(t, model.result, merged.under("."))
				if require.Equal(t, theirs.under("."), frozen(Ref{Disk: "b"}).under(".")); done.Saved != (Ref{}) {
					base = theirs
				}
			}
			require.Empty(t, f.damage())
		})
	}
}

func TestALinkedDisksEditFollowsABranchsRenameIntoTheBucket(t *testing.T) {
	o := newMemoryOrigin(map[string]string{"dir/old": "base"})
	f := newLinked(t, o)
	a, b := f.files("a"), f.branch("a", "b")
	require.NoError(t, rename(b, "dir/old", "dir/new"))
	save(a, "dir/old", "edited")
	require.True(t, f.merge("b", "a", MergeOptions{}).Merged)
	f.writeBack()
	require.Equal(t, map[string]string{"dir/new": "edited"}, o.contents())
	require.Empty(t, f.damage())
}
