package engine_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// bareClient sends whatever requests a test likes.
type bareClient struct {
	t   *testing.T
	in  *wire.Reader
	out *wire.Writer
}

func (h *host) dialBare(ref string, opts engine.TokenOptions) *bareClient {
	_, token, err := h.CreateToken(h.t.Context(), opts)
	require.NoError(h.t, err)
	conn := must((&mount{h: h, token: token}).dial(h.t.Context()))
	c := &bareClient{h.t, wire.NewReader(conn, wire.MaxReply), wire.NewWriter(conn)}
	c.must(&wire.Request{Op: wire.Op_OP_HELLO, Hello: &wire.Hello{Ref: ref, Lease: remote.NewLease()}})
	c.must(&wire.Request{Op: wire.Op_OP_REPLAYED})
	c.must(&wire.Request{Op: wire.Op_OP_RESUMED})
	return c
}

// call returns the reply's error, or that of the connection.
func (c *bareClient) call(r *wire.Request) (*wire.Reply, []byte, error) {
	r.Id = 1
	err := c.out.Send(r, nil)
	for err == nil {
		reply, n := &wire.Reply{}, 0
		if n, err = c.in.Next(reply); err == nil && reply.GetId() != 0 {
			payload := make([]byte, n)
			require.NoError(c.t, c.in.Payload(payload))
			return reply, payload, reply.GetError().Err()
		}
	}
	return nil, nil, err
}

func (c *bareClient) must(r *wire.Request) *wire.Reply {
	reply, _, err := c.call(r)
	require.NoError(c.t, err)
	return reply
}

// stream sends a change as if the client had answered it, and reports whether the connection outlasts that.
func (c *bareClient) stream(r *wire.Request, payload []byte, sequence uint64) bool {
	r.Streamed, r.Step = true, &wire.Step{Sequence: sequence, Awaited: sequence}
	_ = c.out.Queue(r, payload) // The call meets any error.
	_, _, err := c.call(&wire.Request{Op: wire.Op_OP_USAGE})
	return err == nil
}

func makeRequest(name string) *wire.Request {
	return &wire.Request{
		Op: wire.Op_OP_MAKE, At: &wire.Place{Ino: uint64(engine.Root), Name: []byte(name)},
		Spec: &wire.Spec{Mode: 0o644},
	}
}

func TestAnAddressOfAnotherDiskGivesAClientNothing(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		must(h.Create(t.Context(), "b", engine.CreateOptions{}))
		other := must(h.tryMount("", remote.Options{Ref: diskB}))
		require.NoError(t, other.create("file", "public").Sync())
		require.NoError(t, h.mount().create("file", "secret").Sync())
		at := &wire.Place{Ino: uint64(must(other.Lookup(engine.Root, "file")).Ino), Handle: 1}

		owner := h.dialBare("a", engine.TokenOptions{Ref: engine.Ref{Disk: "a"}, ReadOnly: true})
		owner.must(&wire.Request{Op: wire.Op_OP_OPEN, At: at})
		extents := owner.must(&wire.Request{Op: wire.Op_OP_LOCATE, At: at, Count: 6}).GetExtents()
		read := &wire.Request{Op: wire.Op_OP_READ_EXTENTS, Extents: extents, Count: 1}
		_, data, err := owner.call(read)
		require.NoError(t, err)
		require.Equal(t, "secret", string(data))

		reply, data, err := h.dialBare("b", engine.TokenOptions{Ref: diskB, ReadOnly: true}).call(read)
		require.NoError(t, err)
		require.Equal(t, make([]byte, 6), data)
		require.Equal(t, []uint32{0}, reply.GetMissing())
	})
}

func TestTheServerChecksEveryStreamedChange(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		diskA := engine.Ref{Disk: "a"}
		reader := h.dialBare("a", engine.TokenOptions{Ref: diskA, ReadOnly: true})
		_, _, err := reader.call(&wire.Request{Op: wire.Op_OP_DELEGATE})
		require.ErrorIs(t, err, engine.ErrBusy)
		require.False(t, reader.stream(makeRequest("refused"), nil, 1))

		writer := h.dialBare("a", engine.TokenOptions{Ref: diskA})
		writer.must(&wire.Request{Op: wire.Op_OP_DELEGATE})
		require.True(t, writer.stream(makeRequest("valid"), nil, 1))
		require.False(t, writer.stream(makeRequest("in/valid"), nil, 2))

		files := h.local()
		defer files.Close()
		page := must(files.ReadDirPage(engine.Root, 0, 10, false))
		require.Len(t, page.Entries, 1)
		require.Equal(t, "valid", page.Entries[0].Name)
	})
}

func TestAClientThatIgnoresItsCreditPassesTheQuotaByNoMoreThanThat(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		const quota, part = 4 << 20, 256 << 10
		h.setQuota(quota)
		c := h.dialBare("a", engine.TokenOptions{Ref: engine.Ref{Disk: "a"}})
		c.must(&wire.Request{Op: wire.Op_OP_DELEGATE})
		create := makeRequest("file")
		create.Op, create.At.Handle = wire.Op_OP_CREATE, 1
		require.True(t, c.stream(create, nil, 1))
		var written int64
		for sequence := uint64(2); ; sequence++ {
			write := &wire.Request{Op: wire.Op_OP_WRITE, At: &wire.Place{Handle: 1, Offset: written}}
			if !c.stream(write, make([]byte, part), sequence) {
				break
			}
			written += part
			require.LessOrEqual(t, written, int64(quota*3/2))
		}
		require.GreaterOrEqual(t, written, int64(quota-part))
	})
}
