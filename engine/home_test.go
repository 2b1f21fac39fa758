package engine

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// world is the buckets that tenants can be given, by URL. A key file's name stands for its content.
type world struct{ links sync.Map }

func (w *world) link(url string) *link {
	l, _ := w.links.LoadOrStore(url, &link{memoryBucket: newMemoryBucket()})
	return l.(*link)
}

func keyIn(file string) []byte {
	if file == "" {
		return nil
	}
	return []byte(strings.Repeat(file, MinKey))
}

func (w *world) reachable(o *Options) {
	o.OpenBucket = func(b TenantBucket) (OpenedBucket, error) {
		return OpenedBucket{Bucket: w.link(b.URL), Key: keyIn(b.KeyFile), OldKey: keyIn(b.OldKeyFile)}, nil
	}
}

// housed makes a tenant whose bucket has the same name, with the disk "a" holding "file".
func (f *fixture) housed(name, content string) *Access {
	must(f.CreateTenant(f.t.Context(), name, TenantOptions{BucketURL: &name}))
	a := must(f.In(name))
	must(a.Create(f.t.Context(), "a", CreateOptions{}))
	require.NoError(f.t, put(f.filesAs(a, "a"), "file", content).Sync())
	return a
}

func (f *fixture) readAs(tenant, ref, name string) string {
	return get(f.filesAs(must(f.In(tenant)), ref), name)
}

// alone starts a server that has only a tenant's bucket.
func (w *world) alone(t *testing.T, url string, adjust ...func(*Options)) *fixture {
	f := newHost(t, w.link(url).memoryBucket, append(adjust, remote)...)
	f.start()
	return f
}

// holds reports whether an object has either half of the text, since a frame or a pack may end in the other half.
func (b *memoryBucket) holds(text string) bool {
	head, tail := []byte(text[:len(text)/2]), []byte(text[len(text)/2:])
	for _, o := range b.list("") {
		if bytes.Contains(o.content, head) || bytes.Contains(o.content, tail) {
			return true
		}
	}
	return false
}

func TestATenantsBucketAndKeyAloneRestoreItsDisks(t *testing.T) {
	var w world
	f, ctx, content := newFixture(t, w.reachable), t.Context(), noise(1, 300_000)
	a := f.housed("acme", content)
	must(f.SetTenant(ctx, "acme", TenantOptions{KeyFile: new("first")}))
	must(f.SetTenant(ctx, "acme", TenantOptions{KeyFile: new("second")}))
	must(a.Checkpoint(ctx, "a", CheckpointOptions{Name: "c"}))
	f.housed("other", "the other's")
	require.NoError(t, a.Flush(ctx))

	require.False(t, f.link.holds(content[:100]) || w.link("acme").holds(content[:100]))
	stranger := newHost(t, w.link("acme").memoryBucket, remote, readOnly, func(o *Options) { o.Key = keyIn("first") })
	require.ErrorIs(t, second(Open("data", stranger.options())), ErrWrongKey)
	restored := w.alone(t, "acme", readOnly, func(o *Options) { o.Key = keyIn("second") })
	require.True(t, restored.readAs("acme", "a@c", "file") == content)
	require.ErrorIs(t, second(restored.In("other")), ErrNotFound)
	require.Empty(t, restored.damage())
}

func TestABranchOfAnImageIsRestoredFromBothBuckets(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable), t.Context()
	put(f.create("base"), "shared", noise(1, 100_000))
	f.checkpoint("base@v1")
	require.NoError(t, f.Share(ctx, Ref{Disk: "base", Checkpoint: "v1"}, true))
	for _, name := range []string{"one", "two"} {
		a := f.housed(name, name)
		must(a.BranchWith(ctx, Ref{Disk: "base", Checkpoint: "v1"}, BranchOptions{Image: true}, "b"))
		require.Less(t, must(a.Status(ctx)).Used, int64(10_000))
	}
	require.NoError(t, f.Remove(ctx, Ref{Disk: "base"}, RemoveOptions{Force: true}))
	f.mustFlush()
	w.link("one").fail(errUnplugged)

	next := f.beside(takeOver, w.reachable)
	require.True(t, next.readAs("two", "b", "shared") == noise(1, 100_000))
	require.Equal(t, "two", next.readAs("two", "a", "file"))
}

func TestAStalledTenantsBucketHoldsUpNobodyAndCatchesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		f, ctx := newFixture(
			t,
			remote,
			inBackground,
			w.reachable,
			func(o *Options) { o.JournalSize = MinJournalSize },
		), t.Context()
		a, healthy := f.housed("acme", "first"), f.housed("healthy", "first")
		must(f.SetTenant(ctx, "acme", TenantOptions{ServerBucketFallback: new(true)}))
		w.link("acme").intercept(func(string, string, func() error) error {
			time.Sleep(store.TenantStallTimeout + time.Second)
			return errUnplugged
		})
		s := f.filesAs(a, "a")
		for i := range byte(2 * MinJournalSize / mebibyte) {
			require.NoError(t, put(s, fmt.Sprint(i), noise(i, mebibyte)).Sync())
		}
		began := time.Now()
		put(f.filesAs(healthy, "a"), "file", "later")
		require.NoError(t, healthy.Flush(ctx))
		require.Equal(t, began, time.Now())
		require.ErrorContains(
			t,
			a.Flush(ctx),
			`writes wait in the server's bucket, because of the bucket of tenant "acme"`,
		)
		require.False(t, must(a.Disk(ctx, "a")).InBucket)
		healthy, _ = f.grant(healthy, TokenOptions{})
		require.NoError(t, must(healthy.Status(ctx)).Fault)
		require.Error(t, must(f.Status(ctx)).Fault)
		f.store.DropCaches()
		require.True(t, f.link.holds(noise(3, mebibyte)[:100]))

		w.link("acme").mend()
		time.Sleep(DefaultGrace + 3*store.LongestBackoff)
		require.NoError(t, must(f.Status(ctx)).Fault)
		require.True(t, must(a.Disk(ctx, "a")).InBucket)
		require.Zero(t, f.link.size("packs/"))
		require.True(t, w.alone(t, "acme", readOnly).readAs("acme", "a", "3") == noise(3, mebibyte))

		writes := w.link("acme").writes.Load()
		put(f.create("a"), "file", "somebody else's")
		time.Sleep(time.Hour)
		require.Equal(t, writes, w.link("acme").writes.Load())
	})
}

func TestAStartDoesNotNeedATenantsBucketAndLosesNoneOfItsWrites(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable), t.Context()
	f.housed("acme", "old")
	f.makeCold()
	f.restart() // so that the crash brings back none of the trimmed journal
	a := must(f.In("acme"))
	require.NoError(t, put(f.filesAs(a, "a"), "synced", noise(1, 50_000)).Sync())
	must(a.Branch(ctx, Ref{Disk: "a"}, "b"))
	w.link("acme").fail(errUnplugged)
	f.crash()

	require.ErrorIs(t, second(must(f.In("acme")).OpenFiles(ctx, Ref{Disk: "a"}, OpenOptions{})), ErrBucket)
	put(f.create("mine"), "file", "content")
	f.makeCold()
	must(f.SetTenant(ctx, "acme", TenantOptions{ServerBucketFallback: new(true)}))
	must(f.GC(ctx, GCOptions{}))

	next := f.beside(takeOver, w.reachable)
	w.link("acme").mend()
	for _, ref := range []string{"a", "b"} {
		require.Equal(t, "old", next.readAs("acme", ref, "file"))
		require.True(t, next.readAs("acme", ref, "synced") == noise(1, 50_000))
	}
	require.Empty(t, next.damage())
}

func TestTakingOverATenantsBucketFencesOnlyThatTenant(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable), t.Context()
	a := f.housed("acme", "flushed")
	require.NoError(t, a.Flush(ctx))
	successor := w.alone(t, "acme", takeOver)

	file := put(f.filesAs(a, "a"), "file", "too late")
	require.ErrorIs(t, a.Flush(ctx), ErrFenced)
	require.ErrorIs(t, file.Sync(), ErrFenced)
	require.ErrorIs(t, second(file.WriteAt([]byte("x"), 0)), ErrFenced)
	require.NoError(t, put(f.create("mine"), "file", "content").Sync())

	require.NoError(t, f.RemoveTenant(ctx, "acme", RemoveOptions{Force: true}))
	must(f.GC(ctx, GCOptions{}))
	require.Zero(t, f.store.Probe().TenantBuckets())
	require.Equal(t, "flushed", successor.readAs("acme", "a", "file"))
	require.Empty(t, append(successor.damage(), f.damage()...))
}

func TestRemovingATenantLeavesNoneOfItsBytesInAnyBucket(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable, func(o *Options) { o.Grace = -1 }), t.Context()
	f.housed("housed", noise(1, 1000))
	f.housed("unreachable", noise(2, 1000))
	shared := f.tenant("shared")
	must(shared.Create(ctx, "a", CreateOptions{}))
	put(f.filesAs(shared, "a"), "file", noise(3, 1000))
	put(f.create("stays"), "file", noise(4, 200_000))
	export := must(shared.OpenFiles(ctx, Ref{Disk: "a"}, OpenOptions{Frozen: true}))
	f.makeCold()
	must(w.link("housed").put("not ours", nil, backends.Condition{}))
	require.True(t, f.link.holds(noise(3, 1000)))
	w.link("unreachable").fail(errUnplugged)

	for _, name := range []string{"housed", "unreachable", "shared"} {
		require.NoError(t, f.RemoveTenant(ctx, name, RemoveOptions{Force: true}))
	}
	require.ErrorIs(t, second(export.Stat(Root)), ErrStale)
	f.crash()
	f.tenant("unreachable") // the name is free at once
	require.ErrorContains(t, second(f.GC(ctx, GCOptions{})), `tenant "unreachable"`)
	require.Empty(t, f.damage())
	require.False(t, f.link.holds(noise(3, 1000)[:100]))
	require.Len(t, w.link("housed").list(""), 1)

	w.link("unreachable").mend()
	must(f.GC(ctx, GCOptions{}))
	require.Empty(t, w.link("unreachable").list(""))
	require.Len(t, must(f.Tenants(ctx)), 2)
	require.True(t, f.beside(takeOver).readAs("", "stays", "file") == noise(4, 200_000))
}

func TestATenantIsRefusedABucketThatWouldLoseData(t *testing.T) {
	var w world
	f, ctx := newFixture(t, remote, w.reachable), t.Context()
	a := f.housed("acme", "content")
	require.NoError(t, a.Flush(ctx))
	f.tenant("shared")
	copyTo := func(url string) {
		for _, o := range w.link("acme").list("") {
			must(w.link(url).put(o.Key, o.content, backends.Condition{}))
		}
	}
	copyTo("old")
	put(f.filesAs(a, "a"), "file", "changed")
	f.makeCold()
	copyTo("part")
	w.link("part").remove(w.link("part").list("packs/")[0].Key)
	must(w.link("used").put("theirs", []byte("x"), backends.Condition{}))
	w.links.Store("server's", f.link)
	w.link("down").fail(errUnplugged)

	create := func(o TenantOptions) error { return second(f.CreateTenant(ctx, "new", o)) }
	move := func(name, url string) error { return second(f.SetTenant(ctx, name, TenantOptions{BucketURL: &url})) }
	for _, c := range []struct {
		err  error
		says string
	}{
		{create(TenantOptions{BucketURL: new("acme")}), "already holds a store"},
		{create(TenantOptions{BucketURL: new("server's")}), "already holds a store"},
		{create(TenantOptions{BucketURL: new("used")}), "already holds other data"},
		{create(TenantOptions{BucketURL: new("down")}), errUnplugged.Error()},
		{create(TenantOptions{KeyFile: new("key")}), "go with the URL"},
		{create(TenantOptions{BucketURL: new("empty"), KeyFile: new("key")}), "needs the server to have one too"},
		{create(TenantOptions{ServerBucketFallback: new(true)}), "only a tenant with a bucket of its own"},
		{move("shared", "empty"), "only a new tenant"},
		{move("acme", "empty"), "holds no store"},
		{move("acme", "old"), "an old copy"},
		{move("acme", "part"), "not a whole copy"},
		{move("acme", "server's"), "already holds a store"},
	} {
		require.ErrorContains(t, c.err, c.says)
	}

	copyTo("whole")
	require.NoError(t, move("acme", "whole"))
	w.link("acme").fail(errors.New("the old bucket is gone"))
	require.Equal(t, "changed", f.readAs("acme", "a", "file"))
	require.Empty(t, f.damage())
}
