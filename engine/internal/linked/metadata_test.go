package linked

import (
	"strings"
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
		found := new(Link).fromMetadata(entryWith("file", new(Link).withTraits(backends.Properties{}, want, false)))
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
	require.Contains(t, new(Link).withTraits(before, &record.Traits{}, true).Metadata, "md5chksum")
	after := new(Link).withTraits(before, &record.Traits{}, false)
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

func TestEachToolsMetadataIsReadAndKeepsItsForm(t *testing.T) {
	type metadata = map[string]string
	changed := &record.Traits{Mode: syscall.S_IFREG | 0o750, Uid: 9, Gid: 8, ModifiedSeconds: 1_800_000_000}
	for tool, c := range map[string]struct {
		before, after metadata
		mode          uint32
	}{
		"s3fs": {
			metadata{"mode": "33152", "mtime": "1700000000"},
			metadata{"mode": "33256", "mtime": "1800000000.000000000"}, 0o600,
		},
		"rclone --metadata": {
			metadata{"mode": "100600", "mtime": "1700000000.0"}, metadata{"mode": "100750", "uid": "9"}, 0o600,
		},
		"rclone on GCS or Azure": {
			metadata{"mtime": "2023-11-14T23:13:20+01:00"},
			metadata{"mode": "100750", "mtime": "2027-01-15T08:00:00Z"}, 0o644,
		},
		"gcsfuse": {
			metadata{"mtime": "5.0", "gcsfuse_mtime": "2023-11-14T22:13:20Z"},
			metadata{"gcsfuse_mtime": "2027-01-15T08:00:00Z"}, 0o644,
		},
		"gsutil": {
			metadata{gsutilMode: "600", gsutilUID: "0", gsutilMtime: "1700000000"},
			metadata{gsutilMode: "750", gsutilUID: "9", gsutilMtime: "1800000000"}, 0o600,
		},
		"s3cmd": {
			metadata{s3cmdAttrs: "atime:1/gid:0/gname:root/md5:abc/mode:33152/mtime:1700000000/uid:0/uname:root"},
			metadata{s3cmdAttrs: "atime:1/gid:8/mode:33256/mtime:1800000000/uid:9", "mode": "100750"}, 0o600,
		},
	} {
		l, before := new(Link), backends.Properties{Metadata: c.before}
		want := &record.Traits{Mode: syscall.S_IFREG | c.mode, ModifiedSeconds: 1_700_000_000}
		require.True(t, proto.Equal(want, l.fromMetadata(entryWith("file", before)).GetTraits()), tool)
		after := l.withTraits(before, changed, false)
		require.Subset(t, after.Metadata, c.after, tool)
		require.True(t, proto.Equal(changed, l.fromMetadata(entryWith("file", after)).GetTraits()), tool)
	}
}

func TestAFileThatReplacesASymbolicLinkIsNotOne(t *testing.T) {
	for name, value := range map[string]string{gcsfuseTarget: "target", "is_symlink": "true", "mode": "120777"} {
		l, link := new(Link), backends.Properties{Metadata: map[string]string{name: value}}
		require.True(t, isSymlink(l.fromMetadata(entryWith("file", link)).Plain), name)
		file := l.withTraits(link, &record.Traits{Mode: syscall.S_IFREG | 0o644}, false)
		require.False(t, isSymlink(l.fromMetadata(entryWith("file", file)).Plain), name)
	}
}

func TestAnOctalModeOfAStickyDirectoryIsNotReadAsDecimal(t *testing.T) {
	e := entryWith("tmp/", backends.Properties{Metadata: map[string]string{modeName: "41777"}})
	require.EqualValues(t, syscall.S_IFDIR|0o1777, new(Link).fromMetadata(e).GetTraits().GetMode())
}

func TestATargetThatIsTooLongToShowSurvivesARename(t *testing.T) {
	link := backends.Properties{Metadata: map[string]string{gcsfuseTarget: strings.Repeat("x", maxTargetBytes+1)}}
	shown := new(Link).fromMetadata(entryWith("link", link)).GetTraits()
	require.Subset(t, new(Link).withTraits(link, shown, false).Metadata, link.Metadata)
}
