package engine

import (
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// wiretap is the sender's end of a connection. It passes each write through a function, which may change the bytes or
// cut the connection.
type wiretap struct {
	net.Conn
	sent   int
	tamper func(sentBefore int, p []byte) (cut bool)
}

func (w *wiretap) Write(p []byte) (int, error) {
	if w.tamper != nil && w.tamper(w.sent, p) {
		_ = w.Close()
		return 0, io.ErrClosedPipe
	}
	w.sent += len(p)
	return w.Conn.Write(p)
}

func cutAfter(bytes int) func(int, []byte) bool {
	return func(sent int, _ []byte) bool { return sent >= bytes }
}

// converse runs both ends of a stream, and returns the sender's error.
func converse(tamper func(int, []byte) bool, send, receive func(net.Conn) error) error {
	near, far := net.Pipe()
	received := make(chan error)
	go func() { received <- receive(far) }()
	defer func() { <-received }()
	return send(&wiretap{Conn: near, tamper: tamper})
}

func (f *fixture) tryPush(
	from, to *Access, ref string, opts PushOptions, tamper func(int, []byte) bool,
) (pushed Pushed, err error) {
	ctx := f.t.Context()
	send := func(conn net.Conn) (err error) {
		pushed, err = from.Push(ctx, must(ParseRef(ref)), conn, opts)
		return err
	}
	err = converse(tamper, send, func(conn net.Conn) error { return to.Receive(ctx, conn) })
	return pushed, err
}

func (f *fixture) pushTo(other *fixture, ref string) Pushed {
	f.t.Helper()
	pushed, err := f.tryPush(f.Access, other.Access, ref, PushOptions{}, nil)
	require.NoError(f.t, err)
	return pushed
}

// itemsOf describes every item of a tree, with its data but without its addresses.
func (f *fixture) itemsOf(a *Access, ref string) (items []string) {
	e := must(a.lookUp(f.t.Context(), must(ParseRef(ref)), auth.MayRead))
	reader := a.engine.store.Reader(store.WaitForBucket)
	require.NoError(f.t, e.Read(func(v filesys.View) error {
		items = nil
		return v.Tree.Scan(nil, []byte{0xff}, func(item tree.Item) bool {
			data := make([]byte, item.Data.Len)
			if len(data) > 0 {
				require.NoError(f.t, reader.ReadAt(data, item.Data.Addr))
			}
			items = append(items, fmt.Sprintf("%x=%x %x", item.Key, item.Value, sha256.Sum256(data)))
			return true
		})
	}))
	return items
}

func (f *fixture) requireSameAs(other *fixture, refs ...string) {
	f.t.Helper()
	for _, ref := range refs {
		require.Equal(f.t, f.itemsOf(f.Access, ref), other.itemsOf(other.Access, ref), ref)
	}
}

func (f *fixture) stagedEntries() int {
	return len(f.entries(func(info *record.Entry) bool { return info.GetStaging() != nil }))
}

func (f *fixture) checkpointsOf(disk string) (names []string) {
	for _, c := range must(f.Checkpoints(f.t.Context(), disk)) {
		names = append(names, c.Ref.Checkpoint)
	}
	return names
}

// incompressible returns the same bytes for the same seed.
func incompressible(seed byte, n int) string {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return string(b)
}
