//go:build fuzz

package fuzz

import (
	"bytes"
	"io"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/internal/server/session"
)

// scriptedMount says hello and, once it has been answered, sends fixed bytes. It ignores the replies.
type scriptedMount struct {
	hello, script io.Reader
	answered      chan struct{}
	answer        func()
}

func (m scriptedMount) Read(p []byte) (int, error) {
	if n, _ := m.hello.Read(p); n > 0 {
		return n, nil
	}
	<-m.answered
	runtime.Gosched() // This lets the requests that it has sent run.
	return m.script.Read(p[:min(len(p), 8)])
}

func (m scriptedMount) Write(p []byte) (int, error) { m.answer(); return len(p), nil }
func (m scriptedMount) Close() error                { m.answer(); return nil }

func frames(requests ...*wire.Request) []byte {
	var b bytes.Buffer
	out := wire.NewWriter(&b)
	for i, r := range requests {
		var payload []byte
		r.Id = uint64(i + 1)
		if r.GetOp().IsChange() {
			r.Step, payload = &wire.Step{Sequence: r.GetId()}, []byte("data")
		}
		_ = out.Send(r, payload) // A write to a buffer never fails.
	}
	return b.Bytes()
}

// FuzzMount requires that any traffic ends with the connection closed and the store sound.
func FuzzMount(f *testing.F) {
	name, file := &wire.Place{Ino: 1, Name: []byte("f")}, &wire.Place{Ino: 2, Handle: 1}
	for op := range wire.Op_name {
		for _, at := range []*wire.Place{name, file} {
			f.Add(frames(
				&wire.Request{Op: wire.Op_OP_OPEN, At: file, Writable: true},
				&wire.Request{
					Op:     wire.Op(op),
					At:     at,
					From:   at,
					Count:  9,
					Lock:   &wire.Lock{Mode: 2, Last: 5},
					Reopen: []*wire.Handle{{Number: 2, Ino: 2}},
				},
				&wire.Request{Op: wire.Op_OP_SYNC},
			))
		}
	}
	e, ref := openEngine(f), engine.Ref{Disk: "a"}
	f.Fuzz(func(t *testing.T, traffic []byte) {
		_, err := e.Create(t.Context(), ref.Disk, engine.CreateOptions{Fill: func(files *engine.Files) error {
			_, err := files.Make(engine.Root, "f", engine.Spec{})
			return err
		}})
		require.NoError(t, err)
		answered := make(chan struct{})
		hello := frames(&wire.Request{Op: wire.Op_OP_HELLO, Hello: &wire.Hello{Ref: ref.Disk, Lease: 1}})
		mount := scriptedMount{
			bytes.NewReader(hello), bytes.NewReader(traffic), answered, sync.OnceFunc(func() { close(answered) }),
		}
		require.Error(t, session.Serve(t.Context(), e.Access, mount))
		report, err := e.Check(t.Context(), engine.CheckOptions{})
		require.NoError(t, err)
		require.Empty(t, report.Damage)
		require.NoError(t, e.Remove(t.Context(), ref, engine.RemoveOptions{Force: true}))
	})
}
