package engine

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

// These tests are about what real stores, and the other tools that use them, do.

func refusing(key string, err error) interceptor {
	return func(verb, asked string, do func() error) error {
		if asked == key && verb != "list" {
			return err
		}
		return do()
	}
}

func TestLapsedCredentialsLeaveNoWrongModeBehind(t *testing.T) {
	for _, lapse := range []error{backends.ErrExpired, backends.ErrRefused} {
		o := newMemoryOrigin(nil)
		o.set("secret", "text", backends.Properties{Metadata: map[string]string{"mode": "33152"}})
		f := newLinked(t, o)
		o.intercept(refusing("secret", lapse))
		require.ErrorIs(t, second(f.s.Resolve("secret")), ErrBucket)
		o.mend()
		require.EqualValues(t, 0o100600, must(f.s.Resolve("secret")).Mode)
	}
}

func TestAForbiddenObjectIsListedAndFaultsNothing(t *testing.T) {
	o := newMemoryOrigin(map[string]string{"plain": "fine"})
	o.set("secret", "text", backends.Properties{Metadata: map[string]string{"mode": "33152"}})
	f := newLinked(t, o)
	o.intercept(refusing("secret", backends.ErrObject))
	require.Equal(t, []string{"plain", "secret"}, namesIn(f.s, "."))
	attr := must(f.s.Resolve("secret"))
	require.EqualValues(t, 4, attr.Size)
	require.ErrorIs(t, second(f.s.Open(attr.Ino, false)), ErrUnreadable)
	require.Equal(t, "fine", get(f.s, "plain"))
	require.NoError(t, f.status().Fault)

	f.losePower()
	require.Equal(t, "text", get(f.s, "secret"))
	require.EqualValues(t, 0o100600, must(f.s.Resolve("secret")).Mode)
	require.Zero(t, f.status().Pending)
}

func TestHadoopsMarkersAreFoldersAndGoWithThem(t *testing.T) {
	for _, pageSize := range []int{1, 2, 1000} {
		o := newMemoryOrigin(map[string]string{
			"day=1_$folder$": "", "day=10": "file", "day=2_$folder$": "", "day=2/part": "rows", "x_$folder$": "text",
		})
		o.pageSize = pageSize
		f := newLinked(t, o)
		require.EqualValues(t, 0o40755, must(f.s.Resolve("day=1")).Mode)
		for range 2 {
			require.Equal(t, []string{"day=1", "day=10", "day=2", "x_$folder$"}, namesIn(f.s, "."))
			f.expire()
		}
		require.NoError(t, rename(f.s, "day=1", "empty"))
		require.NoError(t, rename(f.s, "day=2", "full"))
		f.writeBack()
		require.Equal(t, map[string]string{"empty/": "", "day=10": "file", "full/part": "rows", "x_$folder$": "text"},
			o.contents())
	}
}

func TestGcsfusesSymbolicLinksWorkAndStayItsOwn(t *testing.T) {
	o := newMemoryOrigin(nil)
	for _, key := range []string{"link", "doomed"} {
		o.set(key, "", backends.Properties{Metadata: map[string]string{"gcsfuse_symlink_target": "../target"}})
	}
	f := newLinked(t, o)
	f.checkpoint("a@before")
	require.NoError(t, rename(f.s, "link", "moved"))
	must(f.s.Resolve("doomed"))
	o.unset("doomed")
	f.writeBack()
	f.expire()
	require.Equal(t, []string{"moved"}, namesIn(f.s, "."))
	require.Equal(t, "../target", o.all()["moved"].Properties.Metadata["gcsfuse_symlink_target"])
	for name, s := range map[string]*Files{"moved": f.s, "link": f.files("a@before")} {
		require.Equal(t, "../target", must(s.Readlink(must(s.Resolve(name)).Ino)))
	}
}

func TestAnUploadThatACrashCutsOffIsAborted(t *testing.T) {
	o := newMemoryOrigin(nil)
	o.uploads = map[string]bool{}
	f := newLinked(t, o)
	save(f.s, "kept", "text")
	save(f.s, "removed", "text")
	o.intercept(func(verb, _ string, do func() error) error {
		if verb == "put" {
			return errUnplugged
		}
		return do()
	})
	require.Error(t, f.WriteBack(t.Context(), "a"))
	require.Len(t, o.uploads, 2)
	f.losePower()
	require.NoError(t, must(f.OpenObjects(t.Context(), Ref{Disk: "a"})).Unlink("removed"))
	f.writeBack()
	require.Empty(t, o.uploads)
	require.Equal(t, map[string]string{"kept": "text"}, o.contents())
}

func TestALogInAVersionedBucketIsWrittenBackLessAndLessOften(t *testing.T) {
	SkipBulkWork(t)
	const appends = 360
	for versioned, within := range map[bool][2]int{false: {appends, appends + 1}, true: {20, 70}} {
		synctest.Test(t, func(t *testing.T) {
			o := newMemoryOrigin(map[string]string{"log": ""})
			o.versioned = versioned
			f := newLinked(t, o, inBackground)
			for range appends {
				require.NoError(t, appendTo(f.s, "log", "x"))
				time.Sleep(10 * time.Second)
			}
			time.Sleep(3 * time.Minute)
			require.Len(t, o.contents()["log"], appends)
			requests, _, _ := o.cost()
			require.True(t, within[0] <= requests["put"] && requests["put"] <= within[1], "%v", requests)
		})
	}
}

func TestTheStatusSaysHowFarBehindWriteBackIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newLinked(t, newMemoryOrigin(nil), inBackground)
		for i := range 3 {
			save(f.s, fmt.Sprint(i), "text")
		}
		f.origin.fail(errors.New("down"))
		time.Sleep(5 * time.Minute)
		status := must(f.Status(t.Context()))
		require.GreaterOrEqual(t, status.PendingWriteBack, int64(3))
		require.InDelta(t, 300, status.WriteBackDelay.Seconds(), 10)
		f.origin.mend()
		time.Sleep(time.Minute)
		status = must(f.Status(t.Context()))
		require.Zero(t, status.PendingWriteBack)
		require.Zero(t, status.WriteBackDelay)
	})
}

func TestAnOwnerHasTheRootAndTheObjectsThatNameNone(t *testing.T) {
	o := newMemoryOrigin(map[string]string{"dir/plain": ""})
	o.set("theirs", "", backends.Properties{Metadata: map[string]string{"uid": "7"}})
	f := newFixture(t, o.reachable)
	must(f.Create(t.Context(), "a", CreateOptions{
		Link: &LinkOptions{URL: "s3://bucket"}, Owner: &Owner{UID: 5, GID: 6},
	}))
	for name, uid := range map[string]uint32{".": 5, "dir": 5, "dir/plain": 5, "theirs": 7} {
		attr := must(f.files("a").Resolve(name))
		require.Equal(t, Owner{UID: uid, GID: 6}, Owner{UID: attr.UID, GID: attr.GID}, name)
	}
}
