package engine

import (
	"crypto/md5"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func (f *fixture) objectsAs(a *Access, ref string) *Objects {
	return must(a.OpenObjects(f.t.Context(), must(ParseRef(ref))))
}

func (f *fixture) objects(ref string) *Objects { return f.objectsAs(f.Access, ref) }

func stage(o *Objects, content string) (*Content, Sums, error) {
	sum := md5.New()
	c, err := o.Stage(strings.NewReader(content), int64(len(content)), sum)
	return c, Sums{ETag: fmt.Sprintf("%x", sum.Sum(nil))}, err
}

func storeObject(o *Objects, object NewObject, content string) (Object, error) {
	c, sums, err := stage(o, content)
	if err != nil {
		return Object{}, err
	}
	defer c.Close()
	object.Sums = sums
	return o.Put(object, c)
}

func putObject(o *Objects, key, content string) (Object, error) {
	return storeObject(o, NewObject{Key: key}, content)
}

func getObject(o *Objects, key, version string) string {
	r := must(o.Open(ObjectRef{Key: key, Version: version}))
	defer r.Close()
	return string(must(io.ReadAll(io.NewSectionReader(r, 0, r.Size))))
}

func deleteObject(o *Objects, d Deletion) error {
	outcomes, err := o.Delete(d)
	if err != nil {
		return err
	}
	return outcomes[0].Err
}

func keysOf(o *Objects) (keys []string) {
	for _, object := range must(o.List(ListOptions{Limit: 1000})).Objects {
		keys = append(keys, object.Key)
	}
	return keys
}

func TestAnObjectIsAFileAndAFileIsAnObject(t *testing.T) {
	f := newFixture(t)
	s, o := f.create("a"), f.objects("a")
	details := Details{
		Headers: []Pair{{Name: "Content-Type", Value: "text/x"}}, Tags: []Pair{{Name: "k", Value: noise(1, 3000)}},
	}
	stored := must(storeObject(o, NewObject{Key: "d/e/f", Details: details}, "one"))
	require.Equal(t, "one", get(s, "d/e/f"))
	must(s.SetAttr(must(s.Resolve("d/e/f")).Ino, AttrChange{Mode: new(uint32(0o700))}))
	require.NoError(t, s.Rename(Root, "d", Root, "moved", 0))
	moved := must(o.Describe(ObjectRef{Key: "moved/e/f"}))
	require.Equal(t, []any{stored.ETag, details}, []any{moved.ETag, moved.Details}, "the bytes are the same")

	etags := map[string]bool{stored.ETag: true}
	for _, content := range []string{"two", "six"} {
		file := put(s, "moved/e/f", content)
		must(file.SetAttr(AttrChange{Modified: &stored.Modified}))
		d := must(o.Describe(ObjectRef{Key: "moved/e/f"}))
		require.Equal(t, content, getObject(o, d.Key, ""))
		require.Equal(
			t,
			Details{Tags: details.Tags},
			d.Details,
			"clients keep a time and a digest in the headers, and trust them",
		)
		require.False(t, etags[d.ETag], "other bytes need another ETag, whatever the size and time")
		etags[d.ETag] = true
	}

	old := must(s.Open(must(s.Resolve("moved/e/f")).Ino, false))
	must(putObject(o, "moved/e/f", "replaced"))
	require.Equal(t, "six", must(readAll(old)))
	require.Equal(t, uint32(syscall.S_IFREG|0o700), must(s.Resolve("moved/e/f")).Mode)
	require.Empty(t, must(o.Describe(ObjectRef{Key: "moved/e/f"})).Details)
}

func TestOnlyTheDirectoriesThatAPutMadeGoWithTheirLastObject(t *testing.T) {
	f := newFixture(t)
	s, o := f.create("a"), f.objects("a")
	must(s.Make(Root, "mine", Spec{Mode: syscall.S_IFDIR}))
	for _, key := range []string{"mine/x/y", "stored/", "stored/x", "z/z/z"} {
		must(putObject(o, key, ""))
	}
	for _, key := range []string{"mine/x/y", "stored/x", "z/z/z"} {
		require.NoError(t, deleteObject(o, Deletion{Key: key}))
	}
	require.Equal(t, []string{"mine/", "stored/"}, keysOf(o))
}

func TestAKeyThatCannotBeAPathIsRefusedAndNoLinkIsFollowed(t *testing.T) {
	f := newFixture(t)
	s, o := f.create("a"), f.objects("a")
	must(putObject(o, "dir/file", "kept"))
	must(s.Make(Root, "to-dir", Spec{Mode: syscall.S_IFLNK, Target: "dir"}))
	must(s.Make(Root, "to-host", Spec{Mode: syscall.S_IFLNK, Target: "/etc/hostname"}))
	for key, want := range map[string]error{
		"": ErrInvalid, "/": ErrInvalid, "/a": ErrInvalid, "a//b": ErrInvalid,
		".": ErrInvalid, "../a": ErrInvalid, "dir/../dir/file": ErrInvalid,
		"a\x00": ErrInvalid, "\xff": ErrInvalid, "new/": ErrInvalid, strings.Repeat("n", 256): ErrInvalid,
		strings.Repeat("n/", 512) + "n": ErrNameTooLong, "dir": ErrIsDir,
		"dir/file/below": ErrNotDir, "to-dir/file": ErrNotDir,
	} {
		require.ErrorIs(t, second(putObject(o, key, "new")), want, "%q", key)
		require.ErrorIs(t, second(o.Open(ObjectRef{Key: key})), ErrNotFound, "%q", key)
		require.NoError(t, deleteObject(o, Deletion{Key: key}), "%q", key)
	}
	require.ErrorIs(t, second(o.Open(ObjectRef{Key: "to-host"})), ErrNotFound)
	require.Equal(t, []string{"dir/file"}, keysOf(o))
	require.Equal(t, "kept", getObject(o, "dir/file", ""))

	longest := strings.Repeat("n/", 511) + "nn"
	require.NoError(t, o.SetVersioning(t.Context(), true))
	stored := must(putObject(o, longest, "deep"))
	f.crash()
	require.Equal(t, "deep", getObject(f.objects("a"), longest, stored.Version))
}

func TestAReaderKeepsOneStateWhateverHappensToItsFile(t *testing.T) {
	f := newFixture(t, remote)
	s, before := f.create("a"), noise(1, mebibyte)
	file := put(s, "file", before)
	r := must(f.objects("a").Open(ObjectRef{Key: "file"}))
	must(file.WriteAt([]byte(noise(2, mebibyte)), 0))
	f.makeCold()
	f.gc()
	require.True(t, before == string(must(io.ReadAll(io.NewSectionReader(r, 0, r.Size)))))
	require.NoError(t, r.Close())
	require.InDelta(t, mebibyte, f.liveBytes(), 5000)
}

func TestContentThatIsNotStoredLeavesNothing(t *testing.T) {
	f := newFixture(t)
	s, o := f.create("a"), f.objects("a")
	cut := io.MultiReader(strings.NewReader(noise(1, 3*mebibyte)), iotest.ErrReader(io.ErrUnexpectedEOF))
	require.ErrorIs(t, second(o.Stage(cut, -1, io.Discard)), io.ErrUnexpectedEOF)
	refuse := func(*Object) error { return ErrExists }
	require.ErrorIs(t, second(storeObject(o, NewObject{Key: "k", If: refuse}, noise(2, mebibyte))), ErrExists)
	require.Less(t, f.liveBytes(), int64(5000))

	must(o.Stage(strings.NewReader(noise(3, mebibyte)), mebibyte, io.Discard))
	require.NoError(t, s.Sync())
	f.crash()
	require.Empty(t, keysOf(f.objects("a")))
	require.Less(t, f.liveBytes(), int64(5000))
}

func putPart(o *Objects, id string, number int, content string) {
	c, sums, err := stage(o, content)
	defer must(c, err).Close()
	must(o.PutPart("k", id, number, sums, c))
}

func allParts(_ Object, parts []Part) ([]Part, Sums, error) { return parts, Sums{ETag: "joined"}, nil }

func TestUploadsSurviveACrashAndNeitherTheyNorCopiesTakeMoreRoom(t *testing.T) {
	f := newFixture(t, remote)
	f.create("a")
	f.create("b")
	o := f.objects("a")
	id, dropped := must(o.StartUpload(NewObject{Key: "k"})), must(o.StartUpload(NewObject{Key: "k"}))
	putPart(o, dropped, 1, noise(9, mebibyte))
	putPart(o, id, MaxParts, "last")
	putPart(o, id, 1, noise(0, 2*mebibyte))
	putPart(o, id, 1, noise(1, mebibyte))
	require.Empty(t, keysOf(o))
	f.crash()

	o = f.objects("a")
	require.Len(t, must(o.ListUploads(ListOptions{Limit: 9})).Objects, 2)
	for range 2 {
		must(o.CompleteUpload(Completion{Key: "k", Upload: id, Choose: allParts}))
	}
	require.NoError(t, o.AbortUpload("k", dropped))
	require.ErrorIs(t, second(o.CompleteUpload(Completion{Key: "k", Upload: dropped, Choose: allParts})), ErrNotFound)
	source := must(o.OpenToShare(ObjectRef{Key: "k"}))
	must(f.objects("b").Put(NewObject{Key: "copy"}, must(source.Content(1, source.Size-1))))
	require.NoError(t, source.Close())
	require.InDelta(t, mebibyte, f.liveBytes(), 5000)

	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{}))
	f.makeCold()
	f.gc()
	require.True(t, noise(1, mebibyte)[1:]+"last" == getObject(f.beside(takeOver).objects("b"), "copy", ""))
}

func TestObjectsKeepToTheSizeOfTheirDiskAndToTheQuota(t *testing.T) {
	f := newFixture(t)
	must(f.Create(t.Context(), "small", CreateOptions{Size: mebibyte}))
	a, _ := f.withQuota(mebibyte)
	for o, want := range map[*Objects]error{f.objects("small"): ErrNoSpace, f.objectsAs(a, "a"): ErrQuota} {
		for i := range byte(5) {
			must(putObject(o, "k", noise(i, 400_000)))
		}
		require.ErrorIs(t, second(putObject(o, "more", noise(9, 700_000))), want)
		require.NoError(t, deleteObject(o, Deletion{Key: "k"}))
		must(putObject(o, "more", noise(9, 700_000)))
	}
}

func TestABlockDiskAndACheckpointAreReadOnlyBuckets(t *testing.T) {
	f := newFixture(t)
	image := f.createBlock("b", mebibyte)
	f.checkpoint("b@empty")
	o := f.objects("b")
	before := must(o.Describe(ObjectRef{Key: ImageName}))
	must(image.WriteAt([]byte("boot"), 0))
	require.NotEqual(t, before.ETag, must(o.Describe(ObjectRef{Key: ImageName})).ETag)
	require.Equal(t, []string{ImageName}, keysOf(o))
	require.True(t, "boot"+zeros(mebibyte-4) == getObject(o, ImageName, ""))
	require.True(t, zeros(mebibyte) == getObject(f.objects("b@empty"), ImageName, ""))

	f.create("a")
	f.checkpoint("a@c")
	for _, ref := range []string{"b", "b@empty", "a@c"} {
		require.ErrorIs(t, second(putObject(f.objects(ref), ImageName, "")), ErrReadOnly)
		require.ErrorIs(t, deleteObject(f.objects(ref), Deletion{Key: ImageName}), ErrReadOnly)
	}
}

func TestNoRouteDestroysALockedVersion(t *testing.T) {
	now := time.Now()
	f, ctx := newFixture(t, remote, func(o *Options) { o.now = func() time.Time { return now } }), t.Context()
	a, content := f.tenant("acme"), noise(1, 300_000)
	must(a.Create(ctx, "a", CreateOptions{ObjectLock: true}))
	must(a.Checkpoint(ctx, "a", CheckpointOptions{Name: "before"}))
	o, s, until := f.objectsAs(a, "a"), f.filesAs(a, "a"), now.Add(time.Hour)
	locked := ObjectRef{
		Key: "k",
		Version: must(
			storeObject(o, NewObject{Key: "k", Lock: ObjectLock{Mode: Compliance, Until: until}}, content),
		).Version,
	}

	must(put(s, "k", "scribble").SetAttr(AttrChange{Size: new(int64(3))}))
	require.NoError(t, s.Unlink(Root, "k"))
	for ino := Root; ino < Root+5; ino++ { // a version's inode has no name, but its number can be guessed
		if file, err := s.Open(ino, true); err == nil {
			_, _ = file.WriteAt([]byte("scribble"), 0)
		}
		_, _ = s.SetAttr(ino, AttrChange{Size: new(int64(0))})
		_, _ = s.Link(ino, Root, "alias")
		_ = s.Unlink(Root, "alias")
	}
	require.NoError(t, s.Close())
	must(a.Checkpoint(ctx, "a", CheckpointOptions{Name: "after"}))
	must(a.Branch(ctx, Ref{Disk: "a", Checkpoint: "after"}, "branch"))
	require.NoError(t, deleteObject(f.objectsAs(a, "branch"), Deletion{Key: "k", Version: locked.Version}))
	require.NoError(t, a.Remove(ctx, Ref{Disk: "branch"}, RemoveOptions{}))
	require.NoError(t, a.Remove(ctx, Ref{Disk: "a", Checkpoint: "after"}, RemoveOptions{}))
	f.makeCold()
	f.gc()

	f = f.beside(append(f.adjust[1:], takeOver)...)
	a = must(f.In("acme"))
	o = f.objectsAs(a, "a")
	for route, err := range map[string]error{
		"delete":   deleteObject(o, Deletion{Key: "k", Version: locked.Version, Bypass: true}),
		"shorten":  second(o.SetRetention(locked, Compliance, now.Add(time.Minute), true)),
		"weaken":   second(o.SetRetention(locked, Governance, until, true)),
		"rollback": second(a.Rollback(ctx, Ref{Disk: "a", Checkpoint: "before"}, RollbackOptions{Force: true})),
		"rm":       a.Remove(ctx, Ref{Disk: "a"}, RemoveOptions{Force: true}),
		"tenant":   f.RemoveTenant(ctx, "acme", RemoveOptions{Force: true}),
	} {
		require.ErrorIs(t, err, ErrRetained, route)
	}
	require.ErrorIs(t, o.SetVersioning(ctx, false), ErrNotPermitted)
	require.True(t, content == getObject(o, "k", locked.Version))
	require.Empty(t, f.damage())

	now = until
	require.NoError(t, f.RemoveTenant(ctx, "acme", RemoveOptions{Force: true}))
}

func TestOnlyATenantsTokenBypassesGovernanceOrLiftsAHold(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	must(f.Create(ctx, "a", CreateOptions{ObjectLock: true}))
	agent, _ := f.grant(f.Access, TokenOptions{Ref: Ref{Disk: "a"}})
	owner, limited := f.objects("a"), f.objectsAs(agent, "a")
	require.ErrorIs(t, limited.SetObjectLock(ctx, DefaultRetention{}), ErrDenied)
	require.NoError(t, owner.SetObjectLock(ctx, DefaultRetention{Mode: Governance, Days: 1}))
	governed := Deletion{Key: "put", Version: must(putObject(limited, "put", "x")).Version, Bypass: true}
	require.ErrorIs(t, deleteObject(limited, governed), ErrRetained)
	require.NoError(t, deleteObject(owner, governed))

	s := f.files("a")
	put(s, "written", "held")
	held := ObjectRef{Key: "written", Version: must(limited.SetLegalHold(ObjectRef{Key: "written"}, true)).Version}
	put(s, "written", "over")
	require.Equal(t, "held", getObject(owner, held.Key, held.Version))
	require.ErrorIs(t, deleteObject(owner, Deletion{Key: held.Key, Version: held.Version, Bypass: true}), ErrRetained)
	require.ErrorIs(t, second(limited.SetLegalHold(held, false)), ErrDenied)
	must(owner.SetLegalHold(held, false))
	require.NoError(t, f.Remove(ctx, Ref{Disk: "a"}, RemoveOptions{Force: true}))
}

func TestUndoingADeleteBringsBackTheOwnerAndPermissions(t *testing.T) {
	f := newFixture(t)
	s, o := f.create("a"), f.objects("a")
	require.NoError(t, o.SetVersioning(t.Context(), true))
	put(s, "written", "secret")
	must(putObject(o, "put", "secret"))
	for _, key := range []string{"written", "put"} {
		must(
			s.SetAttr(
				must(s.Resolve(key)).Ino,
				AttrChange{Mode: new(uint32(0o600)), UID: new(uint32(7)), GID: new(uint32(8))},
			),
		)
		marker := must(o.Delete(Deletion{Key: key}))[0]
		require.NoError(t, deleteObject(o, Deletion{Key: key, Version: marker.Version}))
		back := must(s.Resolve(key))
		require.Equal(t, []uint32{syscall.S_IFREG | 0o600, 7, 8}, []uint32{back.Mode, back.UID, back.GID}, key)
	}
}

func TestAnUploadsIDMeansNothingOnALaterDiskOfTheSameName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.create("a")
		old := must(f.objects("a").StartUpload(NewObject{Key: "k"}))
		require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{Force: true}))
		time.Sleep(2 * time.Millisecond)
		f.create("a")
		must(f.objects("a").StartUpload(NewObject{Key: "k"}))
		require.ErrorIs(t, f.objects("a").AbortUpload("k", old), ErrNotFound)
	})
}

func TestAnObjectOfManyExtentsCanBeCopiedAndKeptAsAVersion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const extents = 1 << 13
		f := newFixture(t)
		s, o := f.create("a"), f.objects("a")
		require.NoError(t, o.SetVersioning(t.Context(), true))
		file := put(s, "scattered", "x")
		for n := int64(1); n < extents; n *= 2 {
			must(file.CopyFrom(file, 0, n, n))
		}
		source := must(o.OpenToShare(ObjectRef{Key: "scattered"}))
		defer source.Close()

		must(o.Put(NewObject{Key: "copy"}, must(source.Content(0, extents))))
		must(putObject(o, "scattered", "keeps the file as a version"))
		require.Len(t, must(o.ListVersions(ListOptions{Limit: 10})).Objects, 3)
		require.Equal(t, strings.Repeat("x", extents), get(s, "copy"))
	})
}
