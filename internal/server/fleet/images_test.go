package fleet

import (
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

const testImage = "base@1"

func (s *server) makeImage(content string) {
	require.NoError(s.w.t, s.write("", "base", "f", content))
	must(s.CreateCheckpoint(s.ctx(), &coppicev1.CreateCheckpointRequest{Disk: "base", Name: "1"}))
	must(s.SetImage(s.ctx(), &coppicev1.SetImageRequest{Ref: testImage, Shared: true}))
}

func (s *server) branchImage(tenant, disk string) error {
	ctx, call := connect.NewClientContext(s.ctx())
	call.RequestHeader().Set(coppicev1.RequestIDHeader, disk)
	_, err := s.in(tenant).CreateBranch(ctx, &coppicev1.CreateBranchRequest{Source: testImage, Name: disk, Image: true})
	return err
}

func (s *server) hasCopy() bool { return len(must(s.engine().Disks(s.ctx()))) > 0 }

func TestAnImageIsCopiedWhenItIsFirstBranchedAndEndsEverywhere(t *testing.T) {
	fleet := newFleet(t, "a", "b", "c")
	a, b, c := fleet[0], fleet[1], fleet[2]
	must(a.create("acme", "b"))
	require.Equal(t, connect.CodeNotFound, connect.CodeOf(b.branchImage("acme", "early")))
	a.makeImage("first")
	images := func() int {
		return len(must(b.in("acme").ListImages(t.Context(), &coppicev1.ListImagesRequest{})).Images)
	}
	require.Equal(t, 1, images())
	require.False(t, b.hasCopy())

	require.NoError(t, b.branchImage("acme", "one"))
	require.NoError(t, b.branchImage("acme", "one"), "the request's id is the branch's")
	require.Equal(t, 1, images())

	must(c.SetImage(t.Context(), &coppicev1.SetImageRequest{Ref: testImage}))
	require.Zero(t, images())
	require.False(t, b.hasCopy())
	require.Equal(t, connect.CodeNotFound, connect.CodeOf(b.branchImage("acme", "late")))
	require.Equal(t, "first", must(b.read("acme", "one", "f")))

	must(a.SetImage(t.Context(), &coppicev1.SetImageRequest{Ref: testImage, Shared: true}))
	require.NoError(t, b.branchImage("acme", "two"))
	must(a.Remove(t.Context(), &coppicev1.RemoveRequest{Ref: "base", Force: true}))
	a.makeImage("second")
	require.NoError(t, b.branchImage("acme", "three"))
	require.Equal(t, "second", must(b.read("acme", "three", "f")))
}

func TestACopyThatAMoveMadeEndsEvenIfItsClusterWasDown(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	a, b := fleet[0], fleet[1]
	a.makeImage("first")
	must(a.create("acme", "a"))
	require.NoError(t, a.branchImage("acme", "one"))
	a.move("acme", "b")
	require.True(t, b.hasCopy())

	b.stop()
	_, err := a.SetImage(t.Context(), &coppicev1.SetImageRequest{Ref: testImage})
	require.ErrorContains(t, err, "cluster b cannot be reached")
	b.start()
	eventually(t, func() bool { return !b.hasCopy() })
	require.Equal(t, "first", must(b.read("acme", "one", "f")))
}

func TestACopyReplacesNothing(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	a, b := fleet[0], fleet[1]
	a.makeImage("shared")
	require.NoError(t, b.write("", "base", "f", "private"))
	must(b.CreateCheckpoint(t.Context(), &coppicev1.CreateCheckpointRequest{Disk: "base", Name: "1"}))
	must(a.create("acme", "b"))
	require.ErrorContains(t, b.branchImage("acme", "one"), "has something else of that name")
	must(a.SetImage(t.Context(), &coppicev1.SetImageRequest{Ref: testImage}))
	require.Equal(t, "private", must(b.read("", testImage, "f")))
}

func TestAnImagesNameHasOneMeaningInAFleet(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	a, b := fleet[0], fleet[1]
	b.makeImage("first")
	require.NoError(t, a.write("", "base", "f", "second"))
	must(a.CreateCheckpoint(t.Context(), &coppicev1.CreateCheckpointRequest{Disk: "base", Name: "1"}))
	_, err := a.SetImage(t.Context(), &coppicev1.SetImageRequest{Ref: testImage, Shared: true})
	require.ErrorContains(t, err, "already the name of an image of another cluster")

	c, d := a.w.newServer("c"), a.w.newServer("d")
	c.makeImage("third")
	d.makeImage("fourth")
	require.ErrorContains(t, c.add(d), "already has another image named base@1")
	require.Empty(t, c.members())
	require.ErrorContains(t, a.add(c), "already has another image named base@1")
	must(c.SetImage(t.Context(), &coppicev1.SetImageRequest{Ref: testImage}))
	require.NoError(t, a.add(c))
}

func TestAnImageOutlastsTheClusterThatSharedIt(t *testing.T) {
	fleet := newFleet(t, "a", "b", "c")
	a, b, c := fleet[0], fleet[1], fleet[2]
	b.makeImage("first")
	require.NoError(t, a.remove("b", false))
	b.stop()
	must(a.create("blue", "c"))
	require.NoError(t, c.branchImage("blue", "one"))
	require.Equal(t, "first", must(c.read("blue", "one", "f")))
}
