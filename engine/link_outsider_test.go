package engine

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

// These tests are about others who change the bucket around write-back.

func TestAHardLinkOutlivesTheObjectThatItWasMadeFrom(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"file": "old"}), neverCopyUp)
	f.store.Cache().SetLimit(0)
	must(f.s.Link(must(f.s.Resolve("file")).Ino, Root, "backup"))
	f.writeBack()
	f.origin.set("file", "theirs", backends.Properties{})
	f.expire()
	require.Equal(t, "theirs", get(f.s, "file"))
	require.NoError(t, rename(f.s, "backup", "kept"))
	f.writeBack()
	require.Equal(t, map[string]string{"file": "theirs", "kept": "old"}, f.origin.contents())
	require.Equal(t, "old", get(f.s, "kept"))
}

func TestARenamedDirectoryTakesAlongWhatOthersHavePutInIt(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"d/sub/replaced": "old", "d/sub/deleted": "old"}))
	namesIn(f.s, "d/sub")
	f.origin.set("d/sub/replaced", "theirs", backends.Properties{})
	f.origin.set("d/sub/added", "theirs", backends.Properties{})
	f.origin.unset("d/sub/deleted")
	f.expire()
	require.NoError(t, rename(f.s, "d", "e"))
	f.writeBack()
	require.Equal(t, map[string]string{"e/sub/replaced": "theirs", "e/sub/added": "theirs"}, f.origin.contents())
	require.Empty(t, f.status().Conflicts)
}

func TestAFileAndAFolderThatAreGivenOneNameConflict(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(nil))
	save(f.s, "file", "ours")
	must(f.s.Make(Root, "dir", Spec{Mode: syscall.S_IFDIR | 0o755}))
	save(f.s, "dir/inside", "ours")
	f.origin.set("file/inside", "theirs", backends.Properties{})
	f.origin.set("dir", "theirs", backends.Properties{})
	f.writeBack()

	conflicts := f.status().Conflicts
	require.Len(t, conflicts, 2)
	keptAs := map[string]string{conflicts[0].Key: conflicts[0].KeptAs, conflicts[1].Key: conflicts[1].KeptAs}
	want := map[string]string{
		"file/inside": "theirs", "dir": "theirs", keptAs["file"]: "ours", keptAs["dir"] + "/inside": "ours",
	}
	require.Equal(t, want, f.origin.contents())
	for name, content := range want {
		require.Equal(t, content, get(f.s, name))
	}
}

func TestARemovedDirectoryStaysAwayWhileTheStoreListsItsEmptyFolder(t *testing.T) {
	o := newMemoryOrigin(map[string]string{"moved/sub/file": "", "removed/file": ""})
	o.remnants = []string{"moved/", "moved/sub/", "removed/"}
	f := newLinked(t, o)
	require.NoError(t, rename(f.s, "moved", "elsewhere"))
	require.NoError(t, f.s.Unlink(dirAndName(f.s, "removed/file")))
	require.NoError(t, f.s.Rmdir(Root, "removed"))
	f.writeBack()
	f.losePower()
	require.Equal(t, []string{"elsewhere"}, namesIn(f.s, "."))
	o.set("removed/again", "theirs", backends.Properties{})
	f.expire()
	require.Equal(t, "theirs", get(f.s, "removed/again"))
}

func TestAFlushAlsoSendsWhatAConflictChanges(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"d/file": "old"}))
	require.NoError(t, rename(f.s, "d/file", "d/moved"))
	f.origin.intercept(func(verb, key string, do func() error) error {
		if verb == "head" && key == "d/file" {
			time.Sleep(50 * time.Millisecond) // so that the directory's job is over
			f.origin.unset(key)
		}
		return do()
	})
	f.writeBack()
	require.Equal(t, map[string]string{"d/": ""}, f.origin.contents())
	require.Zero(t, f.status().Pending)
}
