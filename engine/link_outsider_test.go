package engine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

// These tests are about others who change the bucket around write-back.

func TestAHardLinkOutlivesTheObjectThatItWasMadeFrom(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"file": "old"}), neverCopyUp)
	f.cache.SetLimit(0)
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
