package engine

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// crowded is a checkpoint with one file, and with each kind of thing that no path leads to.
type crowded struct {
	*fixture
	ref            Ref
	deleted, older Object
	upload         string
}

const hiddenBytes = 100 << 10

func newCrowded(t *testing.T, adjust ...func(*Options)) crowded {
	c := crowded{fixture: newFixture(t, adjust...), ref: Ref{Disk: "base", Checkpoint: "v1"}}
	s, o := c.create("base"), c.objects("base")
	require.NoError(t, o.SetVersioning(t.Context(), true))
	c.deleted = must(putObject(o, "deleted", noise(1, hiddenBytes)))
	require.NoError(t, deleteObject(o, Deletion{Key: "deleted"}))
	c.older = must(putObject(o, "file", noise(2, hiddenBytes)))
	must(putObject(o, "file", "public"))

	c.upload = must(o.StartUpload(NewObject{Key: "unfinished"}))
	part, sums, err := stage(o, noise(3, hiddenBytes))
	require.NoError(t, err)
	must(o.PutPart("unfinished", c.upload, 1, sums, part))
	require.NoError(t, part.Close())

	put(s, "open", noise(4, hiddenBytes))
	require.NoError(t, s.Unlink(Root, "open"))
	c.checkpoint("base@v1")
	require.NoError(t, s.Close())
	return c
}

// shareAsRelease1 only marks the checkpoint.
func (c crowded) shareAsRelease1() {
	checkpoint := must(c.lookUp(c.t.Context(), c.ref, auth.MayRead))
	require.NoError(c.t, c.change(c.t.Context(), catalog.Request{}, func(ch *catalog.Change) error {
		ch.Edit(checkpoint).Image = true
		return nil
	}))
}

func (c crowded) branchImage(a *Access, name string) Disk {
	return must(a.BranchWith(c.t.Context(), c.ref, BranchOptions{Image: true}, name))[0]
}

// requireOnlyFiles branches the image, and looks for the rest in every way that a tenant has.
func (c crowded) requireOnlyFiles(a *Access, name string) {
	t := c.t
	require.Less(t, c.branchImage(a, name).Used, int64(hiddenBytes))
	s, o := c.filesAs(a, name), c.objectsAs(a, name)
	defer s.Close()
	require.Equal(t, "public", get(s, "file"))
	require.Equal(t, "public", getObject(o, "file", ""))

	versions := must(o.ListVersions(ListOptions{Limit: 100})).Objects
	require.Len(t, versions, 1)
	require.Equal(t, "public", getObject(o, versions[0].Key, versions[0].Version))
	require.Empty(t, must(o.ListUploads(ListOptions{Limit: 100})).Objects)
	for _, hidden := range []Object{c.deleted, c.older} {
		require.ErrorIs(t, second(o.OpenToShare(ObjectRef{Key: hidden.Key, Version: hidden.Version})), ErrNotFound)
	}
	_, _, err := o.Upload("unfinished", c.upload, 0, 10)
	require.ErrorIs(t, err, ErrNotFound)

	file := must(s.Resolve("file")).Ino
	for ino := Root + 1; ino < 30; ino++ {
		if ino != file {
			require.ErrorIs(t, second(s.Open(ino, false)), ErrStale, "inode %d", ino)
		}
	}
	require.NoError(t, deleteObject(o, Deletion{Key: "file", Version: versions[0].Version}))
	require.Empty(t, keysOf(o), "no older version takes the file's place")
}

func (c crowded) namelessEntries() int {
	return len(c.entries(func(info *record.Entry) bool { return info.GetName() == "" }))
}

func TestAnImageGivesOnlyItsFiles(t *testing.T) {
	for name, share := range map[string]func(crowded){
		"shared now":          func(c crowded) { require.NoError(c.t, c.Share(c.t.Context(), c.ref, true)) },
		"shared by release 1": crowded.shareAsRelease1,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := newCrowded(t, remote)
				_, token := c.grant(c.tenant("acme"), TokenOptions{})
				share(c)
				c.requireOnlyFiles(must(c.Authenticate(token, "")), "first")
				c.crash()
				c.requireOnlyFiles(must(c.Authenticate(token, "")), "after-a-crash")
				c.mustFlush()
				c.halt(0)
				c.fixture = c.beside(takeOver)
				c.requireOnlyFiles(must(c.Authenticate(token, "")), "after-a-take-over")

				require.Equal(t, noise(1, hiddenBytes), getObject(c.objects("base@v1"), "deleted", c.deleted.Version))
				require.Len(t, must(c.objects("base@v1").ListUploads(ListOptions{Limit: 10})).Objects, 1)
				require.Empty(t, c.damage())
			})
		})
	}
}

func TestBranchesOfAnImageDiffAndMergeByTheirFiles(t *testing.T) {
	c, ctx := newCrowded(t), t.Context()
	require.NoError(t, c.Share(ctx, c.ref, true))
	acme := c.tenant("acme")
	for _, name := range []string{"ours", "theirs"} {
		c.branchImage(acme, name)
		must(putObject(c.objectsAs(acme, name), name, "new"))
	}
	require.True(t, must(acme.Merge(ctx, Ref{Disk: "theirs"}, "ours", MergeOptions{})).Merged)
	var changed []string
	require.NoError(t, acme.Diff(ctx, Ref{Disk: "theirs"}, Ref{Disk: "ours"}, DiffOptions{}, DiffVisitor{
		Change: func(change PathChange) error {
			changed = append(changed, change.Path)
			return nil
		},
	}))
	require.Equal(t, []string{"ours"}, changed)
	require.Len(t, must(c.objectsAs(acme, "ours").ListVersions(ListOptions{Limit: 100})).Objects, 3)
	require.Empty(t, c.damage())
}

func TestBranchingAnImageIsOneOpHoweverManyVersionsItLeavesOut(t *testing.T) {
	c := newCrowded(t)
	c.ref.Checkpoint = "v2"
	o := c.objects("base")
	for i := range history.InodesDroppedPerOp + 1 {
		must(putObject(o, "file", fmt.Sprint(i)))
	}
	must(putObject(o, "file", "public"))
	c.checkpoint("base@v2")
	c.tenant("acme")
	require.NoError(t, c.Share(t.Context(), c.ref, true))
	c.restart()

	acme, before := must(c.In("acme")), c.store.Position().Ops
	c.branchImage(acme, "quick")
	require.Equal(t, before+1, c.store.Position().Ops)
	c.requireOnlyFiles(acme, "checked")
	require.Empty(t, c.damage())
}

func TestTheCopyOfAnImagesFilesGoesWithTheImage(t *testing.T) {
	c, ctx := newCrowded(t), t.Context()
	for range 2 {
		require.NoError(t, c.Share(ctx, c.ref, true))
		require.Equal(t, 1, c.namelessEntries())
	}
	require.NoError(t, c.Share(ctx, c.ref, false))
	require.Zero(t, c.namelessEntries())

	require.NoError(t, c.Share(ctx, c.ref, true))
	require.NoError(t, c.Remove(ctx, Ref{Disk: "base"}, RemoveOptions{}))
	require.Zero(t, c.namelessEntries())

	c = newCrowded(t)
	require.NoError(t, c.Share(ctx, c.ref, true))
	require.NoError(t, c.Remove(ctx, Ref{Disk: "base"}, RemoveOptions{Purge: true}))
	require.Zero(t, c.namelessEntries())
	c.crash()
	require.Zero(t, c.liveBytes())
}

func TestAnImageThatHoldsOnlyFilesNeedsNoCopy(t *testing.T) {
	c := crowded{fixture: newFixture(t), ref: Ref{Disk: "base", Checkpoint: "v1"}}
	put(c.create("base"), "file", strings.Repeat("public", 100))
	c.checkpoint("base@v1")
	require.NoError(t, c.Share(t.Context(), c.ref, true))
	require.Zero(t, c.namelessEntries())
}
