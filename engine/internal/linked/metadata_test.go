package linked

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/record"
)

func entryWith(key string, p backends.Properties) backends.Entry {
	return backends.Entry{Object: backends.Object{Key: key}, Properties: &p}
}

func TestAFilesAttributesSurviveAsAnObjectsMetadata(t *testing.T) {
	for _, mode := range []uint32{syscall.S_IFREG | 0o4750, syscall.S_IFLNK | 0o777} {
		want := &record.Traits{Mode: mode, Uid: 1000, Gid: 50, ModifiedSeconds: 1_700_000_000, ModifiedNanos: 42}
		found := new(Link).fromMetadata(entryWith("file", withTraits(backends.Properties{}, want, false)))
		require.True(t, proto.Equal(want, found.GetTraits()), "%v", found.GetTraits())
		require.Empty(t, found.Headers, "the attributes do not show as the user's own metadata")
	}
}

func TestOtherToolsModesAreReadButCannotChangeWhatAnObjectIs(t *testing.T) {
	for text, want := range map[string]uint32{
		"33216":  syscall.S_IFREG | 0o700, // from s3fs
		"100600": syscall.S_IFREG | 0o600, // from rclone
		"16877":  syscall.S_IFREG | 0o755, // a directory's
		"8630":   syscall.S_IFREG | 0o644, // a device's
		"rwx":    syscall.S_IFREG | 0o644,
	} {
		e := entryWith("file", backends.Properties{Metadata: map[string]string{modeName: text}})
		require.Equal(t, want, new(Link).fromMetadata(e).GetTraits().GetMode(), text)
	}
}

func TestOtherToolsChecksumsGoWhenTheContentChanges(t *testing.T) {
	before := backends.Properties{Metadata: map[string]string{"md5chksum": "old", "colour": "red"}}
	require.Contains(t, withTraits(before, &record.Traits{}, true).Metadata, "md5chksum")
	after := withTraits(before, &record.Traits{}, false)
	require.NotContains(t, after.Metadata, "md5chksum")
	require.Equal(t, "red", after.Metadata["colour"])
}

func TestOnlyAWritesOwnNonceMarksAnObjectAsOurs(t *testing.T) {
	want := stamp{nonce: "ours", ino: 17, changes: 3, traitsHash: 1 << 63, extends: true}
	e := entryWith("file", backends.Properties{Metadata: map[string]string{stampName: want.String()}})
	got, ours := stampOf(&e, "ours")
	require.True(t, ours)
	require.Equal(t, want, got)
	for _, nonce := range []string{"", "another"} {
		_, ours = stampOf(&e, nonce)
		require.False(t, ours)
	}
}

func TestAListingSkipsKeysThatWriteBackChangedAfterItWasAskedFor(t *testing.T) {
	var all watches
	all.touch("earlier")
	w := all.start()
	defer w.stop()
	all.touch("a/b/c")
	for key, want := range map[string]bool{"a/b/c": true, "a/b/": true, "a/": true, "a/d": false, "earlier": false} {
		require.Equal(t, want, w.saw(key), key)
	}
}
