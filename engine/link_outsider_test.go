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
