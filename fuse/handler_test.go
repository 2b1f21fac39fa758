package fuse

import (
	"encoding/binary"
	"log/slog"
	"testing"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/vfs"
)

// fakeSession has one inode, which may have an attribute.
type fakeSession struct {
	vfs.FileSystem
	value       []byte
	xattrCalls  int
	duringStat  func()
	syncFailure error
}

func (*fakeSession) CacheTime() time.Duration { return 0 }
func (s *fakeSession) Sync() error            { return s.syncFailure }

func (s *fakeSession) Stat(ino vfs.Ino) (vfs.Attr, error) {
	attr := vfs.Attr{Ino: ino, NoXattrs: s.value == nil}
	if s.duringStat != nil {
		s.duringStat()
	}
	return attr, nil
}

func (s *fakeSession) Xattr(vfs.Ino, string) ([]byte, error) {
	s.xattrCalls++
	return s.value, nil
}

func TestSyncfsSyncsTheSession(t *testing.T) {
	h := newHandler(&fakeSession{syncFailure: vfs.ErrNoSpace}, &echo{}, slog.New(slog.DiscardHandler))
	l := &loop{protocol: gofuse.NewProtocolServer(h, &gofuse.MountOptions{})}
	syncfs := struct {
		gofuse.InHeader
		_ uint64
	}{InHeader: gofuse.InHeader{Length: 48, Opcode: opSyncFS, Unique: 7, NodeId: uint64(vfs.Root)}}
	q, err := binary.Append(nil, binary.NativeEndian, syncfs)
	require.NoError(t, err)

	var reply gofuse.OutHeader
	_, err = binary.Decode(l.handle(q, make([]byte, headroom)), binary.NativeEndian, &reply)
	require.NoError(t, err)
	require.Equal(t, gofuse.OutHeader{Length: 16, Status: -int32(h.status(vfs.ErrNoSpace)), Unique: 7}, reply)
}

func TestAnInodeWithNoAttributesIsNotAskedForItsACL(t *testing.T) {
	s := &fakeSession{}
	c := &xattrCache{FileSystem: s}
	_, _ = c.Stat(vfs.Root)
	_, err := c.Xattr(vfs.Root, vfs.AccessACL)
	require.ErrorIs(t, err, vfs.ErrNoXattr)
	require.Zero(t, s.xattrCalls)

	s.duringStat = func() { // Another session's change overtakes the answer.
		s.value = []byte("acl")
		c.forget(vfs.Root)
	}
	_, _ = c.Stat(vfs.Root)
	value, err := c.Xattr(vfs.Root, vfs.AccessACL)
	require.NoError(t, err)
	require.Equal(t, "acl", string(value))
}
