package objectfs_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/vfs"
)

func TestANewObjectFollowsADefaultACL(t *testing.T) {
	b := newVersionedBucket(t)
	require.NoError(t, b.SetXattr(".", vfs.DefaultACL, fstest.SharedWith(9, 0o770).Encode()))
	b.put("a/b/key", "text")
	require.Equal(t, fstest.SharedWith(9, 0o660), b.ACL("a/b/key", vfs.AccessACL))
	require.Equal(t, fstest.SharedWith(9, 0o770), b.ACL("a/b", vfs.AccessACL))
	require.Equal(t, fstest.SharedWith(9, 0o770), b.ACL("a/b", vfs.DefaultACL))
	require.NoError(t, b.Audit())
}

// Without the ACL, the mode's group bits would let the owning group in.
func TestAnACLOutlastsTheReplacementAndTheRestorationOfItsObject(t *testing.T) {
	b := newVersionedBucket(t)
	b.put("key", "first")
	list := fstest.SharedWith(9, 0o660)
	require.NoError(t, b.SetXattr("key", vfs.AccessACL, list.Encode()))
	second := b.put("key", "second")
	require.Equal(t, list, b.ACL("key", vfs.AccessACL))

	marker := fstest.Must(edit(b, func(t *objectfs.Txn) (objectfs.Object, error) {
		return t.DeleteObject(objectfs.Deletion{Key: "key"})
	}))
	require.NoError(t, b.delete(objectfs.Deletion{Key: "key", Version: second.Version}))
	require.NoError(t, b.delete(objectfs.Deletion{Key: "key", Version: marker.Version}))
	require.Equal(t, "first", b.ReadFile("key"))
	require.Equal(t, list, b.ACL("key", vfs.AccessACL))
	require.NoError(t, b.Audit())
}

func TestFlagsProtectObjects(t *testing.T) {
	for _, b := range []bucket{newBucket(t), newVersionedBucket(t)} {
		first := b.put("key", "text")
		for _, key := range []string{"frozen/key", "log/key", "log/implied/key", "log/folder/"} {
			b.put(key, "")
		}
		require.NoError(t, b.SetXattr("key", vfs.FlagsXattr, vfs.FlagAppendOnly.Encode()))
		require.NoError(t, b.SetXattr("log", vfs.FlagsXattr, vfs.FlagAppendOnly.Encode()))
		require.NoError(t, b.SetXattr("frozen", vfs.FlagsXattr, vfs.FlagImmutable.Encode()))

		for _, key := range []string{"key", "log/key", "frozen/key", "frozen/new", "frozen/deeper/new"} {
			_, err := b.store(objectfs.NewObject{Key: key}, "other")
			require.ErrorIs(t, err, vfs.ErrProtected, key)
		}
		for _, key := range []string{"key", "log/key", "frozen/key", "log/folder/"} {
			require.ErrorIs(t, b.delete(objectfs.Deletion{Key: key}), vfs.ErrProtected, key)
		}
		require.ErrorIs(t, b.delete(objectfs.Deletion{Key: "key", Version: first.Version}), vfs.ErrProtected)
		_, err := edit(b, func(t *objectfs.Txn) (objectfs.Object, error) { return t.SetTags("key", "", nil) })
		require.ErrorIs(t, err, vfs.ErrProtected)
		require.Equal(t, "text", b.ReadFile("key"))

		b.put("log/new", "text")
		require.NoError(t, b.delete(objectfs.Deletion{Key: "log/implied/key"}))
		require.Zero(t, b.Stat("log/implied").Size)
		require.NoError(t, b.Audit())
	}
}
