package fuse

import (
	"encoding/binary"
	"log/slog"
	"testing"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/vfs"
)

// replyLink is a Link that keeps replies.
type replyLink chan []byte

func (l replyLink) Reply(message []byte) { l <- append([]byte{}, message...) }
func (replyLink) Notify([]byte)          {}
func (replyLink) AwaitNotifications()    {}

func encodeRequest(t *testing.T, in any) []byte {
	q, err := binary.Append(nil, binary.NativeEndian, in)
	require.NoError(t, err)
	binary.NativeEndian.PutUint32(q, uint32(len(q)))
	return q
}

func TestARelayRefusesRequestsThatNoKernelSends(t *testing.T) {
	link := make(replyLink, 1)
	open := func(vfs.Cache) (vfs.FileSystem, error) { return &fakeSession{}, nil }
	r, err := NewRelay(open, link, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	header := func(opcode uint32) gofuse.InHeader { return gofuse.InHeader{Opcode: opcode, Unique: 2, NodeId: 1} }
	sync := encodeRequest(t, gofuse.FsyncIn{InHeader: header(opFsyncDir)})
	first := encodeRequest(t, gofuse.InitIn{InHeader: header(opInit), Major: 7, Minor: 37})

	require.ErrorContains(t, r.Serve(sync), "malformed", "it comes before INIT")
	require.NoError(t, r.Serve(first))
	require.False(t, replyFailed(<-link))
	for name, q := range map[string][]byte{
		"empty":               nil,
		"cut short":           sync[:len(sync)-1],
		"a second INIT":       first,
		"a read with no size": encodeRequest(t, header(opRead)),
		"a link of nothing":   encodeRequest(t, header(opLink)),
		"a huge read":         encodeRequest(t, gofuse.ReadIn{InHeader: header(opRead), Size: 1 << 31}),
	} {
		require.ErrorContains(t, r.Serve(q), "malformed", name)
	}
	require.NoError(t, r.Serve(sync))
	require.False(t, replyFailed(<-link))
}

func TestARelayRemembersWhatIsLeftOfALock(t *testing.T) {
	locks := &heldLocks{byIno: map[vfs.Ino][]heldLock{}}
	f, other := &trackedFile{ino: 2}, &trackedFile{ino: 2}
	span := func(mode vfs.LockMode, first, last int64) vfs.Lock {
		return vfs.Lock{Mode: mode, First: first, Last: last, Owner: 1}
	}
	require.NoError(t, locks.record(f, span(vfs.LockExclusive, 0, vfs.LockToEnd), nil))
	require.NoError(t, locks.record(other, span(vfs.LockNone, 10, 19), nil))
	require.NoError(t, locks.record(other, span(vfs.LockShared, 0, 4), nil))
	require.ErrorIs(t, locks.record(f, span(vfs.LockShared, 10, 12), vfs.ErrLocked), vfs.ErrLocked)
	require.Equal(t, []vfs.Lock{span(vfs.LockExclusive, 5, 9), span(vfs.LockExclusive, 20, vfs.LockToEnd)},
		locks.takenThrough(f))

	locks.release(f)
	require.Empty(t, locks.takenThrough(f))
	require.Equal(t, []vfs.Lock{span(vfs.LockShared, 0, 4)}, locks.takenThrough(other))
}
