package engine

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// expiring has the disk "a", and a clock that starts at noon.
type expiring struct {
	*fixture
	o     *Objects
	clock *atomic.Int64
}

func newExpiring(t *testing.T, adjust ...func(*Options)) expiring {
	clock := new(atomic.Int64)
	clock.Store(time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC).UnixNano())
	f := newFixture(t, append(adjust, func(o *Options) {
		o.now = func() time.Time { return time.Unix(0, clock.Add(1000)) }
	})...)
	must(f.Create(t.Context(), "a", CreateOptions{}))
	return expiring{f, f.objects("a"), clock}
}

func (f expiring) set(rules ...LifecycleRule) {
	require.NoError(f.t, f.o.SetLifecycle(f.t.Context(), rules))
}

// after moves the clock, carries the rules out, and returns the key of each version that is left. A marker's has a "!".
func (f expiring) after(hours time.Duration) (keys []string) {
	f.clock.Add(int64(hours * time.Hour))
	for _, disk := range f.disksWithLifecycle() {
		require.NoError(f.t, f.expireObjectsOf(disk, f.opts.now()))
	}
	for _, o := range must(f.objects("a").ListVersions(ListOptions{Limit: 1000})).Objects {
		keys = append(keys, o.Key+map[bool]string{true: "!"}[o.DeleteMarker])
	}
	return keys
}

func TestObjectsExpireAtMidnightByWhenTheyArrived(t *testing.T) {
	f := newExpiring(t)
	f.set(
		LifecycleRule{Prefix: "cache/", Days: 2}, LifecycleRule{Disabled: true, Days: 1},
		LifecycleRule{Prefix: "t", Tags: []Pair{{Name: "kind", Value: "scratch"}}, MinSize: 2, Days: 1},
	)
	scratch := Details{Tags: []Pair{{Name: "kind", Value: "scratch"}}}
	must(storeObject(f.o, NewObject{Key: "tagged", Details: scratch}, "large"))
	must(storeObject(f.o, NewObject{Key: "tiny", Details: scratch}, "1"))
	for _, key := range []string{"cache/old", "dir/file", "moved", "truth"} {
		must(putObject(f.o, key, "content"))
	}
	f.checkpoint("a@first")
	must(f.Branch(t.Context(), Ref{Disk: "a"}, "b"))
	require.Len(t, f.after(35), 6)
	require.Equal(t, []string{"cache/old", "dir/file", "moved", "tiny", "truth"}, f.after(1))

	s := f.files("a")
	must(put(s, "cache/unpacked", "content").SetAttr(AttrChange{Modified: new(time.Unix(1, 0))}))
	require.NoError(t, rename(s, "moved", "cache/moved"))
	require.NoError(t, rename(s, "dir", "cache/dir"))
	require.NoError(t, s.Sync())
	f.restart()
	require.Equal(t, []string{"cache/dir/file", "cache/moved", "cache/unpacked", "tiny", "truth"}, f.after(24))
	require.Equal(t, []string{"tiny", "truth"}, f.after(48))
	for _, ref := range []string{"a@first", "b"} {
		require.Equal(t, "content", get(f.files(ref), "cache/old"))
	}
}

func TestOlderVersionsExpireFromWhenTheyWereReplaced(t *testing.T) {
	f := newExpiring(t)
	require.NoError(t, f.o.SetVersioning(t.Context(), true))
	require.NoError(t, f.o.SetObjectLock(t.Context(), DefaultRetention{}))
	must(storeObject(f.o, NewObject{Key: "held", Lock: ObjectLock{Hold: true}}, "content"))
	for _, key := range []string{"deleted", "history", "history", "history", "history", "unlinked"} {
		must(putObject(f.o, key, "content"))
	}
	must(f.o.StartUpload(NewObject{Key: "upload"}))
	f.after(2400)
	must(f.o.Delete(Deletion{Key: "deleted"}, Deletion{Key: "held"}))
	require.NoError(t, f.o.Unlink("unlinked"))
	f.set(
		LifecycleRule{Prefix: "hi", NoncurrentDays: 3, KeepNoncurrent: 1},
		LifecycleRule{Prefix: "he", NoncurrentDays: 3, RemovesMarkers: true},
		LifecycleRule{Prefix: "d", NoncurrentDays: 3, RemovesMarkers: true},
		LifecycleRule{Prefix: "u", NoncurrentDays: 3, RemovesMarkers: true, UploadDays: 7},
	)
	all := []string{"deleted!", "deleted", "held!", "held", "history", "history", "unlinked!", "unlinked!", "unlinked"}
	require.Equal(t, all, f.after(0))
	require.Empty(t, must(f.o.ListUploads(ListOptions{Limit: 1})).Objects)
	require.Equal(t, all, f.after(72))
	require.Equal(t, []string{"deleted!", "held!", "held", "history", "history", "unlinked!"}, f.after(24))
	require.Equal(t, []string{"held!", "held", "history", "history"}, f.after(24))
	require.Empty(t, f.damage())
}

func TestRulesAreCarriedOutInTheBackground(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newExpiring(t, inBackground)
		must(putObject(f.o, "key", "content"))
		f.set(LifecycleRule{Days: 1})
		time.Sleep(2 * time.Minute)
		must(f.o.Describe(ObjectRef{Key: "key"}))
		f.clock.Add(int64(48 * time.Hour))
		time.Sleep(2 * time.Minute)
		require.ErrorIs(t, second(f.o.Describe(ObjectRef{Key: "key"})), ErrNotFound)
	})
}

func TestARenamedDirectoryKeepsWhatItWasStoredWith(t *testing.T) {
	f := newExpiring(t)
	details := Details{Headers: []Pair{{Name: "x-amz-meta-team", Value: "red"}}}
	stored := must(storeObject(f.o, NewObject{Key: "dir/", Details: details}, ""))
	require.NoError(t, rename(f.files("a"), "dir", "moved"))
	moved := must(f.o.Describe(ObjectRef{Key: "moved/"}))
	require.Equal(t, details.Headers, moved.Headers)
	require.Equal(t, stored.ETag, moved.ETag)
}
